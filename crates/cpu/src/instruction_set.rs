//! Which of the fast path's instruction sets to use.

use std::ffi::OsStr;
use std::sync::Arc;

use pewter_graph::{Claim, Error, Graph, Program, Result};

use crate::fast::{Arrays, Fast, Products};
use crate::host;
use crate::pool::Pool;
use crate::program::CpuProgram;
use crate::simd::{self, Portable, Simd};

const CAP_VARIABLE: &str = "PEWTER_CPU_ISA";

struct Choice {
    /// As [`CAP_VARIABLE`] spells it.
    key: &'static str,
    detect: fn() -> Option<InstructionSet>,
}

/// Best first.
const CHOICES: &[Choice] = &[
    #[cfg(target_arch = "x86_64")]
    Choice {
        key: "avx512",
        detect: || simd::Avx512::detect().map(|simd| InstructionSet::of("AVX-512 VNNI", simd, simd)),
    },
    #[cfg(target_arch = "x86_64")]
    Choice {
        key: "avx-vnni",
        detect: || simd::AvxVnni::detect().map(|simd| InstructionSet::of("AVX-VNNI", simd.narrow(), simd)),
    },
    #[cfg(target_arch = "x86_64")]
    Choice {
        key: "avx2",
        detect: || simd::Avx2::detect().map(|simd| InstructionSet::of("AVX2", simd, simd)),
    },
    #[cfg(target_arch = "aarch64")]
    Choice {
        key: "i8mm",
        detect: || simd::NeonI8mm::detect().map(|simd| InstructionSet::of("NEON i8mm", simd.narrow(), simd)),
    },
    #[cfg(target_arch = "aarch64")]
    Choice {
        key: "neon",
        detect: || simd::Neon::detect().map(|simd| InstructionSet::of("NEON", simd, simd)),
    },
    Choice { key: "portable", detect: || Some(InstructionSet::of("portable", Portable, simd::Portable)) },
];

/// The flag is that of [`crate::Cpu::with_float_activations`].
type Compile = dyn Fn(Arc<Pool>, &Graph, Claim, bool) -> Result<Box<dyn Program>> + Send + Sync;

/// The fast path, built for one instruction set.
pub struct InstructionSet {
    pub name: &'static str,
    /// Rows in a panel of a quantised weight.
    pub panel_rows: usize,
    pub compile: Box<Compile>,
    pub arrays: Box<dyn Fn(Arc<Pool>) -> Arrays + Send + Sync>,
}

impl InstructionSet {
    /// Sets that differ only in their `int8` products share the code of all other kernels.
    fn of<S: Simd>(name: &'static str, simd: S, int8: impl Simd) -> Self {
        Self::with_products(name, simd, Arc::new(int8))
    }

    fn with_products<S: Simd>(name: &'static str, simd: S, products: Arc<dyn Products>) -> Self {
        let (panel_rows, shared) = (products.panel_rows(), products.clone());
        let compile = move |pool, graph: &Graph, claim, float_activations| {
            CpuProgram::boxed(graph, Fast::new(simd, shared.clone(), pool, graph, float_activations)?, claim)
        };
        let arrays = move |pool| Arrays::new(simd, products.clone(), pool);
        Self { name, panel_rows, compile: Box::new(compile), arrays: Box::new(arrays) }
    }

    /// All that the processor has, best first.
    pub fn all() -> impl Iterator<Item = Self> {
        CHOICES.iter().filter_map(|choice| (choice.detect)())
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
        let allowed = CHOICES.iter().skip_while(|choice| !cap.is_empty() && cap != choice.key);
        allowed.filter_map(|choice| (choice.detect)()).next().ok_or_else(|| {
            let keys = CHOICES.iter().rev().map(|choice| choice.key).collect::<Vec<_>>().join(", ");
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
