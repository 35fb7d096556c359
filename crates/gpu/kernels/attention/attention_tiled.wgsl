// Flash attention of up to `tile` consecutive tokens for one head, a page at a time. A thread scores four
// queries against four keys, then weighs a few quads of every value for the same four queries.
{% set value_quads = (cache.head_dim + 63) // 64 %}
{% set keys_at_once = 1 if compact else 8 if value_quads <= 2 else 4 if value_quads <= 4 else 2 %}
// Eight quads of a query or key, and one of padding.
const PITCH = 9u;
const KEYS_AT = {{ tile }}u * PITCH;
const WEIGHT_PITCH = {{ tile // 4 + 1 }}u;

{{ bind_quads("q", q, heads * cache.head_dim) }}
{{ bind("out", "vec4<f32>") }}

// Holds 32 elements of every query and key in turn, and then the page's softmax weights.
var<workgroup> staged: array<vec4<f32>, KEYS_AT + PAGE * PITCH>;
// One value from each thread for each of its four queries.
var<workgroup> across_keys: array<vec4<f32>, {{ 4 * tile }}>;

@compute @workgroup_size({{ 4 * tile }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = {{ numbered("group.x") }};
    let tile = query_tile(group.y, group.z, {{ tile }}u);
    if tile.count == 0u {
        return;
    }
    let first_row = tile.first_row;
    let first_position = tile.first_position;
    let count = tile.count;
    let last = latest(first_position + count - 1u);
    let across = thread % 16u;
    let down = thread / 16u;
    let positions = min(latest(first_position) + 4u * down + vec4(0u, 1u, 2u, 3u), vec4(last));
    let firsts = vec4(earliest(positions.x), earliest(positions.y), earliest(positions.z), earliest(positions.w));

    var peak = vec4(MASKED);
    var sum = vec4(0.0);
{% for v in range(value_quads) %}
    let quad{{ v }} = min(across + {{ 16 * v }}u, HEAD / 4u - 1u);
{% for i in range(4) %}
    var result{{ i }}_{{ v }} = vec4(0.0);
{% endfor %}
{% endfor %}

    for (var page = earliest(first_position) / PAGE; page <= last / PAGE; page++) {
        let slab = slab_at(tile.pages_at, page, head);
        // Slots past the last token may hold anything, so that token's is read in their place.
        let highest = min(last - page * PAGE, PAGE - 1u);
{% for j in range(4) %}
        var scores{{ j }} = vec4(0.0);
{% endfor %}
        for (var start = 0u; start < HEAD / 4u; start += 8u) {
            let quad = min(start + thread % 8u, HEAD / 4u - 1u);
            let scale = select(0.0, {{ scale }}, start + thread % 8u < HEAD / 4u);
{% for r in range(0, 64, tile // 2) %}
{% if r < tile %}
            let query{{ r }} = load_q(first_row + min(thread / 8u + {{ r }}u, count - 1u), head * HEAD + 4u * quad);
{% endif %}
            let key{{ r }} = fetch_keys(slab, min(thread / 8u + {{ r }}u, highest), quad);
{% endfor %}
            workgroupBarrier();
{% for r in range(0, 64, tile // 2) %}
{% if r < tile %}
            staged[(thread / 8u + {{ r }}u) * PITCH + thread % 8u] = query{{ r }} * scale;
{% endif %}
            staged[KEYS_AT + (thread / 8u + {{ r }}u) * PITCH + thread % 8u] = unpack_quad(key{{ r }}, quad);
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
        let position{{ j }} = vec4(page * PAGE + across + {{ 16 * j }}u);
        let seen{{ j }} = (position{{ j }} <= positions) & (position{{ j }} >= firsts);
        scores{{ j }} = select(vec4(MASKED), scores{{ j }}, seen{{ j }});
{% endfor %}
        across_keys[thread] = max(max(scores0, scores1), max(scores2, scores3));
        workgroupBarrier();
        let old_peak = peak;
        for (var i = 0u; i < {{ bound(16) }}; i++) {
            peak = max(peak, across_keys[16u * down + i]);
        }
        let fade = safe_exps(old_peak - peak);
        sum *= fade;
{% for j in range(4) %}
        let weights{{ j }} = select(vec4(0.0), safe_exps(scores{{ j }} - peak), seen{{ j }});
        sum += weights{{ j }};
        staged[(across + {{ 16 * j }}u) * WEIGHT_PITCH + down] = weights{{ j }};
{% endfor %}
{% for v in range(value_quads) %}
{% for i in range(4) %}
        result{{ i }}_{{ v }} *= fade[{{ i }}];
{% endfor %}
{% endfor %}
        workgroupBarrier();

        for (var key = 0u; key <= highest; key += {{ keys_at_once }}u) {
{% for k in range(keys_at_once) %}
{% for v in range(value_quads) %}
            let packed{{ k }}_{{ v }} = fetch_values(slab, min(key + {{ k }}u, highest), quad{{ v }});
{% endfor %}
{% endfor %}
{% for k in range(keys_at_once) %}
            let weight{{ k }} = staged[(key + {{ k }}u) * WEIGHT_PITCH + down];
{% for v in range(value_quads) %}
            let value{{ k }}_{{ v }} = unpack_quad(packed{{ k }}_{{ v }}, quad{{ v }});
{% for i in range(4) %}
            result{{ i }}_{{ v }} += weight{{ k }}[{{ i }}] * value{{ k }}_{{ v }};
{% endfor %}
{% endfor %}
{% endfor %}
        }
    }

    across_keys[thread] = sum;
    workgroupBarrier();
    sum = vec4(0.0);
    for (var i = 0u; i < {{ bound(16) }}; i++) {
        sum += across_keys[16u * down + i];
    }
{% for i in range(4) %}
{% for v in range(value_quads) %}
    if 4u * down + {{ i }}u < count && across + {{ 16 * v }}u < HEAD / 4u {
        let at = {{ row_start(out, "first_row + 4u * down + " ~ i ~ "u") }} + head * HEAD + 4u * quad{{ v }};
        out[at / 4u] = result{{ i }}_{{ v }} / sum[{{ i }}];
    }
{% endfor %}
{% endfor %}
}

fn safe_exps(x: vec4<f32>) -> vec4<f32> {
    return vec4(safe_exp(x.x), safe_exp(x.y), safe_exp(x.z), safe_exp(x.w));
}
