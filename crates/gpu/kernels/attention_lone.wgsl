// Attention of one token for `together` heads that share a KV head, a page at a time. With `split`,
// workgroups share out the pages and `attention_merge.wgsl` joins their results.
//
// Four threads score each key. Then each thread weighs eight elements of a slice of the page's values
// and keeps a running softmax of its own, so a page needs one barrier.
{% set octets = head_dim // 8 %}
{% set slice_keys = page_tokens // slices %}
const OCTETS = {{ octets }}u;
const SLICES = {{ slices }}u;

{{ bind_quads("q", q, heads * head_dim) }}
{{ bind("keys", "vec4<u32>") }}
{{ bind("values", "vec4<u32>") }}
{{ bind("out", "f32") }}

var<workgroup> queries: array<vec4<f32>, {{ together }}u * 2u * OCTETS>;
// Two sets, used in turn.
var<workgroup> scores: array<array<f32, {{ together }}u * 4u * PAGE>, 2>;
var<workgroup> slice_values: array<vec4<f32>, SLICES * 2u * OCTETS>;
var<workgroup> slice_softmax: array<vec2<f32>, SLICES>;

fn merge_slices(thread: u32, softmax: vec2<f32>, low: vec4<f32>, high: vec4<f32>, start: u32) {
    if thread < SLICES * OCTETS {
        slice_values[2u * thread] = low;
        slice_values[2u * thread + 1u] = high;
        if thread % OCTETS == 0u {
            slice_softmax[thread / OCTETS] = softmax;
        }
    }
    workgroupBarrier();
    if thread < 2u * OCTETS {
        var peak = MASKED;
        for (var slice = 0u; slice < {{ bound(slices) }}; slice++) {
            peak = max(peak, slice_softmax[slice].x);
        }
        var sum = 0.0;
        var result = vec4(0.0);
        for (var slice = 0u; slice < {{ bound(slices) }}; slice++) {
            let weight = safe_exp(slice_softmax[slice].x - peak);
            sum += weight * slice_softmax[slice].y;
            result += weight * slice_values[slice * 2u * OCTETS + thread];
        }
{% if split %}
        if thread == 0u {
            out[start + HEAD] = peak;
            out[start + HEAD + 1u] = sum;
        }
{% else %}
        result /= sum;
{% endif %}
{% for i in range(4) %}
        out[start + 4u * thread + {{ i }}u] = result[{{ i }}];
{% endfor %}
    }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_head = group.x * {{ together }}u;
    let row = step_data[LONE_QUERIES + 3u * group.z];
    let last = step_data[LONE_QUERIES + 3u * group.z + 1u];
    let pages_at = step_data[LONE_QUERIES + 3u * group.z + 2u];
    let first = earliest(last);
{% if split %}
    let share = (last / PAGE - first / PAGE) / step_data[SPLIT_COUNT] + 1u;
    let first_page = first / PAGE + group.y * share;
    let end_page = min(first_page + share, last / PAGE + 1u);
{% else %}
    let first_page = first / PAGE;
    let end_page = last / PAGE + 1u;
{% endif %}
    for (var i = thread; i < {{ together }}u * 2u * OCTETS; i += 256u) {
        queries[i] = load_q(row, first_head * HEAD + 4u * i) * {{ scale }};
    }
    workgroupBarrier();

    let first_key = min(thread / OCTETS, SLICES - 1u) * {{ slice_keys }}u;
{% for h in range(together) %}
    var softmax{{ h }} = vec2(MASKED, 0.0);
    var low{{ h }} = vec4(0.0);
    var high{{ h }} = vec4(0.0);
{% endfor %}
    for (var page = first_page; page < end_page; page++) {
        let slot = first_slot(pages_at, page, first_head);
        // Slots out of sight may hold anything, so the nearest one in sight is read in their place.
        let lowest = max(first, page * PAGE) - page * PAGE;
        let highest = min(last - page * PAGE, PAGE - 1u);
        let key_start = (slot + clamp(thread / 4u, lowest, highest)) * OCTETS;
{% for i in range(0, octets, 4) %}
        let key{{ i }} = keys[key_start + min(thread % 4u + {{ i }}u, OCTETS - 1u)];
{% endfor %}
{% for k in range(slice_keys) %}
        let value{{ k }} = values[(slot + clamp(first_key + {{ k }}u, lowest, highest)) * OCTETS + thread % OCTETS];
{% endfor %}
{% for h in range(together) %}
        var score{{ h }} = 0.0;
{% endfor %}
{% for i in range(0, octets, 4) %}
        if thread % 4u + {{ i }}u < OCTETS {
{% for h in range(together) %}
            let at{{ h }} = 2u * (thread % 4u + {{ h * octets + i }}u);
            score{{ h }} = add_products(score{{ h }}, queries[at{{ h }}], unpack_halves(key{{ i }}.xy));
            score{{ h }} = add_products(score{{ h }}, queries[at{{ h }} + 1u], unpack_halves(key{{ i }}.zw));
{% endfor %}
        }
{% endfor %}
{% for h in range(together) %}
        scores[page % 2u][{{ h }}u * 4u * PAGE + thread] = score{{ h }};
{% endfor %}
        workgroupBarrier();

{% for h in range(together) %}
        {
            var peak = softmax{{ h }}.x;
{% for k in range(slice_keys) %}
            let seen{{ k }} = first_key + {{ k }}u >= lowest && first_key + {{ k }}u <= highest;
            let at{{ k }} = 4u * ({{ h }}u * PAGE + first_key + {{ k }}u);
            let score{{ k }} = total(vec4({% for i in range(4) %}scores[page % 2u][at{{ k }} + {{ i }}u], {% endfor %}));
            peak = max(peak, select(MASKED, score{{ k }}, seen{{ k }}));
{% endfor %}
            let fade = safe_exp(softmax{{ h }}.x - peak);
            softmax{{ h }} = vec2(peak, softmax{{ h }}.y * fade);
            low{{ h }} *= fade;
            high{{ h }} *= fade;
{% for k in range(slice_keys) %}
            let weight{{ k }} = select(0.0, safe_exp(score{{ k }} - peak), seen{{ k }});
            softmax{{ h }}.y += weight{{ k }};
            low{{ h }} += weight{{ k }} * unpack_halves(value{{ k }}.xy);
            high{{ h }} += weight{{ k }} * unpack_halves(value{{ k }}.zw);
{% endfor %}
        }
{% endfor %}
    }

{% for h in range(together) %}
{% if h > 0 %}
    workgroupBarrier();
{% endif %}
{% if split %}
    merge_slices(thread, softmax{{ h }}, low{{ h }}, high{{ h }}, partial_at(group.z, group.y, first_head + {{ h }}u));
{% else %}
    merge_slices(thread, softmax{{ h }}, low{{ h }}, high{{ h }}, {{ row_start(out, "row") }} + (first_head + {{ h }}u) * HEAD);
{% endif %}
{% endfor %}
}
