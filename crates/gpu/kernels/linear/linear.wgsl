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
{% for one, _ in kind.matrices[:-1] %}
    if matrix == {{ loop.index0 }}u {
        return fetch_{{ one }}(row, unit);
    }
{% endfor %}
    return fetch_{{ kind.matrices[-1][0] }}(row, unit);
}
{% endfor %}
{% if stack %}
{{ bind("ids", "u32") }}
// Where the matrix of a vector starts. If another piece has it, that is past the end of this one.
fn stack_row(vector: u32) -> u32 {
    return (min(ids[p.ids_offset + vector], {{ stack.last }}u) - {{ stack.first }}u) * {{ stack.rows }}u;
}
{% endif %}
{% if bias %}
{{ tensor(bias) }}
{% elif "bias" in bindings %}
{{ bind("bias", "f32") }}
fn one_bias(column: u32) -> f32 {
    return bias[column];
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
{% endif %}

// What is added to a result. It is apart from `finish`, so that it can be loaded early.
struct Addends {
    bias: f32,
    up_bias: f32,
    residual: f32,
{% for name in epilogue_operands %}
    {{ name }}: f32,
{% endfor %}
}

fn addends(row: u32, column: u32) -> Addends {
    return Addends(
        {{ "one_bias(p.bias_offset + " ~ ("stack_row(row) + " if stack else "") ~ "column)" if bias else "one_bias(column)" if "bias" in bindings else "0.0" }},
        {{ "one_bias(" ~ kinds[0].weight.rows ~ "u + column)" if gated and "bias" in bindings else "0.0" }},
        {{ "residual[" ~ row_start(residual, "row") ~ " + column]" if residual else "0.0" }},
{% for name in epilogue_operands %}
        one_{{ name }}(start_{{ name }}(vec3(0u, 0u, row)) + column * p.{{ name }}_step),
{% endfor %}
    );
}

// The second of `sums` is that of `up`, in a gated product.
fn finish(row: u32, column: u32, sums: vec2<f32>, scale: f32, extra: Addends) {
    var value = fma(sums.x, scale, extra.bias);
{% if gated %}
    value = activate(value) * fma(sums.y, scale, extra.up_bias);
{% elif gating %}
    value = activate(value) * extra.residual;
{% elif activated %}
    value = activate(value);
{% elif residual %}
    value += extra.residual;
{% elif epilogue %}
    value = epilogue(vec4(value){% for name in epilogue_operands %}, vec4(extra.{{ name }}){% endfor %}).x;
{% endif %}
{% if out.type %}
    put_out(start_out({{ vector_at("row") }}) + column, value);
{% else %}
    out[{{ row_start(out, "row") }} + column] = value;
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
