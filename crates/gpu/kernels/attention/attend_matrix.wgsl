// `flash.wgsl` over tensors.
{% for name in ["q", "k", "v"] %}
{{ stager(name) }}
{% endfor %}

@compute @workgroup_size({{ subgroups * width }})
fn main(me: Invocation) {
    attend_tile(me, task_of({{ numbered("me.group.x") }}, 1u), p.scale * LOG2_E);
}
