// What `attention_decode.wgsl` and `attention_merge.wgsl` share. In both, a thread weighs one octet of a slice
// of the vectors, and keeps a running softmax of its own. Scores are powers of two.
const SLICES = {{ slices }}u;

{{ bind("out", "vec4<f32>") }}
// A split's result for one head: its weighted values, then its top score and its sum of weights.
{{ bind("partials", "vec4<f32>") }}

struct Query {
    row: u32,
    // The keys that it sees.
    first: u32,
    last: u32,
    pages_at: u32,
    first_page: u32,
    pages: u32,
    // Workgroups that share out the pages. `lower/attention.rs` works out the most.
    splits: u32,
    first_partial: u32,
}

fn decode_query(index: u32) -> Query {
    let at = {{ "step_data[OUTPUT_DECODE_AT]" if over_outputs else "DECODE_QUERIES" }} + 5u * index;
    let first = earliest(step_data[at + 1u]);
    let last = latest(step_data[at + 2u], step_data[at + 1u]);
    let first_page = first / PAGE;
    let pages = last / PAGE + 1u - first_page;
    let allotted = vec2(step_data[at + 3u], step_data[at + 4u]) * {{ most_splits }}u / {{ whole_portion }}u;
    let splits = select(clamp(allotted.x, 1u, pages), 1u, pages <= {{ unsplit_pages }}u);
    return Query(step_data[at], first, last, step_data[at + 2u], first_page, pages, splits, allotted.y);
}

fn partial_at(query: Query, split: u32, head: u32) -> u32 {
    return ((query.first_partial + split) * HEADS + head) * (2u * VALUE_OCTETS + 1u);
}

struct Weighed {
    top: f32,
    sum: f32,
    low: vec4<f32>,
    high: vec4<f32>,
}

// Its top is above MASKED, so that a masked score weighs nothing even before there is another.
const NOTHING_WEIGHED = Weighed(0.5 * MASKED, 0.0, vec4(0.0), vec4(0.0));

// For arguments up to 0.
fn power_of_two(x: f32) -> f32 {
    return select(exp2(x), 0.0, x < -126.0);
}

fn raised(weighed: Weighed, score: f32) -> Weighed {
    let top = max(weighed.top, score);
    let fade = power_of_two(weighed.top - top);
    return Weighed(top, weighed.sum * fade, weighed.low * fade, weighed.high * fade);
}

// Adds an octet that stands for `count` vectors.
fn added(weighed: Weighed, score: f32, count: f32, octet: array<vec4<f32>, 2>) -> Weighed {
    let weight = power_of_two(score - weighed.top);
    return Weighed(weighed.top, fma(weight, count, weighed.sum), fma(vec4(weight), octet[0], weighed.low), fma(vec4(weight), octet[1], weighed.high));
}

var<workgroup> slice_values: array<vec4<f32>, SLICES * 2u * VALUE_OCTETS>;
var<workgroup> slice_softmax: array<vec2<f32>, SLICES>;

// Writes the result of all slices: to `out` if it is `whole`, and otherwise as that of a split.
fn merge_slices(thread: u32, mine: Weighed, query: Query, head: u32, whole: bool, split: u32) {
    if thread < SLICES * VALUE_OCTETS {
        slice_values[thread] = mine.low;
        slice_values[SLICES * VALUE_OCTETS + thread] = mine.high;
        if thread % VALUE_OCTETS == 0u {
            slice_softmax[thread / VALUE_OCTETS] = vec2(mine.top, mine.sum);
        }
    }
    workgroupBarrier();
    // Neighbouring threads share out the slices of a quad.
    let part = thread / {{ merge_lanes }}u;
    if thread < {{ merge_lanes }}u * 2u * VALUE_OCTETS {
        var top = MASKED;
        for (var turn = 0u; turn < {{ bound(slices // merge_lanes) }}; turn++) {
            top = max(top, slice_softmax[turn * {{ merge_lanes }}u + thread % {{ merge_lanes }}u].x);
        }
{% for other in range(1, merge_lanes // 2 + 1) %}
        top = max(top, subgroupShuffleXor(top, {{ other }}u));
{% endfor %}
        var sum = 0.0;
        var result = vec4(0.0);
        for (var turn = 0u; turn < {{ bound(slices // merge_lanes) }}; turn++) {
            let slice = turn * {{ merge_lanes }}u + thread % {{ merge_lanes }}u;
            let weight = power_of_two(slice_softmax[slice].x - top);
            sum = fma(weight, slice_softmax[slice].y, sum);
            result = fma(vec4(weight), slice_values[(part / VALUE_OCTETS * SLICES + slice) * VALUE_OCTETS + part % VALUE_OCTETS], result);
        }
{% for other in range(1, merge_lanes // 2 + 1) %}
        sum += subgroupShuffleXor(sum, {{ other }}u);
        result += subgroupShuffleXor(result, {{ other }}u);
{% endfor %}
        let quad = part % VALUE_OCTETS * 2u + part / VALUE_OCTETS;
        if thread != part * {{ merge_lanes }}u {
            return;
        }
        if whole {
            out[({{ row_start(out, "query.row") }} + head * VALUE_SIZE) / 4u + quad] = result * (1.0 / with_sink(sum, top, head, LOG2_E));
{% if bindings.partials.written %}
        } else {
            partials[partial_at(query, split, head) + quad] = result;
            if thread == 0u {
                partials[partial_at(query, split, head) + 2u * VALUE_OCTETS] = vec4(top, sum, 0.0, 0.0);
            }
{% endif %}
        }
    }
}
