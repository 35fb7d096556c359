// Joins the splits of `attention_lone.wgsl` for one head of one token.
{{ bind("partials", "f32") }}
{{ bind("out", "f32") }}
var<workgroup> weights: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let head = me.group.x;
    let query = me.group.z;
    let splits = step_data[SPLIT_COUNT];
    let thread = thread_index(me);
    var softmax = vec2(MASKED, 0.0);
    if thread < splits {
        let at = partial_at(query, thread, head) + HEAD;
        softmax = vec2(partials[at], partials[at + 1u]);
    }
    let weight = safe_exp(softmax.x - workgroup_max(me, softmax.x));
    weights[thread] = weight;
    let sum = workgroup_sum(me, weight * softmax.y);
    let start = {{ row_start(out, "step_data[LONE_QUERIES + 3u * query]") }} + head * HEAD;
    let first = partial_at(query, 0u, head);
    for (var i = thread; i < HEAD; i += THREADS) {
        var result = 0.0;
        for (var split = 0u; split < splits; split++) {
            result += weights[split] * partials[first + split * HEADS * (HEAD + 2u) + i];
        }
        out[start + i] = result / sum;
    }
}
