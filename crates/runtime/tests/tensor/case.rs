//! One call of one op: its operands amid poison, its output, and the comparison with the reference.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pewter_graph::blocks::{Random, decode};
use pewter_runtime::tensor::{DType, Device, Ops, Tensor, bf16, f16};

use crate::op::Op;
use crate::reference::{Array, Bounded, Reference};
use crate::subjects::Subject;

pub const DENSE: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const BLOCKS: [DType; 12] = {
    use DType::*;
    [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
};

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
pub struct Case {
    pub op: Op,
    pub operands: Vec<Option<Operand>>,
    pub output: Output,
}

pub fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).into(),
        DType::BF16 => bf16::from_f32(value).into(),
        _ => value,
    }
}

/// Where each element of a view lies, in row-major order.
pub fn places(offset: usize, dims: &[usize], strides: &[usize]) -> Vec<usize> {
    dims.iter().zip(strides).fold(vec![offset], |outer, (&dim, &stride)| {
        outer.iter().flat_map(|start| (0..dim).map(move |index| start + index * stride)).collect()
    })
}

/// Random blocks and their values, from the decoder that is tested against the `gguf` package.
pub fn random_blocks(random: &mut Random, dtype: DType, [rows, columns]: [usize; 2]) -> (Vec<u8>, Vec<f32>) {
    let is_same = |other: &pewter_graph::DType| format!("{other:?}") == format!("{dtype:?}");
    let inner = pewter_graph::DType::WEIGHTS.into_iter().find(is_same).unwrap();
    let (bytes, mut values) = (random.matrix_bytes(inner, rows, columns), vec![0.0; rows * columns]);
    decode(inner, &bytes, &mut values);
    (bytes, values)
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
struct Memory {
    operand: Operand,
    elements: Vec<f32>,
    blocks: Option<Vec<u8>>,
}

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

    fn is_whole(&self) -> bool {
        self.offset == 0 && self.strides == Self::dense(self.dtype, &self.dims).strides
    }

    /// `around` fills the memory that the view leaves out.
    fn generate(&self, random: &mut Random, around: fn(usize) -> f32) -> Memory {
        if self.dtype.block_len() > 1 {
            let (bytes, elements) = random_blocks(random, self.dtype, [self.dims[0], self.dims[1]]);
            return Memory { operand: self.clone(), elements, blocks: Some(bytes) };
        }
        let places = self.places();
        let len = places[places.len() - 1] + 1 + if self.is_whole() { 0 } else { TAIL };
        let mut elements = Vec::from_iter((0..len).map(around));
        for (place, value) in places.into_iter().zip(self.values.generate(random, self.dtype, &self.dims)) {
            elements[place] = value;
        }
        Memory { operand: self.clone(), elements, blocks: None }
    }

    fn view_of(&self, whole: &Tensor) -> pewter_runtime::Result<Tensor> {
        let is_all = self.is_whole() && whole.dims() == self.dims;
        if is_all { Ok(whole.clone()) } else { whole.strided(self.offset, &self.dims, &self.strides) }
    }
}

impl Memory {
    fn array(&self) -> Array {
        let values = self.operand.places().into_iter().map(|place| self.elements[place]).collect();
        Array { dtype: self.operand.dtype, dims: self.operand.dims.clone(), values }
    }

    fn upload(&self, device: &Device) -> pewter_runtime::Result<Tensor> {
        let Self { operand: Operand { dtype, dims, is_weight, .. }, elements, blocks } = self;
        let is_all = self.operand.is_whole() && elements.len() == dims.iter().product::<usize>();
        let dims = if is_all { dims.clone() } else { vec![elements.len()] };
        if !is_weight {
            return device.empty(*dtype, &dims).and_then(|tensor| tensor.write(elements).map(|()| tensor));
        }
        let each = elements.iter().copied();
        let weight = match (blocks, dtype) {
            (Some(bytes), _) => device.weight_from_bytes(bytes, *dtype, &dims),
            (_, DType::F16) => device.weight(&Vec::from_iter(each.map(f16::from_f32)), &dims),
            (_, DType::BF16) => device.weight(&Vec::from_iter(each.map(bf16::from_f32)), &dims),
            _ => device.weight(elements, &dims),
        };
        weight.map(|weight| Tensor::clone(&weight))
    }
}

type Checked<T> = Result<T, Box<dyn std::error::Error>>;

impl Case {
    pub fn new(op: Op, operands: impl IntoIterator<Item = Operand>) -> Self {
        Self { op, operands: operands.into_iter().map(Some).collect(), output: Output::New }
    }

    /// Runs it, and adds any failure to the subject's.
    pub fn check(&self, subject: &Subject) {
        subject.failures.borrow_mut().extend(self.failure(subject));
    }

    pub fn failure(&self, subject: &Subject) -> Option<String> {
        subject.cases.set(subject.cases.get() + 1);
        let fault =
            catch_unwind(AssertUnwindSafe(|| self.run(subject))).unwrap_or(Err("a panic".into())).err()?;
        Some(format!("{self}\n  => {fault}"))
    }

    fn run(&self, subject: &Subject) -> Checked<()> {
        let (device, random) = (&subject.device, &mut Random(1));
        let generate = |operand: &Option<Operand>| Some(operand.as_ref()?.generate(random, |_| f32::NAN));
        let mut memories = Vec::from_iter(self.operands.iter().map(generate));
        let arrays = Vec::from_iter(memories.iter().map(|memory| memory.as_ref().map(Memory::array)));
        let reference = Reference::of(&self.op, &arrays, subject.has_matrix_units());
        let first = self.operands[0].as_ref().unwrap();

        // The memory that is written, and the view of it.
        let written = match &self.output {
            Output::New | Output::Typed(_) => None,
            Output::Given(out) => {
                memories.push(Some(
                    out.clone().with(Values::Poison).generate(random, |place| (place % 61) as f32),
                ));
                Some((memories.len() - 1, out.clone()))
            }
            &Output::InPlace(index) => Some((index, self.operands[index].clone().unwrap())),
            &Output::Overlapping(offset) => {
                let elements = &mut memories[0].as_mut().unwrap().elements;
                elements
                    .resize(elements.len().max(offset + reference.dims.iter().product::<usize>()), f32::NAN);
                Some((0, Operand { offset, ..Operand::dense(first.dtype, &reference.dims) }))
            }
        };
        let upload =
            |memory: &Option<Memory>| memory.as_ref().map(|memory| memory.upload(device)).transpose();
        let wholes: Vec<Option<Tensor>> = memories.iter().map(upload).collect::<Result<_, _>>()?;
        let view = |(operand, whole): (&Option<Operand>, &Option<Tensor>)| {
            operand.as_ref().zip(whole.as_ref()).map(|(operand, whole)| operand.view_of(whole)).transpose()
        };
        let views: Vec<Option<Tensor>> =
            self.operands.iter().zip(&wholes).map(view).collect::<Result<_, _>>()?;

        let (ops, dtype): (Ops, _) = match (&written, &self.output) {
            (Some((index, out)), _) => {
                (device.output(&out.view_of(wholes[*index].as_ref().unwrap())?), out.dtype)
            }
            (_, &Output::Typed(dtype)) => (device.output_type(dtype), dtype),
            _ => (Ops::clone(device), if first.dtype.block_len() > 1 { DType::F32 } else { first.dtype }),
        };
        let result = self.op.apply(device, &ops, &views)?;
        let strides = written.as_ref().map(|(_, out)| out.strides.clone());
        let is_placed = strides.map_or(result.is_contiguous(), |strides| {
            (0..strides.len()).all(|axis| result.dims()[axis] == 1 || result.strides()[axis] == strides[axis])
        });
        if (result.dtype(), result.dims()) != (dtype, &reference.dims[..]) || !is_placed {
            let strides = result.strides();
            return Err(
                format!("it is {result} with strides {strides:?}, not {dtype} {:?}", reference.dims).into()
            );
        }

        let mut found = if written.is_none() { result.to_vec::<f32>()? } else { Vec::new() };
        for (index, (memory, whole)) in memories.iter().zip(&wholes).enumerate() {
            let (Some(memory), Some(whole)) = (memory, whole) else { continue };
            let (before, mut after) = (&memory.elements, whole.to_vec::<f32>()?);
            if let Some((_, out)) = written.as_ref().filter(|written| written.0 == index) {
                found
                    .extend(out.places().into_iter().map(|at| std::mem::replace(&mut after[at], before[at])));
            }
            let is_changed =
                |&at: &usize| before[at] != after[at] && !(before[at].is_nan() && after[at].is_nan());
            if let Some(at) = (0..after.len()).find(is_changed) {
                let (before, after) = (before[at], after[at]);
                return Err(format!(
                    "outside the output, element {at} of memory {index} went from {before} to {after}"
                )
                .into());
            }
        }
        let budget =
            if subject.is_software || subject.device.info().kind == "cpu" { 1 << 20 } else { 1 << 24 };
        compare(&found, dtype, &reference, budget)
    }
}

/// Compares every element, or a sample of them if that would take over `budget` terms.
fn compare(found: &[f32], dtype: DType, reference: &Reference, budget: usize) -> Checked<()> {
    let describe = |flat: usize| {
        let strides = Operand::dense(dtype, &reference.dims).strides;
        let index =
            Vec::from_iter(reference.dims.iter().zip(strides).map(|(dim, stride)| flat / stride % dim));
        format!("element {index:?} of {:?} is {:e}", reference.dims, found[flat])
    };
    // This finds what was never written, or was read from poison, even outside the sample.
    if let Some(flat) = found.iter().position(|value| value.is_nan()) {
        let count = found.iter().filter(|value| value.is_nan()).count();
        return Err(format!("{}, as are {count} of {}", describe(flat), found.len()).into());
    }
    let (runs, affordable) = (found.len() / reference.run_len, (budget / reference.run_cost).max(4));
    let mut random = Random(2);
    let sample: Vec<usize> = if runs <= affordable {
        (0..runs).collect()
    } else {
        [0, runs - 1].into_iter().chain((2..affordable).map(|_| random.below(runs))).collect()
    };
    let mut wrong = sample
        .iter()
        .flat_map(|&run| (run * reference.run_len..).zip((reference.run)(run)))
        .filter(|&(flat, Bounded { value, error })| {
            // Rounding keeps order, so a result that is rounded once lies between the rounded bounds.
            let [least, most] = [value - error, value + error].map(|bound| round(bound as f32, dtype));
            !(least..=most).contains(&found[flat])
        });
    let Some((flat, Bounded { value, error })) = wrong.next() else { return Ok(()) };
    let (count, compared) = (wrong.count() + 1, sample.len() * reference.run_len);
    Err(format!("{}, not {value:.8e} ± {error:.1e}; {count} of {compared} are wrong", describe(flat)).into())
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, dims, strides, offset, values, is_weight } = self;
        let kind = if *is_weight { "weight" } else { "tensor" };
        write!(f, "{dtype} {kind} {dims:?}, strides {strides:?}, offset {offset}, {values:?}")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.300}", format!("{:?}", self.op))?;
        for (index, operand) in self.operands.iter().enumerate() {
            operand.iter().try_for_each(|operand| write!(f, "\n  operand {index}: {operand}"))?;
        }
        match &self.output {
            Output::Given(out) => write!(f, "\n  output: {out}"),
            other => write!(f, "\n  output: {other:?}"),
        }
    }
}
