// Chooses a row's experts. Each thread ranks some of them by counting those that are better.
{{ bind("logits", "f32") }}
{{ bind("scales", "f32") }}
{% if "bias" in bindings %}
{{ bind("bias", "f32") }}
{% endif %}
{{ bind("out", "vec2<f32>") }}
{{ activation("sigmoid", "f32", "sigmoid") }}
const CHOICES = {{ choices }}u;

{% set padded = (count + 7) // 8 * 8 %}
var<workgroup> merits: array<u32, {{ padded }}>;
var<workgroup> chosen: array<u32, CHOICES>;

// In the order of the numbers, and in some order for NaNs too, so that no two experts get one rank.
fn ordered(merit: f32) -> u32 {
    let bits = bitcast<u32>(merit);
    return min(bits ^ select(0x80000000u, 0xffffffffu, bits >= 0x80000000u), 0xfffffffeu);
}

fn score(logit: f32, top: f32) -> f32 {
    return {{ "decays(vec4(logit - top)).x" if softmax else "sigmoid(logit)" }};
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = {{ numbered("me.group.x") }};
    let start = {{ row_start(logits, "row") }};
    let thread = thread_index(me);
    for (var expert = thread; expert < {{ count }}u; expert += THREADS) {
        merits[expert] = ordered({{ "sigmoid(logits[start + expert]) + bias[expert]" if "bias" in bindings else "logits[start + expert]" }});
    }
    if {{ count }}u + thread < {{ padded }}u {
        merits[{{ count }}u + thread] = 0u;
    }
    workgroupBarrier();
    for (var expert = thread; expert < {{ count }}u; expert += THREADS) {
        let mine = merits[expert];
        var rank = 0u;
        // Eight at a time, so that their loads overlap.
        for (var first = 0u; first < {{ bound(padded) }}; first += 8u) {
{% for i in range(8) %}
            rank += u32(merits[first + {{ i }}u] + u32(first + {{ i }}u < expert) > mine);
{% endfor %}
        }
        if rank < CHOICES {
            chosen[rank] = expert;
        }
    }
    workgroupBarrier();

    let expert = chosen[min(thread, CHOICES - 1u)];
    let top = logits[start + chosen[0]];
    let own = score(logits[start + expert], top);
    let scale = scales[expert];
{% if renormalize %}
    let divisor = workgroup_sum(me, select(0.0, own, thread < CHOICES)) + {{ least_sum }};
{% elif softmax %}
    var sum = 0.0;
    for (var other = thread; other < {{ count }}u; other += THREADS) {
        sum += score(logits[start + other], top);
    }
    let divisor = workgroup_sum(me, sum);
{% else %}
    let divisor = 1.0;
{% endif %}
    if thread < CHOICES {
        out[row * CHOICES + thread] = vec2(f32(expert), own / divisor * scale);
    }
}
