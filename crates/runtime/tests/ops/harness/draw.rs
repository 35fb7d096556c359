//! Draws seeded calls from a grid of variants.
//!
//! A variant fixes all that selects a kernel, so that its calls, which vary the rest, share one.

use std::ops::Range;

use pewter_graph::DType;

use super::call::{Call, Operand, Output, Values};
use super::op::Op;
use super::random::Random;

/// The kernels that a subject has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Cpu,
    Portable,
    Subgroup,
    Matrix,
    MatrixAsOnMetal,
}

/// How much of a grid a subject has time for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Share {
    /// One variant.
    First,
    /// Enough for every op to have every type. A software GPU takes a second to compile a product.
    Few,
    /// Every variant, and some at the sizes of a real GPU's tiles.
    Whole,
    /// Every variant at those sizes.
    Roomy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reach {
    pub form: Form,
    pub share: Share,
}

/// The calls that a table has drawn for subjects of one reach.
pub struct Calls {
    pub reach: Reach,
    pub list: Vec<Call>,
}

impl Calls {
    pub fn of(table: fn(&mut Self), reach: Reach) -> Vec<Call> {
        let mut calls = Self { reach, list: Vec::new() };
        table(&mut calls);
        calls.list
    }
}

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

pub struct Draw {
    random: Random,
    pub variant: usize,
    pub path: Path,
    /// Those of the first operand.
    pub values: Values,
    /// Every size is its largest, so that tile edges are surely crossed.
    largest: bool,
    roomy: bool,
}

impl Draw {
    pub fn below(&mut self, end: usize) -> usize {
        self.random.below(end)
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

    /// The types of the first operand, the others and the result. Each 3 variants have every type in every place,
    /// each 9 every pair of operands, and each 27 every triple.
    pub fn types(&self) -> [DType; 3] {
        let (i, turn) = (self.variant, self.variant / 3);
        [i, i + turn, i + 2 * turn + turn / 3].map(|index| DType::DENSE[index % 3])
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

    /// Completes a call whose result has `dims` with an output of the variant's type, and the first
    /// operand's values. `in_place` lets the first operand be the output.
    pub fn call(
        &mut self,
        op: Op,
        mut operands: Vec<Option<Operand>>,
        dims: &[usize],
        in_place: bool,
    ) -> Call {
        let (first, dtype) = (operands[0].as_mut().unwrap(), self.types()[2]);
        first.values = self.values;
        let is_writable = first.dtype == dtype && !first.is_weight && !first.strides.contains(&0);
        let is_free = in_place || self.path == Path::Mixed;
        let output = match self.below(if is_writable { 6 } else { 3 }) {
            0 if first.dtype == dtype => Output::New,
            0 => Output::Typed(dtype),
            1 | 2 if is_free => Output::Given(self.any(dtype, dims)),
            1 | 2 => Output::Given(self.rows(dtype, dims)),
            3 | 4 if first.dims == dims && is_free => Output::InPlace(0),
            _ => Output::Overlapping(self.below(3) * if self.path == Path::Vector { 8 } else { 1 }),
        };
        Call { op, operands, dims: dims.into(), output }
    }
}

/// The variants of one op, and the values that each of them meets.
pub struct Grid<'a> {
    /// Vector and scalar ones take turns. A quarter as many mixed ones follow.
    pub variants: usize,
    /// The few for the portable, subgroup, matrix and Metal forms. A form has none if its kernels are those of the
    /// form before.
    pub few: [&'a [Range<usize>]; 4],
    /// Besides ordinary values.
    pub stresses: &'a [Values],
}

impl Grid<'_> {
    pub fn explore(&self, calls: &mut Calls, build: impl Fn(&mut Draw) -> Call) {
        let Reach { form, share } = calls.reach;
        let forms = &self.few[..(form as usize).max(1)];
        let own = forms[forms.len() - 1];
        let variants = match share {
            Share::First => Vec::from_iter(forms.iter().rev().find_map(|few| Some(few.first()?.start))),
            Share::Few => own.iter().cloned().flatten().collect(),
            _ if own.is_empty() => Vec::new(),
            _ => (0..self.variants + self.variants.div_ceil(4)).collect(),
        };
        let ordinary =
            std::iter::repeat_n((Values::Ordinary, false), if share == Share::Roomy { 6 } else { 3 });
        let stresses = self.stresses.iter().map(|&values| (values, false));
        let rounds = Vec::from_iter(ordinary.chain([(Values::Ordinary, true)]).chain(stresses));
        for variant in variants {
            let path = if variant >= self.variants {
                Path::Mixed
            } else {
                [Path::Vector, Path::Scalar][variant % 2]
            };
            for &(values, largest) in &rounds {
                let roomy =
                    share == Share::Roomy || share == Share::Whole && largest && variant.is_multiple_of(7);
                let random = Random(calls.list.len() as u64);
                calls.list.push(build(&mut Draw { random, variant, path, values, largest, roomy }));
            }
        }
    }
}
