// Attention in f32 for one query, as in decoding, and up to 128 elements of its result. In each round a
// thread scores one key, and then adds one quad of every eighth value.
const QUADS = 32u;
const TEAMS = THREADS / QUADS;
// Loops go in runs of a fixed length, whose loads can all be under way at once.
{% set run = 16 %}
const RUN = {{ run }}u;

var<workgroup> weights: array<f32, THREADS>;
var<workgroup> partial: array<vec4<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let task = task_of({{ numbered("me.group.x") }}, (value_size() + 4u * QUADS - 1u) / (4u * QUADS));
    let thread = thread_index(me);
    let query = vector_q(task, task.first_query);
    let column = 4u * (task.part * QUADS + thread % QUADS);
    var top = MASKED;
    var sum = 0.0;
    var result = vec4(0.0);
    for (var first = task.start; first < task.end; first += THREADS) {
        var score = MASKED;
        if sees(task, task.first_query, first + thread) {
            let key = vector_k(task, first + thread);
            var products = vec4(0.0);
            for (var run = 0u; run < key_size(); run += 4u * RUN) {
                for (var i = 0u; i < {{ bound(run) }}; i++) {
                    let at = run + 4u * i;
                    products += within(quad_q(query, at) * quad_k(key, at), at, key_size(), 0.0);
                }
            }
            score = capped(total(products) * p.scale, 1.0);
        }
        let new_top = max(top, workgroup_max(me, score));
        let decayed = decays(vec4(top, score, new_top, new_top) - new_top);
        let weight = select(decayed.y, 0.0, score == MASKED);
        top = new_top;
        sum = sum * decayed.x + weight;
        result *= decayed.x;
        weights[thread] = weight;
        workgroupBarrier();
        for (var run = 0u; run < min(THREADS, task.end - first); run += TEAMS * RUN) {
            for (var i = 0u; i < {{ bound(run) }}; i++) {
                let key = run + i * TEAMS + thread / QUADS;
                result += weights[key] * quad_v(vector_v(task, first + key), column);
            }
        }
    }
    partial[thread] = result;
    sum = with_sink(workgroup_sum(me, sum), top, task.head, 1.0);
    if thread < QUADS {
        for (var team = 1u; team < {{ bound(threads // 32) }}; team++) {
            result += partial[team * QUADS + thread];
        }
        put_result(task, task.first_query, column, result / select(sum, 1.0, sum == 0.0));
    }
}
