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

{% if groups %}
const EACH = {{ count // groups[0] }}u;
var<workgroup> group_merits: array<u32, {{ groups[0] }}>;

// Gives the experts outside the best groups the least merit. Every thread must call it.
fn keep_best_groups(thread: u32) {
    for (var group = thread; group < {{ groups[0] }}u; group += THREADS) {
        var best = vec2(0u);
        for (var member = 0u; member < {{ bound(count // groups[0]) }}; member++) {
            let merit = merits[group * EACH + member];
            best = vec2(max(best.x, merit), max(best.y, min(best.x, merit)));
        }
        let numbers = bitcast<vec2<f32>>(best ^ select(vec2(0xffffffffu), vec2(0x80000000u), best >= vec2(0x80000000u)));
        group_merits[group] = {{ "best.x" if softmax else "ordered(numbers.x + numbers.y)" }};
    }
    workgroupBarrier();
    for (var expert = thread; expert < {{ count }}u; expert += THREADS) {
        var rank = 0u;
        for (var other = 0u; other < {{ bound(groups[0]) }}; other++) {
            rank += u32(group_merits[other] + u32(other < expert / EACH) > group_merits[expert / EACH]);
        }
        merits[expert] = select(0u, merits[expert], rank < {{ groups[1] }}u);
    }
    workgroupBarrier();
}
{% endif %}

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
{% if groups %}
    keep_best_groups(thread);
{% endif %}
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
