// `flash.wgsl` over arrays.
{% for array in arrays[:3] %}
{% set name = array.name %}
fn vector_{{ name }}(task: Task, index: u32) -> u32 {
    return start_{{ name }}(vec3(task.{{ "head" if name == "q" else "kv_head" }}, min(index, {{ "p.queries" if name == "q" else "max(task.end, 1u)" }} - 1u)));
}

fn quad_{{ name }}(vector: u32, column: u32) -> vec4<f32> {
    return read_{{ name }}(vector, column, {{ "value_size()" if name == "v" else "key_size()" }});
}
{{ stager(name) }}
{% endfor %}

fn put_result(task: Task, query: u32, column: u32, quad: vec4<f32>) {
    write_out(start_out(vec3(task.head, query)), column, value_size(), quad);
}

@compute @workgroup_size({{ subgroups * width }})
fn main(me: Invocation) {
    attend_tile(me, task_of({{ numbered("me.group.x") }}, 1u), p.queries, 0u, p.scale * 1.442695041);
}
