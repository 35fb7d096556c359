//! Gives a GPU the kernel shapes that were measured on it, and measures them the first time.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use pewter_gpu::{Gpu, Measured, Tuning};
use pewter_graph::{Error, Graph, Result};
use serde::{Deserialize, Serialize};

use crate::check;
use crate::kept::Kept;

const FOLDER: &str = "tunings-v1";
/// One may have been interrupted, but a second suggests that the driver crashes on some option.
const MAX_UNFINISHED: u32 = 2;

#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The time that the measurement had. If it is not complete, only a longer one replaces it, so that a
    /// model keeps its kernels, and with them its bits, from one run to the next.
    seconds: f64,
    complete: bool,
    /// Measurements that began since the last one that ended.
    unfinished: u32,
    choices: BTreeMap<String, String>,
}

pub(crate) fn tuned(cache: &Path, gpu: &Gpu, graph: &Graph, budget: Duration) -> Result<Gpu> {
    let (kept, seconds) = (Kept::new(cache, FOLDER, gpu, check::identity(graph)), budget.as_secs_f64());
    let mut record = kept.read::<Record>().unwrap_or_default();
    if !record.complete && record.seconds < seconds && record.unfinished < MAX_UNFINISHED {
        record.unfinished += 1;
        // The self-check warns of a folder that cannot be written.
        if kept.write(&record).is_ok() {
            let Measured { choices, complete } = match gpu.measure(graph, budget) {
                Err(Error::Device(cause)) => {
                    tracing::warn!("kernels keep their usual shapes, because {cause}");
                    Measured::default()
                }
                measured => measured?,
            };
            record = Record { seconds, complete, unfinished: 0, choices };
            kept.write(&record).unwrap_or_else(|cause| tracing::warn!("{cause}, so kernels are timed again"));
        }
    }
    Ok(gpu.with_tuning(Tuning { choices: record.choices, ..gpu.target().tuning.clone() }))
}
