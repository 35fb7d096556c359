//! A small graph, made-up steps for it, and the answers that it must give.

use pewter_graph::blocks::{self, Random};
use pewter_graph::{
    Backend, DType, EXACT_TOKENS, Graph, Op, PAGE_TOKENS, Program, Result, Rows, Sampled, Sampling, Segment,
    SlotCopy, Step, Token,
};

use super::{Fault, Outcome};

/// Where rows do not affect each other, only this many differ, so that the CPU has little to compute.
const DISTINCT_ROWS: usize = 3;
/// Prefill across a page's end, a token, more prefill, and one and two tokens whose context is split.
const ATTENTION_STEPS: [usize; 5] = [70, 1, 200, 1, 2];
const LAYER_STEPS: [usize; 3] = [9, 2, 1];

// Limits on relative L2 error. They tell a broken kernel from rounding, on any real weights: a false
// alarm would cost a user the GPU.
pub(super) const DENSE_LIMIT: f64 = 0.01;
/// Either side may round activations or keys to 8 bits.
pub(super) const QUANTIZED_LIMIT: f64 = 0.08;
/// Attention amplifies that rounding.
pub const LAYERS_LIMIT: f64 = 0.25;

/// For each step, the bytes of each output.
type Answers = Vec<Vec<Vec<u8>>>;

pub(crate) struct Trial {
    graph: Graph,
    steps: Vec<usize>,
    expected: Answers,
    /// Rows repeat with this period, and `expected` holds one step of that many.
    period: Option<usize>,
    limit: f64,
    /// Segments of these lengths are compared with steps of one token, bit for bit.
    exact_lengths: Vec<usize>,
    /// Whether a NaN in its inputs must show in its outputs.
    carries_nan: bool,
}

/// What fast math may have taken from kernels whose answers are right.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lapses {
    pub is_inexact: bool,
    pub drops_nan: bool,
}

/// A trial's graph on one back end.
struct Run<'a> {
    trial: &'a Trial,
    program: Box<dyn Program>,
    /// How many steps it has made up, and where the trial's own end.
    steps: u32,
    position: usize,
}

impl Trial {
    /// For a few nodes, whose kernels all run in steps of `row_counts`.
    pub fn of_piece(graph: Graph, row_counts: &[usize], cpu: &dyn Backend) -> Result<Self> {
        let rounds = |op: &Op| match *op {
            Op::CacheWrite { state, .. } => graph.cache(state).dtype.is_quantized(),
            _ => op.matrices().iter().any(|&weight| graph.info(weight).dtype.is_quantized()),
        };
        let limit =
            if graph.nodes().iter().any(|node| rounds(&node.op)) { QUANTIZED_LIMIT } else { DENSE_LIMIT };
        if graph
            .nodes()
            .iter()
            .any(|node| node.op.state().is_some() || matches!(node.op, Op::EmbedPositions { .. }))
        {
            return Self::new(graph, &ATTENTION_STEPS, None, limit, cpu);
        }
        Self::new(graph, row_counts, Some(DISTINCT_ROWS), limit, cpu)
    }

    pub fn of_layers(graph: Graph, cpu: &dyn Backend) -> Result<Self> {
        Self::new(graph, &LAYER_STEPS, None, LAYERS_LIMIT, cpu)
    }

    fn new(
        graph: Graph,
        steps: &[usize],
        period: Option<usize>,
        limit: f64,
        cpu: &dyn Backend,
    ) -> Result<Self> {
        let (steps, exact_lengths) = (steps.to_vec(), Vec::new());
        let mut trial =
            Self { graph, steps, expected: Vec::new(), period, limit, exact_lengths, carries_nan: false };
        let lengths = period.as_ref().map_or(&trial.steps[..], std::slice::from_ref);
        trial.expected = Run::new(&trial, cpu)?.answers(lengths)?;
        Ok(trial)
    }

    /// Also looks for [`Lapses`], in steps of one token and of `exact_lengths`.
    pub fn with_lapses(self, mut exact_lengths: Vec<usize>, carries_nan: bool) -> Self {
        // A state that cannot take a draft back is never given one.
        if self.graph.slotted().is_some_and(|slotted| slotted.rewinds < EXACT_TOKENS) {
            exact_lengths.clear();
        }
        let carries_nan = carries_nan && self.period.is_some() && !self.graph.inputs().is_empty();
        Self { exact_lengths, carries_nan, ..self }
    }

    pub fn outcome_on(&self, backend: &dyn Backend) -> Result<Outcome<Lapses>> {
        let examine = || {
            let mut run = Run::new(self, backend)?;
            if !self.accepts(&run.answers(&self.steps)?) {
                return Ok(Err(Fault::WRONG));
            }
            let lapses =
                Lapses { is_inexact: !run.is_exact()?, drops_nan: self.carries_nan && !run.keeps_nan()? };
            // A token that is drawn from such logits could lie outside the vocabulary.
            Ok(if lapses.drops_nan && self.only_samples() { Err(Fault::MISSED_NAN) } else { Ok(lapses) })
        };
        examine().or_else(|error| Fault::of(error).map(Err))
    }

    fn only_samples(&self) -> bool {
        matches!(self.graph.nodes(), [node] if matches!(node.op, Op::Sample { .. }))
    }

    /// What everything about a row of a step is made from.
    fn seed(&self, step: &Step, row: usize) -> u64 {
        ((step.segments[0].position + row) % self.period.unwrap_or(usize::MAX)) as u64
    }

    /// The sequence moves to the other of two slots before each step.
    fn step(&self, len: usize, position: usize, number: u32) -> Step {
        let pages = (0..(position + len).div_ceil(PAGE_TOKENS) as u32).collect();
        let (slot, mrope_positions) =
            (number % 2, (position..position + len).map(|at| [1, 2, 3].map(|by| at as u32 / by)));
        let segments = vec![Segment {
            len,
            position,
            pages,
            slot: Some(slot),
            mrope_positions: mrope_positions.collect(),
            two_way: Vec::from_iter((len > EXACT_TOKENS).then(|| position + 2..position + len - 1)),
        }];
        let copies = vec![SlotCopy { from: 1 - slot, to: slot }];
        // Later steps find the source's keys and values in the copy.
        let source = (number == 0 || self.period.is_some()).then_some(slot);
        let mut step =
            Step { segments, copies, source, outputs: (0..len as u32).collect(), ..Step::default() };
        let seeds = Vec::from_iter((0..len).map(|row| self.seed(&step, row)));
        let vocabulary = self.graph.vocabulary().unwrap_or(1);
        step.tokens.extend(seeds.iter().map(|&seed| Token::Id(Random(seed).below(vocabulary) as u32)));
        // Only a row that is made up, and so equal on both sides, can be drawn from at random.
        if self.only_samples() {
            let draw = |&seed: &u64| Sampling {
                temperature: (seed % 3) as f32,
                top_k: 40,
                top_p: 0.9,
                seed,
                ..Sampling::greedy()
            };
            step.sampling.extend(seeds.iter().map(draw));
        }
        step
    }

    fn accepts(&self, answers: &Answers) -> bool {
        answers.iter().enumerate().all(|(step, outputs)| {
            let expected = &self.expected[if self.period.is_some() { 0 } else { step }];
            (self.graph.outputs().iter().zip(outputs).zip(expected)).all(|((&tensor, found), expected)| {
                let info = self.graph.info(tensor);
                let repeats = if matches!(info.shape.rows, Rows::Fixed(_)) { 1 } else { usize::MAX };
                let expected =
                    std::iter::repeat_n(expected, repeats).flat_map(|rows| rows.chunks(info.row_bytes()));
                found.chunks(info.row_bytes()).zip(expected).all(|(found, expected)| match info.dtype {
                    DType::U32 => self.graph.nodes().len() > 1 || same_draw(found, expected),
                    dtype => is_close(&decoded(dtype, found), &decoded(dtype, expected), self.limit),
                })
            })
        })
    }
}

impl<'a> Run<'a> {
    fn new(trial: &'a Trial, backend: &dyn Backend) -> Result<Self> {
        Ok(Self { trial, program: backend.compile(&trial.graph)?, steps: 0, position: 0 })
    }

    fn answers(&mut self, lengths: &[usize]) -> Result<Answers> {
        let Trial { graph, period, .. } = self.trial;
        let longest = graph.slotted().map_or(usize::MAX, |slotted| slotted.longest_segment);
        let mut steps = Vec::new();
        for len in lengths.iter().map(|&len| len.min(longest)) {
            steps.push(self.next_step(len, 0)?);
            self.position += if period.is_some() { 0 } else { len };
        }
        let run = |(index, step): (usize, &Step)| {
            // A kernel that writes nothing must not pass on what an earlier step left.
            if index == 0 || period.is_some() {
                self.program.poison()?;
            }
            self.outputs(step, |_| {})
        };
        steps.iter().enumerate().map(run).collect()
    }

    /// Whether each token of a short segment gets the bits that it gets alone.
    fn is_exact(&mut self) -> Result<bool> {
        let Trial { graph, exact_lengths, period, .. } = self.trial;
        // Rows that repeat have the same results, unless their positions count.
        let period = period.filter(|_| !graph.nodes().iter().any(|node| node.op.depends_on_position()));
        let longest = exact_lengths.iter().copied().max().unwrap_or(0);
        let mut alone = vec![Vec::new(); graph.outputs().len()];
        for offset in 0..longest.min(period.unwrap_or(usize::MAX)) {
            let step = self.next_step(1, offset)?;
            alone.iter_mut().zip(self.outputs(&step, |_| {})?).for_each(|(rows, row)| rows.extend(row));
        }
        for &len in exact_lengths {
            let step = self.next_step(len, 0)?;
            let is_same = |(alone, rows): (&Vec<u8>, Vec<u8>)| {
                rows.chunks(alone.len().max(1)).all(|rows| alone.starts_with(rows))
            };
            if !alone.iter().zip(self.outputs(&step, |_| {})?).all(is_same) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a last row of NaN, or for the sampler one such logit, shows in that row of a result.
    fn keeps_nan(&mut self) -> Result<bool> {
        let (Trial { graph, exact_lengths, .. }, samples) = (self.trial, self.trial.only_samples());
        let spoil =
            |row: &mut [f32]| if samples { row[row.len() / 2] = f32::NAN } else { row.fill(f32::NAN) };
        for &len in [1].iter().chain(exact_lengths.first()) {
            let step = self.next_step(len, 0)?;
            let shows = graph.outputs().iter().zip(self.outputs(&step, spoil)?).any(|(&output, bytes)| {
                let info = graph.info(output);
                bytes.rchunks(info.row_bytes()).next().is_some_and(|row| match info.dtype {
                    DType::U32 => bytemuck::pod_read_unaligned::<Sampled>(row).token == Sampled::NOT_FINITE,
                    dtype => decoded(dtype, row).iter().any(|value| !value.is_finite()),
                })
            });
            if !shows {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A step of `len` tokens, from `offset` past the sequence's end, with room reserved for it.
    fn next_step(&mut self, len: usize, offset: usize) -> Result<Step> {
        let step = self.trial.step(len, self.position + offset, self.steps);
        self.steps += 1;
        self.program.reserve(step.needs()).map(|()| step)
    }

    /// Runs a step on made-up inputs, after `edit` has had the last row of each.
    fn outputs(&mut self, step: &Step, edit: impl Fn(&mut [f32])) -> Result<Vec<Vec<u8>>> {
        let graph = &self.trial.graph;
        for &input in graph.inputs() {
            let shape = &graph.info(input).shape;
            let row = |row: usize| {
                Random(self.trial.seed(step, row) << 20 | input.index() as u64).numbers(shape.row_len(), 1.0)
            };
            let mut values = Vec::from_iter((0..step.rows(shape.rows)).flat_map(row));
            values.rchunks_mut(shape.row_len()).take(1).for_each(&edit);
            self.program.write(input, bytemuck::cast_slice(&values))?;
        }
        self.program.submit(step, graph.outputs())?;
        self.program.wait()
    }
}

fn same_draw(found: &[u8], expected: &[u8]) -> bool {
    let [found, expected] = [found, expected].map(bytemuck::pod_read_unaligned::<Sampled>);
    found.token == expected.token && (found.logprob - expected.logprob).abs() < 0.01
}

pub(super) fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes()];
    blocks::decode(dtype, bytes, &mut values);
    values
}

pub(super) fn is_close(found: &[f32], expected: &[f32], limit: f64) -> bool {
    let pairs = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a), f64::from(b)));
    let (error, norm) =
        pairs.fold((0.0, 0.0), |(error, norm), (a, b)| (error + (a - b).powi(2), norm + b * b));
    // Weights that make the CPU's answer infinite say nothing about the GPU; the model will report them.
    !norm.is_finite() || error <= limit * limit * norm
}
