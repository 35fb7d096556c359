// Decodes a row of the table for each id, a unit for each thread.
{{ matrix("table", table, "table") }}
{{ decoder("table", table) }}
{{ tensor(out) }}
{% if "ids" in bindings %}
{{ bind("ids", "u32") }}
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = {{ numbered("group.x") }};
    let unit = group.y * {{ threads }}u + thread;
{% if "ids" in bindings %}
    let wanted = ids[p.ids_offset + row];
{% elif from_host %}
    let wanted = step_data[FIRST_HOST_ROW] + row;
{% elif positions %}
    let wanted = min(step_data[token_at(row) + 1u], {{ positions - 1 }}u);
{% else %}
    let wanted = token_id(step_data[token_at(row)]);
{% endif %}
    // A table that is too large for one buffer has a dispatch for each piece.
    let id = wanted - p.first_id;
    if 32u * unit >= {{ table.columns }}u{{ "" if from_host else " || id >= " ~ table.rows ~ "u" }} {
        return;
    }
    let raw = fetch_table(id, unit);
    let w = decode_table(raw, unit);
    let start = start_out(vec3(0u, 0u, row));
{% for i in range(8) %}
    write_out(start, {{ quad_column(table, "first_run_table(unit)", i) }}, {{ table.columns }}u, {{ quad(table, "raw", "w", i) }});
{% endfor %}
}
