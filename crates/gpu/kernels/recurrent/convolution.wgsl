{#- A causal convolution, for its own kernel and for those that take it in. A slot has its latest inputs, by their
position modulo KERNEL_SIZE. Without `convolution`, the input is left as it is. #}
const CHANNEL_QUADS = {{ channels // 4 }}u;
{{ activation("silu", "vec4<f32>") }}

{% if "x" in bindings %}
{{ bind_quads("x", x, channels) }}
{% if convolution %}
const KERNEL_SIZE = {{ convolution.kernel_size }}u;
// The weights as `[KERNEL_SIZE, channels]`, and then the bias.
{{ bind("planes", "vec4<f32>") }}
{{ bind("history", "vec4<f32>") }}

fn history_at(segment: Segment, position: u32, quad: u32) -> u32 {
    return (segment.slot * KERNEL_SIZE + position % KERNEL_SIZE) * CHANNEL_QUADS + quad;
}

// The input from `back` tokens before the one at `position`, which is from an earlier step.
fn remembered(segment: Segment, position: u32, back: u32, quad: u32) -> vec4<f32> {
    return select(vec4(0.0), history[history_at(segment, position + KERNEL_SIZE - back, quad)], back <= position);
}

{% if bindings.history.written %}
fn remember(segment: Segment, index: u32, quad: u32) {
    history[history_at(segment, segment.position + index, quad)] = load_x(segment.first_row + index, 4u * quad);
}
{% endif %}
{% endif %}

// For the token at `index` of its segment.
fn convolved(segment: Segment, index: u32, quad: u32) -> vec4<f32> {
{% if convolution %}
    var sum = {{ "planes[KERNEL_SIZE * CHANNEL_QUADS + quad]" if convolution.bias else "vec4(0.0)" }};
{% for back in range(convolution.kernel_size) | reverse %}
    var input{{ back }}: vec4<f32>;
    if {{ back }}u <= index {
        input{{ back }} = load_x(segment.first_row + index - {{ back }}u, 4u * quad);
    } else {
        input{{ back }} = remembered(segment, segment.position + index, {{ back }}u, quad);
    }
    sum = fma(input{{ back }}, planes[{{ convolution.kernel_size - 1 - back }}u * CHANNEL_QUADS + quad], sum);
{% endfor %}
    return {{ "activate(sum)" if convolution.silu else "sum" }};
{% else %}
    return load_x(segment.first_row + index, 4u * quad);
{% endif %}
}
{% endif %}
