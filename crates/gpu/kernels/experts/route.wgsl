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
// The expert, its logit and its scale.
var<workgroup> chosen: array<vec3<f32>, CHOICES>;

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

fn rank_of(expert: u32) -> u32 {
    let mine = merits[expert];
    var rank = 0u;
    // Eight at a time, so that their loads overlap. Unrolled, the code would take longer to fetch than to run.
    for (var first = 0u; first < {{ padded }}u + hidden_zero(); first += 8u) {
{% for i in range(8) %}
        rank += u32(merits[first + {{ i }}u] + u32(first + {{ i }}u < expert) > mine);
{% endfor %}
    }
    return rank;
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = {{ numbered("me.group.x") }};
    let start = {{ row_start(logits, "row") }};
    let thread = thread_index(me);
    // All loads come first, since each has a long wait.
{% set turns = (count + threads - 1) // threads %}
{% for t in range(turns) %}
    let expert{{ t }} = min(thread + {{ t * threads }}u, {{ count - 1 }}u);
    let own{{ t }} = vec3(f32(expert{{ t }}), logits[start + expert{{ t }}], scales[expert{{ t }}]);
    let merit{{ t }} = ordered({{ "sigmoid(own" ~ t ~ ".y) + bias[expert" ~ t ~ "]" if "bias" in bindings else "own" ~ t ~ ".y" }});
    if thread + {{ t * threads }}u < {{ count }}u {
        merits[expert{{ t }}] = merit{{ t }};
    }
{% endfor %}
    if {{ count }}u + thread < {{ padded }}u {
        merits[{{ count }}u + thread] = 0u;
    }
    workgroupBarrier();
{% if groups %}
    keep_best_groups(thread);
{% endif %}
{% for t in range(turns) %}
    if thread + {{ t * threads }}u < {{ count }}u {
        let rank = rank_of(expert{{ t }});
        if rank < CHOICES {
            chosen[rank] = own{{ t }};
        }
    }
{% endfor %}
    workgroupBarrier();

    let top = chosen[0].y;
{% if renormalize %}
    var divisor = 0.0;
    for (var choice = 0u; choice < {{ bound(choices) }}; choice++) {
        divisor += score(chosen[choice].y, top);
    }
    divisor += {{ least_sum }};
{% elif softmax %}
    var sum = 0.0;
{% for t in range(turns) %}
    sum += select(0.0, score(own{{ t }}.y, top), thread + {{ t * threads }}u < {{ count }}u);
{% endfor %}
    let divisor = workgroup_sum(me, sum);
{% else %}
    let divisor = 1.0;
{% endif %}
    if thread < CHOICES {
        let mine = chosen[thread];
        out[row * CHOICES + thread] = vec2(mine.x, score(mine.y, top) / divisor * mine.z);
    }
}
