// What the kernels of the gated delta rule share. A slot has a row-major matrix for each head, whose rows belong
// to a key's elements.
const HEADS = {{ heads }}u;
const KEY_HEADS = {{ key_heads }}u;
const SIZE = {{ size }}u;
const QUADS = SIZE / 4u;
// A `prepared` row is the convolved channels and then a quad for each head: its gates, and q · k.
const PREPARED_QUADS = CHANNEL_QUADS + HEADS;

fn key_head_of(head: u32) -> u32 {
    return {{ "head % KEY_HEADS" if tiled else "head / (HEADS / KEY_HEADS)" }};
}

// The factors for a query and a key, from their sums of squares.
fn unit_factors(squares: vec2<f32>) -> vec2<f32> {
    return inverseSqrt((squares + {{ length_eps }}) * vec2(f32(SIZE), 1.0));
}

{% if "weights" in bindings %}
// The norm, and then each head's rate and bias.
{{ bind("weights", "vec4<f32>") }}
{% endif %}

{% if "a" in bindings %}
{{ bind("a", "f32") }}
{{ bind("b", "f32") }}

// The decay, and the share of a value that is taken in.
fn gates(row: u32, head: u32) -> vec2<f32> {
    let own = weights[QUADS + head];
    let logits = vec2(a[{{ row_start(a, "row") }} + head] + own.y, b[{{ row_start(b, "row") }} + head]);
    let odds = decays(-abs(logits.yyyy)).x;
    return vec2(decays(vec4(own.x * softplus(logits.x))).x, select(1.0, odds, logits.y < 0.0) / (1.0 + odds));
}
{% endif %}

{% if "z" in bindings %}
{{ bind_quads("z", z, heads * size) }}
{{ bind("out", "vec4<f32>") }}
var<workgroup> squares: array<f32, 8u * QUADS>;

// What multiplies a quad of a head once it is normalised.
fn gate_of(row: u32, head: u32, quad: u32) -> vec4<f32> {
    return weights[quad] * activate(load_z(row, head * SIZE + 4u * quad));
}

// Every thread must call it. A band of QUADS threads has one head, whose result is stored if it is `wanted`.
fn put_normalised(thread: u32, row: u32, head: u32, read: vec4<f32>, gate: vec4<f32>, wanted: bool) {
    squares[thread] = dot(read, read);
    workgroupBarrier();
    if wanted {
        var sum = 0.0;
        for (var i = 0u; i < {{ bound(size // 4) }}; i++) {
            sum += squares[thread / QUADS * QUADS + i];
        }
        let at = {{ row_start(out, "row") }} / 4u + head * QUADS + thread % QUADS;
        out[at] = read * inverseSqrt(sum / f32(SIZE) + {{ eps }}) * gate;
    }
}
{% endif %}
