// Decodes each token's row of the table, a unit for each thread.
{{ matrix("table", table, "table") }}
{{ decoder("table", table) }}
{{ bind("out", "f32") }}

fn put(start: u32, column: u32, values: vec4<f32>) {
{% for i in range(4) %}
    if column + {{ i }}u < {{ table.columns }}u {
        out[start + column + {{ i }}u] = values[{{ i }}];
    }
{% endfor %}
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let unit = group.y * {{ threads }}u + thread;
    // A table that is too large for one buffer has a dispatch for each piece.
    let id = token_id(step_data[step_data[TOKENS_AT] + 3u * group.x]) - {{ first_id }}u;
    if 32u * unit >= {{ table.columns }}u || id >= {{ table.rows }}u {
        return;
    }
    let w = decode_table(fetch_table(id, unit), unit);
{% for i in range(8) %}
    put({{ row_start(out, "group.x") }}, {{ quad_column(table, "first_run_table(unit)", i) }}, {{ quad(table, "w", i) }});
{% endfor %}
}
