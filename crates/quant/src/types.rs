//! The table of types. Beside its row here, a type needs only a decoder in each back end.

use std::fmt;
use std::ops::Range;

use half::f16;

use crate::{Grid, decode, encode};

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the numbers of four bits with two of exponent and one of mantissa.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// What back ends and file formats know about a type. An element of a block is `scale * (code - zero) - minimum`.
#[derive(Debug, Clone)]
pub struct Format {
    pub gguf_id: Option<u32>,
    /// The bytes of a block that are whole vectors of 16, or for a type of under 4 bits perhaps only whole words. The
    /// rest lies at one end, and a GPU may keep it in a plane of its own.
    pub wide: Range<usize>,
    pub scale: Scale,
    /// The bytes at which the block's scale and its minimum, or a second scale, start. Any bytes are a valid block once
    /// these are finite.
    pub scale_offsets: &'static [usize],
    pub has_minimum: bool,
    /// How many neighbours share a scale, which may be a multiple of the block's.
    pub group: usize,
    /// The width of a code, after any codebook.
    pub bits: usize,
    /// It is 128 where codes are signed bytes.
    pub zero: u8,
    /// The codebook, if one index stands for several elements.
    pub grid: Option<Grid>,
    /// A vector of 16 bytes has the codes of two runs of 16 elements. The second is this many runs after the first.
    pub run_gap: usize,
    /// Roughly the largest element of a block whose scale is 1.
    pub peak: f32,
    pub encode: Option<Encode>,
}

/// Writes the block for some elements, and says whether its scale is finite.
pub type Encode = fn(&[f32], &mut [u8]) -> bool;

/// How a block stores its scale and its minimum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    F16,
    /// One byte: a power of two, plus 127.
    E8M0,
    /// An f16 whose nibbles, from the lowest on, are the top ones of four 16-bit fields.
    Nibbles,
}

impl Scale {
    /// Stores about `value` at the start of `bytes`.
    pub fn write(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::E8M0 => bytes[0] = (value.to_bits() >> 23) as u8,
            Self::Nibbles => {
                let half = f16::from_f32(value).to_bits();
                for (field, top) in bytes[1..8].iter_mut().step_by(2).enumerate() {
                    *top = *top & 15 | ((half >> (4 * field)) as u8) << 4;
                }
            }
        }
    }
}

// What rows have in common.
const DENSE: Format = Format {
    gguf_id: None,
    wide: 0..0,
    scale: Scale::F16,
    scale_offsets: &[],
    has_minimum: false,
    group: 32,
    bits: 4,
    zero: 0,
    grid: None,
    run_gap: 1,
    peak: 16.0,
    encode: None,
};
const SYMMETRIC: Format = Format { scale_offsets: &[0], ..DENSE };
const AFFINE: Format = Format { scale_offsets: &[0, 2], has_minimum: true, ..DENSE };
const SIGNED: Format = Format { bits: 8, zero: 128, peak: 100.0, ..SYMMETRIC };
/// A level of a grid and a sign make a code.
const SIGNED_GRID: Format = Format { bits: 7, zero: 64, peak: 100.0, ..SYMMETRIC };
/// A level of a grid and a shift of one eighth, up or down.
const SHIFTED_GRID: Format = Format { grid: Some(Grid::IQ1), bits: 5, zero: 9, ..SYMMETRIC };
const K_AFFINE: Format = Format { run_gap: 2, peak: 1000.0, ..AFFINE };
const K_NARROW: Format = Format { run_gap: 2, group: 16, ..DENSE };

/// A row is a name, the elements and the bytes of a block, its decoder, and how its [`Format`] differs from a base.
macro_rules! types {
    ($($(#[$doc:meta])* $name:ident: $len:literal in $bytes:literal, $decoder:ident, $base:ident { $($field:ident: $value:expr),* })+) => {
        /// How elements are stored. The block types of GGUF files have the byte layout that they have there.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types)]
        pub enum DType {
            $($(#[$doc])* $name,)+
        }

        impl DType {
            const ALL: &[Self] = &[$(Self::$name,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)+ }
            }

            /// Elements in one block; 1 for the plain types.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$name => $len,)+ }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)+ }
            }

            pub const fn format(self) -> &'static Format {
                match self { $(Self::$name => &Format { $($field: $value,)* ..$base },)+ }
            }

            pub(crate) fn decode_blocks(self, bytes: &[u8], out: &mut [f32]) {
                match self { $(Self::$name => decode::each::<$bytes, $len>(bytes, out, decode::$decoder),)+ }
            }
        }
    };
}

types! {
    U32: 1 in 4, whole, DENSE {}
    F32: 1 in 4, single, DENSE { gguf_id: Some(0) }
    F16: 1 in 2, half, DENSE { gguf_id: Some(1) }
    BF16: 1 in 2, brain, DENSE { gguf_id: Some(30) }
    Q4_0: 32 in 18, q4_0, SYMMETRIC { gguf_id: Some(2), wide: 2..18, zero: 8, encode: Some(encode::q4_0) }
    Q4_1: 32 in 20, q4_1, AFFINE { gguf_id: Some(3), wide: 4..20 }
    Q5_0: 32 in 22, q5_0, SYMMETRIC { gguf_id: Some(6), wide: 6..22, bits: 5, zero: 16 }
    Q5_1: 32 in 24, q5_1, AFFINE { gguf_id: Some(7), wide: 8..24, bits: 5 }
    Q8_0: 32 in 34, q8_0, SIGNED { gguf_id: Some(8), wide: 2..34, encode: Some(encode::q8_0) }
    Q2_K: 256 in 84, q2_k, K_NARROW {
        gguf_id: Some(10), wide: 0..80, scale_offsets: &[80, 82], has_minimum: true, bits: 2
    }
    Q3_K: 256 in 110, q3_k, K_NARROW {
        gguf_id: Some(11), wide: 0..96, scale_offsets: &[108], bits: 3, zero: 4, peak: 100.0
    }
    Q4_K: 256 in 144, q4_k, K_AFFINE { gguf_id: Some(12), wide: 0..144 }
    Q5_K: 256 in 176, q5_k, K_AFFINE { gguf_id: Some(13), wide: 0..176, bits: 5 }
    Q6_K: 256 in 210, q6_k, K_NARROW {
        gguf_id: Some(14), wide: 0..208, scale_offsets: &[208], bits: 6, zero: 32, run_gap: 4, peak: 1000.0
    }
    IQ4_NL: 32 in 18, iq4_nl, SIGNED { gguf_id: Some(20), wide: 2..18 }
    IQ4_XS: 256 in 136, iq4_xs, SIGNED { gguf_id: Some(23), wide: 8..136, peak: 1000.0 }
    IQ3_S: 256 in 110, iq3_s, SIGNED_GRID { gguf_id: Some(21), wide: 2..110, grid: Some(Grid::IQ3_S), peak: 250.0 }
    IQ3_XXS: 256 in 98, iq3_xxs, SIGNED_GRID {
        gguf_id: Some(18), wide: 2..98, grid: Some(Grid::IQ3_XXS), peak: 250.0
    }
    IQ2_S: 256 in 82, iq2_s, SIGNED_GRID { gguf_id: Some(22), wide: 2..82, grid: Some(Grid::IQ2_S), group: 16 }
    IQ2_XS: 256 in 74, iq2_xs, SIGNED_GRID { gguf_id: Some(17), wide: 2..74, grid: Some(Grid::IQ2_XS), group: 16 }
    IQ2_XXS: 256 in 66, iq2_xxs, SIGNED_GRID { gguf_id: Some(16), wide: 2..66, grid: Some(Grid::IQ2_XXS) }
    IQ1_M: 256 in 56, iq1_m, SHIFTED_GRID {
        gguf_id: Some(29), wide: 0..56, scale: Scale::Nibbles, scale_offsets: &[48], group: 16
    }
    IQ1_S: 256 in 50, iq1_s, SHIFTED_GRID { gguf_id: Some(19), wide: 2..50 }
    MXFP4: 32 in 17, mxfp4, SYMMETRIC {
        gguf_id: Some(39), wide: 1..17, scale: Scale::E8M0, bits: 5, zero: 16, peak: 2.0
    }
    Q2_0: 64 in 18, q2_0, SYMMETRIC { gguf_id: Some(42), wide: 2..18, group: 64, bits: 2, zero: 1, peak: 2.0 }
    Q1_0: 128 in 18, q1_0, SYMMETRIC { gguf_id: Some(41), wide: 2..18, group: 128, bits: 2, zero: 1, peak: 1.0 }
    /// MXFP4's nibbles after an f16 scale for each 16. This and the rest are in no file. NVFP4 is converted to it, since
    /// that has a further scale for a whole matrix.
    FP4_G16: 32 in 20, fp4_g16, SYMMETRIC { wide: 4..20, scale_offsets: &[0, 2], group: 16, bits: 5, zero: 16, peak: 12.0 }
    /// An f16 scale and offset, and for each 32 elements eight bytes with their two bits. MLX's tensors are converted to this
    /// and the next four.
    Q2_G64: 64 in 20, q2_g64, AFFINE { wide: 4..20, group: 64, bits: 2, peak: 4.0 }
    /// The same, with four bytes of third bits before each eight.
    Q3_G64: 64 in 28, q3_g64, AFFINE { wide: 4..28, group: 64, bits: 3, peak: 8.0 }
    /// Q4_1 with one scale and offset for two of its blocks.
    Q4_G64: 64 in 36, q4_1, AFFINE { wide: 4..36, group: 64 }
    /// An f16 scale and offset, eight bytes with the codes' high two bits, and Q4_1's nibbles.
    Q6_G32: 32 in 28, q6_g32, AFFINE { wide: 12..28, bits: 6, peak: 64.0 }
    /// An f16 scale and offset, and a byte for each code with its top bit flipped, as if it were signed.
    Q8_G32: 32 in 36, q8_g32, AFFINE { wide: 4..36, bits: 8, zero: 128, peak: 256.0 }
}

impl DType {
    /// Every type that an activation can have.
    pub const DENSE: [Self; 3] = [Self::F32, Self::F16, Self::BF16];

    /// Every type that a weight can have, which is all but U32.
    pub const WEIGHTS: [Self; Self::ALL.len() - 1] = *Self::ALL.last_chunk().unwrap();

    /// Every type that a weight in a GGUF file can have.
    pub fn in_gguf() -> impl Iterator<Item = Self> {
        Self::WEIGHTS.into_iter().filter(|dtype| dtype.format().gguf_id.is_some())
    }

    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Bytes taken by `elements`, which must be whole blocks.
    pub const fn bytes(self, elements: usize) -> usize {
        elements / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
