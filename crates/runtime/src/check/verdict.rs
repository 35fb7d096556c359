//! What the self-check found, kept on disk so that it runs once for a device, a driver and a model's shapes.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::Path;

use pewter_gpu::Gpu;
use pewter_graph::{Graph, Result};
use serde::{Deserialize, Serialize};

use super::Demotions;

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
        let path = cache.join(FOLDER).join(format!("{:016x}-{:016x}.json", gpu.fingerprint(), identity));
        let known = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        let in_graph = |nodes: &Range<usize>| nodes.start < nodes.end && graph.stage(nodes.clone()).is_ok();
        if let Some(verdict) = known.filter(|verdict| verdict.on_cpu.iter().all(in_graph)) {
            return Ok(verdict);
        }
        let verdict = examine()?;
        if let Err(error) = verdict.save(&path) {
            tracing::warn!(
                "cannot write {} ({error}), so the GPU is checked at each start; PEWTER_CACHE_DIR sets another folder",
                path.display()
            );
        }
        Ok(verdict)
    }

    fn save(&self, path: &Path) -> std::io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer_pretty(&mut partial, self)?;
        Ok(partial.persist(path).map(drop)?)
    }
}

/// A hash of everything about a graph that its kernels can depend on.
pub(crate) fn identity(graph: &Graph) -> u64 {
    let mut hasher = DefaultHasher::new();
    graph.structure().hash(&mut hasher);
    hasher.finish()
}
