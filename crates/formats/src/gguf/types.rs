//! GGUF's numbers for the element types that Pewter can only name.

use pewter_graph::DType;

use crate::ElementType;

/// The type, with the elements and bytes in one of its blocks if they are known.
pub(super) fn element_type(id: u32) -> (ElementType, Option<(usize, usize)>) {
    if let Some(dtype) = DType::in_gguf().find(|dtype| dtype.format().gguf_id == Some(id)) {
        return (ElementType::Supported(dtype), Some((dtype.block_len(), dtype.block_bytes())));
    }
    let other = |name: &str, len: usize, bytes: usize| (ElementType::Other(name.into()), Some((len, bytes)));
    match id {
        9 => other("Q8_1", 32, 36),
        15 => other("Q8_K", 256, 292),
        16 => other("IQ2_XXS", 256, 66),
        17 => other("IQ2_XS", 256, 74),
        18 => other("IQ3_XXS", 256, 98),
        19 => other("IQ1_S", 256, 50),
        21 => other("IQ3_S", 256, 110),
        22 => other("IQ2_S", 256, 82),
        24 => other("I8", 1, 1),
        25 => other("I16", 1, 2),
        26 => other("I32", 1, 4),
        27 => other("I64", 1, 8),
        28 => other("F64", 1, 8),
        29 => other("IQ1_M", 256, 56),
        31 => other("Q4_0_4_4", 32, 18),
        32 => other("Q4_0_4_8", 32, 18),
        33 => other("Q4_0_8_8", 32, 18),
        34 => other("TQ1_0", 256, 54),
        35 => other("TQ2_0", 256, 66),
        39 => other("MXFP4", 32, 17),
        40 => other("NVFP4", 64, 36),
        41 => other("Q1_0", 128, 18),
        42 => other("Q2_0", 64, 18),
        43 => other("F8_E4M3", 1, 1),
        _ => (ElementType::Other(format!("type {id}")), None),
    }
}
