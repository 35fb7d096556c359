// `flash.wgsl` over KV pages, for one head of a tile of queries.
{% set octet_loads = (size // 8 + loaders - 1) // loaders %}
{{ bind_quads("q", q, heads * cache.head_dim) }}
{{ bind("out", "vec4<f32>") }}

struct Task {
    tile: QueryTile,
    head: u32,
    first_query: u32,
    end: u32,
}

fn key_size() -> u32 {
    return HEAD;
}

fn sees(task: Task, query: u32, key: u32) -> bool {
    return key <= latest(task.tile.first_position + query) && key >= earliest(task.tile.first_position + query);
}

fn vector_q(task: Task, index: u32) -> vec2<u32> {
    return vec2(task.tile.first_row + min(index, task.tile.count - 1u), task.head * HEAD);
}

fn quad_q(vector: vec2<u32>, column: u32) -> vec4<f32> {
    return load_q(vector.x, vector.y + min(column, HEAD - 4u));
}
{{ stager("q") }}

alias Octets = array<vec4<u32>, {{ octet_loads }}>;
{% for name, pool, to in [("k", "keys", "key_tile"), ("v", "values", value_tile)] %}
// Slots past the last token may hold anything, so that token's is read in their place.
fn gather_{{ name }}(task: Task, first: u32, thread: u32) -> Octets {
    let position = min(first + vector_of(thread), task.end - 1u);
    let slab = slab_at(task.tile.pages_at, position / PAGE, task.head);
    var octets: Octets;
    for (var i = 0u; i < {{ bound(octet_loads) }}; i++) {
        octets[i] = fetch_{{ pool }}(slab, position % PAGE, min(thread % LOADERS + i * LOADERS, OCTETS - 1u));
    }
    return octets;
}

fn stage_{{ name }}(octets: Octets, thread: u32) {
    for (var i = 0u; i < {{ bound(octet_loads) }}; i++) {
        let octet = thread % LOADERS + i * LOADERS;
{% if cache.quantized %}
        let values = unpack_octet(octets[i], min(octet, OCTETS - 1u));
        let halves = vec4(pack_halves(within_f16(values[0])), pack_halves(within_f16(values[1])));
{% else %}
        let halves = octets[i];
{% endif %}
        if octet < SIZE / 8u {
            put_{{ to }}(vector_of(thread) * PITCH + 8u * octet, halves.xy);
            put_{{ to }}(vector_of(thread) * PITCH + 8u * octet + 4u, halves.zw);
        }
    }
}
{% endfor %}

fn put_result(task: Task, query: u32, column: u32, quad: vec4<f32>) {
    if column < HEAD {
        out[({{ row_start(out, "task.tile.first_row + query") }} + task.head * HEAD + column) / 4u] = quad;
    }
}

@compute @workgroup_size({{ subgroups * width }})
fn main(me: Invocation) {
    let tile = query_tile(me.group.y, me.group.z, {{ tile }}u);
{% if tile < 64 %}
    if tile.count == 0u {
        return;
    }
{% endif %}
    let task = Task(tile, {{ numbered("me.group.x") }}, 0u, latest(tile.first_position + tile.count - 1u) + 1u);
    attend_tile(me, task, tile.count, earliest(tile.first_position) / KEYS * KEYS, {{ scale }});
}
