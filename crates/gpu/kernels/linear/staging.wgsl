// The input of a matrix-vector product, in runs of 16 columns: with the norm's weight applied, rounded
// to 8 bits if asked, and padded with zeros. It goes to workgroup memory, or `to_buffers` when it has several
// rows, or stays `in_registers`. All ways give the same bits.
const LANES = {{ lanes }}u;
const STAGED_RUNS = {{ staged_runs }}u;
{% set planes = 1 if int8 else 4 %}
{% set element = "vec4<u32>" if int8 else "vec4<f32>" %}

{#- A run's facts are the scale of its bytes, if it has any, and its sum. #}
{% if to_buffers %}
{{ bind("staged", element) }}
{{ bind("run_facts", "vec2<f32>") }}
{% else %}
var<workgroup> staged: array<{{ element }}, {{ planes }}u * STAGED_RUNS>;
var<workgroup> run_facts: array<vec2<f32>, STAGED_RUNS>;
{% endif %}
{% if "scales" in bindings %}
{{ bind("scales", "f32") }}
{% endif %}

// The first runs of the units that a team reads at once lie together, and then their second runs.
fn slot_of(run: u32) -> u32 {
    const GAP = {{ run_gap }}u;
    return run / (2u * LANES) * 2u * LANES + run / GAP % 2u * LANES + (run / (2u * GAP) * GAP + run % GAP) % LANES;
}

{% if "x" in bindings %}
{{ bind_quads("x", x, columns) }}
{% if norm %}
{{ bind_quads("norm", {"offset": 0, "stride": 0}, columns) }}

fn norm_scale(me: Invocation, squares: f32) -> f32 {
    return inverseSqrt(fma(workgroup_sum(me, squares), 1.0 / {{ columns }}.0, {{ norm }}));
}

// A thread's share of the squares of a row that is not staged.
fn row_squares(row: u32, thread: u32) -> f32 {
    var squares = 0.0;
    for (var at = thread; at < {{ bound(8 * units) }}; at += THREADS) {
        let quad = load_x(row, 4u * at);
        squares = add_products(squares, quad, quad);
    }
    return squares;
}
{% endif %}

fn float_facts(a: vec4<f32>, b: vec4<f32>, c: vec4<f32>, d: vec4<f32>) -> vec2<f32> {
    let ones = vec4(hidden_one());
    return vec2(1.0, add_products(0.0, fma(d, ones, fma(c, ones, fma(b, ones, a))), ones));
}

// Adding 1.5 * 2^23 rounds to a whole number in the low bits, which is far cheaper than a conversion.
fn to_bytes(values: vec4<f32>, factor: f32) -> u32 {
    let bits = bitcast<vec4<u32>>(fma(values, vec4(factor), vec4(12582912.0 + 128.0)));
    return (bits.x + bits.y * 0x100u + bits.z * 0x10000u + bits.w * 0x1000000u - 0x8b400000u) ^ 0x80808080u;
}

// Stages a workgroup's runs from `first` on, and adds this thread's share of their squares to `squares`.
fn stage(row: u32, first: u32, thread: u32, squares: ptr<function, f32>) {
    let base = {{ "row * STAGED_RUNS" if to_buffers else "0u" }};
    for (var turn = 0u; turn < {{ bound(group_runs) }}; turn += THREADS) {
        let run = first + turn + thread;
        let column = 16u * min(run, {{ 2 * units - 1 }}u);
{% for i in range(4) %}
        var x{{ i }} = select(vec4(0.0), load_x(row, column + {{ 4 * i }}u), run < {{ 2 * units }}u);
{% if norm %}
        *squares = add_products(*squares, x{{ i }}, x{{ i }});
        x{{ i }} *= load_norm(0u, column + {{ 4 * i }}u);
{% endif %}
{% endfor %}
        let slot = slot_of({{ "run" if to_buffers else "turn + thread" }});
        if slot < STAGED_RUNS {
{% if int8 %}
            let peak = largest(max(max(abs(x0), abs(x1)), max(abs(x2), abs(x3))));
            let factor = 127.0 / max(peak, 1e-30);
            let bytes = vec4({% for i in range(4) %}to_bytes(x{{ i }}, factor), {% endfor %});
            let sum = {% for i in range(4) %}dot4I8Packed(bytes[{{ i }}], 0x01010101u) + {% endfor %}0;
            staged[base + slot] = bytes;
            run_facts[base + slot] = peak * (1.0 / 127.0) * vec2(1.0, f32(sum));
{% else %}
{% for i in range(4) %}
            staged[4u * base + slot + {{ i }}u * STAGED_RUNS] = x{{ i }};
{% endfor %}
            run_facts[base + slot] = float_facts(x0, x1, x2, x3);
{% endif %}
        }
    }
}
{% endif %}
