use std::fmt;

/// How elements are stored. The block types of GGUF files have the byte layout that they have there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(non_camel_case_types)]
pub enum DType {
    U32,
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    /// Q4_1 with one scale and offset for two of its blocks. This and the next two are in no file:
    /// [`crate::blocks::Affine`] makes them.
    Q4_G64,
    /// An f16 scale and offset, eight bytes with the codes' high two bits, and Q4_1's nibbles.
    Q6_G32,
    /// An f16 scale and offset, and a byte for each code with its top bit flipped, as if it were signed.
    Q8_G32,
}

impl DType {
    /// Every type that an activation can have.
    pub const DENSE: [Self; 3] = [Self::F32, Self::F16, Self::BF16];

    /// Every type that a weight in a GGUF file can have.
    pub const GGUF: [Self; 15] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    /// Every type that a weight can have.
    pub const WEIGHTS: [Self; 18] = {
        let mut all = [Self::F32; 18];
        let (gguf, affine) = all.split_at_mut(Self::GGUF.len());
        gguf.copy_from_slice(&Self::GGUF);
        affine.copy_from_slice(&[Self::Q4_G64, Self::Q6_G32, Self::Q8_G32]);
        all
    };

    /// Elements and bytes in one block.
    const fn block(self) -> (usize, usize) {
        match self {
            Self::U32 | Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
            Self::Q4_G64 => (64, 36),
            Self::Q6_G32 => (32, 28),
            Self::Q8_G32 => (32, 36),
        }
    }

    /// Elements in one block; 1 for the plain types.
    pub const fn block_len(self) -> usize {
        self.block().0
    }

    pub const fn block_bytes(self) -> usize {
        self.block().1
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
