//! Presents a transformer's tensors as diffusers has them.

use std::sync::Arc;

use pewter_graph::Weight;

use super::Content;
use super::content::TRANSFORMER_PREFIX;
use super::transformer::Family;
use pewter_formats::Tensors;
use pewter_formats::component::Component;
use pewter_formats::{Error, Result};

/// Modules as a model's makers name them, and as diffusers does.
type Table = &'static [(&'static str, &'static str)];

const FLUX2: Table = &[
    ("img_in", "x_embedder"),
    ("txt_in", "context_embedder"),
    ("time_in.in_layer", "time_guidance_embed.timestep_embedder.linear_1"),
    ("time_in.out_layer", "time_guidance_embed.timestep_embedder.linear_2"),
    ("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    ("double_stream_modulation_txt.lin", "double_stream_modulation_txt.linear"),
    ("single_stream_modulation.lin", "single_stream_modulation.linear"),
    ("final_layer.linear", "proj_out"),
];

const FLUX2_DOUBLE: Table = &[
    ("img_attn.qkv", "attn.qkv"),
    ("img_attn.norm.query_norm", "attn.norm_q"),
    ("img_attn.norm.key_norm", "attn.norm_k"),
    ("img_attn.proj", "attn.to_out.0"),
    ("img_mlp.0", "ff.linear_in"),
    ("img_mlp.2", "ff.linear_out"),
    ("txt_attn.qkv", "attn.added_qkv"),
    ("txt_attn.norm.query_norm", "attn.norm_added_q"),
    ("txt_attn.norm.key_norm", "attn.norm_added_k"),
    ("txt_attn.proj", "attn.to_add_out"),
    ("txt_mlp.0", "ff_context.linear_in"),
    ("txt_mlp.2", "ff_context.linear_out"),
];

const FLUX2_SINGLE: Table = &[
    ("linear1", "attn.to_qkv_mlp_proj"),
    ("linear2", "attn.to_out"),
    ("norm.query_norm", "attn.norm_q"),
    ("norm.key_norm", "attn.norm_k"),
];

const Z_IMAGE: Table = &[("x_embedder", "all_x_embedder.2-1"), ("final_layer", "all_final_layer.2-1")];

const Z_IMAGE_BLOCK: Table = &[
    ("attention.out", "attention.to_out.0"),
    ("attention.q_norm", "attention.norm_q"),
    ("attention.k_norm", "attention.norm_k"),
];

/// Each list of blocks under both names, with the table for a block.
const LISTS: [(&str, &str, Table); 5] = [
    ("double_blocks.", "transformer_blocks.", FLUX2_DOUBLE),
    ("single_blocks.", "single_transformer_blocks.", FLUX2_SINGLE),
    ("layers.", "layers.", Z_IMAGE_BLOCK),
    ("noise_refiner.", "noise_refiner.", Z_IMAGE_BLOCK),
    ("context_refiner.", "context_refiner.", Z_IMAGE_BLOCK),
];

/// How the name of a fused projection ends, and the modules that its thirds are.
const FUSED: [(&str, [&str; 3]); 2] = [
    (".qkv.weight", ["to_q", "to_k", "to_v"]),
    (".added_qkv.weight", ["add_q_proj", "add_k_proj", "add_v_proj"]),
];

/// Gives the shift and then the scale, where diffusers' `norm_out` gives the scale first.
const FINAL_MODULATION: &str = "final_layer.adaLN_modulation.1.weight";
/// Some Z-Image files keep this from Lumina, and no implementation applies it.
const UNUSED_NORM: &str = "norm_final.weight";

/// A name of diffusers stays as it is, and so do those of tensors that [`convert`] has to rearrange.
pub(super) fn in_diffusers(family: Family, name: &str) -> String {
    let name = name.strip_prefix(TRANSFORMER_PREFIX).unwrap_or(name);
    let name = name.strip_suffix(".scale").map_or(name.to_owned(), |norm| format!("{norm}.weight"));
    let in_block = LISTS.iter().find_map(|&(original, list, table)| {
        let (index, rest) = name.strip_prefix(original)?.split_once('.')?;
        Some(format!("{list}{index}.{}", translated(table, rest)))
    });
    in_block.unwrap_or_else(|| translated(if family == Family::Flux2 { FLUX2 } else { Z_IMAGE }, &name))
}

/// `name`, with the module that it starts with replaced if the table has it.
pub(super) fn translated(table: &[(&str, &str)], name: &str) -> String {
    let translate = |(original, module): &(&str, &str)| {
        Some(format!("{module}.{}", name.strip_prefix(original)?.strip_prefix('.')?))
    };
    table.iter().find_map(translate).unwrap_or_else(|| name.to_owned())
}

pub(super) fn convert(files: &mut Component) -> Result<()> {
    let Content::Transformer(family) = Content::in_files(files) else { return Ok(()) };
    files.restore()?;
    let (file, tensors) = (files.name(), &mut files.tensors);
    tensors.rename(&file, |name| in_diffusers(family, name))?;
    tensors.remove(UNUSED_NORM);
    for name in Vec::from_iter(tensors.entries().map(|entry| entry.name.clone())) {
        if let Some((block, modules)) =
            FUSED.iter().find_map(|(ending, modules)| Some((name.strip_suffix(ending)?, modules)))
        {
            for (module, third) in modules.iter().zip(take_in_parts(&file, tensors, &name, 3)?) {
                tensors.put(&format!("{block}.{module}.weight"), &third)?;
            }
        }
    }
    if let [shift, scale] = &take_in_parts(&file, tensors, FINAL_MODULATION, 2)?[..] {
        let mut bytes = vec![0; 2 * shift.byte_len()];
        let (first, second) = bytes.split_at_mut(shift.byte_len());
        scale.read_rows(0, first)?;
        shift.read_rows(0, second)?;
        let dims = [2 * shift.rows(), shift.columns()];
        let swapped = Weight::new(shift.name(), shift.dtype(), &dims, Arc::new(bytes), 0)?;
        tensors.put("norm_out.linear.weight", &swapped)?;
    }
    Ok(())
}

/// Removes a matrix, if it is there, and returns its rows in `count` equal parts.
fn take_in_parts(file: &str, tensors: &mut Tensors, name: &str, count: usize) -> Result<Vec<Weight>> {
    let Some(whole) = tensors.weight(name)? else { return Ok(Vec::new()) };
    if whole.dims().len() != 2 || !whole.rows().is_multiple_of(count) {
        return Err(Error::damaged(file, format!("tensor {name} has the shape {:?}", whole.dims())));
    }
    tensors.remove(name);
    let rows = whole.rows() / count;
    (0..count).map(|part| Ok(whole.slice_rows(part * rows..(part + 1) * rows)?)).collect()
}
