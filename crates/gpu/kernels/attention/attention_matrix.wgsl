// `flash.wgsl` over KV pages, for one head of a tile of queries.
{% set octet_loads = (size // 8 + loaders - 1) // loaders %}
{{ stager("q") }}

alias Octets = array<vec4<u32>, {{ octet_loads }}>;
{% for name, pool, to, count in [("k", "keys", "key_tile", "KEY_OCTETS"), ("v", "values", value_tile, "VALUE_OCTETS")] %}
// Slots past the last token may hold anything, so that token's is read in their place.
fn gather_{{ name }}(task: Task, first: u32, thread: u32) -> Octets {
    let position = min(first + vector_of(thread), task.end - 1u);
    let slab = slab_at(task.pages_at, position / PAGE, task.head);
    var octets: Octets;
    for (var i = 0u; i < {{ bound(octet_loads) }}; i++) {
        octets[i] = fetch_{{ pool }}(slab, position % PAGE, min(thread % LOADERS + i * LOADERS, {{ count }} - 1u));
    }
    return octets;
}

fn stage_{{ name }}(octets: Octets, thread: u32) {
    for (var i = 0u; i < {{ bound(octet_loads) }}; i++) {
        let octet = thread % LOADERS + i * LOADERS;
{% if cache.quantized %}
        let values = unpack_octet(octets[i], min(octet, {{ count }} - 1u));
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

@compute @workgroup_size({{ subgroups * width }})
fn main(me: Invocation) {
    let task = task_of(me.group);
{% if tile < 64 %}
    if task.queries == 0u {
        return;
    }
{% endif %}
    attend_tile(me, task, {{ base_two_scale }});
}
