//! The codebooks of the IQ1 to IQ3 types, in which one index stands for several elements.
//!
//! They are part of the GGUF format, as ggml defines it. `tools/reference/block_fixtures.py` writes `grids.bin` from
//! those of the `gguf` package.

/// The entries of all grids, one after another. Each element is a nibble that names one of its grid's levels: the
/// first four are the low nibbles of an entry's bytes, and any others the high ones.
pub static ENTRIES: [u32; 4608] = {
    let (words, mut entries, mut at) = (include_bytes!("grids.bin").as_chunks().0, [0; _], 0);
    while at < entries.len() {
        entries[at] = u32::from_le_bytes(words[at]);
        at += 1;
    }
    entries
};

#[derive(Debug, Clone, Copy)]
pub struct Grid {
    /// Where it starts in [`ENTRIES`], and how many it has: a power of two.
    pub start: usize,
    pub count: usize,
    /// The elements in an entry, 4 or 8.
    pub len: usize,
    pub levels: &'static [i8],
}

impl Grid {
    pub const IQ2_XXS: Self = Self { start: 0, count: 256, len: 8, levels: &[8, 25, 43] };
    pub const IQ2_XS: Self = Self { start: 256, count: 512, ..Self::IQ2_XXS };
    pub const IQ2_S: Self = Self { start: 768, count: 1024, ..Self::IQ2_XXS };
    pub const IQ3_XXS: Self =
        Self { start: 1792, count: 256, len: 4, levels: &[4, 12, 20, 28, 36, 44, 52, 62] };
    pub const IQ3_S: Self = Self { start: 2048, count: 512, len: 4, levels: &[1, 3, 5, 7, 9, 11, 13, 15] };
    /// In eighths, so that a shift of one eighth is whole too.
    pub const IQ1: Self = Self { start: 2560, count: 2048, len: 8, levels: &[-8, 0, 8] };

    /// Element `i` of the entry at `index`.
    pub fn element(&self, index: usize, i: usize) -> i8 {
        self.levels[(ENTRIES[self.start + index] >> (i % 4 * 8 + i / 4 * 4) & 15) as usize]
    }
}
