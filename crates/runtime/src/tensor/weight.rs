//! Constant tensors, from memory or from a file.

use std::fs::File;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, MmapOptions};
use pewter_graph::{Bytes, View, blocks, ensure};

use super::handle::check_count;
use super::storage::{Class, Constant, Storage};
use super::{DType, Device, Element, Tensor};
use crate::{ErrorKind, Result, error, lock};

/// A mapping starts on a multiple of this, which every system's pages divide.
const PAGES: u64 = 64 << 10;

/// A constant [`Tensor`] that goes to the device once: at its first use, or in [`Weight::upload`].
///
/// It serves as any op's operand. One of a block type serves as the matrix of
/// [`Ops::linear`](super::Ops::linear) or [`Ops::embedding`](super::Ops::embedding), and stays in that
/// type on the device.
///
/// It keeps its values on the host, which is what lets [`Device::clear_weights`] free the device's copy.
/// With unified memory the two are one. On a discrete GPU, a weight from a file is the one that costs
/// the host nothing.
#[derive(Debug, Clone)]
pub struct Weight(Tensor);

/// Whole pages, which a GPU with unified memory uses in place.
struct Pages(Mmap);

impl pewter_graph::Storage for Pages {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn is_mapped(&self) -> bool {
        true
    }
}

type Values = Arc<dyn pewter_graph::Storage>;

fn keep(bytes: &[u8]) -> Result<Values> {
    if (bytes.len() as u64) < PAGES {
        return Ok(Arc::new(bytes.to_vec()));
    }
    let copy = MmapMut::map_anon(bytes.len()).and_then(|mut pages| {
        pages.copy_from_slice(bytes);
        pages.make_read_only()
    });
    let no_room = |cause| {
        let message =
            format!("cannot keep a weight of {}: {cause}; map it from a file", Bytes(bytes.len() as u64));
        error(ErrorKind::OutOfMemory, message)
    };
    Ok(Arc::new(Pages(copy.map_err(no_room)?)))
}

fn byte_len(dtype: DType, dims: &[usize]) -> Result<usize> {
    let view = View::dense(dims)?;
    ensure!(
        dtype.is_dense() || dims.len() == 2 && dims[1].is_multiple_of(dtype.block_len()),
        "a {dtype} weight is a matrix whose rows are a multiple of {}, not {dims:?}",
        dtype.block_len()
    );
    Ok(dtype.inner().bytes(view.len()))
}

impl Device {
    /// A weight with a copy of these values, and their type.
    pub fn weight<T: Element>(&self, values: &[T], dims: &[usize]) -> Result<Weight> {
        check_count(values.len(), &View::dense(dims)?)?;
        self.weight_from_bytes(bytemuck::cast_slice(values), T::DTYPE, dims)
    }

    /// A weight with a copy of these bytes, which lie as in a GGUF or safetensors file.
    pub fn weight_from_bytes(&self, bytes: &[u8], dtype: DType, dims: &[usize]) -> Result<Weight> {
        self.constant_from_bytes(bytes, dtype, dims, Class::Weight).map(Weight)
    }

    /// A weight whose bytes start `offset` bytes into a file. The file is mapped, not read, so it must not
    /// be changed or cut short while the weight lives. A dense weight at an offset that is not a multiple
    /// of its element's size is copied.
    pub fn weight_from_file(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Weight> {
        let (path, len) = (path.as_ref(), byte_len(dtype, dims)?);
        let failed = |cause: &dyn std::fmt::Display| {
            let message = format!("cannot map {}: {cause}; check the path and the offset", path.display());
            error(ErrorKind::Model, message)
        };
        // Checked before opening, which would wait for ever on a pipe.
        let facts = path.metadata().map_err(|cause| failed(&cause))?;
        if !facts.is_file() {
            return Err(failed(&"it is not a regular file"));
        }
        if offset.saturating_add(len as u64) > facts.len() {
            let size = facts.len();
            return Err(failed(&format_args!(
                "{dtype} {dims:?} takes {len} bytes from byte {offset}, but the file has {size}"
            )));
        }
        let lead = (offset % PAGES) as usize;
        // SAFETY: the range lies in the file, which the caller has been told to leave as it is.
        let map =
            |file| unsafe { MmapOptions::new().offset(offset - lead as u64).len(lead + len).map(&file) };
        let pages = File::open(path).and_then(map).map_err(|cause| failed(&cause))?;
        if dtype.is_dense() && !lead.is_multiple_of(dtype.block_bytes()) {
            return self.weight_from_bytes(&pages[lead..], dtype, dims);
        }
        self.constant(Arc::new(Pages(pages)), lead, (dtype, dims), Class::Weight).map(Weight)
    }

    pub(super) fn constant_from_bytes(
        &self,
        bytes: &[u8],
        dtype: DType,
        dims: &[usize],
        class: Class,
    ) -> Result<Tensor> {
        let len = byte_len(dtype, dims)?;
        ensure!(bytes.len() == len, "there are {} bytes, but {dtype} {dims:?} takes {len}", bytes.len());
        self.constant(keep(bytes)?, 0, (dtype, dims), class)
    }

    fn constant(
        &self,
        values: Values,
        offset: usize,
        (dtype, dims): (DType, &[usize]),
        class: Class,
    ) -> Result<Tensor> {
        let host = pewter_graph::Weight::new("weight", dtype.inner(), dims, values, offset)?;
        let storage = Arc::new(Storage::Constant(Constant { host, class, resident: Default::default() }));
        let mut constants = lock(&self.shared.constants);
        if constants.len() == constants.capacity() {
            constants.retain(|constant| constant.strong_count() > 0);
        }
        constants.push(Arc::downgrade(&storage));
        Ok(Tensor { storage, shared: self.shared.clone(), dtype, view: View::dense(dims)? })
    }
}

impl Weight {
    /// Puts it on the device now, unless it is there.
    pub fn upload(&self) -> Result<()> {
        self.constant().make_resident(&self.shared, &mut lock(&self.shared.engine)).map(drop)
    }

    /// Whether it is on the device.
    pub fn is_uploaded(&self) -> bool {
        lock(&self.constant().resident).is_some()
    }

    /// A new weight with this matrix's values in Q8_0 or Q4_0.
    pub fn quantize(&self, dtype: DType) -> Result<Self> {
        ensure!(matches!(dtype, DType::Q8_0 | DType::Q4_0), "cannot quantise to {dtype}; use Q8_0 or Q4_0");
        let mut bytes = vec![0; byte_len(dtype, self.dims())?];
        blocks::quantize(&self.constant().host, dtype.inner())?.read_rows(0, &mut bytes)?;
        self.device().weight_from_bytes(&bytes, dtype, self.dims())
    }

    fn constant(&self) -> &Constant {
        self.storage.constant().expect("only constants are made weights")
    }
}

impl Deref for Weight {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}
