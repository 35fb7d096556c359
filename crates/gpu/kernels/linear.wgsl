{#- What the three matrix products share: their weights and what becomes of a finished sum.

A product has one to three parts, which read the same input and write neighbouring columns. Each
workgroup belongs to one. A gated part has a second matrix, `upN`, and writes activation(gate) * up. #}
const UNITS = {{ units }}u;

{% for part in parts %}
{{ weight("weight" ~ loop.index0, part.weight) }}
{% if gated %}
{{ weight("up" ~ loop.index0, part.weight, like="weight" ~ loop.index0) }}
{% endif %}
{% endfor %}
{% if "bias" in bindings %}
{{ bind("bias", "f32") }}
{% endif %}
{% if residual %}
{{ bind("residual", "f32") }}
{% endif %}
{{ bind("out", "f32") }}

// `up` is ignored unless the product is gated.
fn finish(row: u32, column: u32, sum: f32, up: f32) {
    var value = sum{{ " + bias[column]" if "bias" in bindings else "" }};
{% if gated %}
    value = {{ gated }}(value) * (up{{ " + bias[" ~ out.stride ~ "u + column]" if "bias" in bindings else "" }});
{% endif %}
{% if residual %}
    value += residual[{{ row_start(residual, "row") }} + column];
{% endif %}
    out[{{ row_start(out, "row") }} + column] = value;
}

{#- Calls `partN(ARGUMENTS, first)` for the part of workgroup `group`; `first` is its first matrix row. #}
{% macro run_part(group, arguments) %}
{% for part in parts %}
    {{ "} else " if not loop.first else "" }}if {{ group }} < {{ part.end_group }}u {
        part{{ loop.index0 }}({{ arguments }}, ({{ group }} - {{ part.first_group }}u) * {{ group_columns }}u);
{% endfor %}
    }
{% endmacro %}
