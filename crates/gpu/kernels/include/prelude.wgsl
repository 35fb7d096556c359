{#- Precedes every kernel. The files here are minijinja templates; `shader.rs` joins and renders them. #}
{% if needs_matrices or in_halves %}
enable f16;
{% endif %}
{% if short_loads %}
enable wgpu_int16;
{% endif %}
{% if needs_matrices %}
{#- Each workgroup variable of such a kernel must be a multiple of 16 bytes, to keep the others aligned. #}
enable wgpu_cooperative_matrix;
{% endif %}

{#- Declares the buffer that the dispatch binds under `name`. #}
{% macro bind(name, element) %}
@group(0) @binding({{ bindings[name].slot }})
var<storage, {{ "read_write" if bindings[name].written else "read" }}> {{ name }}: array<{{ element }}>;
{% endmacro %}

{% if params %}
struct Params {
{{ params }}}
var<immediate> p: Params;
{% endif %}

{#- A workgroup's number along the first axis, in a grid that may be started a slice at a time. #}
{% macro numbered(group) %}({{ group }}{{ " + p.first_group" if params else "" }}){% endmacro %}

{#- A loop's constant bound. For compact code it is hidden from the compiler, which then cannot unroll. #}
{% macro bound(count) %}({{ count }}u{{ " + hidden_zero()" if compact else "" }}){% endmacro %}

{#- Declares `zeros`, a matrix of `Sums`. Metal does not promise that an empty initialiser gives that, so there
they are loaded from `scratch`: f32 in workgroup memory, which is free again after the next barrier. #}
{% macro declare_zeros(scratch, thread) %}
{% if vector_tiles %}
    var zeros: Sums;
{% else %}
    if {{ thread }} < SIDE {
        for (var e = 0u; e < SIDE; e++) {
            {{ scratch }}[e * SIDE + {{ thread }}] = 0.0;
        }
    }
    workgroupBarrier();
    let zeros = coopLoadT<Sums>(&{{ scratch }}[0], SIDE);
{% endif %}
{% endmacro %}

// The step's buffer, as `step_data.rs` writes it.
{{ bind("step_data", "u32") }}
const TOKEN_COUNT = 1u;
const OUTPUT_COUNT = 2u;
const DECODING = 3u;
const TOKENS_AT = 4u;
const OUTPUTS_AT = 5u;
const TILES_AT = 6u;
const SAMPLING_AT = 7u;
const SEGMENTS_AT = 8u;
const COPIES_AT = 9u;
const OUTPUT_TOKENS_AT = 10u;
const OUTPUT_DECODE_AT = 11u;
const OUTPUT_TILES_AT = 12u;
const FIRST_HOST_ROW = 13u;
const SOURCE_SLOT = 14u;
const DECODE_QUERIES = 15u;
const SAMPLED_BIT = 0x80000000u;

// Where a row has its token, its position, its page, its segment's `pages_at`, its three places and the last
// position that it sees.
fn token_at(row: u32) -> u32 {
    return step_data[{{ "OUTPUT_TOKENS_AT" if over_outputs else "TOKENS_AT" }}] + 8u * row;
}

struct Segment {
    first_row: u32,
    position: u32,
    len: u32,
    slot: u32,
}

// It lies just before the numbers of its pages.
fn segment_at(pages_at: u32) -> Segment {
    return Segment(step_data[pages_at - 4u], step_data[pages_at - 3u], step_data[pages_at - 2u], step_data[pages_at - 1u]);
}

fn segment_of_token(row: u32) -> Segment {
    return segment_at(step_data[token_at(row) + 3u]);
}

// Zero, unknown to the compiler.
fn hidden_zero() -> u32 {
    return step_data[TOKENS_AT] / SAMPLED_BIT;
}

// Fast math reorders the terms of a sum differently in each kernel, but leaves fused steps alone. So a sum that must
// have the same bits in two kernels multiplies each term by this.
fn hidden_one() -> f32 {
    return {{ "f32(1u + hidden_zero())" if fast_math else "1.0" }};
}

const PAGE = {{ page_tokens }}u;
// Stands for minus infinity, which fast math does not honour.
const MASKED = -1e38;

fn safe_exp(x: f32) -> f32 {
    return select(0.0, exp(clamp(x, -80.0, 80.0)), x > -80.0);
}

// For arguments up to 0. Unlike `safe_exp`, it hands on a NaN.
fn decays(x: vec4<f32>) -> vec4<f32> {
    return select(exp(x), vec4(0.0), x < vec4(-88.0));
}

{#- Declares the activation `name`, for f32 or a vector of it. #}
{% macro activation(name, type, function="activate", slope="p.amount") %}
fn {{ function }}(x: {{ type }}) -> {{ type }} {
{% if name == "leaky_relu" %}
    return select(x, {{ slope }} * x, x < {{ type }}(0.0));
{% elif name == "relu_squared" %}
    return select(x * x, {{ type }}(0.0), x < {{ type }}(0.0));
{% elif name == "tanh" %}
    // The built-in is coarse near 0 on some GPUs, and overflows under fast math.
    let series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0 - 17.0 / 315.0 * x * x)));
    let fall = exp(-2.0 * select(abs(x), {{ type }}(20.0), abs(x) > {{ type }}(20.0)));
    return select(sign(x) * (1.0 - fall) / (1.0 + fall), series, abs(x) < {{ type }}(0.15));
{% elif name == "gelu" %}
    // Half of erfc(|x| / √2), by Abramowitz and Stegun's 7.1.26: within 1e-7.
    let size = min(abs(x), {{ type }}(13.0));
    let t = 1.0 / (1.0 + 0.2316419 * size);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * size * size);
    return select(x * select(1.0 - tail, tail, x < {{ type }}(0.0)), {{ type }}(0.0), x < {{ type }}(-13.0));
{% else %}
{% if name == "gelu_tanh" %}
    let near = clamp(x, {{ type }}(-20.0), {{ type }}(20.0));
    let logit = 1.5957691216 * (near + 0.044715 * near * near * near);
{% else %}
    let logit = x;
{% endif %}
    let odds = select(exp(-abs(logit)), {{ type }}(0.0), abs(logit) > {{ type }}(88.0));
    return {{ "" if name == "sigmoid" else "x * " }}select({{ type }}(1.0), odds, logit < {{ type }}(0.0)) / (1.0 + odds);
{% endif %}
}
{% endmacro %}

fn largest(v: vec4<f32>) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

fn total(v: vec4<f32>) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}

fn unpack_halves(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn pack_halves(values: vec4<f32>) -> vec2<u32> {
    return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}

{% if "sampled" in bindings %}
{{ bind("sampled", "u32") }}
// A token of the step: an id, or a row of what the last step sampled.
fn token_id(token: u32) -> u32 {
    if token >= SAMPLED_BIT {
        return sampled[token - SAMPLED_BIT];
    }
    return token;
}
{% endif %}

// `sum + dot(a, b)` as four fused steps rather than five.
fn add_products(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
