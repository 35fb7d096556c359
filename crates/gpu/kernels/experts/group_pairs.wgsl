// Sorts all of a step's pairs by expert, in one workgroup, and cuts them into tiles of up to HEIGHT. A tile is its
// expert, and its first and last place in `pairs`. Those that are left over get no expert. The order within an expert
// is by chance, and changes no result.
{{ bind("routes", "vec2<f32>") }}
{{ bind("pairs", "u32") }}
{{ bind("tiles", "vec4<u32>") }}
const THREADS = {{ threads }}u;
const EXPERTS = {{ count }}u;
const HEIGHT = {{ height }}u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> next_places: array<atomic<u32>, EXPERTS>;
var<workgroup> used_tiles: u32;

fn expert_of(pair: u32) -> u32 {
    return min(u32(routes[pair].x), EXPERTS - 1u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var pair = thread; pair < p.pairs; pair += THREADS) {
        atomicAdd(&counts[expert_of(pair)], 1u);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var place = 0u;
        var tile = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let count = atomicLoad(&counts[earlier]);
            place += count;
            tile += (count + HEIGHT - 1u) / HEIGHT;
        }
        atomicStore(&next_places[expert], place);
        let end = place + atomicLoad(&counts[expert]);
        for (; place < end; place += HEIGHT) {
            tiles[tile] = vec4(expert, place, min(place + HEIGHT, end) - 1u, 0u);
            tile++;
        }
        if expert == EXPERTS - 1u {
            used_tiles = tile;
        }
    }
    workgroupBarrier();
    for (var pair = thread; pair < p.pairs; pair += THREADS) {
        pairs[atomicAdd(&next_places[expert_of(pair)], 1u)] = pair;
    }
    for (var tile = used_tiles + thread; tile < min(p.pairs, p.pairs / HEIGHT + EXPERTS); tile += THREADS) {
        tiles[tile] = vec4(EXPERTS, 0u, 0u, 0u);
    }
}
