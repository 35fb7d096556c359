//! Tensors whose place comes with each dispatch. `kernels/include/arrays.wgsl` is the other side.

use pewter_graph::{DType, Result, Rows, Shape, Tensor};
use serde::Serialize;

use super::{Bindings, Lowering, Operand};
use crate::dispatch::{Constant, Resource, Word};
use crate::layout::Layout;

/// The outer coordinates that a kernel has for finding a vector.
const OUTER_AXES: usize = 3;

/// A template sees only what a kernel is specialised by.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(super) struct Array {
    pub name: &'static str,
    #[serde(skip)]
    pub resource: Resource,
    #[serde(skip)]
    pub dtype: DType,
    /// The name of `dtype`, or BITS16 where 16-bit elements are moved without being read as numbers.
    #[serde(rename = "type")]
    pub element: &'static str,
    #[serde(skip)]
    pub offset: usize,
    /// The last is the step within a vector.
    #[serde(skip)]
    pub strides: Vec<usize>,
    /// It has the strides of the array `out`, and so takes no parameters for them.
    pub like_out: bool,
    pub output: bool,
    /// Whether a kernel may move four elements at a time.
    pub quads: bool,
}

impl Array {
    fn new(name: &'static str, resource: Resource, dtype: DType, offset: usize, strides: Vec<usize>) -> Self {
        let element = dtype.name();
        Self { name, resource, dtype, element, offset, strides, like_out: false, output: false, quads: false }
    }

    /// F32 rows in a value of the memory plan.
    pub fn of_operand(name: &'static str, place: Operand, shape: &Shape) -> Self {
        let mut strides = shape.dense_strides();
        strides[0] = place.stride;
        Self::new(name, place.resource, DType::F32, place.offset, strides)
    }

    pub fn written(self) -> Self {
        Self { output: true, ..self }
    }

    /// With only these of its axes, in this order.
    pub fn along(self, axes: &[usize]) -> Self {
        Self { strides: axes.iter().map(|&axis| self.strides[axis]).collect(), ..self }
    }

    /// Whether every vector of `columns` is whole, aligned runs of `count`.
    pub fn is_aligned(&self, columns: usize, count: usize) -> bool {
        let (&step, outer) = self.strides.split_last().unwrap_or((&0, &[]));
        step == 1 && outer.iter().chain([&self.offset, &columns]).all(|size| size.is_multiple_of(count))
    }

    /// Moves in quads if vectors of `columns` allow it.
    pub fn vectorised(self, columns: usize) -> Self {
        Self { quads: self.is_aligned(columns, 4), ..self }
    }
}

/// Has a copy between arrays of one type keep every bit.
pub(super) fn move_bits(arrays: &mut [Array]) {
    let raw = arrays.iter().all(|array| array.dtype == arrays[0].dtype && array.dtype != DType::F32);
    arrays.iter_mut().filter(|_| raw).for_each(|array| array.element = "BITS16");
}

impl Bindings {
    pub(super) fn array(self, array: &Array) -> Self {
        let Array { name, strides, .. } = array;
        let padded = std::iter::repeat_n(&0, OUTER_AXES + 1 - strides.len()).chain(strides);
        let strides = padded.zip(["_0", "_1", "_2", "_step"]).filter(|_| !array.like_out);
        let bound = self.with(*name, array.resource, array.output);
        let words = [(&array.offset, "_offset")].into_iter().chain(strides);
        words.fold(bound, |bound, (&index, suffix)| bound.suffixed([name, suffix], Word::Index(index as u32)))
    }

    pub(super) fn arrays(self, arrays: &[Array]) -> Self {
        arrays.iter().fold(self, Self::array)
    }
}

/// Arrays that go through the same vectors together, with no more outer axes than a kernel has.
pub(super) struct Walk {
    pub arrays: Vec<Array>,
    /// Exactly as many as were asked for. Only the first can vary with the step.
    sizes: Vec<Rows>,
}

impl Walk {
    /// Joins outer axes where every array allows it. If more than `outer` are left, there is a walk for
    /// each index of the shortest. The arrays' further strides are kept as they are.
    pub fn over(sizes: &[Rows], arrays: &[Array], outer: usize) -> Vec<Self> {
        let mut axes = join(sizes, arrays);
        let mut offsets = vec![arrays.iter().map(|array| array.offset).collect::<Vec<_>>()];
        while axes.len() > outer {
            // Rows that vary sort last.
            let shortest = (0..axes.len()).min_by_key(|&axis| axes[axis].size).unwrap_or(0);
            let Axis { size, strides } = axes.remove(shortest);
            let count = if let Rows::Fixed(count) = size { count } else { 1 };
            let moved = |from: &[usize], index: usize| {
                from.iter().zip(&strides).map(|(at, by)| at + index * by).collect()
            };
            offsets = offsets.iter().flat_map(|from| (0..count).map(|index| moved(from, index))).collect();
        }
        let varies = axes.first().is_some_and(|axis| !matches!(axis.size, Rows::Fixed(_)));
        while axes.len() < outer {
            axes.insert(usize::from(varies), Axis { size: Rows::Fixed(1), strides: vec![0; arrays.len()] });
        }
        let walk = |offsets: Vec<usize>| {
            let placed = arrays.iter().zip(offsets).enumerate().map(|(index, (array, offset))| {
                let inner = array.strides[sizes.len()..].iter().copied();
                let strides = axes.iter().map(|axis| axis.strides[index]).chain(inner).collect();
                Array { offset, strides, ..array.clone() }
            });
            Self { arrays: placed.collect(), sizes: axes.iter().map(|axis| axis.size).collect() }
        };
        offsets.into_iter().map(walk).collect()
    }

    /// For kernels that use the `walk` macro: `shape`'s innermost dimension is their vectors.
    pub fn of_vectors(shape: &Shape, arrays: &[Array]) -> Vec<Self> {
        Self::over(&shape.axes()[..shape.inner.len()], arrays, OUTER_AXES)
    }

    /// The same where any run of elements may be a vector, with the length of the longest.
    pub fn of_elements(shape: &Shape, arrays: &[Array]) -> (Vec<Self>, usize) {
        // Going through the result in its own order makes its writes neighbours.
        let (sizes, mut order) = (shape.axes(), Vec::from_iter(0..=shape.inner.len()));
        order.sort_by_key(|&axis| std::cmp::Reverse(arrays[arrays.len() - 1].strides[axis]));
        let ordered = Vec::from_iter(arrays.iter().map(|array| array.clone().along(&order)));
        let mut axes = join(&Vec::from_iter(order.iter().map(|&axis| sizes[axis])), &ordered);
        let columns = match axes.last() {
            Some(&Axis { size: Rows::Fixed(columns), .. }) => columns,
            _ => {
                axes.push(Axis { size: Rows::Fixed(1), strides: vec![0; arrays.len()] });
                1
            }
        };
        let joined = ordered.into_iter().enumerate().map(|(index, array)| Array {
            strides: axes.iter().map(|axis| axis.strides[index]).collect(),
            ..array
        });
        let outer = Vec::from_iter(axes[..axes.len() - 1].iter().map(|axis| axis.size));
        (Self::over(&outer, &Vec::from_iter(joined), OUTER_AXES), columns)
    }

    /// Its first size, and the product of the others.
    pub fn count(&self) -> (Rows, usize) {
        (self.sizes[0], (1..self.sizes.len()).map(|axis| self.size(axis)).product())
    }

    pub fn size(&self, axis: usize) -> usize {
        if let Rows::Fixed(size) = self.sizes[axis] { size } else { 1 }
    }

    /// Lets each array move in quads, if that suits vectors of `columns`. When the result cannot, none
    /// does, which spares compiling every mixture.
    pub fn vectorised(mut self, columns: usize) -> Self {
        if self.arrays.last().is_some_and(|out| out.is_aligned(columns, 4)) {
            self.arrays = self.arrays.into_iter().map(|array| array.vectorised(columns)).collect();
        }
        self
    }

    /// The bindings of the `walk` macro.
    pub fn bind(&self, columns: usize) -> Bindings {
        let (rows, each) = self.count();
        let bindings = Bindings::sliced().arrays(&self.arrays).word("vectors", Word::Rows(rows, each));
        bindings.index("size_1", self.size(1)).index("size_2", self.size(2)).index("columns", columns)
    }
}

/// The parameters of a kernel that does the same for each vector of its arrays.
#[derive(Serialize)]
pub(super) struct Vectors<'a> {
    pub arrays: &'a [Array],
    pub threads: usize,
}

struct Axis {
    size: Rows,
    /// One for each array.
    strides: Vec<usize>,
}

/// The arrays' leading axes, without those of 1 and with neighbours made one where they lie evenly.
fn join(sizes: &[Rows], arrays: &[Array]) -> Vec<Axis> {
    let mut axes: Vec<Axis> = Vec::new();
    for (axis, &size) in sizes.iter().enumerate().filter(|(_, size)| **size != Rows::Fixed(1)) {
        let strides: Vec<usize> = arrays.iter().map(|array| array.strides[axis]).collect();
        match (axes.last_mut(), size) {
            (Some(Axis { size: Rows::Fixed(outer), strides: apart }), Rows::Fixed(inner))
                if apart.iter().zip(&strides).all(|(apart, stride)| *apart == stride * inner) =>
            {
                (*outer, *apart) = (*outer * inner, strides);
            }
            _ => axes.push(Axis { size, strides }),
        }
    }
    axes
}

impl Lowering<'_> {
    /// `tensor`, broadcast to `rank` dimensions.
    pub(super) fn array(&mut self, name: &'static str, tensor: Tensor, rank: usize) -> Result<Array> {
        let (info, mut strides) = (self.graph.info(tensor), self.graph.strides_as(tensor, rank));
        let (resource, offset) = match self.graph.weight(self.graph.root(tensor)) {
            Some(weight) => {
                let whole = (self.graph.root(tensor), usize::MAX);
                let index = *self.matrices.entry(whole).or_insert(self.constants.len());
                if index == self.constants.len() {
                    self.constants.push(Constant::Matrix {
                        weight: weight.clone(),
                        layout: Layout::of_rows(weight).into(),
                    });
                }
                (Resource::Constant(index), info.offset)
            }
            None => {
                let Operand { resource, offset, stride } = self.operand(tensor);
                let rows = &mut strides[rank - info.strides.len()];
                *rows = if *rows == 0 { 0 } else { stride };
                (resource, offset)
            }
        };
        Ok(Array::new(name, resource, info.dtype, offset, strides))
    }

    /// Those of `operands` that are present, and then `out`, all with its rank.
    pub(super) fn arrays(
        &mut self,
        operands: &[(&'static str, Option<Tensor>)],
        out: Tensor,
    ) -> Result<Vec<Array>> {
        let rank = self.graph.info(out).strides.len();
        let present = operands.iter().filter_map(|&(name, tensor)| Some((name, tensor?)));
        let mut arrays: Vec<Array> =
            present.map(|(name, tensor)| self.array(name, tensor, rank)).collect::<Result<_>>()?;
        arrays.push(self.array("out", out, rank)?.written());
        Ok(arrays)
    }

    /// A tensor with dense rows, as one vector for each row.
    pub(super) fn rows(&mut self, name: &'static str, tensor: Tensor) -> Result<Array> {
        let array = self.array(name, tensor, self.graph.info(tensor).strides.len())?;
        Ok(Array { strides: vec![array.strides[0], 1], ..array })
    }
}
