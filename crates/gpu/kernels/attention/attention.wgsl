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

// The latest.
fn latest(position: u32) -> u32 {
    return {{ (cache.source - 1) ~ "u" if cache.source else "position" }};
}

// Up to 64 consecutive tokens of a sequence.
struct QueryTile {
    first_row: u32,
    first_position: u32,
    pages_at: u32,
    count: u32,
}

// Its part `part` of `size` tokens, which may have none.
fn query_tile(index: u32, part: u32, size: u32) -> QueryTile {
    let at = step_data[{{ "OUTPUT_TILES_AT" if over_outputs else "TILES_AT" }}] + 4u * index;
    let skipped = min(part * size, step_data[at + 3u]);
    return QueryTile(step_data[at] + skipped, step_data[at + 1u] + skipped, step_data[at + 2u], min(step_data[at + 3u] - skipped, size));
}
