//! A small graph, made-up steps for it, and the answers that it must give.

use pewter_graph::blocks::{self, Random};
use pewter_graph::{
    Backend, DType, Graph, Op, PAGE_TOKENS, Result, Rows, Sampled, Sampling, Segment, SlotCopy, Step, Token,
};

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
const LAYERS_LIMIT: f64 = 0.25;

/// For each step, the bytes of each output.
type Answers = Vec<Vec<Vec<u8>>>;

pub(crate) struct Trial {
    graph: Graph,
    steps: Vec<usize>,
    expected: Answers,
    /// Rows repeat with this period, and `expected` holds one step of that many.
    period: Option<usize>,
    limit: f64,
}

impl Trial {
    /// For a few nodes, whose kernels all run in steps of `row_counts`.
    pub fn of_piece(graph: Graph, row_counts: &[usize], cpu: &dyn Backend) -> Result<Self> {
        let rounds = |op: &Op| match *op {
            Op::Linear { weight, .. } => graph.info(weight).dtype.is_quantized(),
            Op::CacheWrite { state, .. } => graph.states()[state.index()].dtype.is_quantized(),
            _ => false,
        };
        let limit =
            if graph.nodes().iter().any(|node| rounds(&node.op)) { QUANTIZED_LIMIT } else { DENSE_LIMIT };
        if graph.used_states().next().is_some() {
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
        let mut trial = Self { graph, steps: steps.to_vec(), expected: Vec::new(), period, limit };
        trial.expected = trial.run(cpu, period.as_ref().map_or(steps, std::slice::from_ref))?;
        Ok(trial)
    }

    pub fn fault_on(&self, backend: &dyn Backend) -> Result<Option<String>> {
        super::fault_of(self.run(backend, &self.steps).map(|answers| self.accepts(&answers)))
    }

    fn run(&self, backend: &dyn Backend, lengths: &[usize]) -> Result<Answers> {
        let mut program = backend.compile(&self.graph)?;
        let mut position = 0;
        let longest = self.graph.slotted().map_or(usize::MAX, |slotted| slotted.longest_segment);
        let steps = lengths.iter().zip(0..).map(|(&len, number)| {
            let len = len.min(longest);
            position += len;
            self.step(len, if self.period.is_some() { 0 } else { position - len }, number)
        });
        let steps: Vec<Step> = steps.collect();
        steps.iter().try_for_each(|step| program.reserve(step.needs()))?;
        let run = |(index, step): (usize, &Step)| {
            // A kernel that writes nothing must not pass on what an earlier step left.
            if index == 0 || self.period.is_some() {
                program.poison()?;
            }
            for &input in self.graph.inputs() {
                let shape = &self.graph.info(input).shape;
                let row = |row: usize| {
                    Random(self.seed(step, row) << 20 | input.index() as u64).numbers(shape.row_len(), 1.0)
                };
                program.write(
                    input,
                    bytemuck::cast_slice(&Vec::from_iter((0..step.rows(shape.rows)).flat_map(row))),
                )?;
            }
            program.submit(step, self.graph.outputs())?;
            program.wait()
        };
        steps.iter().enumerate().map(run).collect()
    }

    /// What everything about a row of a step is made from.
    fn seed(&self, step: &Step, row: usize) -> u64 {
        ((step.segments[0].position + row) % self.period.unwrap_or(usize::MAX)) as u64
    }

    /// The sequence moves to the other of two slots before each step.
    fn step(&self, len: usize, position: usize, number: u32) -> Step {
        let pages = (0..(position + len).div_ceil(PAGE_TOKENS) as u32).collect();
        let (slot, places) =
            (number % 2, (position..position + len).map(|at| [1, 2, 3].map(|by| at as u32 / by)));
        let segments = vec![Segment { len, position, pages, slot: Some(slot), places: places.collect() }];
        let copies = vec![SlotCopy { from: 1 - slot, to: slot }];
        let mut step = Step { segments, copies, outputs: (0..len as u32).collect(), ..Step::default() };
        let seeds = Vec::from_iter((0..len).map(|row| self.seed(&step, row)));
        let vocabulary = self.graph.vocabulary().unwrap_or(1);
        step.tokens.extend(seeds.iter().map(|&seed| Token::Id(Random(seed).below(vocabulary) as u32)));
        if self.graph.nodes().iter().any(|node| matches!(node.op, Op::Sample { .. })) {
            // Only a row that is made up, and so equal on both sides, can be drawn from at random.
            let alone = self.graph.nodes().len() == 1;
            let draw = |&seed: &u64| Sampling {
                temperature: (seed % 3) as f32,
                top_k: 40,
                top_p: 0.9,
                seed,
                ..Sampling::greedy()
            };
            step.sampling.extend(seeds.iter().filter(|_| alone).map(draw));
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
