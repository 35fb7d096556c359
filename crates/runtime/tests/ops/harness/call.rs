//! One call of one op: its operands amid poison, its output, and the comparison with the reference.

use std::fmt;
use std::sync::Arc;

use half::{bf16, f16};
use pewter_graph::{Backend, Builder, DType, Shape, Step, Tensor, Weight};

use super::bounds::{Bounded, expected};
use super::draw::Share;
use super::op::{Array, Op};
use super::random::Random;
use super::{AnyCase, Checked, Outcome, Runner, Subject, decode};

/// The elements of poison after a view.
const TAIL: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Values {
    /// Up to 2 either way.
    Ordinary,
    /// Up to 100, past where an f32 exponential overflows.
    Wide,
    /// Up to 1e6, or to 6e4 in F16.
    Huge,
    /// Up to 1e-6, or to 1e-3 in F16.
    Tiny,
    /// Ordinary, but for a huge last element, which is the last along any axis of a sum.
    Outlier,
    /// Ordinary, about a mean of 1000, or of 100 in BF16.
    LargeMean,
    /// Ordinary, with minus infinity where a mask has 0.
    MinusInfinity,
    /// 0 in a third of the places, in all of the second row and in the first half of the first.
    Mask,
    /// NaN.
    Poison,
}

#[derive(Debug, Clone)]
pub struct Operand {
    pub dtype: DType,
    pub dims: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
    pub values: Values,
    pub is_weight: bool,
}

#[derive(Debug, Clone)]
pub enum Output {
    New,
    Typed(DType),
    Given(Operand),
    /// The very view of this operand.
    InPlace(usize),
    /// A contiguous view from this element of the first operand's memory.
    Overlapping(usize),
}

#[derive(Debug, Clone)]
pub struct Call {
    pub op: Op,
    pub operands: Vec<Option<Operand>>,
    /// Those of the result.
    pub dims: Vec<usize>,
    pub output: Output,
}

pub fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).into(),
        DType::BF16 => bf16::from_f32(value).into(),
        _ => value,
    }
}

fn encode(dtype: DType, values: impl Iterator<Item = f32>) -> Vec<u8> {
    match dtype {
        DType::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        DType::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        DType::U32 => values.flat_map(|value| (value as u32).to_le_bytes()).collect(),
        _ => values.flat_map(f32::to_le_bytes).collect(),
    }
}

/// Where each element of a view lies, in row-major order.
pub fn places(offset: usize, dims: &[usize], strides: &[usize]) -> Vec<usize> {
    dims.iter().zip(strides).fold(vec![offset], |outer, (&dim, &stride)| {
        outer.iter().flat_map(|start| (0..dim).map(move |index| start + index * stride)).collect()
    })
}

impl Values {
    fn generate(self, random: &mut Random, dtype: DType, dims: &[usize]) -> Vec<f32> {
        let (len, row): (usize, _) = (dims.iter().product(), dims[dims.len() - 1]);
        let (huge, tiny) = if dtype == DType::F16 { (6e4, 1e-3) } else { (1e6, 1e-6) };
        let value = |index: usize| {
            let (number, hidden) =
                (random.number(), index < row / 2 || index / row == 1 || random.below(3) == 0);
            match self {
                Self::Wide => 100.0 * number,
                Self::Huge => huge * number,
                Self::Tiny => tiny * number,
                Self::Outlier if index == len - 1 => huge,
                Self::LargeMean => 2.0 * number + if dtype == DType::BF16 { 100.0 } else { 1000.0 },
                Self::MinusInfinity if hidden => f32::NEG_INFINITY,
                Self::Mask if hidden => 0.0,
                Self::Mask => [1.0, -2.0, 0.5][index % 3],
                Self::Poison => f32::NAN,
                _ => 2.0 * number,
            }
        };
        (0..len).map(value).map(|value| round(value, dtype)).collect()
    }
}

/// An operand on the host: all of the memory that it is a view of.
pub struct Memory {
    pub operand: Operand,
    /// The operand's own if it is all of the memory, and otherwise one.
    pub dims: Vec<usize>,
    pub elements: Vec<f32>,
    pub bytes: Vec<u8>,
}

/// Those of a call's operands, and after them that of an output which is none of them.
pub struct Memories {
    pub all: Vec<Option<Memory>>,
    /// Which of them is written, and the view of it.
    pub written: usize,
    pub out: Operand,
}

/// The elements of each memory after a call, as far as they can be read back.
pub type Written = Vec<Option<Vec<f32>>>;

impl Operand {
    pub fn dense(dtype: DType, dims: &[usize]) -> Self {
        let strides = (1..=dims.len()).map(|next| dims[next..].iter().product()).collect();
        Self { dtype, dims: dims.into(), strides, offset: 0, values: Values::Ordinary, is_weight: false }
    }

    pub fn with(self, values: Values) -> Self {
        Self { values, ..self }
    }

    pub fn weight(self) -> Self {
        Self { is_weight: true, ..self }
    }

    fn places(&self) -> Vec<usize> {
        places(self.offset, &self.dims, &self.strides)
    }

    /// `around` fills the memory that the view leaves out, which has at least `least` elements.
    fn generate(&self, random: &mut Random, least: usize, around: fn(usize) -> f32) -> Memory {
        let (operand, dims) = (self.clone(), self.dims.clone());
        if self.dtype.is_quantized() {
            let bytes = random.matrix_bytes(self.dtype, dims[0], dims[1]);
            return Memory { operand, dims, elements: decode(self.dtype, &bytes), bytes };
        }
        let (places, dense) = (self.places(), Self::dense(self.dtype, &dims));
        let is_whole = (self.offset, &self.strides) == (0, &dense.strides);
        let len = least.max(places[places.len() - 1] + 1 + if is_whole { 0 } else { TAIL });
        let dims = if is_whole && len == places.len() { dims } else { vec![len] };
        let mut elements = Vec::from_iter((0..len).map(around));
        for (place, value) in places.into_iter().zip(self.values.generate(random, self.dtype, &self.dims)) {
            elements[place] = value;
        }
        Memory { operand, dims, bytes: encode(self.dtype, elements.iter().copied()), elements }
    }

    /// Whether it is all of a memory of `dims`.
    pub fn is_all_of(&self, dims: &[usize]) -> bool {
        self.dims == dims && (self.offset, &self.strides) == (0, &Self::dense(self.dtype, dims).strides)
    }
}

impl Memory {
    fn array(&self) -> Array {
        let values = self.operand.places().into_iter().map(|place| self.elements[place].into()).collect();
        Array { dtype: self.operand.dtype, dims: self.operand.dims.clone(), values }
    }
}

impl Call {
    pub fn new(op: Op, operands: impl IntoIterator<Item = Operand>, dims: &[usize]) -> Self {
        let operands = operands.into_iter().map(Some).collect();
        Self { op, operands, dims: dims.into(), output: Output::New }
    }

    /// All its operands are dense tensors of one type.
    pub fn dense(op: Op, dtype: DType, shapes: &[&[usize]], dims: &[usize]) -> Self {
        Self::new(op, shapes.iter().map(|dims| Operand::dense(dtype, dims)), dims)
    }

    fn memories(&self) -> Memories {
        let (random, first) = (&mut Random(1), self.operands[0].as_ref().unwrap().dtype);
        let dense = |dtype| Operand::dense(dtype, &self.dims);
        let (shared, out) = match self.output {
            Output::New => (None, dense(if first.is_quantized() { DType::F32 } else { first })),
            Output::Typed(dtype) => (None, dense(dtype)),
            Output::Given(ref out) => (None, out.clone()),
            Output::InPlace(index) => (Some(index), self.operands[index].clone().unwrap()),
            Output::Overlapping(offset) => (Some(0), Operand { offset, ..dense(first) }),
        };
        let generate = |(index, operand): (usize, &Option<Operand>)| {
            let least = if shared == Some(index) { out.places().pop().unwrap() + 1 } else { 0 };
            Some(operand.as_ref()?.generate(random, least, |_| f32::NAN))
        };
        let mut all = Vec::from_iter(self.operands.iter().enumerate().map(generate));
        if shared.is_none() {
            all.push(Some(out.clone().with(Values::Poison).generate(random, 0, |place| (place % 61) as f32)));
        }
        Memories { written: shared.unwrap_or(all.len() - 1), all, out }
    }

    /// Whether the subject's matrix units take its operands. They leave F32 ones alone, but for a graph's weight.
    fn is_rounded_on(&self, subject: &Subject) -> bool {
        let count = if matches!(self.op, Op::Attention { .. }) { 3 } else { 2 };
        let takes_weights = matches!(self.op, Op::Linear) && subject.backend().is_some();
        let is_rounded = |x: &Operand| x.dtype != DType::F32 || takes_weights && x.is_weight;
        subject.f16 && self.operands.iter().take(count).flatten().any(is_rounded)
    }

    /// Runs it as a graph, in which the output is a view of a copy of the written memory.
    fn run(&self, backend: &dyn Backend, Memories { all, written, out }: &Memories) -> Checked<Written> {
        let (mut g, mut contents) = (Builder::new(), Vec::new());
        // A GPU moves whole words.
        let mut input = |g: &mut Builder, dtype: DType, bytes: &[u8]| {
            let words = [bytes, &[0xff; 2][..bytes.len() % 4]].concat();
            let input = g.input_of(dtype, Shape::fixed(&[words.len() / dtype.block_bytes()]));
            contents.push((input, words));
            input
        };
        let mut view = |Memory { operand, dims, bytes, .. }: &Memory| {
            let whole = match operand.is_weight {
                // It lies at an odd address.
                true => g.weight(Weight::new(
                    "w",
                    operand.dtype,
                    dims,
                    Arc::new([&[0xff], &bytes[..]].concat()),
                    1,
                )?),
                false => input(&mut g, operand.dtype, bytes),
            };
            let is_all = operand.is_weight && operand.is_all_of(dims);
            if is_all { Ok(whole) } else { g.strided(whole, operand.offset, &operand.dims, &operand.strides) }
        };
        let views =
            all[..self.operands.len()].iter().map(|memory| memory.as_ref().map(&mut view).transpose());
        let mut operands: Vec<Option<Tensor>> = views.collect::<Result<_, _>>()?;
        for Array { dtype, dims, values } in self.op.tables() {
            let flat = input(&mut g, dtype, &encode(dtype, values.into_iter().map(|value| value as f32)));
            operands.push(Some(if dims.len() == 1 { flat } else { g.reshape_all(flat, &dims)? }));
        }
        let memory = all[*written].as_ref().unwrap();
        let before = input(&mut g, out.dtype, &memory.bytes);
        let after = g.empty(out.dtype, &g.dims::<1>(before)?)?;
        g.store(before, after)?;
        let target = g.strided(after, out.offset, &out.dims, &out.strides)?;
        self.op.record(&mut g, &operands, target)?;
        g.output(after)?;

        let graph = g.finish();
        let mut program = backend.compile(&graph)?;
        program.poison()?;
        let is_read = |input: Tensor| {
            graph.nodes().iter().flat_map(|node| node.op.inputs()).any(|x| graph.root(x) == input)
        };
        contents
            .iter()
            .filter(|(input, _)| is_read(*input))
            .try_for_each(|(input, bytes)| program.write(*input, bytes))?;
        program.submit(&Step::default(), &[after])?;
        let mut memories = vec![None; all.len()];
        memories[*written] = Some(decode(out.dtype, &program.wait()?[0][..memory.bytes.len()]));
        Ok(memories)
    }

    /// The result's elements, if nothing else was written and none of them is NaN.
    fn result(mut after: Written, Memories { all, written, out }: &Memories) -> Checked<Vec<f32>> {
        let (before, memory) = (&all[*written].as_ref().unwrap().elements, after[*written].as_mut().unwrap());
        let found =
            Vec::from_iter(out.places().into_iter().map(|at| std::mem::replace(&mut memory[at], before[at])));
        for (index, (before, after)) in all.iter().zip(&after).enumerate() {
            let pairs = before.iter().flat_map(|memory| &memory.elements).zip(after.iter().flatten());
            let is_changed = |(_, (a, b)): &(usize, (&f32, &f32))| a != b && !(a.is_nan() && b.is_nan());
            if let Some((at, (a, b))) = pairs.enumerate().find(is_changed) {
                Err(format!("outside the output, element {at} of memory {index} went from {a} to {b}"))?;
            }
        }
        // This finds what was never written, or was read from poison, even outside a sample.
        match found.iter().position(|value| value.is_nan()) {
            Some(at) => Err(format!("element {at} is NaN").into()),
            None => Ok(found),
        }
    }

    fn compare(found: &[f32], dtype: DType, expected: &[Bounded]) -> Checked<f32> {
        let mut worst = 0f64;
        for &Bounded { at, value, error } in expected {
            // Rounding keeps order, so a result that is rounded once lies between the rounded bounds.
            let found = found[at];
            let [least, most] = [value - error, value + error].map(|bound| round(bound as f32, dtype));
            if !(least..=most).contains(&found) {
                Err(format!("element {at} is {found:e}, not {value:.8e} ± {error:.1e}"))?;
            }
            if dtype == DType::F32 && error > 0.0 {
                worst = worst.max((f64::from(found) - value).abs() / error);
            }
        }
        Ok(worst as f32)
    }
}

impl AnyCase for Call {
    fn prepare(&self) -> impl FnMut(&Subject) -> Outcome {
        let (memories, mut known) = (self.memories(), [None, None]);
        move |subject| {
            let written = match &subject.runner {
                Runner::Backend(backend) => self.run(&**backend, &memories),
                Runner::Library(library) => library(self, &memories),
            };
            Some(written.and_then(|written| {
                let (found, to_halves) = (Self::result(written, &memories)?, self.is_rounded_on(subject));
                let expected = known[usize::from(to_halves)].get_or_insert_with(|| {
                    let operands = memories.all[..self.operands.len()].iter();
                    let arrays = Vec::from_iter(operands.map(|memory| memory.as_ref().map(Memory::array)));
                    let budget = if subject.reach.share == Share::Roomy { 1 << 24 } else { 1 << 20 };
                    expected(&self.op, &arrays, &self.dims, to_halves, budget)
                });
                Self::compare(&found, memories.out.dtype, expected)
            }))
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, dims, strides, offset, values, is_weight } = self;
        let kind = if *is_weight { "weight" } else { "tensor" };
        write!(f, "{dtype} {kind} {dims:?}, strides {strides:?}, offset {offset}, {values:?}")
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.300}, giving {:?}", format!("{:?}", self.op), self.dims)?;
        for (index, operand) in self.operands.iter().enumerate() {
            operand.iter().try_for_each(|operand| write!(f, "\n  operand {index}: {operand}"))?;
        }
        match &self.output {
            Output::Given(out) => write!(f, "\n  output: {out}"),
            other => write!(f, "\n  output: {other:?}"),
        }
    }
}
