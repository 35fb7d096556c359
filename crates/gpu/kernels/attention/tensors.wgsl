{#- The adapter of the attention kernels over tensors. A task is `tile` queries of one head, and one of `parts` of
their results' elements. #}
{% for array in arrays %}
{{ tensor(array) }}
{% endfor %}

struct Task {
    item: u32,
    head: u32,
    kv_head: u32,
    part: u32,
    // Its first, and the number in all tasks.
    first_query: u32,
    queries: u32,
    // A query sees the keys before its own number plus this.
    lead: i32,
    // None of its queries sees a key outside of these.
    start: u32,
    end: u32,
}

fn key_size() -> u32 {
    return p.head_sizes >> 16u;
}

fn value_size() -> u32 {
    return p.head_sizes & 0xffffu;
}

// The earliest key that a query sees.
fn earliest(query: u32) -> u32 {
    return {{ "max(query + p.keys, p.queries + " ~ (window - 1) ~ "u) - p.queries - " ~ (window - 1) ~ "u" if window else "0u" }};
}

fn task_of(group: u32, parts: u32) -> Task {
    let tiles = (p.queries + {{ tile - 1 }}u) / {{ tile }}u;
    let first_query = group / parts % tiles * {{ tile }}u;
    let item = group / (parts * tiles) / p.heads;
    let head = group / (parts * tiles) % p.heads;
    let position = i32(p.keys) - i32(p.queries);
    let lead = select({{ "position + " ~ window if window else "i32(p.keys)" }}, position + 1, p.sharing_and_causal % 2u == 1u);
    let end = clamp(i32(min(first_query + {{ tile }}u, p.queries) - 1u) + lead, 0, i32(p.keys));
    let kv_head = head / (p.sharing_and_causal / 2u);
    return Task(item, head, kv_head, group % parts, first_query, p.queries, lead, earliest(first_query), u32(end));
}

// `query` exists, while `key` need not.
fn sees(task: Task, query: u32, key: u32) -> bool {
    var seen = i32(key) < min(i32(query) + task.lead, i32(p.keys)) && key >= earliest(query);
{% if "mask" in bindings %}
    seen &= one_mask(start_mask(vec3(task.item, task.head, query)) + min(key, p.keys - 1u) * p.mask_step) != 0.0;
{% endif %}
    return seen;
}

{% for name in ["q", "k", "v"] %}
// Past the last that counts, it is that one.
fn vector_{{ name }}(task: Task, index: u32) -> u32 {
    return start_{{ name }}(vec3(task.item, task.{{ "head" if name == "q" else "kv_head" }}, min(index, {{ "p.queries" if name == "q" else "max(task.end, 1u)" }} - 1u)));
}

fn quad_{{ name }}(vector: u32, column: u32) -> vec4<f32> {
    return read_{{ name }}(vector, column, {{ "value_size()" if name == "v" else "key_size()" }});
}
{% endfor %}

fn put_result(task: Task, query: u32, column: u32, quad: vec4<f32>) {
    write_out(start_out(vec3(task.item, task.head, query)), column, value_size(), quad);
}
