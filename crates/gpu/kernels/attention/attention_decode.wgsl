// Attention of one token for `together` heads that share a KV head, over a split of its pages. Four
// threads score each key, and a page needs one barrier.
//
// In a step whose tokens are each of another sequence, no token needs another's key. So the workgroup then
// does the `jobs` for its own heads first, which saves a dispatch.
{% set octets = cache.key_dim // 8 %}
{% set slice_keys = page_tokens // slices %}

{{ bind_quads("q", q, heads * cache.key_dim) }}
var<workgroup> queries: array<vec4<f32>, {{ together }}u * 2u * KEY_OCTETS>;
// Two sets, used in turn. Without subgroups, a key's four parts are added by those who read them.
var<workgroup> scores: array<array<f32, {{ together * (1 if subgroups else 4) }}u * PAGE>, 2>;

fn score_of(page: u32, key: u32) -> f32 {
{% if subgroups %}
    return scores[page % 2u][key];
{% else %}
    return capped(total(vec4({% for i in range(4) %}scores[page % 2u][4u * key + {{ i }}u], {% endfor %})) * {{ base_two_scale }}, LOG2_E);
{% endif %}
}

{#- The largest heads' keys and values would not fit in a Radeon's registers together. #}
{% set late_values = cache.key_dim + cache.value_dim > 512 and not subgroups %}
{% macro fetch_slice() %}
{% for k in range(slice_keys) %}
        let packed{{ k }} = fetch_values(slab, clamp(first_key + {{ k }}u, lowest, highest), thread % VALUE_OCTETS);
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let thread = thread_index(me);
    let query = decode_query(me.group.x);
    let first_head = me.group.y * {{ together }}u;
    let split = me.group.z;
    if split >= query.splits {
        return;
    }
    let first_page = query.first_page + split * query.pages / query.splits;
    let end_page = query.first_page + (split + 1u) * query.pages / query.splits;
    var next_slab = slab_at(query.pages_at, first_page, first_head);
{% if jobs %}
    if step_data[DECODING] == 1u {
        let team = thread / TEAM;
{% if jobs | length == 1 %}
        do_head_job(thread, select(NO_JOB, 0u, team < {{ together }}u), first_head + team, query.row);
{% else %}
        // Workgroups that share a KV head store the same bytes, and each reads only after its own store.
        let stores = split + 1u == query.splits && (team == 10u || team == 12u);
        let job = select(select(NO_JOB, team / 12u, stores), 2u, team < {{ together }}u);
        do_head_job(thread, job, select(first_head + team, first_head / SHARING, stores), query.row);
        storageBarrier();
{% endif %}
    }{{ "" if jobs | length == 2 else " else" }}
{% endif %}
    {
        for (var i = thread; i < {{ together }}u * 2u * KEY_OCTETS; i += THREADS) {
            queries[i] = load_q(query.row, first_head * KEY_SIZE + 4u * i);
        }
    }
    workgroupBarrier();

    let first_key = min(thread / VALUE_OCTETS, SLICES - 1u) * {{ slice_keys }}u;
{% for h in range(together) %}
    var weighed{{ h }} = NOTHING_WEIGHED;
{% endfor %}
    for (var page = first_page; page < end_page; page++) {
        let slab = next_slab;
        // Slots out of sight may hold anything, so the nearest one in sight is read in their place.
        let lowest = {{ "max(query.first, page * PAGE) - page * PAGE" if window else "0u" }};
        let highest = min(query.last - page * PAGE, PAGE - 1u);
{% for i in range(0, octets, 4) %}
        let key{{ i }} = fetch_keys(slab, clamp(thread / 4u, lowest, highest), min(thread % 4u + {{ i }}u, KEY_OCTETS - 1u));
{% endfor %}
{{ "" if late_values else fetch_slice() }}
        next_slab = slab_at(query.pages_at, min(page + 1u, end_page - 1u), first_head);
{% for h in range(together) %}
        var score{{ h }} = 0.0;
{% endfor %}
{% for i in range(0, octets, 4) %}
        if thread % 4u + {{ i }}u < KEY_OCTETS {
            let key = unpack_octet(key{{ i }}, {{ i }}u);
{% for h in range(together) %}
            let at{{ h }} = 2u * (thread % 4u + {{ h * octets + i }}u);
            score{{ h }} = add_products(add_products(score{{ h }}, queries[at{{ h }}], key[0]), queries[at{{ h }} + 1u], key[1]);
{% endfor %}
        }
{% endfor %}
{% for h in range(together) %}
{% if subgroups %}
        score{{ h }} += subgroupShuffleXor(score{{ h }}, 1u);
        score{{ h }} += subgroupShuffleXor(score{{ h }}, 2u);
        if thread % 4u == 0u {
            scores[page % 2u][{{ h }}u * PAGE + thread / 4u] = capped(score{{ h }} * {{ base_two_scale }}, LOG2_E);
        }
{% else %}
        scores[page % 2u][{{ h }}u * 4u * PAGE + thread] = score{{ h }};
{% endif %}
{% endfor %}
        workgroupBarrier();

{{ fetch_slice() if late_values else "" }}
{% for k in range(slice_keys) %}
        let seen{{ k }} = first_key + {{ k }}u >= lowest && first_key + {{ k }}u <= highest;
        let value{{ k }} = unpack_octet(packed{{ k }}, thread % VALUE_OCTETS);
{% endfor %}
{% for h in range(together) %}
        {
            var top = MASKED;
{% for k in range(slice_keys) %}
            let score{{ k }} = select(MASKED, score_of(page, {{ h }}u * PAGE + first_key + {{ k }}u), seen{{ k }});
            top = max(top, score{{ k }});
{% endfor %}
            weighed{{ h }} = raised(weighed{{ h }}, top);
{% for k in range(slice_keys) %}
            weighed{{ h }} = added(weighed{{ h }}, score{{ k }}, 1.0, value{{ k }});
{% endfor %}
        }
{% endfor %}
    }

{% for h in range(together) %}
{% if h > 0 %}
    workgroupBarrier();
{% endif %}
    merge_slices(thread, weighed{{ h }}, query, first_head + {{ h }}u, query.splits == 1u, split);
{% endfor %}
}
