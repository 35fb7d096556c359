// What the attention kernels share. A pool holds f16 as [page][KV head][PAGE][HEAD].
const HEAD = {{ head_dim }}u;
const HEADS = {{ heads }}u;

// The slot of the first token of a sequence's page, for the KV head that query head `head` reads.
fn first_slot(pages_at: u32, page: u32, head: u32) -> u32 {
    return (step_data[pages_at + page] * {{ kv_heads }}u + head / {{ heads // kv_heads }}u) * PAGE;
}

// The earliest position that a query at `position` sees.
fn earliest(position: u32) -> u32 {
    return {{ "position - min(position, " ~ (window - 1) ~ "u)" if window else "0u" }};
}

// A split's result for one head: its weighted values, then its largest score and its sum of weights.
fn partial_at(query: u32, split: u32, head: u32) -> u32 {
    return ((query * step_data[SPLIT_COUNT] + split) * HEADS + head) * (HEAD + 2u);
}
