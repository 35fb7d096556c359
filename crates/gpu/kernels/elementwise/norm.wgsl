// RMS and layer norms, a workgroup for each vector.
{{ walk() }}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let at = locate({{ numbered("me.group.x") }});
    let found = moments(me, start_x(at), 0u, p.columns);
    let factor = inverseSqrt(found.y / f32(p.columns) + p.eps);
    for (var column = 4u * thread_index(me); column < p.columns; column += 4u * THREADS) {
        var values = (read_x(start_x(at), column, p.columns) - found.x) * factor;
{% if "scale" in bindings %}
        values *= p.scale_base + read_scale(start_scale(at), column, p.columns);
{% endif %}
{% if "shift" in bindings %}
        values += read_shift(start_shift(at), column, p.columns);
{% endif %}
        write_out(start_out(at), column, p.columns, {{ finished("values", "p.columns") }});
    }
}
