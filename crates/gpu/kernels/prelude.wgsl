{#- Precedes every kernel. The files here are minijinja templates; `shader.rs` joins and renders them. #}
{% if needs_matrices %}
enable f16;
enable wgpu_cooperative_matrix;
{% endif %}

{#- Declares the buffer that the dispatch binds under `name`. #}
{% macro bind(name, element) %}
@group(0) @binding({{ bindings[name].slot }})
var<storage, {{ "read_write" if bindings[name].written else "read" }}> {{ name }}: array<{{ element }}>;
{% endmacro %}

{#- Where a row of an activation starts, in elements. #}
{% macro row_start(operand, row) %}({{ operand.offset }}u + ({{ row }}) * {{ operand.stride }}u){% endmacro %}

{#- Declares an activation and `load_NAME(row, column)`: four columns from a multiple of 4, zero past the end. #}
{% macro bind_quads(name, operand, columns) %}
{% set aligned = operand.offset % 4 == 0 and operand.stride % 4 == 0 and columns % 4 == 0 %}
{{ bind(name, "vec4<f32>" if aligned else "f32") }}
fn load_{{ name }}(row: u32, column: u32) -> vec4<f32> {
    let start = {{ row_start(operand, "row") }};
{% if aligned and columns % 32 == 0 %}
    // No caller looks past the last unit of 32.
    return {{ name }}[(start + column) / 4u];
{% elif aligned %}
    return select(vec4(0.0), {{ name }}[(start + min(column, {{ columns - 4 }}u)) / 4u], column < {{ columns }}u);
{% else %}
    let columns = column + vec4(0u, 1u, 2u, 3u);
    let at = start + min(columns, vec4({{ columns - 1 }}u));
    let values = vec4({{ name }}[at.x], {{ name }}[at.y], {{ name }}[at.z], {{ name }}[at.w]);
    return select(vec4(0.0), values, columns < vec4({{ columns }}u));
{% endif %}
}
{% endmacro %}

{#- How many rows this step has of a tensor whose outer dimension is `rows`. #}
{% macro row_count(rows) %}
{%- if rows == "tokens" %}step_data[TOKEN_COUNT]{% elif rows == "outputs" %}step_data[OUTPUT_COUNT]{% else %}{{ rows }}u{% endif -%}
{% endmacro %}

{#- A loop's constant bound. For compact code it is hidden from the compiler, which then cannot unroll. #}
{% macro bound(count) %}({{ count }}u{{ " + step_data[TOKENS_AT] / SAMPLED_BIT" if compact else "" }}){% endmacro %}

// The step's buffer, as `step_data.rs` writes it.
{{ bind("step_data", "u32") }}
const TOKEN_COUNT = 1u;
const OUTPUT_COUNT = 2u;
const SPLIT_COUNT = 3u;
const TOKENS_AT = 4u;
const OUTPUTS_AT = 5u;
const TILES_AT = 6u;
const SAMPLING_AT = 7u;
const LONE_QUERIES = 8u;
const SAMPLED_BIT = 0x80000000u;

const PAGE = {{ page_tokens }}u;
// Stands for minus infinity, which fast math does not honour.
const MASKED = -1e38;

fn safe_exp(x: f32) -> f32 {
    return select(0.0, exp(clamp(x, -80.0, 80.0)), x > -80.0);
}

fn silu(x: f32) -> f32 {
    return x / (1.0 + safe_exp(-x));
}

fn largest(v: vec4<f32>) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

fn total(v: vec4<f32>) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}

fn unpack_halves(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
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
