//! A graph with its steps, and the comparison of each row of each output with the reference.

use std::fmt;

use pewter_cpu::Cpu;
use pewter_graph::{
    Attention, Backend, Builder, DType, Graph, Keys, Op, PAGE_TOKENS, Result, Sampled, Segment, Step, Tensor,
    Token,
};

use super::random::Random;
use super::{AnyCase, Checked, Outcome, Subject, decode};

// Limits on a row's relative L2 error, each a few times the rounding that its arithmetic must have.
const F32_LIMIT: f32 = 5e-5;
/// A key or value that differs in its last f32 bit can round to the neighbouring f16.
const CACHE_LIMIT: f32 = 5e-4;
/// Or to the neighbouring code, which is 1/127 of its block's largest away.
const Q8_CACHE_LIMIT: f32 = 8e-3;
const F16_LIMIT: f32 = 3e-3;
const INT8_LIMIT: f32 = 2e-2;
const LOGPROB_LIMIT: f32 = 1e-3;

/// A step's tokens are below this.
pub const TABLE_ROWS: usize = 37;

type Edit = fn(&mut [f32]);

pub struct Case {
    pub name: String,
    graph: Graph,
    steps: Vec<Step>,
    input_scale: f32,
    edit_input: Edit,
}

impl Case {
    /// `record` returns the tensors to compare.
    pub fn new(
        name: impl Into<String>,
        steps: Vec<Step>,
        record: impl FnOnce(&mut Builder, &mut Random) -> Result<Vec<Tensor>>,
    ) -> Self {
        let (name, mut builder): (String, _) = (name.into(), Builder::new());
        let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(31) + u64::from(byte));
        for tensor in record(&mut builder, &mut Random(seed)).unwrap() {
            builder.output(tensor).unwrap();
        }
        Self { name, graph: builder.finish(), steps, input_scale: 1.0, edit_input: |_| () }
    }

    pub fn input_scale(self, input_scale: f32) -> Self {
        Self { input_scale, ..self }
    }

    pub fn cache_type(self, dtype: DType) -> Self {
        Self { graph: self.graph.with_cache_type(dtype).unwrap(), ..self }
    }

    pub fn edit_input(self, edit_input: Edit) -> Self {
        Self { edit_input, ..self }
    }

    /// The outputs of each step. Capacity grows as the steps go, and all are submitted before any is read.
    fn run(&self, backend: &dyn Backend) -> Result<Vec<Vec<Vec<u8>>>> {
        let mut program = backend.compile(&self.graph)?;
        let mut random = Random(1);
        let stateful = self.graph.used_states().next().is_some()
            || self.steps.iter().any(|step| !step.sampling.is_empty());
        for (index, step) in self.steps.iter().enumerate() {
            program.reserve(step.needs())?;
            if index == 0 || !stateful {
                program.poison()?;
            }
            for &input in self.graph.inputs() {
                let shape = &self.graph.info(input).shape;
                let mut values = random.numbers(step.rows(shape.rows) * shape.row_len(), self.input_scale);
                (self.edit_input)(&mut values);
                program.write(input, bytemuck::cast_slice(&values))?;
            }
            program.submit(step, self.graph.outputs())?;
        }
        self.steps.iter().map(|_| program.wait()).collect()
    }

    fn row_limit(&self, subject: &Subject) -> f32 {
        let is_quantized =
            |op: &Op| op.matrices().iter().any(|&one| self.graph.info(one).dtype.is_quantized());
        let limit = |op: &Op| match *op {
            _ if subject.int8 && is_quantized(op) => INT8_LIMIT,
            _ if subject.half_sums && is_quantized(op) => F16_LIMIT,
            Op::Linear { .. }
            | Op::Experts(_)
            | Op::HeadLinear { .. }
            | Op::Matmul { .. }
            | Op::Conv2d { .. }
            | Op::Attention(Attention { keys: Keys::Tensors { .. }, .. })
                if subject.f16 =>
            {
                F16_LIMIT
            }
            Op::CacheWrite { state, .. } if self.graph.cache(state).dtype.is_quantized() => Q8_CACHE_LIMIT,
            Op::CacheWrite { .. } => CACHE_LIMIT,
            _ => F32_LIMIT,
        };
        self.graph.nodes().iter().map(|node| limit(&node.op)).fold(0.0, f32::max)
    }

    fn compare(&self, subject: &Subject, tensor: Tensor, [found, expected]: [&[u8]; 2]) -> Checked<f32> {
        let (info, mut worst) = (self.graph.info(tensor), 0f32);
        assert_eq!(found.len(), expected.len());
        for (row, (found, expected)) in
            found.chunks(info.row_bytes()).zip(expected.chunks(info.row_bytes())).enumerate()
        {
            let share = match info.dtype {
                DType::U32 => compare_draws(found, expected),
                dtype => {
                    compare_rows([found, expected].map(|bytes| decode(dtype, bytes)), self.row_limit(subject))
                }
            };
            worst = worst.max(share.map_err(|fault| format!("row {row}: {fault}"))?);
        }
        Ok(worst)
    }
}

impl AnyCase for Case {
    fn prepare(&self) -> impl FnMut(&Subject) -> Outcome {
        let expected = self.run(&Cpu::reference()).unwrap();
        move |subject| {
            let compare = |backend| {
                let mut worst = 0f32;
                for (step, (found, expected)) in self.run(backend)?.iter().zip(&expected).enumerate() {
                    for (output, &tensor) in self.graph.outputs().iter().enumerate() {
                        let share = self.compare(subject, tensor, [&found[output], &expected[output]]);
                        worst = worst
                            .max(share.map_err(|fault| format!("step {step}, output {output}, {fault}"))?);
                    }
                }
                Ok(worst)
            };
            subject.backend().map(compare)
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Written so that NaN fails.
fn share_of(limit: f32, error: f32, fault: impl FnOnce() -> String) -> Checked<f32> {
    if error <= limit { Ok(error / limit) } else { Err(fault().into()) }
}

fn compare_rows([found, expected]: [Vec<f32>; 2], limit: f32) -> Checked<f32> {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    };
    let distance = norm(&mut found.iter().zip(&expected).map(|(found, expected)| found - expected));
    let error = (distance / norm(&mut expected.iter().copied()).max(1e-30)) as f32;
    let [found, expected] = [&found, &expected].map(|row| &row[..row.len().min(4)]);
    share_of(limit, error, || {
        format!("relative error {error:e} is over {limit:e}; it starts {found:?}, not {expected:?}")
    })
}

fn compare_draws(found: &[u8], expected: &[u8]) -> Checked<f32> {
    let [found, expected] = [found, expected].map(bytemuck::pod_read_unaligned::<Sampled>);
    let error = match expected.token {
        token if token != found.token => f32::NAN,
        Sampled::NOT_FINITE => 0.0,
        _ => (found.logprob - expected.logprob).abs(),
    };
    share_of(LOGPROB_LIMIT, error, || format!("drew {found:?}, not {expected:?}"))
}

/// Steps in which sequence `s` gains `lengths[s]` tokens. The sequences' pages interleave, and every
/// row is an output, last first.
pub fn steps(schedule: &[&[usize]]) -> Vec<Step> {
    let sequences = schedule.iter().map(|lengths| lengths.len()).max().unwrap_or(0);
    let mut positions = vec![0; sequences];
    let mut random = Random(2);
    let mut step = |lengths: &&[usize]| {
        let mut step = Step::default();
        for (sequence, &len) in lengths.iter().enumerate().filter(|(_, len)| **len > 0) {
            let position = positions[sequence];
            positions[sequence] += len;
            // Neighbouring pages swap places, so that a page's number is not its index.
            let page = |index: usize| ((index ^ 1) * sequences + sequence) as u32;
            let pages = (0..positions[sequence].div_ceil(PAGE_TOKENS)).map(page).collect();
            step.segments.push(Segment {
                len,
                position,
                pages,
                slot: Some(sequence as u32),
                ..Segment::default()
            });
            step.tokens.extend((0..len).map(|_| Token::Id(random.below(TABLE_ROWS) as u32)));
        }
        step.outputs = (0..step.tokens.len() as u32).rev().collect();
        step
    };
    schedule.iter().map(&mut step).collect()
}
