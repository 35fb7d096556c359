//! The program, and the steps that are on its device. One thread at a time has it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pewter_graph::{Error, KernelTime, Program, Result, Tensor};
use pewter_models::MediaInputs;

use super::goal::Kind;
use super::media_upload::MediaUpload;
use super::plan::Plan;
use super::{Drafter, STEP_TOKENS, SequenceId};

/// About how long prompts may hold up each token of the replies that are under way.
const STALL: Duration = Duration::from_millis(100);
/// Fewer would spend more time reading weights than using them.
const MIN_CHUNK: usize = 32;

/// The results and the inputs of a model's graph.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    pub logits: Tensor,
    pub sampled: Tensor,
    pub hidden: Tensor,
    pub media_embeddings: Option<MediaInputs>,
    /// The input of a model with cross-attention.
    pub source: Option<Tensor>,
}

pub(super) struct Runner {
    program: Box<dyn Program>,
    layout: Layout,
    media_upload: Option<MediaUpload>,
    /// Submitted steps, oldest first, each with the time that submitting it took.
    in_flight: VecDeque<(Plan, Duration)>,
    /// Prompt tokens that take about [`STALL`].
    chunk: usize,
    pub drafter: Option<Box<dyn Drafter>>,
}

impl Runner {
    pub fn new(program: Box<dyn Program>, layout: Layout) -> Self {
        Self {
            program,
            layout,
            media_upload: layout.media_embeddings.map(MediaUpload::new),
            in_flight: VecDeque::new(),
            chunk: MIN_CHUNK,
            drafter: None,
        }
    }

    /// For changing its capacity, after which its inputs must be written again.
    pub fn program(&mut self) -> &mut dyn Program {
        self.media_upload.iter_mut().for_each(MediaUpload::forget);
        &mut *self.program
    }

    pub fn prompt_chunk(&self) -> usize {
        self.chunk
    }

    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// A device that works alongside the host is kept a step ahead.
    pub fn has_room(&self) -> bool {
        self.in_flight.len() < if self.program.is_asynchronous() { 2 } else { 1 }
    }

    /// A sequence's row in a step that is still drawing its next token.
    pub fn drawing_row(&self, id: SequenceId, epoch: u64) -> Option<usize> {
        let draws = self.in_flight.iter().filter(|(plan, _)| plan.kind == Kind::Draw);
        let mut shares = draws.flat_map(|(plan, _)| &plan.shares);
        let found =
            shares.find(|(member, share)| *member == id && share.epoch == epoch && !share.rows.is_empty());
        found.map(|(_, share)| share.rows.start)
    }

    /// Gives the plan back if it fails.
    pub fn submit(&mut self, mut plan: Plan) -> Option<(Plan, Error)> {
        let Layout { logits, sampled, hidden, .. } = self.layout;
        let reads: &[Tensor] = match plan.kind {
            _ if plan.step.outputs.is_empty() => &[],
            Kind::Draw if plan.with_logits => &[sampled, logits],
            Kind::Draw => &[sampled],
            Kind::Hidden => &[hidden],
            Kind::Logits | Kind::Cache => &[logits],
        };
        let start = Instant::now();
        match self.fill_inputs(&mut plan).and_then(|()| self.program.submit(&plan.step, reads)) {
            Ok(()) => {
                self.in_flight.push_back((plan, start.elapsed()));
                None
            }
            Err(error) => Some((plan, error)),
        }
    }

    /// Waits for the oldest step, if there is one, and gives what it read.
    pub fn finish(&mut self) -> Option<(Plan, Result<Vec<Vec<u8>>>)> {
        let (plan, submitting) = self.in_flight.pop_front()?;
        let (start, reads) = (Instant::now(), self.program.wait());
        let tokens = plan.step.tokens.len();
        if tokens >= MIN_CHUNK {
            let fitting = tokens as f64 * STALL.div_duration_f64(submitting + start.elapsed());
            self.chunk = (fitting as usize).clamp(MIN_CHUNK, STEP_TOKENS.min(4 * self.chunk));
        }
        Some((plan, reads))
    }

    pub fn profile(&mut self, plan: &mut Plan) -> Result<Vec<KernelTime>> {
        self.fill_inputs(plan)?;
        self.program.profile(&plan.step)
    }

    fn fill_inputs(&mut self, plan: &mut Plan) -> Result<()> {
        if let Some((input, rows)) = self.layout.source.zip(plan.source.take()) {
            self.program.write(input, bytemuck::cast_slice(&rows))?;
        }
        self.media_upload.iter_mut().try_for_each(|media_upload| {
            media_upload.fill(&mut *self.program, &mut plan.step, &plan.media_embeddings)
        })
    }
}
