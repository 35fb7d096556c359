use pewter_graph::{Result, Rows, Tensor};
use serde::Serialize;

use super::{Bindings, Lowering, Operand};
use crate::dispatch::Resource;

const THREADS: usize = 256;
/// The kernel carries token ids as f32.
const LARGEST_VOCABULARY: usize = 1 << 24;

#[derive(Serialize)]
struct Sample {
    /// Which of the three dispatches it is.
    phase: &'static str,
    logits: Operand,
    vocabulary: usize,
    /// A workgroup takes a `chunk` of logits.
    chunks: usize,
    chunk: usize,
    threads: usize,
}

impl Lowering<'_> {
    pub(super) fn sample(&mut self, logits: Tensor, out: Tensor) -> Result<()> {
        let vocabulary = self.graph.info(logits).shape.last();
        if vocabulary > LARGEST_VOCABULARY {
            return Err(
                self.unsupported(format!("a vocabulary of {vocabulary}: the most is {LARGEST_VOCABULARY}"))
            );
        }
        self.begin("sample");
        // Top-k shortens the list of candidates only while k is at most the number of chunks.
        let chunk = (vocabulary / THREADS).next_power_of_two().clamp(THREADS, 4 * THREADS);
        let chunks = vocabulary.div_ceil(chunk);
        let (logits, out) = (self.operand(logits), self.operand(out));
        let adjusted = self.scratch(Rows::Outputs, vocabulary);
        let summaries = self.scratch(Rows::Outputs, 4 * chunks);
        let candidates = self.scratch(Rows::Outputs, vocabulary + 1);
        let parameters = |phase| Sample { phase, logits, vocabulary, chunks, chunk, threads: THREADS };
        let scratch = |summarizes: bool, lists: bool| {
            let bindings = Bindings::new().with("adjusted", adjusted, summarizes);
            bindings.with("summaries", summaries, summarizes).with("candidates", candidates, lists)
        };
        let bindings = scratch(true, true).read("logits", logits).read("sampled", Resource::Sampled);
        self.emit("sample", "scan", bindings, parameters("scan"), move |step| [chunks, step.samples, 1]);
        self.emit("sample", "gather", scratch(false, true), parameters("gather"), move |step| {
            [chunks, step.samples, usize::from(!step.greedy)]
        });
        let bindings = scratch(false, false).write("out", out).write("drawn", Resource::Sampled);
        self.emit("sample", "pick", bindings, parameters("pick"), |step| [1, step.samples, 1]);
        Ok(())
    }
}
