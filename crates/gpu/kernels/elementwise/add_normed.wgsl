// `(residual + rms_norm(x) * weight) * factor`, a workgroup for each row. All loads start before the sum, so that
// a lone row waits for memory once.
{% set turns = (columns + 4 * threads - 1) // (4 * threads) %}
{{ bind_quads("x", x, columns) }}
{{ bind_quads("residual", residual, columns) }}
{{ bind("weight", "vec4<f32>") }}
{{ bind("out", "vec4<f32>") }}
const QUADS = {{ columns // 4 }}u;

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = {{ numbered("me.group.x") }};
    var squares = 0.0;
{% for t in range(turns) %}
    let quad{{ t }} = thread_index(me) + {{ t * threads }}u;
    let within{{ t }} = min(quad{{ t }}, QUADS - 1u);
    let x{{ t }} = select(vec4(0.0), load_x(row, 4u * within{{ t }}), quad{{ t }} < QUADS);
    let residual{{ t }} = load_residual(row, 4u * within{{ t }});
    let weight{{ t }} = weight[within{{ t }}];
{% endfor %}
{% for t in range(turns) %}
    squares = add_products(squares, x{{ t }}, x{{ t }});
{% endfor %}
    let scale = inverseSqrt(fma(workgroup_sum(me, squares), 1.0 / {{ columns }}.0, p.eps));
{% for t in range(turns) %}
    if quad{{ t }} < QUADS {
        out[row * QUADS + quad{{ t }}] = fma(x{{ t }} * scale, weight{{ t }}, residual{{ t }}) * p.factor;
    }
{% endfor %}
}
