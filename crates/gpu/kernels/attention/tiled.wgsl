// Flash attention in f32, of up to TILE queries of one head and `64 * spans` elements of their results, a page of keys
// at a time. A thread scores four queries, whose values share a vector, against four keys. Then it weighs a quad of
// each span of every value for the same four queries.
//
// Besides `pages.wgsl` or `tensors.wgsl`, a kernel adds `page_of`, `fetch_key`, `unpack_key`, and `falls`, which is
// `exp` for arguments up to 0.
const TILE = {{ tile }}u;
const DOWN = TILE / 4u;
// Eight quads of a query or key, and one of padding.
const PITCH = 9u;
const KEYS_AT = TILE * PITCH;
const WEIGHT_PITCH = DOWN + 1u;
const VALUE_QUADS = {{ 16 * spans }}u;
const VALUES_AT = PAGE * WEIGHT_PITCH;

// Holds 32 elements of every query and key in turn. Then it holds the page's softmax weights, and DOWN values of a
// tensor, which may be strided or wide. A cache's are compact, and each thread reads its own.
var<workgroup> staged: array<vec4<f32>, max(KEYS_AT + PAGE * PITCH, {{ "0u" if cache else "VALUES_AT + DOWN * VALUE_QUADS" }})>;
// One value from each thread for each of its four queries.
var<workgroup> across_keys: array<vec4<f32>, 4u * TILE>;

// The spans start at `first_quad` of a value.
fn attend_tile(thread: u32, task: Task, first_quad: u32, score_scale: f32) {
    let across = thread % 16u;
    let down = thread / 16u;
    let queries = min(four_from(task.first_query + 4u * down), vec4(task.queries - 1u));
    let key_quads = (key_size() + 3u) / 4u;

    var peak = vec4<f32>(MASKED);
    var sum = vec4(0.0);
{% for v in range(spans) %}
{% if cache %}
    let quad{{ v }} = min(across + {{ 16 * v }}u, VALUE_SIZE / 4u - 1u);
{% endif %}
{% for i in range(4) %}
    var result{{ i }}_{{ v }} = vec4(0.0);
{% endfor %}
{% endfor %}

    for (var page = task.start / PAGE; page * PAGE < task.end; page++) {
        let slab = page_of(task, page);
        // Slots past the last key may hold anything, so that key's is read in their place.
        let highest = min(task.end - 1u - page * PAGE, PAGE - 1u);
{% for j in range(4) %}
        var scores{{ j }} = vec4(0.0);
{% endfor %}
        for (var start = 0u; start < key_quads; start += 8u) {
            let quad = min(start + thread % 8u, key_quads - 1u);
            let scale = select(0.0, score_scale, start + thread % 8u < key_quads);
{% for r in range(0, 64, tile // 2) %}
{% if r < tile %}
            let query{{ r }} = quad_q(vector_q(task, task.first_query + thread / 8u + {{ r }}u), 4u * quad);
{% endif %}
            let key{{ r }} = fetch_key(task, slab, min(thread / 8u + {{ r }}u, highest), quad);
{% endfor %}
            workgroupBarrier();
{% for r in range(0, 64, tile // 2) %}
{% if r < tile %}
            staged[(thread / 8u + {{ r }}u) * PITCH + thread % 8u] = query{{ r }} * scale;
{% endif %}
            staged[KEYS_AT + (thread / 8u + {{ r }}u) * PITCH + thread % 8u] = unpack_key(key{{ r }}, quad);
{% endfor %}
            workgroupBarrier();
            for (var k = 0u; k < {{ bound(8) }}; k++) {
{% for i in range(4) %}
                let q{{ i }} = staged[(4u * down + {{ i }}u) * PITCH + k];
{% endfor %}
{% for j in range(4) %}
                let k{{ j }} = staged[KEYS_AT + (across + {{ 16 * j }}u) * PITCH + k];
                scores{{ j }} = vec4({% for i in range(4) %}add_products(scores{{ j }}[{{ i }}], q{{ i }}, k{{ j }}), {% endfor %});
{% endfor %}
            }
        }

{% for j in range(4) %}
        let seen{{ j }} = vec4({% for i in range(4) %}sees(task, queries[{{ i }}], page * PAGE + across + {{ 16 * j }}u), {% endfor %});
{% if logit_cap %}
        scores{{ j }} = vec4({% for i in range(4) %}capped(scores{{ j }}[{{ i }}], 1.0), {% endfor %});
{% endif %}
        scores{{ j }} = select(vec4(MASKED), scores{{ j }}, seen{{ j }});
{% endfor %}
        across_keys[thread] = max(max(scores0, scores1), max(scores2, scores3));
        workgroupBarrier();
        let old_peak = peak;
        for (var i = 0u; i < {{ bound(16) }}; i++) {
            peak = max(peak, across_keys[16u * down + i]);
        }
        let fade = falls(old_peak - peak);
        sum *= fade;
{% for j in range(4) %}
        let weights{{ j }} = select(vec4(0.0), falls(scores{{ j }} - peak), seen{{ j }});
        sum += weights{{ j }};
        staged[(across + {{ 16 * j }}u) * WEIGHT_PITCH + down] = weights{{ j }};
{% endfor %}
{% for v in range(spans) %}
{% for i in range(4) %}
        result{{ i }}_{{ v }} *= fade[{{ i }}];
{% endfor %}
{% endfor %}

{% if cache %}
{% set keys_at_once = 1 if compact else 8 if spans <= 2 else 4 if spans <= 4 else 2 %}
        workgroupBarrier();
        for (var key = 0u; key <= highest; key += {{ keys_at_once }}u) {
{% for k in range(keys_at_once) %}
{% for v in range(spans) %}
            let packed{{ k }}_{{ v }} = fetch_values(slab, min(key + {{ k }}u, highest), quad{{ v }});
{% endfor %}
{% endfor %}
{% for k in range(keys_at_once) %}
            let weight{{ k }} = staged[(key + {{ k }}u) * WEIGHT_PITCH + down];
{% for v in range(spans) %}
            let value{{ k }}_{{ v }} = unpack_quad(packed{{ k }}_{{ v }}, quad{{ v }});
{% for i in range(4) %}
            result{{ i }}_{{ v }} += weight{{ k }}[{{ i }}] * value{{ k }}_{{ v }};
{% endfor %}
{% endfor %}
{% endfor %}
        }
{% else %}
        for (var first = 0u; first <= highest; first += DOWN) {
            let vector = vector_v(task, page * PAGE + first + down);
{% for v in range(spans) %}
            let loaded{{ v }} = quad_v(vector, 4u * (first_quad + across + {{ 16 * v }}u));
            staged[VALUES_AT + down * VALUE_QUADS + across + {{ 16 * v }}u] = select(vec4(0.0), loaded{{ v }}, first + down <= highest);
{% endfor %}
            workgroupBarrier();
            for (var key = 0u; key < {{ bound(tile // 4) }}; key++) {
                let weights = staged[(first + key) * WEIGHT_PITCH + down];
{% for v in range(spans) %}
                let value{{ v }} = staged[VALUES_AT + key * VALUE_QUADS + across + {{ 16 * v }}u];
{% for i in range(4) %}
                result{{ i }}_{{ v }} = fma(vec4(weights[{{ i }}]), value{{ v }}, result{{ i }}_{{ v }});
{% endfor %}
{% endfor %}
            }
            workgroupBarrier();
        }
{% endif %}
    }

    across_keys[thread] = sum;
    workgroupBarrier();
    sum = vec4(0.0);
    for (var i = 0u; i < {{ bound(16) }}; i++) {
        sum += across_keys[16u * down + i];
    }
{% for i in range(4) %}
    if task.first_query + 4u * down + {{ i }}u < task.queries {
        let divisor = with_sink(sum[{{ i }}], peak[{{ i }}], task.head, 1.0);
{% for v in range(spans) %}
        put_result(task, queries[{{ i }}], 4u * (first_quad + across + {{ 16 * v }}u), result{{ i }}_{{ v }} / select(divisor, 1.0, divisor == 0.0));
{% endfor %}
    }
{% endfor %}
}
