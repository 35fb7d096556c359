//! The layout of a page of keys and values.
//!
//! Each KV head has its keys as `[key_dim, PAGE_TOKENS]` and then its values as `[PAGE_TOKENS,
//! value_dim]`. So both products of attention broadcast one operand and sum no lanes. In Q8_0 these are
//! codes, and each of the two is followed by its f16 steps as `[blocks in a head, PAGE_TOKENS]`.

use half::f16;
use half::slice::HalfFloatSliceExt;
use pewter_graph::{Cache, DType, PAGE_TOKENS, Step};

use super::rows::GRAIN;
use crate::memory::Pages;
use crate::pool::Pool;
use crate::program::Strided;

/// Elements of a head that share a step.
pub const BLOCK_LEN: usize = DType::Q8_0.block_len();

/// How much of a page, in its 16-bit units, the keys and the values of one head take.
fn part_lens(cache: Cache) -> [usize; 2] {
    [cache.key_dim, cache.value_dim].map(|size| PAGE_TOKENS * cache.dtype.bytes(size) / size_of::<f16>())
}

/// The keys and the values of one KV head.
pub fn head_of(page: &[f16], head: usize, cache: Cache) -> (&[u8], &[u8]) {
    let [keys, values] = part_lens(cache);
    let (keys, values) = page[head * (keys + values)..][..keys + values].split_at(keys);
    (bytemuck::cast_slice(keys), bytemuck::cast_slice(values))
}

pub fn write(pool: &Pool, [k, v]: [Strided<'_>; 2], cache: Cache, step: &Step, pages: &mut Pages) {
    let (Cache { key_dim, value_dim, .. }, [keys_len, values_len]) = (cache, part_lens(cache));
    let head_len = keys_len + values_len;
    let store = if cache.dtype == DType::Q8_0 { store_q8_0 } else { store_f16 };
    let mut first_row = 0;
    for segment in step.segments_of(cache.rows()).iter() {
        let (mut position, end) = (segment.position, segment.position + segment.len);
        while position < end {
            let first_slot = position % PAGE_TOKENS;
            let tokens = (PAGE_TOKENS - first_slot).min(end - position);
            let page = pages.page_mut(cache.unit_of(segment, position / PAGE_TOKENS));
            pool.run_on_rows(
                page,
                head_len,
                GRAIN.div_ceil(tokens * (key_dim + value_dim)),
                |first_head, heads| {
                    for (head, stored) in (first_head..).zip(heads.chunks_exact_mut(head_len)) {
                        let (keys, values) = stored.split_at_mut(keys_len);
                        for (row, slot) in (first_row..).zip(first_slot..first_slot + tokens) {
                            let [key, value] = [(k, key_dim), (v, value_dim)]
                                .map(|(x, size)| &x.row(row)[head * size..][..size]);
                            store(key, value, slot, keys, values);
                        }
                    }
                },
            );
            (position, first_row) = (position + tokens, first_row + tokens);
        }
    }
}

fn store_f16(key: &[f32], value: &[f32], slot: usize, keys: &mut [f16], values: &mut [f16]) {
    let place = &mut values[slot * value.len()..][..value.len()];
    // The value's place holds as much of the key as it can, until that is spread over its column.
    for (key, keys) in key.chunks(value.len()).zip(keys.chunks_mut(value.len() * PAGE_TOKENS)) {
        narrow(key, &mut place[..key.len()]);
        for (row, &element) in keys.chunks_exact_mut(PAGE_TOKENS).zip(&*place) {
            row[slot] = element;
        }
    }
    narrow(value, place);
}

fn narrow(values: &[f32], out: &mut [f16]) {
    out.convert_from_f32_slice(values);
    // An infinity's bits are one more than those of the largest number of its sign.
    out.iter_mut().for_each(|half| *half = f16::from_bits(half.to_bits() - u16::from(half.is_infinite())));
}

fn store_q8_0(key: &[f32], value: &[f32], slot: usize, keys: &mut [f16], values: &mut [f16]) {
    // How far apart a part's tokens are, and the elements of one.
    for (head, part, [token, element]) in [(key, keys, [1, PAGE_TOKENS]), (value, values, [value.len(), 1])] {
        let (codes, steps) = part.split_at_mut(PAGE_TOKENS * head.len() / size_of::<f16>());
        let codes: &mut [i8] = bytemuck::cast_slice_mut(codes);
        for (block, values) in head.as_chunks().0.iter().enumerate() {
            let (step, rounded) = quantize(values);
            steps[block * PAGE_TOKENS + slot] = step;
            for (at, code) in (block * BLOCK_LEN..).zip(rounded) {
                codes[slot * token + at * element] = code;
            }
        }
    }
}

fn quantize(values: &[f32; BLOCK_LEN]) -> (f16, [i8; BLOCK_LEN]) {
    let values = values.map(|value| value.clamp(-65504.0, 65504.0));
    // Compared as bits, a NaN is the largest.
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let step = f32::from_bits(largest) / 127.0;
    // This is `round`, which would be a library call on x86-64.
    let round = |steps: f32| (steps + 0.5f32.next_down().copysign(steps)) as i8;
    (f16::from_f32(step), values.map(|value| round(value * step.recip())))
}
