// Copies, conversions and arithmetic. A thread has four elements.
{{ walk() }}
{% if activation_name %}
{{ activation(activation_name, "vec4<f32>") }}
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = {{ numbered("group.x") }} * {{ threads }}u + thread;
    let quads = (p.columns + 3u) / 4u;
    if index / quads >= p.vectors {
        return;
    }
    let at = locate(index / quads);
    let column = index % quads * 4u;
{% for array in arrays if array.name in ["a", "b", "c"] %}
    let {{ "xyz"[loop.index0] }} = read_{{ array.name }}(start_{{ array.name }}(at), column, p.columns);
{% endfor %}
    write_out(start_out(at), column, p.columns, {{ finished(elementwise(function, "p.amount", "activate"), "p.columns") }});
}
