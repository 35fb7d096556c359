//! The angles of rotary position embeddings.

use std::mem::MaybeUninit;

use pewter::tensor::{Device, RopeTable};

use crate::arguments::{array, create, given, product};
use crate::device::{opened, pewter_device};
use crate::status::{Result, call, free, pewter_status};

/// For each token, the cosine and sine that pewter_rope() turns each pair of a head by. Like a weight, it
/// goes to the device once.
pub struct pewter_rope_table(pub(crate) RopeTable);

/// # Safety
/// Unless they are null, `cosines` and `sines` each point to `tokens * pairs` values.
pub(crate) unsafe fn from_values(
    device: &Device,
    cosines: *const f32,
    sines: *const f32,
    tokens: usize,
    pairs: usize,
) -> Result<RopeTable> {
    let count = product("cosines", &[tokens, pairs])?;
    // SAFETY: the caller vouches for them.
    let (cosines, sines) = unsafe { (array("cosines", cosines, count)?, array("sines", sines, count)?) };
    Ok(device.rope_table_from(cosines, sines, tokens)?)
}

/// A table for tokens that have a position on each of `axis_count` axes.
///
/// `axes` gives the elements of a head that each axis turns, and `positions` is [tokens, axis_count]. Pair
/// i of an axis of n elements turns by position * theta^(-2i / n), and the axes' pairs follow one another.
/// For text, the one axis is the head size and the positions are 0, 1, 2 and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_rope_table_create(
    device: Option<&pewter_device>,
    theta: f32,
    axes: *const usize,
    axis_count: usize,
    positions: *const f32,
    tokens: usize,
    out: Option<&mut MaybeUninit<Box<pewter_rope_table>>>,
) -> pewter_status {
    create(out, || {
        let count = product("positions", &[tokens, axis_count])?;
        // SAFETY: the header's rules.
        let (axes, positions) =
            unsafe { (array("axes", axes, axis_count)?, array("positions", positions, count)?) };
        Ok(pewter_rope_table(opened(device)?.rope_table(theta, axes, positions)?))
    })
}

/// A table of your own cosines and sines, each [tokens, pairs].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_rope_table_from_values(
    device: Option<&pewter_device>,
    cosines: *const f32,
    sines: *const f32,
    tokens: usize,
    pairs: usize,
    out: Option<&mut MaybeUninit<Box<pewter_rope_table>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    let make =
        || unsafe { from_values(opened(device)?, cosines, sines, tokens, pairs) }.map(pewter_rope_table);
    create(out, make)
}

/// The tokens from `start` up to but not including `end`, without a copy: the newest, say, while decoding.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rope_table_slice(
    table: Option<&pewter_rope_table>,
    start: usize,
    end: usize,
    out: Option<&mut MaybeUninit<Box<pewter_rope_table>>>,
) -> pewter_status {
    create(out, || Ok(pewter_rope_table(given("table", table)?.0.slice(start..end)?)))
}

/// A table for the tokens of `first` and then those of `second`, as for text followed by an image.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rope_table_join(
    first: Option<&pewter_rope_table>,
    second: Option<&pewter_rope_table>,
    out: Option<&mut MaybeUninit<Box<pewter_rope_table>>>,
) -> pewter_status {
    create(out, || Ok(pewter_rope_table(given("first", first)?.0.join(&given("second", second)?.0)?)))
}

/// The tokens that it has angles for, and the pairs that it turns in each head.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rope_table_get_shape(
    table: Option<&pewter_rope_table>,
    out_tokens: Option<&mut MaybeUninit<usize>>,
    out_pairs: Option<&mut MaybeUninit<usize>>,
) -> pewter_status {
    call(|| {
        let (tokens, pairs) = (given("out_tokens", out_tokens)?, given("out_pairs", out_pairs)?);
        let table = &given("table", table)?.0;
        tokens.write(table.tokens());
        pairs.write(table.pairs());
        Ok(())
    })
}

/// Frees a table.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rope_table_free(table: Option<Box<pewter_rope_table>>) {
    free(table);
}
