use std::fmt;

/// The outermost dimension of a tensor: the only one that may change from step to step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rows {
    Fixed(usize),
    /// The tokens of all of a step's segments, packed.
    Tokens,
    /// The tokens whose results the step asks for.
    Outputs,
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
        }
        self.inner.iter().try_for_each(|dim| write!(f, ", {dim}"))?;
        f.write_str("]")
    }
}
