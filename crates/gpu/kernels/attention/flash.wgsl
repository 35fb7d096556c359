// Flash attention on cooperative matrices, for heads of up to SIZE. A subgroup keeps ROWS queries and their
// results in matrices, and meets the keys 32 at a time. Scores pass through workgroup memory, where LANES
// lanes share a query.
//
// Each vector that is not f16 is scaled into that range by its own power of two. A value's power goes into
// its weight, so it also counts towards the top score. That top is raised only once it has been passed by
// far, since the results must then pass through workgroup memory too. With `whole_queries`, a query is the sum
// of two f16 vectors, so that it loses nothing. In `small_groups`, keys and values take turns in one tile.
//
// Besides `pages.wgsl` or `tensors.wgsl`, a kernel adds `gather_NAME` and `stage_NAME` for q, k and v.
{% set subgroups = tile // rows %}
{% set lanes = width // rows %}
{% set share = 32 // lanes %}
{% set loaders = subgroups * width // 32 %}
{% set loads = size // 4 // loaders %}
{% set abreast = 1 if compact else 2 %}
{% set grain = 4 if vector_tiles else 1 %}
{% set value_tile = "key_tile" if small_groups else "value_tile" %}
const SIDE = {{ side }}u;
const SIZE = {{ size }}u;
const ROWS = {{ rows }}u;
const LANES = {{ lanes }}u;
const KEYS = 32u;
const LOADERS = {{ loaders }}u;
// The paddings keep the rows of a matrix in different banks.
const PITCH = SIZE + 8u;
const WEIGHT_PITCH = KEYS + 8u;
const SCORE_PITCH = KEYS + 4u;
// In powers of two: how far a score may pass the top, and what lifts small weights clear of f16's floor.
const SLACK = 7.0;
const LIFT = 256.0;

alias Left = coop_mat{{ side }}x{{ side }}<f16, A>;
alias Right = coop_mat{{ side }}x{{ side }}<f16, B>;
alias Sums = coop_mat{{ side }}x{{ side }}<f32, C>;
alias Loaded = array<vec4<f32>, {{ loads }}>;

struct Invocation {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

// The 11 bits of each that f16 holds.
fn leading_bits(values: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(values) & vec4(0xffffe000u));
}

{% for name, count in [("key_tile", "KEYS * PITCH"), ("value_tile", "KEYS * PITCH"), ("weights", tile ~ "u * WEIGHT_PITCH")] if name != "value_tile" or not small_groups %}
var<workgroup> {{ name }}: array<{{ "vec4<f16>" if vector_tiles else "f16" }}, {{ count }} / {{ grain }}u>;
fn put_{{ name }}(at: u32, packed: vec2<u32>) {
    let halves = bitcast<vec4<f16>>(packed);
{% if vector_tiles %}
    {{ name }}[at / 4u] = halves;
{% else %}
{% for i in range(4) %}
    {{ name }}[at + {{ i }}u] = halves[{{ i }}];
{% endfor %}
{% endif %}
}
{% endfor %}
// What each staged vector was divided by.
var<workgroup> keys_scale: array<f32, KEYS>;
var<workgroup> values_scale: array<f32, KEYS>;
var<workgroup> scores: array<f32, {{ tile }}u * SCORE_PITCH>;
var<workgroup> raised: array<u32, {{ [subgroups, 4] | max }}>;

// The one of 32 vectors that a thread helps to load. Neighbours lie apart, and so in different banks.
fn vector_of(thread: u32) -> u32 {
    let team = thread / {{ loaders }}u;
    return {{ "team % 4u * 2u + team / 4u % 2u + team / 8u * 8u" if loaders == 4 else "team % 2u * 4u + team / 2u % 4u + team / 8u * 8u" }};
}

{#- Declares `gather_NAME` and `stage_NAME` from `vector_NAME(task, index)` and `quad_NAME(vector, column)`. #}
{% macro stager(name) %}
{% set to = "value" if name == "v" else "key" %}
fn gather_{{ name }}(task: Task, first: u32, thread: u32) -> Loaded {
    let vector = vector_{{ name }}(task, first + vector_of(thread));
    var loaded: Loaded;
    for (var i = 0u; i < {{ bound(loads) }}; i++) {
        loaded[i] = quad_{{ name }}(vector, 4u * (thread % LOADERS + i * LOADERS));
    }
    return loaded;
}

fn stage_{{ name }}(loaded: Loaded, thread: u32{{ ", is_rest: bool" if name == "q" else "" }}) {
{% if name not in scaled %}
    let factor = 1.0;
{% else %}
    var peaks = vec4(0.0);
    for (var i = 0u; i < {{ bound(loads) }}; i++) {
        peaks = max(peaks, abs(loaded[i]));
    }
    var peak = largest(peaks);
    for (var distance = 1u; distance < {{ loaders }}u; distance *= 2u) {
        peak = max(peak, subgroupShuffleXor(peak, distance));
    }
    // The peak lands between 2^14 and 2^15. A sum of weights stays finite with scales of up to 2^100 either way.
    let exponent = clamp(bitcast<u32>(peak) >> 23u, 41u, 241u) - 14u;
    let factor = bitcast<f32>((254u - exponent) << 23u);
    if thread % {{ loaders }}u == 0u {
        {{ to }}s_scale[vector_of(thread)] = bitcast<f32>(exponent << 23u);
    }
{% endif %}
    for (var i = 0u; i < {{ bound(loads) }}; i++) {
        let column = 4u * (thread % {{ loaders }}u + i * {{ loaders }}u);
        let quad = {{ "select(vec4(0.0), loaded[i] * factor, column < key_size())" if name == "q" else "loaded[i] * factor" }};
{% if whole_queries %}
        put_key_tile(vector_of(thread) * PITCH + column, pack_halves(select(leading_bits(quad), quad - leading_bits(quad), is_rest)));
{% else %}
        put_{{ value_tile if name == "v" else "key_tile" }}(vector_of(thread) * PITCH + column, pack_halves(quad));
{% endif %}
    }
}
{% endmacro %}

{#- Stores or loads 32 columns of the subgroup's results, from matrix `first` on. #}
{% macro pass_results(first, store) %}
{% for i in range(rows // side) %}
{% for j in range(32 // side) %}
{% set place = "&scores[(my_row + " ~ i * side ~ "u) * SCORE_PITCH + " ~ j * side ~ "u], SCORE_PITCH" %}
{% if store %}
        coopStoreT(result{{ i }}_{{ first + j }}, {{ place }});
{% else %}
        result{{ i }}_{{ first + j }} = coopLoadT<Sums>({{ place }});
{% endif %}
{% endfor %}
{% endfor %}
        workgroupBarrier();
{% endmacro %}

fn four_scores(at: u32) -> vec4<f32> {
    return vec4(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]);
}

fn fade_share(mine: u32, fade: f32) {
    for (var e = 0u; e < {{ bound(share) }}; e++) {
        scores[mine + e] *= fade;
    }
    workgroupBarrier();
}

fn write_share(task: Task, query: u32, column: u32, mine: u32, factor: f32) {
    for (var e = 0u; e < {{ bound(share) }} && query < task.queries; e += 4u) {
        put_result(task, query, column + e, four_scores(mine + e) * factor);
    }
    workgroupBarrier();
}

{% set query_parts = range(2 if whole_queries else 1) %}
// `scale` makes scores powers of two.
fn attend_tile(me: Invocation, task: Task, scale: f32) {
    let start = task.start / KEYS * KEYS;
    let subgroup = me.subgroup;
    let lane = me.lane;
    let thread = subgroup * {{ width }}u + lane;
    let my_row = subgroup * ROWS;
    // This lane's query within the tile, and its share of 32 keys or columns.
    let row = my_row + lane % ROWS;
    let first_shared = lane / ROWS * {{ share }}u;
    let mine = row * SCORE_PITCH + first_shared;
    let query = min(task.first_query + row, task.queries - 1u);
{{ declare_zeros("scores", "thread") }}
{% for i in range(rows // side) %}
{% for j in range(size // side) %}
{% for part in query_parts %}
    var query{{ i }}_{{ j }}_{{ part }}: Left;
{% endfor %}
    var result{{ i }}_{{ j }} = zeros;
{% endfor %}
{% endfor %}

    var score_scale = scale;
    for (var first = 0u; first < {{ bound(tile) }}; first += KEYS) {
        let loaded = gather_q(task, task.first_query + first, thread);
{% for part in query_parts %}
        stage_q(loaded, thread, {{ "true" if part else "false" }});
        workgroupBarrier();
        // A subgroup agrees on this, but matrix loads are allowed only under an `if` that provably does.
        for (var wanted = my_row - first < KEYS; wanted; wanted = false) {
{% for i in range(rows // side) %}
{% for j in range(size // side) %}
            query{{ i }}_{{ j }}_{{ part }} = coopLoadT<Left>(&key_tile[((my_row - first + {{ i * side }}u) * PITCH + {{ j * side }}u) / {{ grain }}u], PITCH / {{ grain }}u);
{% endfor %}
{% endfor %}
{% if "q" in scaled and loop.first %}
            score_scale *= keys_scale[row - first];
{% endif %}
        }
        workgroupBarrier();
{% endfor %}
    }

    var top = MASKED;
    var sum = 0.0;
    var next = gather_k(task, start, thread);
    for (var first_key = start; first_key < task.end; first_key += KEYS) {
        stage_k(next, thread);
        next = gather_v(task, first_key, thread);
        workgroupBarrier();
        // Two columns of matrices at a time, so that a product need not wait for the one before.
        for (var key = 0u; key < {{ bound(32) }}; key += {{ abreast }}u * SIDE) {
{% for c in range(abreast) %}
{% for i in range(rows // side) %}
            var products{{ i }}_{{ c }} = zeros;
{% endfor %}
{% endfor %}
{% for j in range(size // side) %}
{% for c in range(abreast) %}
            let key{{ j }}_{{ c }} = coopLoad<Right>(&key_tile[((key + {{ c * side }}u) * PITCH + {{ j * side }}u) / {{ grain }}u], PITCH / {{ grain }}u);
{% endfor %}
{% for part in query_parts %}
{% for c in range(abreast) %}
{% for i in range(rows // side) %}
            products{{ i }}_{{ c }} = coopMultiplyAdd(query{{ i }}_{{ j }}_{{ part }}, key{{ j }}_{{ c }}, products{{ i }}_{{ c }});
{% endfor %}
{% endfor %}
{% endfor %}
{% endfor %}
{% for c in range(abreast) %}
{% for i in range(rows // side) %}
            coopStoreT(products{{ i }}_{{ c }}, &scores[(my_row + {{ i * side }}u) * SCORE_PITCH + key + {{ c * side }}u], SCORE_PITCH);
{% endfor %}
{% endfor %}
        }
{% if small_groups %}
        workgroupBarrier();
{% endif %}
        stage_v(next, thread);
        next = gather_k(task, first_key + KEYS, thread);
{% if not small_groups or "v" in scaled %}
        workgroupBarrier();
{% endif %}

        var found: array<f32, {{ share }}>;
        var highest = MASKED;
        for (var e = 0u; e < {{ bound(share) }}; e++) {
            let key = first_shared + e;
            let score = scores[mine + e]{{ "" if "k" not in scaled else " * keys_scale[key]" }} * score_scale;
            found[e] = select(MASKED, capped(score, LOG2_E), sees(task, query, first_key + key));
            highest = max(highest, found[e]{{ "" if "v" not in scaled else " + f32(bitcast<i32>(values_scale[key]) >> 23u) - 127.0" }});
        }
        for (var distance = ROWS; distance < ROWS * LANES; distance *= 2u) {
            highest = max(highest, subgroupShuffleXor(highest, distance));
        }
        let rises = highest > top + SLACK;
        // Until a query has seen a key, its results are zeros and need no fading.
        let fades = rises && top != MASKED;
        let fade = select(1.0, exp2(max(top - highest, -200.0)), fades);
        top = select(top, highest, rises);
        sum *= fade;
        let any_fades = subgroupAny(fades);
        if lane == 0u {
            raised[subgroup] = u32(any_fades);
        }
        for (var e = 0u; e < {{ bound(share) }}; e += 4u) {
            let four = vec4(found[e], found[e + 1u], found[e + 2u], found[e + 3u]);
            var exact = exp2(four - top);
{% if "sinks" in bindings %}
            // A sink's weight is not cut short, so these must not all err downwards: half of their last bit is added.
            exact += bitcast<vec4<f32>>(bitcast<vec4<u32>>(exact) & vec4(0x7f800000u)) * (1.0 / 2048.0);
{% endif %}
            // Rounded before it is summed, so that the weights add up to one.
            var weight = select(leading_bits(exact), vec4(0.0), four == vec4(MASKED));
            sum += total(weight);
{% if "v" in scaled %}
            weight *= vec4({% for i in range(4) %}values_scale[first_shared + e + {{ i }}u], {% endfor %});
{% endif %}
            put_weights(row * WEIGHT_PITCH + first_shared + e, pack_halves(weight * LIFT));
        }
        workgroupBarrier();

        for (var wanted = ({% for other in range(subgroups) %}raised[{{ other }}]{{ "" if loop.last else " | " }}{% endfor %}) != 0u; wanted; wanted = false) {
{% for first in range(0, size // side, 32 // side) %}
{{ pass_results(first, true) }}
        fade_share(mine, fade);
{{ pass_results(first, false) }}
{% endfor %}
        }
        for (var key = 0u; key < {{ bound(32) }}; key += SIDE) {
{% for i in range(rows // side) %}
            let weights{{ i }} = coopLoadT<Left>(&weights[((my_row + {{ i * side }}u) * WEIGHT_PITCH + key) / {{ grain }}u], WEIGHT_PITCH / {{ grain }}u);
{% endfor %}
{% for j in range(size // side) %}
            let value{{ j }} = coopLoadT<Right>(&{{ value_tile }}[(key * PITCH + {{ j * side }}u) / {{ grain }}u], PITCH / {{ grain }}u);
{% for i in range(rows // side) %}
            result{{ i }}_{{ j }} = coopMultiplyAdd(weights{{ i }}, value{{ j }}, result{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
        }
{% if small_groups %}
        workgroupBarrier();
{% endif %}
    }

    for (var distance = ROWS; distance < ROWS * LANES; distance *= 2u) {
        sum += subgroupShuffleXor(sum, distance);
    }
    sum = with_sink(sum, top, task.head, LOG2_E);
    let factor = select(1.0 / (sum * LIFT), 0.0, sum == 0.0);
{% for first in range(0, size // side, 32 // side) %}
    {
{{ pass_results(first, true) }}
        write_share(task, task.first_query + row, {{ first * side }}u + first_shared, mine, factor);
    }
{% endfor %}
}
