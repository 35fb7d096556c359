// Prepares a row for `matmul_matrix.wgsl`: normalised if asked, scaled into the range of f16, and
// padded with zeros to whole units. `scales` gets the factor that undoes the scaling.
{{ bind_quads("x", x, columns) }}
{% if norm %}
{{ bind_quads("norm", {"offset": 0, "stride": 0}, columns) }}
{% endif %}
{{ bind("halves", "vec2<u32>") }}
{{ bind("scales", "f32") }}
const QUADS = {{ 8 * units }}u;
const PEAK = 16384.0;

fn weighted(values: vec4<f32>, quad: u32) -> vec4<f32> {
    return values{{ " * load_norm(0u, 4u * quad)" if norm else "" }};
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = {{ numbered("me.group.x") }};
    var squares = 0.0;
    var peak = 1e-30;
    for (var quad = thread_index(me); quad < QUADS; quad += THREADS) {
        let values = load_x(row, 4u * quad);
        squares += dot(values, values);
        peak = max(peak, largest(abs(weighted(values, quad))));
    }
    peak = workgroup_max(me, peak);
    var scale = peak / PEAK;
{% if norm %}
    scale *= inverseSqrt(workgroup_sum(me, squares) / {{ columns }}.0 + {{ norm.eps }});
{% endif %}
    if thread_index(me) == 0u {
        scales[row] = scale;
    }
    for (var quad = thread_index(me); quad < QUADS; quad += THREADS) {
        let values = (weighted(load_x(row, 4u * quad), quad) * (PEAK / peak)).{{ "xzyw" if interleaved else "xyzw" }};
        halves[row * QUADS + quad] = vec2(pack2x16float(values.xy), pack2x16float(values.zw));
    }
}
