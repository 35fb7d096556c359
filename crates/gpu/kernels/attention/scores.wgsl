{#- The settings of attention that change a softmax; `Scores` in `lower/attention.rs` has them. A kernel's scores are
`unit` times the op's: 1, or LOG2_E where they are powers of two. #}
const LOG2_E = 1.442695041;
{% if logit_cap %}
{{ activation("tanh", "f32") }}
{% endif %}

fn capped(score: f32, unit: f32) -> f32 {
{% if logit_cap %}
    let cap = {{ logit_cap }} * unit;
    return cap * activate(score / cap);
{% else %}
    return score;
{% endif %}
}

{% if "sinks" in bindings %}
{{ bind("sinks", "f32") }}
{% endif %}
// A softmax's divisor, from the sum of its keys' weights, which are relative to `top`.
fn with_sink(sum: f32, top: f32, head: u32, unit: f32) -> f32 {
    return sum{{ " + exp(clamp(sinks[head] - top / unit, -87.0, 76.0))" if "sinks" in bindings else "" }};
}
