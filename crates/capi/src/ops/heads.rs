//! Ops on heads: attention and RoPE.

use std::ffi::c_int;

use pewter::tensor::{AttentionOptions, HeadLayout, RopePairs, Tensor};

use super::run;
use crate::arguments::{Builder, given, unless_zero};
use crate::rope_table::pewter_rope_table;
use crate::sized::{self, Extensible};
use crate::status::{Result, invalid, pewter_status, require};
use crate::tensor::{operand, optional, pewter_tensor};

/// The order of a tensor's last three dimensions: PEWTER_TOKENS_FIRST or PEWTER_HEADS_FIRST. A batch may
/// come before them.
pub type pewter_head_layout = i32;

/// pewter_head_layout: [tokens, heads, size], as a linear layer's result is once reshaped.
pub const PEWTER_TOKENS_FIRST: pewter_head_layout = 0;
/// [heads, tokens, size], as PyTorch's attention takes.
pub const PEWTER_HEADS_FIRST: pewter_head_layout = 1;

/// Which two elements of a head form pair i: PEWTER_ROPE_HALVES or PEWTER_ROPE_ADJACENT.
pub type pewter_rope_pairing = i32;

/// pewter_rope_pairing: i and i plus the number of pairs, as in Llama and Qwen.
pub const PEWTER_ROPE_HALVES: pewter_rope_pairing = 0;
/// 2i and 2i + 1, as in Flux.
pub const PEWTER_ROPE_ADJACENT: pewter_rope_pairing = 1;

/// The choices of attention. By default every query sees every key. There is at most one mask.
#[repr(C)]
pub struct pewter_attention_options {
    pub size: usize,
    /// What scores are multiplied by. The default is one over the square root of the head size.
    pub scale: f32,
    /// Hides later keys. The last query lines up with the last key, so that a few new queries can attend
    /// to a longer cache.
    pub causal: c_int,
    /// Hides the keys where this, of [keys] or [batch, keys], is 0.
    pub padding_mask: *const pewter_tensor,
    /// Hides a key from a query where this, broadcast to [batch, heads, queries, keys], is 0.
    pub mask: *const pewter_tensor,
}

// SAFETY: numbers and pointers after a size, with no padding.
unsafe impl Extensible for pewter_attention_options {}

pub(crate) fn head_layout(layout: pewter_head_layout) -> Result<HeadLayout> {
    match layout {
        PEWTER_TOKENS_FIRST => Ok(HeadLayout::TokensFirst),
        PEWTER_HEADS_FIRST => Ok(HeadLayout::HeadsFirst),
        _ => {
            Err(invalid(format_args!("`layout` is {layout}; use PEWTER_TOKENS_FIRST or PEWTER_HEADS_FIRST")))
        }
    }
}

pub(crate) fn rope_pairs(pairing: pewter_rope_pairing) -> Result<RopePairs> {
    match pairing {
        PEWTER_ROPE_HALVES => Ok(RopePairs::Halves),
        PEWTER_ROPE_ADJACENT => Ok(RopePairs::Adjacent),
        _ => Err(invalid(format_args!(
            "`pairing` is {pairing}; use PEWTER_ROPE_HALVES or PEWTER_ROPE_ADJACENT"
        ))),
    }
}

/// `host_padding` is the padding mask that a one-call form was given.
///
/// # Safety
/// As for [`sized::read`], and its masks are null or live handles.
pub(crate) unsafe fn attention_options(
    options: *const pewter_attention_options,
    layout: pewter_head_layout,
    host_padding: Option<&Tensor>,
) -> Result<AttentionOptions> {
    // SAFETY: the caller vouches for it.
    let options = unsafe { sized::read("options", options) }?;
    // SAFETY: as above.
    let [padding, mask] = [options.padding_mask, options.mask].map(|mask| optional(unsafe { mask.as_ref() }));
    let masks = [padding, host_padding, mask].into_iter().flatten().count();
    require!(masks <= 1, "attention was given {masks} masks; multiply them into one");
    Ok(AttentionOptions::new()
        .layout(head_layout(layout)?)
        .causal(options.causal != 0)
        .with(unless_zero(options.scale), AttentionOptions::scale)
        .with(padding.or(host_padding), AttentionOptions::padding_mask)
        .with(mask, AttentionOptions::mask))
}

/// softmax(scale * q k^T) v for each head, without ever storing the scores. `layout` is that of q, k, v and
/// the result. `options` may be NULL.
///
/// k and v may have more or fewer tokens than q, and fewer heads: consecutive query heads then share one.
/// The heads of v may have another size. A query that sees no key gives zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_attention(
    q: Option<&pewter_tensor>,
    k: Option<&pewter_tensor>,
    v: Option<&pewter_tensor>,
    layout: pewter_head_layout,
    options: *const pewter_attention_options,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("q", q), result, |ops, q| {
        // SAFETY: the header's rules.
        let options = unsafe { attention_options(options, layout, None) }?;
        Ok(ops.attention(q, operand("k", k)?, operand("v", v)?, &options)?)
    })
}

/// Turns each pair (a, b) of each head into (a cos - b sin, a sin + b cos), with its token's row of
/// `table`. Elements past the table's pairs are left as they are.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rope(
    x: Option<&pewter_tensor>,
    table: Option<&pewter_rope_table>,
    pairing: pewter_rope_pairing,
    layout: pewter_head_layout,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| {
        Ok(ops.rope(x, &given("table", table)?.0, rope_pairs(pairing)?, head_layout(layout)?)?)
    })
}
