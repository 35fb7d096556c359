//! Which of the fast path's instruction sets to use.

use std::ffi::OsStr;
use std::sync::Arc;

use pewter_graph::{Error, Result};

use crate::host;
use crate::ops::{Products, RowKernels, Vectors};
use crate::simd::{self, Simd};

const CAP_VARIABLE: &str = "PEWTER_CPU_ISA";

/// The fast path's kernels, as they are compiled for one instruction set.
#[derive(Clone)]
pub struct InstructionSet {
    pub name: &'static str,
    pub rows: Arc<dyn RowKernels>,
    pub vectors: Arc<dyn Vectors>,
    pub products: Arc<dyn Products>,
}

/// Each set of the target, best first: how [`CAP_VARIABLE`] spells it, and its kernels if the processor has it.
fn choices() -> Vec<(&'static str, Option<InstructionSet>)> {
    /// Sets that differ only in their `int8` products share the code of all other kernels.
    fn set(name: &'static str, simd: impl Simd, int8: impl Simd) -> InstructionSet {
        let (rows, vectors, products) = (Arc::new(simd), Arc::new(simd.narrow()), Arc::new(int8));
        InstructionSet { name, rows, vectors, products }
    }
    vec![
        #[cfg(target_arch = "x86_64")]
        ("avx512", simd::Avx512::detect().map(|simd| set("AVX-512 VNNI", simd, simd))),
        #[cfg(target_arch = "x86_64")]
        ("avx-vnni", simd::AvxVnni::detect().map(|simd| set("AVX-VNNI", simd.narrow(), simd))),
        #[cfg(target_arch = "x86_64")]
        ("avx2", simd::Avx2::detect().map(|simd| set("AVX2", simd, simd))),
        #[cfg(target_arch = "aarch64")]
        ("i8mm", simd::NeonI8mm::detect().map(|simd| set("NEON i8mm", simd.narrow(), simd))),
        #[cfg(target_arch = "aarch64")]
        ("neon", simd::Neon::detect().map(|simd| set("NEON", simd, simd))),
        ("portable", Some(set("portable", simd::Portable, simd::Portable))),
    ]
}

impl InstructionSet {
    /// All that the processor has, best first.
    pub fn all() -> impl Iterator<Item = Self> {
        choices().into_iter().filter_map(|(_, set)| set)
    }

    /// The best that the processor has and the environment allows.
    pub fn best() -> Result<Self> {
        let asked = std::env::var_os(CAP_VARIABLE).filter(|cap| !cap.is_empty());
        Self::best_within(
            &asked.unwrap_or_else(|| usual_cap(&host::processor_name().unwrap_or_default()).into()),
        )
    }

    /// An empty `cap` allows all.
    pub fn best_within(cap: &OsStr) -> Result<Self> {
        let mut allowed = choices().into_iter().skip_while(|(key, _)| !cap.is_empty() && cap != *key);
        allowed.find_map(|(_, set)| set).ok_or_else(|| {
            let keys = Vec::from_iter(choices().into_iter().rev().map(|(key, _)| key)).join(", ");
            Error::Invalid(format!("{CAP_VARIABLE} is {cap:?}; unset it or set it to one of {keys}"))
        })
    }
}

/// The cap for a user who sets none. The M2 and the M3 have i8mm, but other engines report that the M3 multiplies
/// no faster with it, so that its shuffles are a loss.
pub fn usual_cap(processor: &str) -> &'static str {
    let words = Vec::from_iter(processor.split(' '));
    if matches!(words[..], ["Apple", "M2" | "M3", ..]) { "neon" } else { "" }
}
