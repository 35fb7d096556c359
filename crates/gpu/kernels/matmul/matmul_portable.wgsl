// Product in f32 over square tiles. Half the threads load a 4x4 block of `a` and the others one of `b`,
// a round ahead. Each thread sums `blocks` by `blocks` 4x4 blocks of the result.
{% set blocks = tile.rows // 64 %}
const QUADS = TILE_ROWS / 4u;
// With the padding, which keeps stores in different banks, a tile is just over 16 KiB.
const PITCH = QUADS{{ "" if small_groups else " + 1u" }};

// For each k of the round, the tile's elements of `a`; then the same of `b`.
var<workgroup> staged: array<vec4<f32>, 2u * DEPTH * PITCH>;

{% for side in [a, b] %}
{% set name = side.name %}
// A loader's block: its first k within a round, and its quad within the tile.
fn block_of_{{ name }}(loader: u32) -> vec2<u32> {
    return {{ "vec2(loader % (DEPTH / 4u) * 4u, loader / (DEPTH / 4u))" if side.along_k else "vec2(loader / QUADS * 4u, loader % QUADS)" }};
}

// A column for each of four k.
fn load_{{ name }}(place: Place, round: u32, block: vec2<u32>) -> mat4x4<f32> {
    let k = round + block.x;
    let first = place.{{ name }} + 4u * block.y;
{% if compact %}
    var quads: mat4x4<f32>;
    for (var i = 0u; i < {{ bound(4) }}; i++) {
        quads[i] = fetch_{{ name }}(place.batch, {{ "first + i, k" if side.along_k else "k + i, first" }});
    }
{% else %}
    let quads = mat4x4({% for i in range(4) %}fetch_{{ name }}(place.batch, {{ "first + %du, k" | format(i) if side.along_k else "k + %du, first" | format(i) }}), {% endfor %});
{% endif %}
    return {{ "transpose(quads)" if side.along_k else "quads" }};
}
{% endfor %}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let place = place_of({{ numbered("group.x") }});
    let down = thread / 16u;
    let across = thread % 16u;
    let block = select(block_of_b(thread % 128u), block_of_a(thread), thread < 128u);
{% for i in range(4 * blocks) %}
{% for j in range(blocks) %}
    var sums{{ i }}_{{ j }} = vec4(0.0);
{% endfor %}
{% endfor %}

    for (var round = 0u; round < p.k + DEPTH; round += DEPTH) {
        var next: mat4x4<f32>;
        if thread < 128u {
            next = load_a(place, round, block);
        } else {
            next = load_b(place, round, block);
        }
        if round > 0u {
            for (var k = 0u; k < {{ bound(tile.depth) }}; k++) {
{% for j in range(blocks) %}
                let a{{ j }} = staged[k * PITCH + down + {{ 16 * j }}u];
                let b{{ j }} = staged[(DEPTH + k) * PITCH + across + {{ 16 * j }}u];
{% endfor %}
{% for i in range(4 * blocks) %}
{% for j in range(blocks) %}
                sums{{ i }}_{{ j }} = fma(vec4(a{{ i // 4 }}[{{ i % 4 }}]), b{{ j }}, sums{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
            }
        }
        workgroupBarrier();
{% for i in range(4) %}
        staged[(thread / 128u * DEPTH + block.x + {{ i }}u) * PITCH + block.y] = next[{{ i }}];
{% endfor %}
        workgroupBarrier();
    }

    let sums = array({% for i in range(4 * blocks) %}{% for j in range(blocks) %}sums{{ i }}_{{ j }}, {% endfor %}{% endfor %});
    for (var e = 0u; e < {{ bound(4 * blocks * blocks) }}; e++) {
        let i = e / {{ blocks }}u;
        finish(place.batch, place.a + i / 4u * 64u + 4u * down + i % 4u, place.b + e % {{ blocks }}u * 64u + 4u * across, sums[e]);
    }
}
