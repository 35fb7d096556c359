// Sampling in three passes. `scan` adjusts the logits and sums up each chunk of them. `gather` lists
// the tokens that could survive the filters. `pick` finds the filters' threshold in that short list
// and draws. A greedy step needs no list and skips `gather`.
const VOCABULARY = {{ vocabulary }}u;
const CHUNK = {{ chunk }}u;
const CHUNKS = {{ chunks }}u;
const NO_TOKEN = 0xffffffffu;
// The noise spans less than this, so a token further behind can never be drawn.
const HOPELESS = 20.0;

// As `step_data.rs` writes it.
struct Settings {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    seed: vec2<u32>,
    // Repeat, presence and frequency.
    penalties: vec3<f32>,
    // Each is a start and an end in the step's buffer.
    recent: vec2<u32>,
    bias: vec2<u32>,
    mask: vec2<u32>,
    // Where among the recent tokens the repeat penalty starts, and where the other two do.
    penalty_starts: vec2<u32>,
}

fn settings_of(row: u32) -> Settings {
    let at = step_data[SAMPLING_AT] + 17u * row;
    return Settings(
        number(at), step_data[at + 1u], number(at + 2u), number(at + 3u), two_words(at + 4u),
        vec3(number(at + 6u), number(at + 7u), number(at + 8u)),
        two_words(at + 9u), two_words(at + 11u), two_words(at + 13u), two_words(at + 15u),
    );
}

fn number(at: u32) -> f32 {
    return bitcast<f32>(step_data[at]);
}

fn two_words(at: u32) -> vec2<u32> {
    return vec2(step_data[at], step_data[at + 1u]);
}

// How likely a logit is at a temperature, relative to `peak`.
fn likelihood(logit: f32, peak: f32, temperature: f32) -> f32 {
    return select(0.0, safe_exp((logit - peak) / max(temperature, 1e-20)), logit > MASKED);
}

struct Best {
    value: f32,
    token: f32,
}

// The largest value, and the lowest token that has it. Token ids are exact in f32.
fn workgroup_best(me: Invocation, mine: Best) -> Best {
    let value = workgroup_max(me, mine.value);
    return Best(value, -workgroup_max(me, select(MASKED, -mine.token, mine.value == value)));
}

fn better(a: Best, b: Best) -> Best {
    if b.value > a.value || (b.value == a.value && b.token < a.token) {
        return b;
    }
    return a;
}

{{ bind("adjusted", "f32") }}
// For each chunk: its largest logit, that token, and its likelihoods' sum at temperature 1 and at the
// asked one. A chunk with a logit that is not finite has a negative token.
{{ bind("summaries", "vec4<f32>") }}
// A count, then that many tokens.
{{ bind("candidates", "atomic<u32>" if phase == "gather" else "u32") }}

{% if phase == "scan" %}
{{ bind("logits", "u32") }}
// How often each token is counted, with a bit for one that is repeated.
const REPEATED = 0x80000000u;
var<workgroup> repeats: array<atomic<u32>, CHUNK>;
var<workgroup> biases: array<f32, CHUNK>;

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = me.group.y;
    let first = me.group.x * CHUNK;
    let thread = thread_index(me);
    let settings = settings_of(row);
    for (var i = thread; i < CHUNK; i += THREADS) {
        atomicStore(&repeats[i], 0u);
        biases[i] = 0.0;
    }
    workgroupBarrier();
    for (var at = settings.recent.x + thread; at < settings.recent.y; at += THREADS) {
        let i = token_id(step_data[at]) - first;
        if i < CHUNK && at >= settings.penalty_starts.x {
            atomicOr(&repeats[i], REPEATED);
        }
        if i < CHUNK && at >= settings.penalty_starts.y {
            atomicAdd(&repeats[i], 1u);
        }
    }
    for (var at = settings.bias.x + 2u * thread; at < settings.bias.y; at += 2u * THREADS) {
        let i = step_data[at] - first;
        if i < CHUNK {
            biases[i] = number(at + 1u);
        }
    }
    workgroupBarrier();

    var best = Best(MASKED, 0.0);
    var mine: array<f32, CHUNK / THREADS>;
    for (var n = 0u; n < {{ bound(chunk // threads) }}; n++) {
        let i = n * THREADS + thread;
        let token = first + i;
        mine[n] = MASKED;
        if token < VOCABULARY {
            // Tested as bits, since fast math assumes that numbers are finite.
            let word = logits[{{ row_start(logits, "row") }} + token];
            if (word & 0x7f800000u) == 0x7f800000u {
                best = Best(-MASKED, -1.0);
                continue;
            }
            var logit = bitcast<f32>(word);
            let uses = atomicLoad(&repeats[i]);
            if uses >= REPEATED {
                logit = select(logit * settings.penalties.x, logit / settings.penalties.x, logit > 0.0);
            }
            let count = uses & ~REPEATED;
            if count > 0u {
                logit -= settings.penalties.y + settings.penalties.z * f32(count);
            }
            logit = max(logit + biases[i], MASKED);
            if settings.mask.y > 0u {
                let at = settings.mask.x + token / 32u;
                if at >= settings.mask.y || ((step_data[at] >> (token % 32u)) & 1u) == 0u {
                    logit = MASKED;
                }
            }
            mine[n] = logit;
            adjusted[row * VOCABULARY + token] = logit;
            best = better(best, Best(logit, f32(token)));
        }
    }
    best = workgroup_best(me, best);
    var sums = vec2(0.0);
    for (var n = 0u; n < {{ bound(chunk // threads) }}; n++) {
        sums += vec2(likelihood(mine[n], best.value, 1.0), likelihood(mine[n], best.value, settings.temperature));
    }
    sums = vec2(workgroup_sum(me, sums.x), workgroup_sum(me, sums.y));
    if thread == 0u {
        summaries[row * CHUNKS + me.group.x] = vec4(best.value, best.token, sums);
        if first == 0u {
            candidates[row * (VOCABULARY + 1u)] = 0u;
        }
    }
}
{% else %}
// The summary of a whole row.
fn summarize(me: Invocation, row: u32, temperature: f32) -> vec4<f32> {
    var best = Best(MASKED, 0.0);
    for (var chunk = thread_index(me); chunk < CHUNKS; chunk += THREADS) {
        best = better(best, Best(summaries[row * CHUNKS + chunk].x, summaries[row * CHUNKS + chunk].y));
    }
    best = workgroup_best(me, best);
    var sums = vec2(0.0);
    for (var chunk = thread_index(me); chunk < CHUNKS; chunk += THREADS) {
        let summary = summaries[row * CHUNKS + chunk];
        sums += summary.zw * vec2(likelihood(summary.x, best.value, 1.0), likelihood(summary.x, best.value, temperature));
    }
    return vec4(best.value, best.token, workgroup_sum(me, sums.x), workgroup_sum(me, sums.y));
}

fn has_top_k(settings: Settings) -> bool {
    return settings.top_k > 0u && settings.top_k < VOCABULARY;
}

// The lowest logit that min-p keeps and that the noise can lift to the top.
fn lowest_drawable(min_p: f32, temperature: f32, peak: f32) -> f32 {
    return peak + temperature * clamp(log(max(min_p, 1e-30)), -HOPELESS, 0.0);
}
{% endif %}

{% if phase == "gather" %}
@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = me.group.y;
    let settings = settings_of(row);
    let whole = summarize(me, row, settings.temperature);
    if settings.temperature == 0.0 || whole.y < 0.0 {
        return;
    }
    // The k-th largest of the chunks' peaks is no larger than the k-th largest logit.
    var lowest = MASKED;
    if has_top_k(settings) {
        for (var chunk = thread_index(me); chunk < CHUNKS; chunk += THREADS) {
            let peak = summaries[row * CHUNKS + chunk].x;
            var rank = 0u;
            for (var other = 0u; other < CHUNKS; other++) {
                rank += u32(summaries[row * CHUNKS + other].x >= peak);
            }
            lowest = max(lowest, select(MASKED, peak, rank >= settings.top_k));
        }
        lowest = workgroup_max(me, lowest);
    } else if settings.top_p < 1.0 {
        // Even a whole vocabulary of less likely tokens would fit in the tail that top-p drops.
        lowest = whole.x + settings.temperature * min(log((1.0 - settings.top_p) * whole.w / f32(VOCABULARY)) - 0.1, 0.0);
    }
    // After top-k, top-p needs the sum over all k tokens, even those that min-p will drop.
    let min_p = select(settings.min_p, 0.0, has_top_k(settings) && settings.top_p < 1.0);
    lowest = max(lowest, lowest_drawable(min_p, settings.temperature, whole.x));
    let list = row * (VOCABULARY + 1u);
    let end = min((me.group.x + 1u) * CHUNK, VOCABULARY);
    for (var token = me.group.x * CHUNK + thread_index(me); token < end; token += THREADS) {
        let logit = adjusted[row * VOCABULARY + token];
        if logit >= lowest && logit > MASKED {
            let place = atomicAdd(&candidates[list], 1u);
            atomicStore(&candidates[list + 1u + place], token);
        }
    }
}
{% elif phase == "pick" %}
{{ bind("out", "vec2<u32>") }}
{{ bind("drawn", "u32") }}

// The candidates' logits, when there is a thread for each.
var<workgroup> few: array<f32, THREADS>;

// An integer that orders as the number does.
fn rank_of(logit: f32) -> u32 {
    let word = bitcast<u32>(logit);
    return select(word | 0x80000000u, ~word, word > 0x80000000u);
}

// What a candidate adds to a measure: 1, or with a temperature its likelihood.
fn share(logit: f32, peak: f32, temperature: f32) -> f32 {
    return select(1.0, likelihood(logit, peak, temperature), temperature > 0.0);
}

// The sum of the shares of the candidates of at least `rank`.
fn measure(me: Invocation, row: u32, rank: u32, peak: f32, temperature: f32) -> f32 {
    let list = row * (VOCABULARY + 1u);
    var sum = 0.0;
    for (var i = thread_index(me); i < candidates[list]; i += THREADS) {
        let logit = adjusted[row * VOCABULARY + candidates[list + 1u + i]];
        if rank_of(logit) >= rank {
            sum += share(logit, peak, temperature);
        }
    }
    return workgroup_sum(me, sum);
}

// The highest rank whose measure reaches `wanted`, or one below all if none does. A few candidates
// each work out their own measure; for many, the rank is found a bit at a time.
fn threshold(me: Invocation, row: u32, wanted: f32, peak: f32, temperature: f32) -> u32 {
    let count = candidates[row * (VOCABULARY + 1u)];
    if count <= THREADS {
        let mine = few[thread_index(me)];
        var sum = 0.0;
        for (var i = 0u; i < count; i++) {
            sum += select(0.0, share(few[i], peak, temperature), few[i] >= mine);
        }
        return rank_of(workgroup_max(me, select(MASKED, mine, sum >= wanted)));
    }
    var rank = 0u;
    for (var place = 0u; place < {{ bound(32) }}; place++) {
        let bit = 0x80000000u >> place;
        rank |= select(0u, bit, measure(me, row, rank | bit, peak, temperature) >= wanted);
    }
    return min(rank, rank_of(peak));
}

// `Sampling::noise`.
fn noise(seed: vec2<u32>, token: u32) -> f32 {
    let word = scramble(scramble(token ^ scramble(seed.x)) + seed.y);
    let chance = (f32(word >> 9u) + 0.5) / 8388608.0;
    // A GPU's logarithm has an absolute error near 1, where the winning draws are.
    let gap = 1.0 - chance;
    return -log(select(-log(chance), gap * (1.0 + gap * (0.5 + gap * (1.0 / 3.0 + gap * 0.25))), gap < 0.03));
}

fn scramble(word: u32) -> u32 {
    let a = (word ^ (word >> 16u)) * 0x85ebca6bu;
    let b = (a ^ (a >> 13u)) * 0xc2b2ae35u;
    return b ^ (b >> 16u);
}

fn draw(me: Invocation, row: u32, settings: Settings, whole: vec4<f32>) -> u32 {
    let list = row * (VOCABULARY + 1u);
    var mine = MASKED;
    if thread_index(me) < candidates[list] {
        mine = adjusted[row * VOCABULARY + candidates[list + 1u + thread_index(me)]];
    }
    few[thread_index(me)] = mine;
    workgroupBarrier();

    var lowest = 0u;
    var mass = whole.w;
    if has_top_k(settings) {
        lowest = threshold(me, row, f32(settings.top_k), whole.x, 0.0);
        mass = measure(me, row, lowest, whole.x, settings.temperature);
    }
    if settings.top_p < 1.0 {
        lowest = max(lowest, threshold(me, row, settings.top_p * mass, whole.x, settings.temperature));
    }
    lowest = max(lowest, rank_of(lowest_drawable(settings.min_p, settings.temperature, whole.x)));
    var best = Best(MASKED, whole.y);
    for (var i = thread_index(me); i < candidates[list]; i += THREADS) {
        let token = candidates[list + 1u + i];
        let logit = adjusted[row * VOCABULARY + token];
        if rank_of(logit) >= lowest {
            let score = (logit - whole.x) / max(settings.temperature, 1e-20) + noise(settings.seed, token);
            best = better(best, Best(score, f32(token)));
        }
    }
    return u32(workgroup_best(me, best).token);
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = me.group.y;
    let settings = settings_of(row);
    let whole = summarize(me, row, settings.temperature);
    let usable = whole.y >= 0.0 && whole.x > MASKED;
    var token = u32(max(whole.y, 0.0));
    if usable && settings.temperature > 0.0 {
        token = draw(me, row, settings, whole);
    }
    if thread_index(me) == 0u {
        let logprob = adjusted[row * VOCABULARY + token] - whole.x - log(whole.z);
        out[row] = select(vec2(NO_TOKEN, 0u), vec2(token, bitcast<u32>(logprob)), usable);
        drawn[row] = select(0u, token, usable);
    }
}
{% endif %}
