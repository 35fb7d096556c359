//! Seeded property tests. A case is built from a list of numbers, which proptest shrinks towards 0.
//!
//! A variant fixes all that selects a kernel, so that its cases, which vary the rest, share one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use pewter_runtime::tensor::DType;
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestError, TestRng, TestRunner};

use crate::case::{Case, DENSE, Operand, Output, Values};
use crate::op::Op;
use crate::subjects::{Form, Subject};

const NUMBERS: usize = 96;
const STEPS: usize = 1024;

/// The kernels that a variant's sizes, offsets and strides lead to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// All are multiples of 8.
    Vector,
    /// Inner sizes are odd.
    Scalar,
    /// Most are, so that each condition of the vector path is met and missed by itself.
    Mixed,
}

pub struct Draw<'a> {
    numbers: std::iter::Cycle<std::slice::Iter<'a, usize>>,
    pub variant: usize,
    pub path: Path,
    /// Those of the first operand.
    pub values: Values,
    /// Every size is its largest, so that tile edges are surely crossed.
    largest: bool,
    roomy: bool,
}

impl Draw<'_> {
    pub fn below(&mut self, end: usize) -> usize {
        self.numbers.next().unwrap() * end / STEPS
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// A choice that selects a kernel, and so follows from the variant.
    pub fn fixed<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.variant % choices.len()].clone()
    }

    /// Of the first operand, the others and the result. Each 3 variants have every type in every place,
    /// each 9 every pair of operands, and each 27 every triple.
    pub fn types(&self) -> [DType; 3] {
        let (i, turn) = (self.variant, self.variant / 3);
        [i, i + turn, i + 2 * turn + turn / 3].map(|index| DENSE[index % 3])
    }

    /// From 1 to `most`, for a dimension that no kernel aligns.
    pub fn count(&mut self, most: usize) -> usize {
        1 + self.below(most)
    }

    /// Up to the first of `most` where time is short, and else to the second.
    pub fn length(&mut self, most: [usize; 2]) -> usize {
        let most = most[usize::from(self.roomy)];
        let limit = if self.below(4) == 0 { most.min(20) } else { most };
        if self.largest { most } else { self.count(limit) }
    }

    /// A length that suits the path.
    pub fn size(&mut self, most: [usize; 2]) -> usize {
        let length = self.length(most);
        match self.path {
            Path::Scalar => length.max(2) | 1,
            Path::Mixed => length.next_multiple_of(self.pick(&[8, 8, 8, 8, 4, 1])),
            Path::Vector => length.next_multiple_of(8),
        }
    }

    /// Up to `most` leading dimensions, each of up to 3.
    pub fn batch(&mut self, most: usize) -> Vec<usize> {
        let most = if self.largest { most.min(1) } else { most };
        (0..self.below(most + 1)).map(|_| self.count(3)).collect()
    }

    /// Dimensions that broadcast to `dims`. The last stays if `keep_last`.
    pub fn narrowed(&mut self, dims: &[usize], keep_last: bool) -> Vec<usize> {
        let kept = if self.one_in(2) { self.count(dims.len()) } else { dims.len() };
        let each = |axis: usize| {
            if self.one_in(3) && !(keep_last && axis == dims.len() - 1) { 1 } else { dims[axis] }
        };
        (dims.len() - kept..dims.len()).map(each).collect()
    }

    /// A view whose last axis is the innermost, with an offset, gaps and any order of the other axes.
    pub fn rows(&mut self, dtype: DType, dims: &[usize]) -> Operand {
        self.view(dtype, dims, dims.len() - 1, 1)
    }

    /// As [`Draw::rows`], or with the last two axes swapped in memory.
    pub fn matrix(&mut self, dtype: DType, dims: &[usize], transposed: bool) -> Operand {
        match self.path {
            Path::Mixed => self.any(dtype, dims),
            _ => self.view(dtype, dims, dims.len() - 1 - usize::from(transposed), 1),
        }
    }

    /// Any view that the path allows.
    pub fn any(&mut self, dtype: DType, dims: &[usize]) -> Operand {
        if self.path == Path::Vector || !self.one_in(3) {
            return self.rows(dtype, dims);
        }
        let (innermost, step) = (dims.len() - 1 - self.below(dims.len()), self.count(2));
        self.view(dtype, dims, innermost, step)
    }

    /// Any view that is only read: it may repeat along its first axis, or be part of a weight.
    pub fn input(&mut self, dtype: DType, dims: &[usize]) -> Operand {
        let mut operand = self.any(dtype, dims);
        if dims.len() > 1 && self.one_in(6) {
            operand.strides[0] = 0;
        }
        Operand { is_weight: self.one_in(4), ..operand }
    }

    fn view(&mut self, dtype: DType, dims: &[usize], innermost: usize, step: usize) -> Operand {
        let mut outer = Vec::from_iter((0..dims.len()).rev().filter(|&axis| axis != innermost));
        let (turns, has_gaps) = (self.below(outer.len().max(1)), self.one_in(2));
        outer.rotate_left(turns);
        let unit = match self.path {
            Path::Vector => 8,
            Path::Scalar => 1,
            Path::Mixed => self.pick(&[8, 8, 8, 8, 4, 1]),
        };
        let (mut strides, mut span) = (vec![step; dims.len()], step * dims[innermost]);
        for axis in outer {
            strides[axis] = span + if has_gaps { unit * self.below(3) } else { 0 };
            span = strides[axis] * dims[axis];
        }
        Operand { strides, offset: unit * self.below(5), ..Operand::dense(dtype, dims) }
    }

    /// Completes a case whose result has `dims` with an output of the variant's type, and the first
    /// operand's values. `in_place` lets the first operand be the output.
    pub fn case(
        &mut self,
        op: Op,
        mut operands: Vec<Option<Operand>>,
        dims: &[usize],
        in_place: bool,
    ) -> Case {
        let (first, dtype) = (operands[0].as_mut().unwrap(), self.types()[2]);
        first.values = self.values;
        let is_writable = first.dtype == dtype && !first.is_weight && !first.strides.contains(&0);
        let output = match self.below(if is_writable { 6 } else { 3 }) {
            0 if first.dtype == dtype => Output::New,
            0 => Output::Typed(dtype),
            1 | 2 if in_place || self.path == Path::Mixed => Output::Given(self.any(dtype, dims)),
            1 | 2 => Output::Given(self.rows(dtype, dims)),
            3 | 4 if first.dims == dims && (in_place || self.path == Path::Mixed) => Output::InPlace(0),
            _ => Output::Overlapping(self.below(3) * if self.path == Path::Vector { 8 } else { 1 }),
        };
        Case { op, operands, output }
    }
}

/// The variants of one op, and the values that each of them meets.
pub struct Grid<'a> {
    /// Vector and scalar ones take turns. A quarter as many mixed ones follow.
    pub variants: usize,
    /// Those that a software GPU runs in the portable, subgroup, matrix and Metal forms.
    pub few: [&'a [Range<usize>]; 4],
    /// Besides ordinary values.
    pub stresses: &'a [Values],
}

impl Grid<'_> {
    pub fn explore(&self, subject: &Subject, build: impl Fn(&mut Draw) -> Case) {
        let variants: Vec<usize> = match subject.is_software {
            true => self.few[subject.form as usize - 1].iter().cloned().flatten().collect(),
            false => (0..self.variants + self.variants.div_ceil(4)).collect(),
        };
        for variant in variants {
            let ordinary = [(Values::Ordinary, false), (Values::Ordinary, true)];
            let mut rounds = ordinary.into_iter().chain(self.stresses.iter().map(|&values| (values, false)));
            let failure =
                rounds.find_map(|(values, largest)| self.round(subject, variant, values, largest, &build));
            subject
                .failures
                .borrow_mut()
                .extend(failure.map(|failure| format!("variant {variant}: {failure}")));
        }
    }

    fn round(
        &self,
        subject: &Subject,
        variant: usize,
        values: Values,
        largest: bool,
        build: &impl Fn(&mut Draw) -> Case,
    ) -> Option<String> {
        let is_real_gpu = !subject.is_software && subject.form != Form::Cpu;
        let roomy = is_real_gpu || subject.form == Form::Cpu && largest && variant.is_multiple_of(7);
        let path =
            if variant >= self.variants { Path::Mixed } else { [Path::Vector, Path::Scalar][variant % 2] };
        let cases = if values != Values::Ordinary || largest { 1 } else { 3 + 3 * u32::from(is_real_gpu) };
        // Each failure says much the same, and shrinking it compiles more kernels.
        let steps = if subject.failures.borrow().len() < 3 { 600 } else { 0 };
        // Shrinking a number that the case does not use gives the same case again.
        let known = RefCell::new(HashMap::new());
        let seed = [variant, values as usize, usize::from(largest), subject.cases.get()];
        let numbers = proptest::collection::vec(0..STEPS, NUMBERS);
        let failure = runner(cases, steps, seed).run(&numbers, |numbers| {
            let case =
                build(&mut Draw { numbers: numbers.iter().cycle(), variant, path, values, largest, roomy });
            let failure = known
                .borrow_mut()
                .entry(format!("{case:?}"))
                .or_insert_with(|| case.failure(subject))
                .clone();
            failure.map_or(Ok(()), |failure| Err(TestCaseError::fail(failure)))
        });
        failure.err().map(|(TestError::Fail(reason, _) | TestError::Abort(reason))| reason.message().into())
    }
}

pub fn runner(cases: u32, max_shrink_iters: u32, seed: [usize; 4]) -> TestRunner {
    let config = Config { cases, max_shrink_iters, failure_persistence: None, ..Config::default() };
    let seed = seed.map(|part| (part as u64).to_le_bytes());
    TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened()))
}
