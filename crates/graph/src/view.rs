//! Where a tensor's elements lie in its memory, and the views that follow from that.

use std::ops::Range;

use crate::{Builder, Result, ensure};

const MAX_DIMS: usize = 8;

/// In elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    pub dims: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

fn check_dims(dims: &[usize]) -> Result<()> {
    ensure!(
        (1..=MAX_DIMS).contains(&dims.len()),
        "the shape {dims:?} has {} dimensions; a tensor has 1 to {MAX_DIMS}",
        dims.len()
    );
    ensure!(!dims.contains(&0), "the shape {dims:?} is empty; every dimension must be at least 1");
    ensure!(
        dims.iter().fold(1usize, |count, &dim| count.saturating_mul(dim)) <= Builder::MAX_ELEMENTS,
        "the shape {dims:?} has more than {} elements; work in pieces",
        Builder::MAX_ELEMENTS
    );
    Ok(())
}

#[allow(clippy::len_without_is_empty)]
impl View {
    pub fn dense(dims: &[usize]) -> Result<Self> {
        check_dims(dims)?;
        let strides = (1..=dims.len()).map(|next| dims[next..].iter().product()).collect();
        Ok(Self { dims: dims.to_vec(), strides, offset: 0 })
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// The sizes and strides of the axes along which there is anywhere to go.
    fn moving_axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.dims.iter().copied().zip(self.strides.iter().copied()).filter(|&(dim, _)| dim > 1)
    }

    /// The elements from its first to its last.
    fn span(&self) -> usize {
        self.moving_axes()
            .fold(1, |span: usize, (dim, stride)| span.saturating_add(stride.saturating_mul(dim - 1)))
    }

    pub fn is_contiguous(&self) -> bool {
        self.moving_axes()
            .rev()
            .try_fold(1, |dense, (dim, stride)| (stride == dense).then_some(dense * dim))
            .is_some()
    }

    /// Whether no two indices can name one element, so that it can be written.
    pub fn is_distinct(&self) -> bool {
        let mut axes: Vec<_> = self.moving_axes().collect();
        axes.sort_by_key(|&(_, stride)| stride);
        axes.into_iter()
            .try_fold(1, |span, (dim, stride)| {
                (stride >= span).then(|| stride.saturating_mul(dim - 1).saturating_add(span))
            })
            .is_some()
    }

    pub fn size(&self, axis: usize) -> Result<usize> {
        ensure!(axis < self.dims.len(), "a tensor of {:?} has no axis {axis}; the first is 0", self.dims);
        Ok(self.dims[axis])
    }

    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let size = self.size(axis)?;
        ensure!(
            range.start < range.end && range.end <= size,
            "cannot take {range:?} along axis {axis} of {:?}; take at least one of 0..{size}",
            self.dims
        );
        let mut view = self.clone();
        view.dims[axis] = range.len();
        view.offset += range.start * self.strides[axis];
        Ok(view)
    }

    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.size(a.max(b))?;
        let mut view = self.clone();
        view.dims.swap(a, b);
        view.strides.swap(a, b);
        Ok(view)
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.dims.len();
        ensure!(
            axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)),
            "cannot permute {:?} by {axes:?}; name each of its {rank} axes once",
            self.dims
        );
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Ok(Self { dims: pick(&self.dims), strides: pick(&self.strides), offset: self.offset })
    }

    /// `None` if the elements would have to move.
    pub fn reshape(&self, dims: &[usize]) -> Result<Option<Self>> {
        if dims == self.dims {
            return Ok(Some(self.clone()));
        }
        check_dims(dims)?;
        let count: usize = dims.iter().product();
        ensure!(
            count == self.len(),
            "cannot reshape {:?}, of {} elements, to {dims:?}, of {count}",
            self.dims,
            self.len()
        );
        // From the inside out, each new axis is cut from a run of old ones that lie evenly.
        let (mut old, mut strides) = (self.moving_axes().rev(), vec![0; dims.len()]);
        let (mut left, mut step) = (1, 1);
        for (&dim, stride) in dims.iter().zip(&mut strides).rev() {
            while left % dim != 0 {
                match old.next() {
                    Some((size, apart)) if left == 1 => (left, step) = (size, apart),
                    Some((size, apart)) if apart == left * step => left *= size,
                    _ => return Ok(None),
                }
            }
            (*stride, left, step) = (step, left / dim, step * dim);
        }
        Ok(Some(Self { dims: dims.to_vec(), strides, offset: self.offset }))
    }

    pub fn strided(&self, offset: usize, dims: &[usize], strides: &[usize]) -> Result<Self> {
        check_dims(dims)?;
        ensure!(
            dims.len() == strides.len(),
            "the shape {dims:?} and the strides {strides:?} differ in length"
        );
        ensure!(
            self.is_contiguous(),
            "a strided view needs a contiguous tensor, not {:?} with strides {:?}; copy it first",
            self.dims,
            self.strides
        );
        // The stride of an axis of 1 is never followed, and must not be too large for a kernel.
        let kept = dims
            .iter()
            .zip(strides)
            .map(|(&dim, &stride)| if dim == 1 { stride.min(self.len()) } else { stride });
        let view = Self { dims: dims.to_vec(), strides: kept.collect(), offset };
        ensure!(
            offset.saturating_add(view.span()) <= self.len(),
            "a view of {dims:?} with strides {strides:?} from element {offset} needs {} elements, but {:?} has {}",
            offset.saturating_add(view.span()),
            self.dims,
            self.len()
        );
        Ok(Self { offset: self.offset + offset, ..view })
    }
}
