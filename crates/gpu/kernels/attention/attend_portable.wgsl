// Flash attention over arrays, in f32. A workgroup takes TILE queries of one head and up to `64 * spans`
// elements of their results, and meets the keys 64 at a time. A thread has four queries, whose values
// share a vector, and four keys of each tile.
// Eight quads of a head and one of padding.
const PITCH = 9u;
const KEYS = 64u;
const DOWN = TILE / 4u;
const WEIGHT_PITCH = DOWN + 1u;
const VALUE_QUADS = {{ 16 * spans }}u;
const VALUES_AT = KEYS * WEIGHT_PITCH;

// A slice of the queries and then of the keys; later, each key's weights and then the values of DOWN keys.
var<workgroup> staged: array<vec4<f32>, max((TILE + KEYS) * PITCH, VALUES_AT + DOWN * VALUE_QUADS)>;
var<workgroup> partial: array<vec4<f32>, 4u * TILE>;

@compute @workgroup_size(4u * TILE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = task_of({{ numbered("group.x") }}, (value_size() + 4u * VALUE_QUADS - 1u) / (4u * VALUE_QUADS));
    let first_column = task.part * 4u * VALUE_QUADS;
    let down = thread / 16u;
    let across = thread % 16u;
    let queries = min(four_from(task.first_query + 4u * down), vec4(p.queries - 1u));

    var top = vec4<f32>(MASKED);
    var sum = vec4(0.0);
{% for i in range(4) %}
{% for c in range(spans) %}
    var result{{ i }}_{{ c }} = vec4(0.0);
{% endfor %}
{% endfor %}
    for (var first_key = 0u; first_key < task.end; first_key += KEYS) {
        var scores = array<vec4<f32>, 4>();
        for (var first = 0u; first < key_size(); first += 32u) {
            let column = first + thread % 8u * 4u;
            for (var row = thread / 8u; row < {{ bound(64) }}; row += TILE / 2u) {
                if row < TILE {
                    let query = read_q(start_q(vec3(task.head, min(task.first_query + row, p.queries - 1u))), column, key_size());
                    staged[row * PITCH + thread % 8u] = within(query, column, key_size(), 0.0);
                }
                let key = read_k(start_k(vec3(task.kv_head, min(first_key + row, p.keys - 1u))), column, key_size());
                staged[(TILE + row) * PITCH + thread % 8u] = within(key, column, key_size(), 0.0);
            }
            workgroupBarrier();
            for (var quad = 0u; quad < {{ bound(8) }}; quad++) {
{% for i in range(4) %}
                let query{{ i }} = staged[(4u * down + {{ i }}u) * PITCH + quad];
{% endfor %}
                for (var j = 0u; j < {{ bound(4) }}; j++) {
                    let key = staged[(TILE + across + 16u * j) * PITCH + quad];
                    scores[j] = vec4({% for i in range(4) %}add_products(scores[j][{{ i }}], query{{ i }}, key), {% endfor %});
                }
            }
            workgroupBarrier();
        }

        var new_top = top;
        for (var j = 0u; j < {{ bound(4) }}; j++) {
            let key = first_key + across + 16u * j;
            let seen = vec4({% for i in range(4) %}sees(task, queries[{{ i }}], key), {% endfor %});
            scores[j] = select(vec4(MASKED), scores[j] * p.scale, seen);
            new_top = max(new_top, scores[j]);
        }
        partial[thread] = new_top;
        workgroupBarrier();
        for (var other = 0u; other < {{ bound(16) }}; other++) {
            new_top = max(new_top, partial[16u * down + other]);
        }
        let fade = decays(top - new_top);
        top = new_top;
        sum *= fade;
        for (var j = 0u; j < {{ bound(4) }}; j++) {
            let weights = select(decays(scores[j] - top), vec4(0.0), scores[j] == vec4(MASKED));
            staged[(across + 16u * j) * WEIGHT_PITCH + down] = weights;
            sum += weights;
        }
{% for i in range(4) %}
{% for c in range(spans) %}
        result{{ i }}_{{ c }} *= fade[{{ i }}];
{% endfor %}
{% endfor %}

        for (var first = 0u; first < KEYS && first_key + first < task.end; first += DOWN) {
            let start = start_v(vec3(task.kv_head, min(first_key + first + down, p.keys - 1u)));
{% for c in range(spans) %}
            staged[VALUES_AT + down * VALUE_QUADS + across + {{ 16 * c }}u] = select(
                vec4(0.0),
                read_v(start, first_column + 4u * across + {{ 64 * c }}u, value_size()),
                first_key + first + down < task.end,
            );
{% endfor %}
            workgroupBarrier();
            for (var key = 0u; key < {{ bound(tile // 4) }}; key++) {
                let weights = staged[(first + key) * WEIGHT_PITCH + down];
{% for c in range(spans) %}
                let value{{ c }} = staged[VALUES_AT + key * VALUE_QUADS + across + {{ 16 * c }}u];
{% for i in range(4) %}
                result{{ i }}_{{ c }} = fma(vec4(weights[{{ i }}]), value{{ c }}, result{{ i }}_{{ c }});
{% endfor %}
{% endfor %}
            }
            workgroupBarrier();
        }
    }

    partial[thread] = sum;
    workgroupBarrier();
    sum = vec4(0.0);
    for (var other = 0u; other < {{ bound(16) }}; other++) {
        sum += partial[16u * down + other];
    }
    let factors = 1.0 / select(sum, vec4(1.0), sum == vec4(0.0));
    let results = array({% for i in range(4) %}{% for c in range(spans) %}result{{ i }}_{{ c }} * factors[{{ i }}], {% endfor %}{% endfor %});
    for (var e = 0u; e < {{ bound(4 * spans) }}; e++) {
        let query = task.first_query + 4u * down + e / {{ spans }}u;
        if query < p.queries {
            write_out(start_out(vec3(task.head, query)), first_column + 4u * across + e % {{ spans }}u * 64u, value_size(), results[e]);
        }
    }
}
