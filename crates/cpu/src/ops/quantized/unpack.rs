//! Each block type, from a panel into one form that a single dot product serves.

use pewter_graph::DType;
use pewter_graph::blocks::{FP4_VALUES, GRID_ENTRIES, Grid, IQ4_VALUES, Scale};

use super::dots::Kernels;
use super::int8::BLOCK_LEN;
use super::panels::narrow_bytes;
use crate::math::ROUNDER;
use crate::simd::Simd;

/// Words of four codes in a part.
pub const WORDS: usize = BLOCK_LEN / 4;

/// [`BLOCK_LEN`] elements of each row of a panel, with a scale for each of the format's runs.
#[derive(Clone, Copy)]
pub struct Part<S: Simd> {
    pub codes: [S::Words; WORDS],
    pub scales: [S::Floats; 2],
    /// Only a format without a [`Format::ZERO`] has these.
    pub offsets: [S::Floats; 2],
}

pub trait Format {
    const DTYPE: DType;
    /// The width of a code, as [`Simd::dot`] takes it.
    const BITS: usize = Self::DTYPE.format().bits;
    /// With one, an element is `(code - zero) * scale`; without, `code * scale + offset`.
    const ZERO: Option<i32> =
        if Self::DTYPE.format().has_minimum { None } else { Some(Self::DTYPE.format().zero as i32) };
    /// How many runs, 1 or 2, of a part have a scale of their own.
    const RUNS: usize = BLOCK_LEN.div_ceil(Self::DTYPE.format().group);
    const PARTS: usize = Self::DTYPE.block_len() / BLOCK_LEN;
    /// Whether each part is worth code of its own. With a grid the time goes to looking up.
    const UNROLLS: bool = Self::PARTS > 1 && Self::DTYPE.format().grid.is_none();

    /// Part `index` of a block.
    fn part<S: Simd>(block: Block<'_, S>, index: usize) -> Part<S>;
}

/// One block of each row of a panel.
#[derive(Clone, Copy)]
pub struct Block<'a, S: Simd> {
    s: S,
    /// Its first and last f16 field: the scale, and the minimum or a second scale if it has one.
    scale: S::Floats,
    minimum: S::Floats,
    halves: &'a [u8],
    words: &'a [u8],
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    pub fn new<F: Format>(s: S, bytes: &'a [u8]) -> Self {
        let (halves, words) = bytes.split_at(const { S::LANES * narrow_bytes(F::DTYPE) });
        if const { matches!(F::DTYPE.format().scale, Scale::E8M0) } {
            // The byte becomes the low bits of a float, and from there its exponent.
            let exponent = s.shift_left(s.bits(s.add(s.load_i8(halves), s.splat(ROUNDER))), 23);
            let scale = s.reinterpret(s.mask(exponent, 0xff << 23));
            return Self { s, scale, minimum: scale, halves, words };
        }
        let minimum = s.load_f16(&halves[halves.len() - 2 * S::LANES..]);
        Self { s, scale: s.load_f16(halves), minimum, halves, words }
    }

    #[inline(always)]
    fn word(self, index: usize) -> S::Words {
        self.s.load_words(&self.words[index * 4 * S::LANES..])
    }

    /// Moves `words` so that bit `from` lands on bit `to`, and keeps the bits in `mask`.
    #[inline(always)]
    fn moved(self, words: S::Words, from: usize, to: usize, mask: u32) -> S::Words {
        let s = self.s;
        s.mask(
            if from >= to { s.shift_right(words, from - to) } else { s.shift_left(words, to - from) },
            mask,
        )
    }

    /// From each byte of a word, `bits` bits from bit `from` on, placed at bit `to`.
    #[inline(always)]
    fn fields(self, word: usize, from: usize, bits: usize, to: usize) -> S::Words {
        if from + bits == 8 && to == 0 {
            return self.s.top_bits(self.word(word), bits);
        }
        self.moved(self.word(word), from, to, (((1 << bits) - 1) << to) * 0x0101_0101)
    }

    /// The same from one byte, which is counted from the first word's.
    #[inline(always)]
    fn field(self, byte: usize, from: usize, bits: usize, to: usize) -> S::Words {
        self.moved(self.word(byte / 4), byte % 4 * 8 + from, to, ((1 << bits) - 1) << to)
    }

    /// Codes that are the same field of consecutive words.
    #[inline(always)]
    fn codes(self, first_word: usize, from: usize, bits: usize) -> [S::Words; WORDS] {
        let mut codes = [self.word(first_word); WORDS];
        for (i, code) in codes.iter_mut().enumerate() {
            *code = self.fields(first_word + i, from, bits, 0);
        }
        codes
    }

    /// A piece of code word `i`, where the words from `first_word` on hold one such piece after another.
    #[inline(always)]
    fn piece(self, first_word: usize, i: usize, bits: usize, to: usize) -> S::Words {
        self.fields(first_word + i * bits / 8, i * bits % 8, bits, to)
    }

    /// The codes of a part that [`panels`](super::panels) has put together, with so many high and low bits.
    #[inline(always)]
    fn regrouped(self, first_word: usize, high: usize, low: usize) -> [S::Words; WORDS] {
        let mut codes = [self.word(first_word); WORDS];
        for (i, code) in codes.iter_mut().enumerate() {
            *code = self.s.or(self.piece(first_word, i, high, low), self.piece(first_word + high, i, low, 0));
        }
        codes
    }

    /// Codes that are the low nibbles of four words and then the high ones.
    #[inline(always)]
    fn nibbles(self, first_word: usize) -> [S::Words; WORDS] {
        let mut codes = [self.word(first_word); WORDS];
        for (i, code) in codes.iter_mut().enumerate() {
            *code = self.fields(first_word + i % 4, i / 4 * 4, 4, 0);
        }
        codes
    }

    /// The codes of a block of one part, whose first words have the `high` bits above its nibbles.
    #[inline(always)]
    fn over_nibbles(self, high: usize) -> [S::Words; WORDS] {
        let mut codes = self.nibbles(high);
        for (i, code) in codes.iter_mut().enumerate() {
            *code = self.s.or(*code, self.piece(0, i, high, 4));
        }
        codes
    }

    /// The offset of Q8_G32, with the part of its codes' 128 that [`Simd::dot`] does not add back.
    #[inline(always)]
    fn signed_offset(self) -> S::Floats {
        self.s.mul_add(self.scale, self.s.splat((128 - S::SIGNED_BIAS) as f32), self.minimum)
    }

    #[inline(always)]
    fn values(self, first_word: usize, table: &[i8; 16]) -> [S::Words; WORDS] {
        let mut codes = self.nibbles(first_word);
        for code in &mut codes {
            *code = self.s.look_up(*code, table);
        }
        codes
    }

    /// Codes that are the pieces of `bits` in consecutive words, placed at bit `to`.
    #[inline(always)]
    fn pieces(self, first_word: usize, bits: usize, to: usize) -> [S::Words; WORDS] {
        let mut codes = [self.word(first_word); WORDS];
        for (i, code) in codes.iter_mut().enumerate() {
            *code = self.piece(first_word, i, bits, to);
        }
        codes
    }

    /// The words from `first_word` on, as a row's string of bits, from bit `from` to the end of its word.
    #[inline(always)]
    fn bits_from(self, first_word: usize, from: usize) -> S::Words {
        self.s.shift_right(self.word(first_word + from / 32), from % 32)
    }

    /// The codes of a part with a grid. Its indices have their low bytes from `first_word` on, and any other bits in
    /// `high`, `step` apart. `flag` gives bit 3 of each byte of a word of codes: a sign, or the direction of a shift.
    #[inline(always)]
    fn looked_up<F: Format>(
        self,
        first_word: usize,
        (high, step): (S::Words, usize),
        flag: impl Fn(usize) -> S::Words,
    ) -> [S::Words; WORDS] {
        let (s, grid) = (self.s, const { F::DTYPE.format().grid.unwrap() });
        let (entries, mut codes) = (&GRID_ENTRIES[grid.start..][..grid.count], [high; WORDS]);
        for entry in 0..BLOCK_LEN / grid.len {
            let above = self.moved(high, entry * step, 8, (grid.count as u32 - 1) & !0xff);
            let levels = s.gather(entries, s.or(self.field(4 * first_word + entry, 0, 8, 0), above));
            for half in 0..grid.len / 4 {
                let word = entry * grid.len / 4 + half;
                let levels =
                    if grid.len == 4 { levels } else { self.moved(levels, 4 * half, 0, 0x0707_0707) };
                codes[word] = s.look_up(s.or(levels, flag(word)), &const { grid_codes(F::DTYPE) });
            }
        }
        codes
    }

    /// The same, with `signs` as [`panels`](super::panels) has spread them.
    #[inline(always)]
    fn signed<F: Format>(
        self,
        first_word: usize,
        high: (S::Words, usize),
        signs: S::Words,
    ) -> [S::Words; WORDS] {
        self.looked_up::<F>(
            first_word,
            high,
            #[inline(always)]
            |word| self.moved(signs, word / 2 + word % 2 * 4, 3, 0x0808_0808),
        )
    }

    /// Spread signs, whose top nibble holds something else in place of those that make each eight even.
    #[inline(always)]
    fn with_parity(self, signs: S::Words) -> S::Words {
        let s = self.s;
        let stored = s.mask(signs, 0x0fff_ffff);
        let halves = s.xor(stored, s.shift_left(stored, 16));
        let bytes = s.xor(halves, s.shift_left(halves, 8));
        s.or(stored, s.mask(s.xor(bytes, s.shift_left(bytes, 4)), 0xf000_0000))
    }

    /// The block's scale times `unit` times the odd number that has the low `bits` of `half` before its last.
    #[inline(always)]
    fn odd_scale(self, half: S::Words, bits: usize, unit: f32) -> S::Floats {
        let s = self.s;
        s.mul(
            s.mul_add(s.convert(s.mask(half, (1 << bits) - 1)), s.splat(2.0 * unit), s.splat(unit)),
            self.scale,
        )
    }

    /// Those of the two runs of part `index`, in a row of nibbles.
    #[inline(always)]
    fn odd_scales(self, first_word: usize, index: usize) -> [S::Floats; 2] {
        let both = self.bits_from(first_word, 8 * index);
        [self.odd_scale(both, 4, 0.125), self.odd_scale(self.s.shift_right(both, 4), 4, 0.125)]
    }

    /// A part of IQ2_XXS or IQ3_XXS, in which word `last` has the signs and the scale.
    #[inline(always)]
    fn xxs<F: Format>(self, first_word: usize, last: usize, unit: f32) -> Part<S> {
        let both = self.word(last);
        let codes = self.signed::<F>(first_word, (both, 0), self.with_parity(both));
        Part::scaled(codes, [self.odd_scale(self.s.shift_right(both, 28), 4, unit)])
    }

    /// Bit 3 of each byte is bit `from` of `word`.
    #[inline(always)]
    fn flag(self, word: S::Words, from: usize) -> S::Words {
        self.s.mask(self.s.shift_right_signed(self.s.shift_left(word, 31 - from), 31), 0x0808_0808)
    }

    #[inline(always)]
    fn times(self, value: S::Floats, factor: f32) -> S::Floats {
        self.s.mul(value, self.s.splat(factor))
    }

    /// The block's scale times a 6-bit one that is stored plus 32.
    #[inline(always)]
    fn biased_scale(self, low: S::Words, high: S::Words) -> S::Floats {
        let s = self.s;
        s.mul_add(s.convert(s.or(low, high)), self.scale, self.times(self.scale, -32.0))
    }

    /// The scale and offset for integer multiples of the block's scale and of its minimum.
    #[inline(always)]
    fn with_minimum(self, scale: S::Words, minimum: S::Words) -> (S::Floats, S::Floats) {
        let s = self.s;
        (s.mul(s.convert(scale), self.scale), s.mul(s.convert(minimum), self.times(self.minimum, -1.0)))
    }

    /// The scale and the offset of a part of Q4_K or Q5_K.
    #[inline(always)]
    fn six_bit_scaling(self, index: usize) -> (S::Floats, S::Floats) {
        let s = self.s;
        if index < 4 {
            self.with_minimum(self.field(index, 0, 6, 0), self.field(4 + index, 0, 6, 0))
        } else {
            // All four bytes are put together at once, which four parts then share.
            let scales = s.or(self.fields(2, 0, 4, 0), self.fields(0, 6, 2, 4));
            let minimums = s.or(self.fields(2, 4, 4, 0), self.fields(1, 6, 2, 4));
            let from = index % 4 * 8;
            self.with_minimum(self.moved(scales, from, 0, 0xff), self.moved(minimums, from, 0, 0xff))
        }
    }

    #[inline(always)]
    fn q2_k_scaling(self, half: usize) -> (S::Floats, S::Floats) {
        self.with_minimum(self.field(half, 0, 4, 0), self.field(half, 4, 4, 0))
    }

    #[inline(always)]
    fn q3_k_scale(self, half: usize) -> S::Floats {
        let low = self.field(half % 8, half / 8 * 4, 4, 0);
        self.biased_scale(low, self.field(8 + half % 4, half / 4 * 2, 2, 4))
    }

    /// The three 16-bit fields after the block's scale each have one bit of every run's.
    #[inline(always)]
    fn iq1_m_scale(self, run: usize) -> S::Floats {
        let (s, mut scale) = (self.s, self.s.bits(self.s.splat(0.0)));
        for bit in 0..3 {
            let field = s.shift_right(s.load_u16(&self.halves[2 * S::LANES * (1 + bit)..]), run);
            scale = s.or(scale, self.moved(field, 0, bit, 1 << bit));
        }
        self.odd_scale(scale, 3, 0.125)
    }

    #[inline(always)]
    fn q6_k_scale(self, half: usize) -> S::Floats {
        let s = self.s;
        let scale = s.shift_right_signed(s.shift_left(self.word(half / 4), 24 - half % 4 * 8), 24);
        s.mul(s.convert(scale), self.scale)
    }
}

impl<S: Simd> Part<S> {
    #[inline(always)]
    fn scaled<const RUNS: usize>(codes: [S::Words; WORDS], scales: [S::Floats; RUNS]) -> Self {
        let scales = [scales[0], scales[RUNS - 1]];
        Self { codes, scales, offsets: scales }
    }

    #[inline(always)]
    fn offset<const RUNS: usize>(codes: [S::Words; WORDS], runs: [(S::Floats, S::Floats); RUNS]) -> Self {
        let (first, last) = (runs[0], runs[RUNS - 1]);
        Self { codes, scales: [first.0, last.0], offsets: [first.1, last.1] }
    }
}

/// The code for each level of a type's grid, and from 8 on for that level with its flag set.
const fn grid_codes(dtype: DType) -> [i8; 16] {
    let (zero, Some(Grid { levels, .. })) = (dtype.format().zero as i8, dtype.format().grid) else {
        unreachable!()
    };
    let (mut codes, mut at) = ([0; 16], 0);
    while at < levels.len() {
        // Only the grid of IQ1 has signs of its own.
        let (up, down) =
            if levels[0] < 0 { (levels[at] + 1, levels[at] - 1) } else { (levels[at], -levels[at]) };
        (codes[at], codes[at + 8]) = (zero + up, zero + down);
        at += 1;
    }
    codes
}

const FP4_CODES: [i8; 16] = {
    let (mut codes, mut at) = (FP4_VALUES, 0);
    while at < codes.len() {
        codes[at] += DType::MXFP4.format().zero as i8;
        at += 1;
    }
    codes
};

/// Defines a [`Format`] for each type, from how its parts are unpacked, and the kernels for them all.
macro_rules! formats {
    ($($name:ident, |$block:ident, $index:pat_param| $part:expr;)*) => {
        $(#[allow(non_camel_case_types)]
        pub struct $name;

        impl Format for $name {
            const DTYPE: DType = DType::$name;

            #[inline(always)]
            fn part<S: Simd>($block: Block<'_, S>, $index: usize) -> Part<S> {
                $part
            }
        })*

        impl<S: Simd> Kernels<S> {
            pub fn of(dtype: DType) -> Self {
                match dtype {
                    $(DType::$name => Self::new::<$name>(),)*
                    DType::U32 | DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} is not repacked"),
                }
            }
        }
    };
}

formats! {
    Q4_0, |b, _| Part::scaled(b.nibbles(0), [b.scale]);
    Q4_1, |b, _| Part::offset(b.nibbles(0), [(b.scale, b.minimum)]);
    Q5_0, |b, _| Part::scaled(b.over_nibbles(1), [b.scale]);
    Q5_1, |b, _| Part::offset(b.over_nibbles(1), [(b.scale, b.minimum)]);
    Q8_0, |b, _| Part::scaled(b.codes(0, 0, 8), [b.scale]);
    Q2_G64, |b, i| Part::offset(b.pieces(2 * i, 2, 0), [(b.scale, b.minimum)]);
    Q3_G64, |b, i| Part::offset(b.regrouped(3 * i, 1, 2), [(b.scale, b.minimum)]);
    Q4_G64, |b, i| Part::offset(b.nibbles(4 * i), [(b.scale, b.minimum)]);
    Q6_G32, |b, _| Part::offset(b.over_nibbles(2), [(b.scale, b.minimum)]);
    Q8_G32, |b, _| Part::offset(b.codes(0, 0, 8), [(b.scale, b.signed_offset())]);
    IQ4_NL, |b, _| Part::scaled(b.values(0, &IQ4_VALUES), [b.scale]);
    IQ4_XS, |b, i| {
        let high = b.moved(b.s.load_u16(&b.halves[2 * S::LANES..]), 2 * i, 4, 0x30);
        Part::scaled(b.values(1 + 4 * i, &IQ4_VALUES), [b.biased_scale(b.field(i / 2, i % 2 * 4, 4, 0), high)])
    };
    Q2_K, |b, i| {
        Part::offset(b.codes(4 + i / 4 * 8, i % 4 * 2, 2), [b.q2_k_scaling(2 * i), b.q2_k_scaling(2 * i + 1)])
    };
    Q3_K, |b, i| {
        Part::scaled(b.regrouped(3 + 3 * i, 1, 2), [b.q3_k_scale(2 * i), b.q3_k_scale(2 * i + 1)])
    };
    Q4_K, |b, i| Part::offset(b.codes(3 + i / 2 * 8, i % 2 * 4, 4), [b.six_bit_scaling(i)]);
    Q5_K, |b, i| Part::offset(b.regrouped(3 + 5 * i, 1, 4), [b.six_bit_scaling(i)]);
    Q6_K, |b, i| {
        Part::scaled(b.regrouped(4 + 6 * i, 2, 4), [b.q6_k_scale(2 * i), b.q6_k_scale(2 * i + 1)])
    };
    IQ3_S, |b, i| {
        let codes = b.signed::<Self>(2 * i, (b.bits_from(16, 8 * i), 1), b.word(18 + i));
        Part::scaled(codes, [b.odd_scale(b.bits_from(26, 4 * i), 4, 1.0)])
    };
    IQ3_XXS, |b, i| b.xxs::<Self>(2 * i, 16 + i, 0.25);
    IQ2_S, |b, i| Part::scaled(b.signed::<Self>(i, (b.bits_from(16, 8 * i), 2), b.word(8 + i)), b.odd_scales(18, i));
    IQ2_XS, |b, i| {
        let (high, signs) = (b.bits_from(2 * i + 1, 28), b.with_parity(b.word(2 * i + 1)));
        Part::scaled(b.signed::<Self>(2 * i, (high, 1), signs), b.odd_scales(16, i))
    };
    IQ2_XXS, |b, i| b.xxs::<Self>(2 * i, 2 * i + 1, 0.125);
    IQ1_M, |b, i| {
        let high = b.bits_from(8, 16 * i);
        let codes = b.looked_up::<Self>(i, (high, 4), #[inline(always)] |word| b.flag(high, word / 2 * 4 + 3));
        Part::scaled(codes, [b.iq1_m_scale(2 * i), b.iq1_m_scale(2 * i + 1)])
    };
    IQ1_S, |b, i| {
        let rest = b.bits_from(8, 16 * i);
        let codes = b.looked_up::<Self>(i, (rest, 3), #[inline(always)] |_| b.flag(rest, 15));
        Part::scaled(codes, [b.odd_scale(b.s.shift_right(rest, 12), 3, 0.125)])
    };
    MXFP4, |b, _| Part::scaled(b.values(0, &FP4_CODES), [b.times(b.scale, 0.5)]);
    FP4_G16, |b, _| Part::scaled(b.values(0, &FP4_CODES), [b.scale, b.minimum]);
    Q2_0, |b, i| Part::scaled(b.pieces(2 * i, 2, 0), [b.scale]);
    Q1_0, |b, i| Part::scaled(b.pieces(i, 1, 1), [b.scale]);
}
