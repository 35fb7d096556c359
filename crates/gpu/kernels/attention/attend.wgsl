{#- What the attention kernels over arrays share. A workgroup has `tile` queries of one head, and one of
`parts` of their results' elements. #}
{% for array in arrays %}
{{ tensor(array) }}
{% endfor %}
const TILE = {{ tile }}u;

struct Task {
    // The batch and the head.
    head: vec2<u32>,
    kv_head: vec2<u32>,
    first_query: u32,
    part: u32,
    // A query sees the keys before its own number plus this.
    lead: i32,
    // None of the queries sees a key from this one on.
    end: u32,
}

fn key_size() -> u32 {
    return p.head_sizes >> 16u;
}

fn value_size() -> u32 {
    return p.head_sizes & 0xffffu;
}

fn task_of(group: u32, parts: u32) -> Task {
    let tiles = (p.queries + TILE - 1u) / TILE;
    let first_query = group / parts % tiles * TILE;
    let head = vec2(group / (parts * tiles) / p.heads, group / (parts * tiles) % p.heads);
    let lead = select(i32(p.keys), i32(p.keys) - i32(p.queries) + 1, p.sharing_and_causal % 2u == 1u);
    let end = clamp(i32(min(first_query + TILE, p.queries) - 1u) + lead, 0, i32(p.keys));
    return Task(head, vec2(head.x, head.y / (p.sharing_and_causal / 2u)), first_query, group % parts, lead, u32(end));
}

// `query` exists, while `key` need not.
fn sees(task: Task, query: u32, key: u32) -> bool {
    var seen = i32(key) < min(i32(query) + task.lead, i32(p.keys));
{% if "mask" in bindings %}
    seen &= one_mask(start_mask(vec3(task.head, query)) + min(key, p.keys - 1u) * p.mask_step) != 0.0;
{% endif %}
    return seen;
}
