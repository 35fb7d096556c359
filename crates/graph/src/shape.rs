use std::fmt;

/// The outermost dimension of a tensor: the only one that may change from step to step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rows {
    Fixed(usize),
    /// The tokens of all of a step's segments, packed.
    Tokens,
    /// The tokens whose results the step asks for.
    Outputs,
    /// An encoder's results for one sequence, which cross-attention reads: this many in a step with a
    /// [`crate::Step::source`], and otherwise none.
    Source(usize),
}

impl Rows {
    /// How many there are whenever there are any, if that is known before a step.
    pub fn count(self) -> Option<usize> {
        match self {
            Self::Fixed(count) | Self::Source(count) => Some(count),
            Self::Tokens | Self::Outputs => None,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: Rows,
    /// The dimensions after the first, outermost first.
    pub inner: Vec<usize>,
}

impl Shape {
    pub fn new(rows: Rows, inner: &[usize]) -> Self {
        Self { rows, inner: inner.to_vec() }
    }

    /// No dimensions at all give `[1]`.
    pub fn fixed(dims: &[usize]) -> Self {
        let (&rows, inner) = dims.split_first().unwrap_or((&1, &[]));
        Self::new(Rows::Fixed(rows), inner)
    }

    /// Every dimension, when there are this many rows.
    pub fn dims(&self, rows: usize) -> Vec<usize> {
        [&[rows], &self.inner[..]].concat()
    }

    /// Every dimension, unless the rows change from step to step.
    pub fn fixed_dims(&self) -> Option<Vec<usize>> {
        if let Rows::Fixed(rows) = self.rows { Some(self.dims(rows)) } else { None }
    }

    pub fn axes(&self) -> Vec<Rows> {
        std::iter::once(self.rows).chain(self.inner.iter().map(|&dim| Rows::Fixed(dim))).collect()
    }

    /// The reverse of [`Shape::axes`].
    pub(crate) fn of_axes(axes: &[Rows]) -> Self {
        let size = |axis: &Rows| if let Rows::Fixed(size) = *axis { size } else { 0 };
        Self { rows: axes[0], inner: axes[1..].iter().map(size).collect() }
    }

    /// The shape that both broadcast to, if there is one.
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        if self == other {
            return Some(self.clone());
        }
        let (long, short) = if self.inner.len() < other.inner.len() { (other, self) } else { (self, other) };
        let mut axes = long.axes();
        for (axis, other) in axes.iter_mut().rev().zip(short.axes().into_iter().rev()) {
            match (*axis, other) {
                (Rows::Fixed(1), _) => *axis = other,
                _ if other == *axis || other == Rows::Fixed(1) => {}
                _ => return None,
            }
        }
        Some(Self::of_axes(&axes)).filter(|shape| shape.row_len() > 0)
    }

    /// The innermost dimension, which may be a fixed number of rows.
    pub fn innermost(&self) -> usize {
        match (self.inner.last(), self.rows) {
            (Some(&dim), _) | (None, Rows::Fixed(dim)) => dim,
            (None, _) => 1,
        }
    }

    /// Elements for each index of the outermost dimension.
    pub fn row_len(&self) -> usize {
        self.inner.iter().product()
    }

    /// The innermost dimension, or 1 for a tensor that has only rows.
    pub fn last(&self) -> usize {
        self.inner.last().copied().unwrap_or(1)
    }

    /// Row-major strides in elements, the outermost included.
    pub fn dense_strides(&self) -> Vec<usize> {
        (0..=self.inner.len()).map(|axis| self.inner[axis..].iter().product()).collect()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rows {
            Rows::Fixed(count) => write!(f, "[{count}")?,
            Rows::Tokens => f.write_str("[tokens")?,
            Rows::Outputs => f.write_str("[outputs")?,
            Rows::Source(count) => write!(f, "[{count} of a source")?,
        }
        self.inner.iter().try_for_each(|dim| write!(f, ", {dim}"))?;
        f.write_str("]")
    }
}
