//! The program, and the steps that are on its device. One thread at a time has it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pewter_graph::{Error, KernelTime, Program, Result, Tensor, Token};
use pewter_models::MediaInputs;

use super::plan::Plan;
use super::sequence::Kind;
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
    /// How many leading rows of the inputs for media leave embeddings as they are. Such steps write nothing.
    plain_rows: usize,
    /// Submitted steps, oldest first, each with the time that submitting it took.
    in_flight: VecDeque<(Plan, Duration)>,
    /// Prompt tokens that take about [`STALL`].
    pub prompt_chunk: usize,
    pub drafter: Option<Box<dyn Drafter>>,
}

impl Runner {
    pub fn new(program: Box<dyn Program>, layout: Layout) -> Self {
        Self {
            program,
            layout,
            plain_rows: 0,
            in_flight: VecDeque::new(),
            prompt_chunk: MIN_CHUNK,
            drafter: None,
        }
    }

    /// For changing its capacity, after which its inputs must be written again.
    pub fn program(&mut self) -> &mut dyn Program {
        self.plain_rows = 0;
        &mut *self.program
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
            self.prompt_chunk = (fitting as usize).clamp(MIN_CHUNK, STEP_TOKENS.min(4 * self.prompt_chunk));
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
        self.layout.media_embeddings.map_or(Ok(()), |inputs| self.fill_media(inputs, plan))
    }

    /// Hands the program the rows that take the place of some tokens' embeddings.
    fn fill_media(&mut self, inputs: MediaInputs, plan: &mut Plan) -> Result<()> {
        let MediaInputs { rows, factors, width, factor, stand_in, .. } = inputs;
        let (tokens, is_plain) = (plan.step.tokens.len(), plan.media_embeddings.is_empty());
        if is_plain && tokens <= self.plain_rows {
            return Ok(());
        }
        let (mut values, mut each_factor) = (vec![0.0f32; tokens * width], vec![factor; tokens]);
        for (media, positions, first_row) in &plan.media_embeddings {
            let given = &media.values[(positions.start - media.positions.start) * width..];
            let to = *first_row..first_row + positions.len();
            values[to.start * width..to.end * width].copy_from_slice(&given[..to.len() * width]);
            each_factor[to.clone()].fill(0.0);
            stand_in.inspect(|&id| plan.step.tokens[to].fill(Token::Id(id)));
        }
        self.plain_rows = 0;
        self.program.write(rows, bytemuck::cast_slice(&values))?;
        self.program.write(factors, bytemuck::cast_slice(&each_factor))?;
        self.plain_rows = if is_plain { tokens } else { 0 };
        Ok(())
    }
}
