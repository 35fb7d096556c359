// What the kernels that attend over KV pages share.
const HEADS = {{ heads }}u;
const SHARING = {{ heads // cache.kv_heads }}u;

// The slab of a sequence's page, for the KV head that query head `head` reads.
fn slab_at(pages_at: u32, page: u32, head: u32) -> u32 {
    return slab_of(unit_of(pages_at, page), head / SHARING);
}

// The earliest position that a query at `position` sees.
fn earliest(position: u32) -> u32 {
    return {{ "position - min(position, " ~ (window - 1) ~ "u)" if window else "0u" }};
}

// The latest, for a query of the segment at `pages_at`.
fn latest(pages_at: u32, position: u32) -> u32 {
{% if two_way %}
    return step_data[token_at(segment_at(pages_at).first_row + position - segment_at(pages_at).position) + 7u];
{% elif causal %}
    return position;
{% elif cache.source %}
    return {{ cache.source - 1 }}u;
{% else %}
    let last = segment_at(pages_at).position + segment_at(pages_at).len - 1u;
    return {{ "min(last, position + " ~ (window - 1) ~ "u)" if window else "last" }};
{% endif %}
}

{% if tile %}
// The adapter of `tiled.wgsl` and `flash.wgsl`. A task is one head of up to `tile` consecutive tokens of a sequence.
{{ bind_quads("q", q, heads * cache.key_dim) }}
{{ bind("out", "vec4<f32>") }}

struct Task {
    first_row: u32,
    first_position: u32,
    pages_at: u32,
    head: u32,
    // Queries are counted from the task's first, and there may be none.
    first_query: u32,
    queries: u32,
    // None of them sees a key outside of these.
    start: u32,
    end: u32,
}

// The step's tiles have up to 64 tokens, of which a workgroup takes its part.
fn task_of(group: vec3<u32>) -> Task {
    let at = step_data[{{ "OUTPUT_TILES_AT" if over_outputs else "TILES_AT" }}] + 4u * group.y;
    let skipped = min(group.z * {{ tile }}u, step_data[at + 3u]);
    let position = step_data[at + 1u] + skipped;
    let pages_at = step_data[at + 2u];
    let count = min(step_data[at + 3u] - skipped, {{ tile }}u);
    let end = latest(pages_at, position + count - 1u) + 1u;
    return Task(step_data[at] + skipped, position, pages_at, {{ numbered("group.x") }}, 0u, count, earliest(position), end);
}

fn key_size() -> u32 {
    return KEY_SIZE;
}

fn sees(task: Task, query: u32, key: u32) -> bool {
    return key <= latest(task.pages_at, task.first_position + query) && key >= earliest(task.first_position + query);
}

fn vector_q(task: Task, index: u32) -> vec2<u32> {
    return vec2(task.first_row + min(index, task.queries - 1u), task.head * KEY_SIZE);
}

fn quad_q(vector: vec2<u32>, column: u32) -> vec4<f32> {
    return load_q(vector.x, vector.y + min(column, KEY_SIZE - 4u));
}

fn put_result(task: Task, query: u32, column: u32, quad: vec4<f32>) {
    if column < VALUE_SIZE {
        out[({{ row_start(out, "task.first_row + query") }} + task.head * VALUE_SIZE + column) / 4u] = quad;
    }
}
{% endif %}
