{#- What the three matrix products share: their weights and what becomes of a finished sum.

A product has one to three parts, which read the same input and write neighbouring columns. Each
workgroup belongs to one. The parts of a kind have one weight type and share their code. A gated product is
one part with two matrices, the gate's and then `up`, and writes activation(gate) * up. A `gating` one
has its `up` in the place of a residual. A product over arrays has one part, and an epilogue for all that. #}
const UNITS = {{ units }}u;

// What a workgroup computes.
struct Part {
    // Among the matrices of its kind.
    matrix: u32,
    rows: u32,
    first_column: u32,
    // The workgroup's first matrix row.
    first: u32,
}

{% for kind in kinds %}
{% set name = "kind" ~ loop.index0 %}
{{ decoder(name, kind.weight) }}
{% for one, layout in kind.matrices %}
{{ matrix(one, layout, name) }}
{% endfor %}
fn fetch_{{ name }}(matrix: u32, row: u32, unit: u32) -> Raw_{{ name }} {
{% if experts and experts.form == "joined" %}
    expert = expert_of(first_pair + unit / (UNITS / CHOICES));
    return fetch_{{ kind.matrices[0][0] }}(row, unit % (UNITS / CHOICES));
{% else %}
{% for one, _ in kind.matrices[:-1] %}
    if matrix == {{ loop.index0 }}u {
        return fetch_{{ one }}(row, unit);
    }
{% endfor %}
    return fetch_{{ kind.matrices[-1][0] }}(row, unit);
{% endif %}
}
{% endfor %}
{% if bias %}
{{ tensor(bias) }}
{% elif "bias" in bindings %}
{{ bind("bias", "f32") }}
fn one_bias(column: u32) -> f32 {
{% if experts and experts.form == "joined" %}
    var sum = 0.0;
    for (var pair = first_pair; pair < first_pair + CHOICES; pair++) {
        sum = fma(weight_of(pair), bias[expert_of(pair) * {{ experts.rows }}u + column], sum);
    }
    return sum;
{% else %}
    return bias[{{ "expert * " ~ experts.rows ~ "u + " if experts else "" }}column];
{% endif %}
}
{% endif %}
{% if residual %}
{{ bind("residual", "f32") }}
{% endif %}
{{ tensor(out) if out.type else bind("out", "f32") }}
{% for operand in operands | default([]) %}
{{ tensor(operand) }}
{% endfor %}
{{ declare_epilogue() }}
{% if gated or gating or activated %}
{{ activation(gated or gating or activated, "f32") }}
fn gate(value: f32, up: f32) -> f32 {
{% if clamp %}
    return activate({{ clamp.alpha }} * min(value, {{ clamp.limit }})) / {{ clamp.alpha }} * (clamp(up, -{{ clamp.limit }}, {{ clamp.limit }}) + 1.0);
{% else %}
    return activate(value) * up;
{% endif %}
}
{% endif %}

// What is added to a result. It is apart from `finish`, so that it can be loaded early.
struct Addends {
    bias: f32,
    up_bias: f32,
    residual: f32,
{% if experts %}
    pair: u32,
{% endif %}
{% for name in epilogue_operands %}
    {{ name }}: f32,
{% endfor %}
}

fn addends(row: u32, column: u32) -> Addends {
    return Addends(
        {{ "one_bias(p.bias_offset + column)" if bias else "one_bias(column)" if "bias" in bindings else "0.0" }},
        {{ "one_bias(" ~ (experts.count * experts.rows if experts else kinds[0].weight.rows) ~ "u + column)" if gated and "bias" in bindings else "0.0" }},
        {{ "residual[" ~ row_start(residual, pair_of("row")) ~ " + column]" if residual else "0.0" }},
{% if experts %}
        {{ pair_of("row") }},
{% endif %}
{% for name in epilogue_operands %}
        one_{{ name }}(start_{{ name }}(vec3(0u, 0u, row)) + column * p.{{ name }}_step),
{% endfor %}
    );
}

// The second of `sums` is that of `up`, in a gated product.
fn finish(row: u32, column: u32, sums: vec2<f32>, scale: f32, extra: Addends) {
    var value = fma(sums.x, scale, extra.bias);
{% if gated %}
    value = gate(value, fma(sums.y, scale, extra.up_bias));
{% elif gating %}
    value = gate(value, extra.residual);
{% elif activated %}
    value = activate(value);
{% elif residual %}
    value += extra.residual;
{% elif epilogue %}
    value = epilogue(vec4(value){% for name in epilogue_operands %}, vec4(extra.{{ name }}){% endfor %}).x;
{% endif %}
{% if experts and experts.form == "pairs" and (gated or gating or activated) %}
    value *= weight_of(row);
{% endif %}
{% if out.type %}
    put_out(start_out(vec3(0u, 0u, row)) + column, value);
{% else %}
    out[{{ row_start(out, "extra.pair" if experts else "row") }} + column] = value;
{% endif %}
}

{#- Calls `kindN(ARGUMENTS, part)` for the part that workgroup `group` belongs to. #}
{% macro run_part(group, arguments) %}
{% for kind in kinds %}
    {{ "} else " if not loop.first else "" }}if {{ group }} < {{ kind.parts[-1].end_group }}u {
        var part: Part;
{% for part in kind.parts %}
        {% if not loop.first %}if {{ group }} >= {{ part.first_group }}u {% endif %}{
            part = Part({{ loop.index0 }}u, {{ part.rows }}u, {{ part.first_column }}u, ({{ group }} - {{ part.first_group }}u) * {{ group_columns }}u);
        }
{% endfor %}
        kind{{ loop.index0 }}({{ arguments }}, part);
{% endfor %}
    }
{% endmacro %}
