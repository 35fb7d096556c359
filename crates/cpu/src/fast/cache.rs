//! The layout of a page of keys and values.
//!
//! Each KV head has its keys as `[head_dim, PAGE_TOKENS]` and then its values as `[PAGE_TOKENS,
//! head_dim]`. So both products of attention broadcast one operand and sum no lanes.

use half::f16;
use half::slice::HalfFloatSliceExt;
use pewter_graph::{PAGE_TOKENS, Step};

use super::rows::GRAIN;
use crate::memory::Pages;
use crate::pool::Pool;
use crate::program::Strided;

/// The keys and the values of one KV head.
#[inline(always)]
pub fn head_of(page: &[f16], head: usize, head_dim: usize) -> (&[f16], &[f16]) {
    let len = PAGE_TOKENS * head_dim;
    page[2 * head * len..][..2 * len].split_at(len)
}

pub fn write(pool: &Pool, [k, v]: [Strided<'_>; 2], head_dim: usize, step: &Step, pages: &mut Pages) {
    let head_len = 2 * PAGE_TOKENS * head_dim;
    let mut first_row = 0;
    for segment in &step.segments {
        let (mut position, end) = (segment.position, segment.position + segment.len);
        while position < end {
            let first_slot = position % PAGE_TOKENS;
            let tokens = (PAGE_TOKENS - first_slot).min(end - position);
            let page = pages.page_mut(segment.pages[position / PAGE_TOKENS]);
            pool.run_on_rows(page, head_len, GRAIN.div_ceil(2 * tokens * head_dim), |first_head, heads| {
                for (head, stored) in (first_head..).zip(heads.chunks_exact_mut(head_len)) {
                    for (row, slot) in (first_row..).zip(first_slot..first_slot + tokens) {
                        let [key, value] = [k, v].map(|x| &x.row(row)[head * head_dim..][..head_dim]);
                        store(key, value, slot, stored);
                    }
                }
            });
            (position, first_row) = (position + tokens, first_row + tokens);
        }
    }
}

fn store(key: &[f32], value: &[f32], slot: usize, head: &mut [f16]) {
    let (keys, values) = head.split_at_mut(PAGE_TOKENS * key.len());
    let place = &mut values[slot * key.len()..][..key.len()];
    // The value's place holds the key until that is spread over its column.
    narrow(key, place);
    for (row, &element) in keys.chunks_exact_mut(PAGE_TOKENS).zip(&*place) {
        row[slot] = element;
    }
    narrow(value, place);
}

fn narrow(values: &[f32], out: &mut [f16]) {
    out.convert_from_f32_slice(values);
    // An infinity's bits are one more than those of the largest number of its sign.
    out.iter_mut().for_each(|half| *half = f16::from_bits(half.to_bits() - u16::from(half.is_infinite())));
}
