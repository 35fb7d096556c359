//! What the self-check found, kept on disk so that it runs once for a device, a driver and a model's shapes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::Path;

use pewter_gpu::Gpu;
use pewter_graph::{Graph, Result};
use serde::{Deserialize, Serialize};

use super::Demotions;
use crate::kept::Kept;

/// The folder's name is the format's version. A file that cannot be read only costs another check.
const FOLDER: &str = "verdicts-v1";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub demotions: Demotions,
    /// Nodes that no tier computes correctly.
    pub on_cpu: Vec<Range<usize>>,
    /// A line for the user about each of those.
    pub findings: Vec<String>,
}

impl Verdict {
    /// The verdict on `gpu` for `graph`, whose kernels `identity` stands for: from `cache`, or else from
    /// `examine`.
    pub fn remembered(
        cache: Option<&Path>,
        gpu: &Gpu,
        graph: &Graph,
        identity: u64,
        examine: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let Some(cache) = cache else { return examine() };
        let kept = Kept::new(cache, FOLDER, gpu, identity);
        let known = kept.read::<Self>();
        let in_graph = |nodes: &Range<usize>| nodes.start < nodes.end && graph.stage(nodes.clone()).is_ok();
        if let Some(verdict) = known.filter(|verdict| verdict.on_cpu.iter().all(in_graph)) {
            return Ok(verdict);
        }
        let verdict = examine()?;
        if let Err(cause) = kept.write(&verdict) {
            tracing::warn!(
                "{cause}, so the GPU is checked at each start; PEWTER_CACHE_DIR sets another folder"
            );
        }
        Ok(verdict)
    }
}

/// A hash of everything about a graph that its kernels can depend on.
pub(crate) fn identity(graph: &Graph) -> u64 {
    let mut hasher = DefaultHasher::new();
    graph.structure().hash(&mut hasher);
    hasher.finish()
}
