// Copies the rows that `ids`, or else the step's outputs, name. A thread has four elements.
{{ tensor(table) }}
{{ tensor(out) }}
{% if "ids" in bindings %}
{{ bind("ids", "u32") }}
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = {{ numbered("group.x") }} * {{ threads }}u + thread;
    let quads = (p.columns + 3u) / 4u;
    let row = index / quads;
    let column = index % quads * 4u;
    if row < p.rows {
        let id = {{ "ids[p.ids_offset + row]" if "ids" in bindings else "step_data[step_data[OUTPUTS_AT] + row]" }};
        let values = read_table(start_table(vec3(0u, 0u, id)), column, p.columns);
        write_out(start_out(vec3(0u, 0u, row)), column, p.columns, values);
    }
}
