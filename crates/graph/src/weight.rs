use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::{DType, Error, Result, blocks, ensure};

/// Immutable bytes that hold weights: a mapped file, or memory.
#[allow(clippy::len_without_is_empty)]
pub trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// The length of [`Storage::bytes`], for a storage that makes them only when asked.
    fn len(&self) -> usize {
        self.bytes().len()
    }

    /// Whether the bytes are a memory mapping that starts on a page, which a GPU may use in place.
    fn is_mapped(&self) -> bool {
        false
    }

    /// Whether the bytes are made as they are read, so that there is nothing to use in place.
    fn is_converted(&self) -> bool {
        false
    }

    /// Copies bytes out. A mapped file reads them without touching its mapping, so that a weight
    /// which is repacked or uploaded is not resident twice.
    fn read_at(&self, offset: usize, out: &mut [u8]) -> std::io::Result<()> {
        out.copy_from_slice(&self.bytes()[offset..offset + out.len()]);
        Ok(())
    }
}

impl Storage for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// A constant row-major tensor in host memory. Its bytes may have any alignment. Cloning is cheap.
#[derive(Clone)]
pub struct Weight {
    name: Arc<str>,
    dtype: DType,
    dims: Vec<usize>,
    storage: Arc<dyn Storage>,
    range: Range<usize>,
}

impl Weight {
    /// Describes the tensor that starts `offset` bytes into `storage`. `dims` are outermost first.
    pub fn new(
        name: &str,
        dtype: DType,
        dims: &[usize],
        storage: Arc<dyn Storage>,
        offset: usize,
    ) -> Result<Self> {
        let columns = dims.last().copied().unwrap_or(1);
        ensure!(!dims.contains(&0), "tensor {name} has the empty shape {dims:?}");
        ensure!(
            columns.is_multiple_of(dtype.block_len()),
            "tensor {name} has rows of {columns}, but {dtype} needs a multiple of {}",
            dtype.block_len()
        );
        let end = dims
            .iter()
            .try_fold(1usize, |count, &dim| count.checked_mul(dim))
            .and_then(|count| (count / dtype.block_len()).checked_mul(dtype.block_bytes()))
            .and_then(|bytes| bytes.checked_add(offset));
        let available = storage.len();
        let Some(end) = end.filter(|&end| end <= available) else {
            return Err(Error::Invalid(format!(
                "tensor {name} ({dtype} {dims:?} at byte {offset}) does not fit in its {available} bytes of storage"
            )));
        };
        Ok(Self { name: name.into(), dtype, dims: dims.to_vec(), storage, range: offset..end })
    }

    pub fn from_f32(name: &str, dims: &[usize], values: &[f32]) -> Result<Self> {
        Self::new(name, DType::F32, dims, Arc::new(bytemuck::cast_slice::<f32, u8>(values).to_vec()), 0)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// Length of the innermost dimension.
    pub fn columns(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.range.len() / self.row_bytes()
    }

    pub fn byte_len(&self) -> usize {
        self.range.len()
    }

    pub fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.columns())
    }

    /// Some of a matrix's rows, in the same storage.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        ensure!(rows.end <= self.rows(), "tensor {} has no rows {rows:?}", self.name);
        let offset = self.range.start + rows.start * self.row_bytes();
        Self::new(&self.name, self.dtype, &[rows.len(), self.columns()], self.storage.clone(), offset)
    }

    /// The same elements with other dimensions.
    pub fn reshaped(&self, dims: &[usize]) -> Result<Self> {
        let count = |dims: &[usize]| dims.iter().fold(1usize, |count, &dim| count.saturating_mul(dim));
        ensure!(count(dims) == count(&self.dims), "cannot reshape {self:?} to {dims:?}");
        Self::new(&self.name, self.dtype, dims, self.storage.clone(), self.range.start)
    }

    /// The bytes in place. For a mapped file, reading them makes them resident.
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[self.range.clone()]
    }

    /// The storage and where in it this weight lies.
    pub fn location(&self) -> (&Arc<dyn Storage>, Range<usize>) {
        (&self.storage, self.range.clone())
    }

    /// The widest load, of up to 16 bytes, that can start at its first byte in the storage.
    pub fn alignment(&self) -> usize {
        1 << (self.range.start | 16).trailing_zeros()
    }

    /// Copies whole rows from `first_row` on into `out`, as [`Storage::read_at`] does.
    pub fn read_rows(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        self.read_bytes(first_row * self.row_bytes(), out)
    }

    /// The same from any of its bytes on.
    pub fn read_bytes(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        ensure!(offset + out.len() <= self.range.len(), "a read passes the end of tensor {}", self.name);
        self.storage.read_at(self.range.start + offset, out).map_err(|error| {
            // A storage that converts another weight has said what went wrong already.
            error.downcast().unwrap_or_else(|error| {
                Error::Io(format!(
                    "cannot read tensor {}: {error}; check that its file is still in place",
                    self.name
                ))
            })
        })
    }

    /// A function of each element, as F32. Meant for small tensors.
    pub fn map(&self, function: impl Fn(f32) -> f32) -> Result<Self> {
        Self::from_f32(&self.name, &self.dims, &Vec::from_iter(self.to_f32()?.into_iter().map(function)))
    }

    /// Every element, decoded. Meant for small tensors such as norm weights.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.rows_to_f32(0, self.rows())
    }

    /// The elements of `count` rows from the `first` on, decoded.
    pub fn rows_to_f32(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let (mut bytes, mut values) = (vec![0; count * self.row_bytes()], vec![0.0; count * self.columns()]);
        self.read_rows(first, &mut bytes)?;
        blocks::decode(self.dtype, &bytes, &mut values);
        Ok(values)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?}", self.name, self.dtype, self.dims)
    }
}
