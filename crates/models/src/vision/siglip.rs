//! SigLIP, the vision transformer of Idefics3 and Gemma 3. It sees square tiles of one size.

use std::ops::Range;

use pewter_graph::Tensor;

use super::{PlainBlock, Vision};
use crate::Result;
use crate::nn::Recorder;
use crate::nn::names::NameTable;

pub(super) const IN_LAYER: NameTable = &[
    ("layer_norm1", "ln1"),
    ("layer_norm2", "ln2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
];

/// Records the module `root` for some `tiles` with `side` patches along each edge. `merge` gets the normalised
/// results, as in [`Vision::record`].
pub(super) fn record(
    vision: &Vision,
    g: &mut Recorder,
    root: &str,
    [tiles, side]: [usize; 2],
    merge: impl Fn(&mut Recorder, Tensor) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let places = vision.places([side, side]);
    let embed = |g: &mut Recorder, pixels: Tensor, chunk: Range<usize>| {
        let g = &mut g.scope(format!("{root}.embeddings"));
        let x = vision.embed(&mut g.scope("patch_embedding"), "weight", 1, pixels, true)?;
        let table = g.weight_of("position_embedding", &[side * side, vision.width])?;
        let places = chunk.map(|patch| places[patch % places.len()]);
        let positions = g.look_up(table, places.map(|[row, column]| row * side + column))?;
        Ok(g.add(x, positions)?)
    };
    // llama.cpp's converter once gave each of these the other's name, and many published files are from then.
    let is_swapped =
        vision.files.dims("v.blk.0.ffn_down.weight").first().is_some_and(|&rows| rows > vision.width);
    let block = PlainBlock {
        vision,
        rope: None,
        norms: ["layer_norm1", "layer_norm2"],
        attention: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"],
        fused: None,
        mlp: if is_swapped { ["mlp.fc2", "mlp.fc1"] } else { ["mlp.fc1", "mlp.fc2"] },
    };
    vision.record(g, [tiles, places.len()], embed, &block, |g, x, _| {
        let normed = g.layer_norm(&format!("{root}.post_layernorm"), x, vision.eps)?;
        merge(g, normed)
    })
}
