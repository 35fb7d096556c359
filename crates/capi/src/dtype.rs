//! Element types.

use std::mem::MaybeUninit;

use pewter::tensor::DType;

use crate::arguments::{choose, given};
use crate::status::{Failure, PEWTER_ERROR_INTERNAL, Result, call, pewter_status};

/// How elements are stored. A tensor is PEWTER_F32, PEWTER_F16 or PEWTER_BF16, and a weight may also have a
/// block type such as PEWTER_Q8_0. The numbers and the bytes of a block are those of a GGUF file.
pub type pewter_dtype = i32;

/// pewter_dtype: IEEE single precision.
pub const PEWTER_F32: pewter_dtype = 0;
/// IEEE half precision, which ends at 65504.
pub const PEWTER_F16: pewter_dtype = 1;
/// The upper half of an F32: its range, with 8 significant bits.
pub const PEWTER_BF16: pewter_dtype = 30;
/// Blocks of 32 in 18 bytes.
pub const PEWTER_Q4_0: pewter_dtype = 2;
/// Blocks of 32 in 20 bytes.
pub const PEWTER_Q4_1: pewter_dtype = 3;
/// Blocks of 32 in 22 bytes.
pub const PEWTER_Q5_0: pewter_dtype = 6;
/// Blocks of 32 in 24 bytes.
pub const PEWTER_Q5_1: pewter_dtype = 7;
/// Blocks of 32 in 34 bytes.
pub const PEWTER_Q8_0: pewter_dtype = 8;
/// Blocks of 256 in 84 bytes.
pub const PEWTER_Q2_K: pewter_dtype = 10;
/// Blocks of 256 in 110 bytes.
pub const PEWTER_Q3_K: pewter_dtype = 11;
/// Blocks of 256 in 144 bytes.
pub const PEWTER_Q4_K: pewter_dtype = 12;
/// Blocks of 256 in 176 bytes.
pub const PEWTER_Q5_K: pewter_dtype = 13;
/// Blocks of 256 in 210 bytes.
pub const PEWTER_Q6_K: pewter_dtype = 14;
/// Blocks of 32 in 18 bytes.
pub const PEWTER_IQ4_NL: pewter_dtype = 20;
/// Blocks of 256 in 136 bytes.
pub const PEWTER_IQ4_XS: pewter_dtype = 23;

const TYPES: [(pewter_dtype, DType); 15] = [
    (PEWTER_F32, DType::F32),
    (PEWTER_F16, DType::F16),
    (PEWTER_BF16, DType::BF16),
    (PEWTER_Q4_0, DType::Q4_0),
    (PEWTER_Q4_1, DType::Q4_1),
    (PEWTER_Q5_0, DType::Q5_0),
    (PEWTER_Q5_1, DType::Q5_1),
    (PEWTER_Q8_0, DType::Q8_0),
    (PEWTER_Q2_K, DType::Q2_K),
    (PEWTER_Q3_K, DType::Q3_K),
    (PEWTER_Q4_K, DType::Q4_K),
    (PEWTER_Q5_K, DType::Q5_K),
    (PEWTER_Q6_K, DType::Q6_K),
    (PEWTER_IQ4_NL, DType::IQ4_NL),
    (PEWTER_IQ4_XS, DType::IQ4_XS),
];

pub(crate) fn from_number(number: pewter_dtype) -> Result<DType> {
    choose("dtype", number, &TYPES, "a type such as PEWTER_F32")
}

pub(crate) fn to_number(dtype: DType) -> Result<pewter_dtype> {
    let unknown =
        || Failure { status: PEWTER_ERROR_INTERNAL, message: format!("{dtype} has no number in C") };
    TYPES.iter().find(|(_, known)| *known == dtype).map(|&(number, _)| number).ok_or_else(unknown)
}

/// The elements and the bytes in a block of this type. F32, F16 and BF16 have blocks of one element.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_dtype_block(
    dtype: pewter_dtype,
    out_elements: Option<&mut MaybeUninit<usize>>,
    out_bytes: Option<&mut MaybeUninit<usize>>,
) -> pewter_status {
    call(|| {
        let (elements, bytes) = (given("out_elements", out_elements)?, given("out_bytes", out_bytes)?);
        let dtype = from_number(dtype)?;
        elements.write(dtype.block_len());
        bytes.write(dtype.block_bytes());
        Ok(())
    })
}
