//! A page of keys and values: how it is written, and the products that read it.
//!
//! Each KV head has its keys as `[key_dim, PAGE_TOKENS]` and then its values as `[PAGE_TOKENS,
//! value_dim]`. So both products of attention broadcast one operand and sum no lanes. In Q8_0 these are
//! codes, and each of the two is followed by its f16 steps as `[blocks in a head, PAGE_TOKENS]`. A latent cache has only
//! the keys.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::f16;
use half::slice::HalfFloatSliceExt;
use pewter_graph::{Cache, DType, PAGE_TOKENS, Step};

use super::GRAIN;
use crate::array::Strided;
use crate::memory::Pages;
use crate::pool::Pool;
use crate::simd::{CACHE_LINE, Simd, enter};

/// Elements of a head that share a step.
pub const BLOCK_LEN: usize = DType::Q8_0.block_len();

/// How much of a page, in its 16-bit units, the keys and the values of one head take.
fn part_lens(cache: Cache) -> [usize; 2] {
    cache.stored_dims().map(|size| PAGE_TOKENS * cache.dtype.bytes(size) / size_of::<f16>())
}

/// The keys and the values of one KV head.
pub fn head_of(page: &[f16], head: usize, cache: Cache) -> (&[u8], &[u8]) {
    let [keys, values] = part_lens(cache);
    let (keys, values) = page[head * (keys + values)..][..keys + values].split_at(keys);
    (bytemuck::cast_slice(keys), bytemuck::cast_slice(values))
}

/// Fills `values` from the `keys` of a latent cache, for some of a page's `slots`.
pub fn values_of(keys: &[u8], cache: Cache, slots: Range<usize>, values: &mut [u8]) {
    fn turn<const SIZE: usize>(keys: &[u8], slots: Range<usize>, value_dim: usize, values: &mut [u8]) {
        let (keys, values) =
            (keys.as_chunks::<SIZE>().0.as_chunks::<PAGE_TOKENS>().0, values.as_chunks_mut().0);
        for slot in slots {
            values[slot * value_dim..][..value_dim]
                .iter_mut()
                .zip(keys)
                .for_each(|(to, row)| *to = row[slot]);
        }
    }
    if cache.dtype != DType::Q8_0 {
        return turn::<2>(keys, slots, cache.value_dim, values);
    }
    let (codes, steps) = values.split_at_mut(PAGE_TOKENS * cache.value_dim);
    turn::<1>(keys, slots, cache.value_dim, codes);
    steps.copy_from_slice(&keys[PAGE_TOKENS * cache.key_dim..][..steps.len()]);
}

pub fn write(pool: &Pool, k: Strided, v: Option<Strided>, cache: Cache, step: &Step, pages: &mut Pages) {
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
            let grain = GRAIN.div_ceil(tokens * (key_dim + value_dim));
            pool.run_on_rows(page, head_len, grain, |first_head, heads| {
                for (head, stored) in (first_head..).zip(heads.chunks_exact_mut(head_len)) {
                    let (keys, values) = stored.split_at_mut(keys_len);
                    for (row, slot) in (first_row..).zip(first_slot..first_slot + tokens) {
                        let key = &k.row(row)[head * key_dim..][..key_dim];
                        store(
                            key,
                            v.map_or(&[], |v| &v.row(row)[head * value_dim..][..value_dim]),
                            slot,
                            keys,
                            values,
                        );
                    }
                }
            });
            (position, first_row) = (position + tokens, first_row + tokens);
        }
    }
}

fn store_f16(key: &[f32], value: &[f32], slot: usize, keys: &mut [f16], values: &mut [f16]) {
    let mut halves = [f16::ZERO; 64];
    for (key, keys) in key.chunks(halves.len()).zip(keys.chunks_mut(halves.len() * PAGE_TOKENS)) {
        narrow(key, &mut halves[..key.len()]);
        keys.chunks_exact_mut(PAGE_TOKENS).zip(&halves).for_each(|(row, &element)| row[slot] = element);
    }
    narrow(value, &mut values[slot * value.len()..][..value.len()]);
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

/// One of attention's two products, with the keys or with the values of one head in one page. Each result adds its
/// terms one by one and in order, however many queries are computed with it.
pub struct Product<'a> {
    pub dtype: DType,
    /// The size of a key or of a value.
    pub head_dim: usize,
    /// The keys or the values.
    pub stored: &'a [u8],
    /// What the next product will read. It is fetched meanwhile.
    pub next: &'a [u8],
    /// The page's tokens that count.
    pub slots: Range<usize>,
    /// Room for the steps of codes.
    pub steps: &'a mut [f32],
}

impl Product<'_> {
    /// `queries` is `[head_dim, count]`, and `scores` `[count, PAGE_TOKENS]`. Other slots than those that
    /// count get any value.
    pub fn score<S: Simd>(self, s: S, queries: &[f32], scores: &mut [f32]) {
        match self.dtype {
            DType::Q8_0 => self.run::<S, true, true>(s, queries, scores),
            _ => self.run::<S, true, false>(s, queries, scores),
        }
    }

    /// `weights` is `[count, PAGE_TOKENS]`, and `sums` `[count, head_dim]`.
    pub fn add_values<S: Simd>(self, s: S, weights: &[f32], sums: &mut [f32]) {
        match self.dtype {
            DType::Q8_0 => self.run::<S, false, true>(s, weights, sums),
            _ => self.run::<S, false, false>(s, weights, sums),
        }
    }

    fn run<S: Simd, const KEYS: bool, const CODES: bool>(mut self, s: S, a: &[f32], out: &mut [f32]) {
        let head_dim = self.head_dim;
        let [depth, width] = if KEYS { [head_dim, PAGE_TOKENS] } else { [PAGE_TOKENS, head_dim] };
        let count = a.len() / depth;
        assert!(out.len() == count * width && self.slots.end <= PAGE_TOKENS);
        assert!(head_dim.is_multiple_of(if CODES { BLOCK_LEN } else { S::LANES }));
        assert!(self.stored.len() == PAGE_TOKENS * self.dtype.bytes(head_dim));
        if CODES {
            self.widen_steps(s);
        }
        let mut pass = Pass::<KEYS, CODES> {
            a: a.as_ptr(),
            b: self.stored.as_ptr(),
            steps: self.steps.as_ptr(),
            out: out.as_mut_ptr(),
            count,
            head_dim,
            slots: self.slots,
            next: self.next.as_ptr(),
            pace: (S::LANES * Pass::<KEYS, CODES>::ELEMENT_BYTES).div_ceil(count.div_ceil(S::QUERIES)),
        };
        for first in (0..count).step_by(S::QUERIES) {
            let rows = if const { S::QUERIES == 8 } {
                match count - first {
                    1 => Pass::rows::<S, 1, 4>,
                    2 => Pass::rows::<S, 2, 4>,
                    3 => Pass::rows::<S, 3, 4>,
                    4 => Pass::rows::<S, 4, 4>,
                    5 => Pass::rows::<S, 5, 2>,
                    6 => Pass::rows::<S, 6, 2>,
                    7 => Pass::rows::<S, 7, 2>,
                    _ => Pass::rows::<S, 8, 2>,
                }
            } else {
                match count - first {
                    1 => Pass::rows::<S, 1, 8>,
                    2 => Pass::rows::<S, 2, 4>,
                    3 => Pass::rows::<S, 3, 2>,
                    4 => Pass::rows::<S, 4, 2>,
                    5 => Pass::rows::<S, 5, 2>,
                    _ => Pass::rows::<S, 6, 2>,
                }
            };
            // SAFETY: the operands were found to have their shapes, and these rows are among `count`.
            unsafe { rows(&mut pass, s, first) };
        }
    }

    fn widen_steps<S: Simd>(&mut self, s: S) {
        let len = PAGE_TOKENS * self.head_dim;
        let (ours, next) = (&self.stored[len..], self.next.get(len..).unwrap_or_default());
        let steps = &mut self.steps[..len / BLOCK_LEN];
        enter!(s, {
            next.chunks(CACHE_LINE).for_each(|line| s.prefetch(line.as_ptr()));
            for (steps, halves) in steps.chunks_exact_mut(S::LANES).zip(ours.chunks_exact(2 * S::LANES)) {
                s.store(s.load_f16(halves), steps);
            }
        });
    }
}

/// `a · b`, where `b` is keys or else values, and codes or else f16.
struct Pass<const KEYS: bool, const CODES: bool> {
    a: *const f32,
    b: *const u8,
    steps: *const f32,
    out: *mut f32,
    /// Rows of the result.
    count: usize,
    head_dim: usize,
    slots: Range<usize>,
    /// How far the fetching has got, and the bytes that it moves on for each vector that is read.
    next: *const u8,
    pace: usize,
}

impl<const KEYS: bool, const CODES: bool> Pass<KEYS, CODES> {
    const ELEMENT_BYTES: usize = if CODES { 1 } else { 2 };

    /// # Safety
    /// The pointers must be to whole operands, and the result must have `ROWS` rows from `first` on.
    unsafe fn rows<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, s: S, first: usize) {
        enter!(s, {
            let wide = VECTORS * S::LANES;
            assert!(PAGE_TOKENS.is_multiple_of(wide));
            let Range { start, end } = if KEYS { self.slots.clone() } else { 0..self.head_dim };
            let mut column = start / wide * wide;
            while column < end {
                if KEYS || column + wide <= end {
                    // SAFETY: a page's slots, or what is left of a head, hold such a block.
                    unsafe { self.block::<S, ROWS, VECTORS>(s, first, column) };
                    column += wide;
                } else {
                    // SAFETY: a head is whole vectors.
                    unsafe { self.block::<S, ROWS, 1>(s, first, column) };
                    column += S::LANES;
                }
            }
        });
    }

    /// # Safety
    /// As for [`Pass::rows`], and the result must have `VECTORS` vectors from `column` on.
    #[inline(always)]
    unsafe fn block<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        first: usize,
        column: usize,
    ) {
        let (terms, width) =
            if KEYS { (0..self.head_dim, PAGE_TOKENS) } else { (self.slots.clone(), self.head_dim) };
        // One of the strides of `a` is a constant, so that all its rows share one pointer.
        let [row_stride, term_stride] = if KEYS { [1, self.count] } else { [PAGE_TOKENS, 1] };
        let Self { a, b, steps, out, mut next, pace, .. } = *self;
        // SAFETY: every index is that of a row, a term and a column which the operands have.
        unsafe {
            let (a, out) = (a.add(first * row_stride), out.add(first * width + column));
            let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
            for row in 0..if KEYS { 0 } else { ROWS } {
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        s.load(from_raw_parts(out.add(row * width + vector * S::LANES), S::LANES));
                }
            }
            for term in terms {
                for line in 0..(VECTORS * S::LANES * Self::ELEMENT_BYTES).div_ceil(CACHE_LINE) {
                    s.prefetch(next.wrapping_add(line * CACHE_LINE));
                }
                next = next.wrapping_add(VECTORS * pace);
                let mut widened = [s.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    let column = column + vector * S::LANES;
                    let bytes = b.add((term * width + column) * Self::ELEMENT_BYTES);
                    let bytes = from_raw_parts(bytes, S::LANES * Self::ELEMENT_BYTES);
                    widened[vector] = if !CODES {
                        s.load_f16(bytes)
                    } else if KEYS {
                        let steps = steps.add(term / BLOCK_LEN * PAGE_TOKENS + column);
                        s.mul(s.load_i8(bytes), s.load(from_raw_parts(steps, S::LANES)))
                    } else {
                        s.mul(s.load_i8(bytes), s.splat(*steps.add(column / BLOCK_LEN * PAGE_TOKENS + term)))
                    };
                }
                let a = a.add(term * term_stride);
                for row in 0..ROWS {
                    let factor = s.splat(*a.add(row * row_stride));
                    for vector in 0..VECTORS {
                        sums[row][vector] = s.mul_add(factor, widened[vector], sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let out = from_raw_parts_mut(out.add(row * width + vector * S::LANES), S::LANES);
                    s.store(sums[row][vector], out);
                }
            }
        }
        self.next = next;
    }
}
