// What the kernels of the gated delta rule share. A slot has a row-major matrix for each head, whose rows belong
// to a key's elements, and its latest inputs by their position modulo KERNEL_SIZE.
const HEADS = {{ heads }}u;
const KEY_HEADS = {{ key_heads }}u;
const SIZE = {{ size }}u;
const QUADS = SIZE / 4u;
const KERNEL_SIZE = {{ kernel_size }}u;
const CHANNEL_QUADS = (2u * KEY_HEADS + HEADS) * QUADS;
// A `prepared` row is the convolved channels and then a quad for each head: its gates, and q · k.
const PREPARED_QUADS = CHANNEL_QUADS + HEADS;

{{ activation("silu", "vec4<f32>") }}

fn key_head_of(head: u32) -> u32 {
    return {{ "head % KEY_HEADS" if tiled else "head / (HEADS / KEY_HEADS)" }};
}

// The factors for a query and a key, from their sums of squares.
fn unit_factors(squares: vec2<f32>) -> vec2<f32> {
    return inverseSqrt((squares + {{ length_eps }}) * vec2(f32(SIZE), 1.0));
}

{% if "weights" in bindings %}
// The convolution's weights as `[KERNEL_SIZE, channels]`, the norm, and then each head's rate and bias.
{{ bind("weights", "vec4<f32>") }}
{{ bind_quads("qkv", qkv, (2 * key_heads + heads) * size) }}
{{ bind("history", "vec4<f32>") }}

fn history_at(segment: Segment, position: u32, quad: u32) -> u32 {
    return (segment.slot * KERNEL_SIZE + position % KERNEL_SIZE) * CHANNEL_QUADS + quad;
}

// The input from `back` tokens before the one at `position`, which is from an earlier step.
fn remembered(segment: Segment, position: u32, back: u32, quad: u32) -> vec4<f32> {
    return select(vec4(0.0), history[history_at(segment, position + KERNEL_SIZE - back, quad)], back <= position);
}

// For the token at `index` of its segment.
fn convolved(segment: Segment, index: u32, quad: u32) -> vec4<f32> {
    var sum = vec4(0.0);
{% for back in range(kernel_size) | reverse %}
    var input{{ back }}: vec4<f32>;
    if {{ back }}u <= index {
        input{{ back }} = load_qkv(segment.first_row + index - {{ back }}u, 4u * quad);
    } else {
        input{{ back }} = remembered(segment, segment.position + index, {{ back }}u, quad);
    }
    sum = fma(input{{ back }}, weights[{{ kernel_size - 1 - back }}u * CHANNEL_QUADS + quad], sum);
{% endfor %}
    return activate(sum);
}
{% endif %}

{% if "a" in bindings %}
{{ bind("a", "f32") }}
{{ bind("b", "f32") }}

// The decay, and the share of a value that is taken in.
fn gates(row: u32, head: u32) -> vec2<f32> {
    let own = weights[KERNEL_SIZE * CHANNEL_QUADS + QUADS + head];
    let logits = vec2(a[{{ row_start(a, "row") }} + head] + own.y, b[{{ row_start(b, "row") }} + head]);
    let odds = decays(-abs(logits.xyxy));
    // `log` is coarse near 1, and an error in a decay compounds.
    let series = odds.x * (1.0 - odds.x * (0.5 - odds.x * (1.0 / 3.0 - 0.25 * odds.x)));
    let softplus = max(logits.x, 0.0) + select(log(1.0 + odds.x), series, odds.x < 0.03);
    return vec2(decays(vec4(own.x * softplus)).x, select(1.0, odds.y, logits.y < 0.0) / (1.0 + odds.y));
}
{% endif %}

{% if "z" in bindings %}
{{ bind_quads("z", z, heads * size) }}
{{ bind("out", "vec4<f32>") }}
var<workgroup> squares: array<f32, 8u * QUADS>;

// What multiplies a quad of a head once it is normalised.
fn gate_of(row: u32, head: u32, quad: u32) -> vec4<f32> {
    return weights[KERNEL_SIZE * CHANNEL_QUADS + quad] * activate(load_z(row, head * SIZE + 4u * quad));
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
