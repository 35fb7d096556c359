// Makes the step's copies of slots, in one or two pools. A thread has 16 bytes of each.
{% for name in pools %}
{{ bind(name, "vec4<u32>") }}
{% endfor %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let copy = step_data[COPIES_AT] + 2u * group.y;
    let at = {{ numbered("group.x") }} * {{ threads }}u + thread;
{% for name in pools %}
    if at < p.{{ name }}_len {
        {{ name }}[step_data[copy + 1u] * p.{{ name }}_len + at] = {{ name }}[step_data[copy] * p.{{ name }}_len + at];
    }
{% endfor %}
}
