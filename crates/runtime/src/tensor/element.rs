//! Element types, on the device and on the host.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

macro_rules! types {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// How elements are stored.
        ///
        /// A tensor is F32, F16 or BF16. A [`Weight`](super::Weight) may also have one of the block types,
        /// whose bytes lie as in a GGUF file.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $name,)+
        }

        impl DType {
            pub(super) fn inner(self) -> pewter_graph::DType {
                match self {
                    $(Self::$name => pewter_graph::DType::$name,)+
                }
            }
        }
    };
}

types! {
    /// IEEE single precision.
    F32,
    /// IEEE half precision, which ends at 65504.
    F16,
    /// The upper half of an F32: its range, with 8 significant bits.
    BF16,
    /// Blocks of 32 in 18 bytes.
    Q4_0,
    /// Blocks of 32 in 20 bytes.
    Q4_1,
    /// Blocks of 32 in 22 bytes.
    Q5_0,
    /// Blocks of 32 in 24 bytes.
    Q5_1,
    /// Blocks of 32 in 34 bytes.
    Q8_0,
    /// Blocks of 256 in 84 bytes.
    Q2_K,
    /// Blocks of 256 in 110 bytes.
    Q3_K,
    /// Blocks of 256 in 144 bytes.
    Q4_K,
    /// Blocks of 256 in 176 bytes.
    Q5_K,
    /// Blocks of 256 in 210 bytes.
    Q6_K,
    /// Blocks of 32 in 18 bytes.
    IQ4_NL,
    /// Blocks of 256 in 136 bytes.
    IQ4_XS,
}

impl DType {
    /// The elements in a block: 1 for F32, F16 and BF16. A weight's rows are whole blocks.
    pub fn block_len(self) -> usize {
        self.inner().block_len()
    }

    /// The bytes of a block.
    pub fn block_bytes(self) -> usize {
        self.inner().block_bytes()
    }

    pub(super) fn is_dense(self) -> bool {
        self.block_len() == 1
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A number that tensors are written from and read into: `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Copy + Default + Send + Sync + 'static + sealed::Convert {
    /// Its type on a device.
    const DTYPE: DType;
}

mod sealed {
    pub trait Convert: bytemuck::Pod {
        fn widen(from: &[Self], to: &mut [f32]);
        fn narrow(from: &[f32], to: &mut [Self]);
    }
}

macro_rules! element {
    ($($type:ty: $dtype:ident, $widen:expr, $narrow:expr;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Convert for $type {
            fn widen(from: &[Self], to: &mut [f32]) {
                $widen(from, to)
            }

            fn narrow(from: &[f32], to: &mut [Self]) {
                $narrow(to, from)
            }
        }
    )+};
}

element! {
    f32: F32, |from, to: &mut [f32]| to.copy_from_slice(from), <[f32]>::copy_from_slice;
    f16: F16, <[f16]>::convert_to_f32_slice, <[f16]>::convert_from_f32_slice;
    bf16: BF16, <[bf16]>::convert_to_f32_slice, <[bf16]>::convert_from_f32_slice;
}

/// Rounds to the nearest, and to even in a tie.
pub(super) fn convert<From: Element, To: Element>(from: &[From], to: &mut [To]) {
    let mut wide = [0.0; 1024];
    for (from, to) in from.chunks(wide.len()).zip(to.chunks_mut(wide.len())) {
        From::widen(from, &mut wide[..from.len()]);
        To::narrow(&wide[..from.len()], to);
    }
}
