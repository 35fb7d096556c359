//! FP8 and NVFP4, whose scales lie in tensors of their own. Each such matrix is presented as one tensor of a block type,
//! which is converted as it is read.
//!
//! FP8 becomes Q8_0, which the fast kernels take, and whose rounding adds a fiftieth to the error that FP8 has already.
//! NVFP4 keeps its codes, with each group's two scales as one.

use std::array;
use std::sync::{Arc, LazyLock};

use half::f16;
use pewter_graph::blocks::converted;
use pewter_graph::{DType, Storage, Weight};

use crate::file::MappedFile;
use crate::tensors::Origin;
use crate::{ElementType, Error, Fields, Result, TensorEntry, Tensors};

/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 18;
const FP8: &str = "F8_E4M3";
const NVFP4: &str = "NVFP4";
/// NVFP4's elements with one scale.
const GROUP: usize = 16;
/// FP8's rows and columns with one scale, where those do not divide the matrix.
const USUAL_BLOCK: usize = 128;
/// No fewer of its columns share a scale.
const RUN: usize = DType::Q8_0.block_len();
/// The scales for a module's input and for the cache, which Pewter does not round so coarsely.
const UNUSED: [&str; 5] = [".input_scale", ".input_global_scale", "activation_scale", ".k_scale", ".v_scale"];

/// The numbers with four bits of exponent and three of mantissa.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    array::from_fn(|code| match code & 127 {
        127 => f32::NAN,
        // With these bits f16 has the same number, over 256.
        size => 256.0 * f16::from_bits((code as u16 & 128) << 8 | (size as u16) << 7).to_f32(),
    })
});

/// Whether a `quantization_config` is one of those of FP8 and NVFP4.
pub(crate) fn is_scaled(settings: Fields) -> Result<bool> {
    let has_transforms =
        settings.object("transform_config")?.is_some_and(|transforms| !transforms.is_empty());
    Ok(match (settings.get("quant_method")?, settings.get("format").ok().flatten()) {
        (Some("compressed-tensors"), Some("float-quantized" | "nvfp4-pack-quantized")) => !has_transforms,
        (method, _) => matches!(method, Some("fp8" | "fbgemm_fp8" | "modelopt")),
    })
}

/// A tensor's bytes in its file.
pub(crate) struct Raw {
    pub entry: TensorEntry,
    file: Arc<MappedFile>,
}

impl Raw {
    pub fn read(&self, at: usize, len: usize) -> pewter_graph::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.file.read_at(self.entry.offset as usize + at, &mut bytes).map_err(|error| {
            let name = &self.entry.name;
            pewter_graph::Error::Io(format!(
                "cannot read tensor {name}: {error}; check that its file is still in place"
            ))
        })?;
        Ok(bytes)
    }

    fn rows(&self) -> usize {
        self.entry.dims.iter().rev().skip(1).product()
    }

    /// Its dimensions, with so many `columns`.
    fn dims(&self, columns: usize) -> Vec<usize> {
        self.entry.dims.iter().rev().skip(1).rev().copied().chain([columns]).collect()
    }

    fn row_bytes(&self) -> usize {
        self.entry.bytes as usize / self.rows().max(1)
    }
}

pub(crate) fn is_of(entry: &TensorEntry, kind: &str) -> bool {
    matches!(&entry.element, ElementType::Other(name) if name == kind)
}

impl Tensors {
    /// For a folder as transformers, compressed-tensors or NVIDIA's Model Optimizer write it. `model` is for errors.
    pub(crate) fn join_scales(&mut self, model: &str) -> Result<()> {
        self.drop_unused_scales();
        let holders = self.entries().filter(|entry| is_of(entry, FP8) || is_of(entry, "U8"));
        for name in Vec::from_iter(holders.map(|entry| entry.name.clone())) {
            let stem = name.trim_end_matches("_packed");
            let [inverse, scale, second, global] =
                ["_scale_inv", "_scale", "_scale_2", "_global_scale"].map(|end| format!("{stem}{end}"));
            let Some(scales) = [inverse, scale]
                .into_iter()
                .find(|scales| self.contains(scales) && !name.ends_with("_scale"))
            else {
                continue;
            };
            if self.entry(&name).is_some_and(|entry| is_of(entry, FP8)) {
                self.take_fp8(model, [&name, &scales])?;
                continue;
            }
            // The one multiplies, and the other divides.
            let factors = match self.take_numbers(&global)? {
                Some(divisors) => Some(divisors.into_iter().map(f32::recip).collect()),
                None => self.take_numbers(&second)?,
            };
            self.take_nvfp4(
                model,
                stem,
                [&name, &scales],
                factors.ok_or_else(|| Error::lacks_tensor(model, &second))?,
            )?;
        }
        Ok(())
    }

    /// For a GGUF, in which each matrix of these types may have a `scale`. With only a header, it changes only the entries.
    pub(crate) fn join_gguf_scales(&mut self, model: &str) -> Result<()> {
        self.drop_unused_scales();
        for entry in
            Vec::from_iter(self.entries().filter(|entry| is_of(entry, FP8) || is_of(entry, NVFP4)).cloned())
        {
            let scales = format!("{}.scale", entry.name.trim_end_matches(".weight"));
            let factors = self.take_numbers(&scales)?.unwrap_or(vec![1.0]);
            let Ok(raw) = self.raw(model, &entry.name) else {
                let element =
                    ElementType::Supported(if is_of(&entry, FP8) { DType::Q8_0 } else { DType::FP4_G16 });
                self.insert(TensorEntry { element, ..entry }, Origin::Absent);
                continue;
            };
            let (columns, by_row) = (entry.dims.last().copied().unwrap_or(1), by_row(model, &raw, factors)?);
            let weight = match is_of(&entry, FP8) {
                true => fp8(raw, columns, move |row, _| by_row(row))?,
                // A block is four scales, and then each group's codes with their first half in the low nibbles.
                false => nvfp4(&entry.name, &entry.dims, by_row, move |first, count| {
                    let bytes = raw.read(first * raw.row_bytes(), count * raw.row_bytes())?;
                    let group = |block: &[u8; 36], at: usize| {
                        (block[at], array::from_fn(|i| block[4 + 8 * at + i % 8] >> (i / 8 * 4) & 15))
                    };
                    Ok(bytes
                        .as_chunks()
                        .0
                        .iter()
                        .flat_map(|block| (0..4).map(move |at| group(block, at)))
                        .collect())
                })?,
            };
            self.replace(&entry.name, entry.element, entry.bytes, weight);
        }
        Ok(())
    }

    fn drop_unused_scales(&mut self) {
        if self.entries().any(|entry| is_of(entry, FP8) || is_of(entry, NVFP4)) {
            self.retain(|name| !UNUSED.iter().any(|end| name.ends_with(end)));
        }
    }

    /// Makes one tensor of FP8 codes and their scales. Those are for the whole, for rows or for blocks.
    pub(crate) fn take_fp8(&mut self, model: &str, [name, scales]: [&str; 2]) -> Result<()> {
        let (codes, scales) = (self.raw(model, name)?, self.raw(model, scales)?);
        let (width, misfit) = (codes.row_bytes(), || misfit(model, FP8, [&codes, &scales]));
        let values = match &scales.entry.element {
            // Powers of two.
            ElementType::Other(kind) if ["U8", "F8_E8M0"].contains(&&**kind) => {
                let exponents = scales.read(0, scales.entry.bytes as usize)?;
                exponents.into_iter().map(|exponent| 2f32.powi(i32::from(exponent) - 127)).collect()
            }
            _ => self.take_numbers(&scales.entry.name)?.unwrap_or_default(),
        };
        // A stack of matrices has a plane of scales for each.
        let height = codes.entry.dims.iter().rev().nth(1).copied().unwrap_or(1).max(1);
        let matrices = (codes.rows() / height).max(1);
        let across = match scales.entry.dims[..] {
            [_, .., last] if scales.entry.dims.len() == codes.entry.dims.len() => last.max(1),
            _ => 1,
        };
        let down = values.len() / matrices / across;
        let block = |len: usize, count: usize| match len.div_ceil(USUAL_BLOCK) == count {
            true => Some(USUAL_BLOCK),
            false => (count > 0 && len.is_multiple_of(count)).then(|| len / count),
        };
        let fits = matrices * down * across == values.len() && width > 0;
        let (rows, columns) = block(height, down)
            .zip(block(width, across))
            .filter(|&(_, each)| fits && (across == 1 || each.is_multiple_of(RUN)))
            .ok_or_else(misfit)?;
        let bytes = codes.entry.bytes + scales.entry.bytes;
        let scale = move |row: usize, column: usize| {
            values[(row / height * down + row % height / rows) * across + column / columns]
        };
        self.remove(&scales.entry.name);
        self.replace(name, ElementType::Other(FP8.into()), bytes, fp8(codes, width, scale)?);
        Ok(())
    }

    /// The same for NVFP4's codes, two to a byte with the low nibble first, which become the tensor `name`.
    pub(crate) fn take_nvfp4(
        &mut self,
        model: &str,
        name: &str,
        parts: [&str; 2],
        factors: Vec<f32>,
    ) -> Result<()> {
        let (codes, scales) = (self.raw(model, parts[0])?, self.raw(model, parts[1])?);
        let (groups, bytes) = (scales.row_bytes(), codes.entry.bytes + scales.entry.bytes);
        if codes.dims(groups) != scales.entry.dims
            || 2 * codes.row_bytes() != GROUP * groups
            || !groups.is_multiple_of(2)
        {
            return Err(misfit(model, NVFP4, [&codes, &scales]));
        }
        let weight = nvfp4(
            name,
            &codes.dims(GROUP * groups),
            by_row(model, &codes, factors)?,
            move |first, count| {
                let nibbles = codes.read(first * codes.row_bytes(), count * codes.row_bytes())?;
                let group = |bytes: &[u8; GROUP / 2]| array::from_fn(|i| bytes[i / 2] >> (i % 2 * 4) & 15);
                Ok(scales
                    .read(first * groups, count * groups)?
                    .into_iter()
                    .zip(nibbles.as_chunks().0.iter().map(group))
                    .collect())
            },
        )?;
        parts.into_iter().for_each(|part| self.remove(part));
        self.replace(name, ElementType::Other(NVFP4.into()), bytes, weight);
        Ok(())
    }

    pub(crate) fn raw(&self, model: &str, name: &str) -> Result<Raw> {
        let (entry, file) = self.in_file(name).ok_or_else(|| Error::lacks_tensor(model, name))?;
        Ok(Raw { entry: entry.clone(), file })
    }

    fn take_numbers(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        let numbers = self.weight(name)?.map(|weight| weight.to_f32()).transpose()?;
        self.remove(name);
        Ok(numbers)
    }

    /// Its entry goes on saying what the files hold.
    fn replace(&mut self, name: &str, element: ElementType, bytes: u64, weight: Weight) {
        let entry = TensorEntry { name: name.into(), element, dims: weight.dims().into(), offset: 0, bytes };
        self.insert(entry, Origin::Derived(weight));
    }
}

pub(crate) fn misfit(model: &str, kind: &str, parts: [&Raw; 2]) -> Error {
    let [codes, scales] =
        parts.map(|Raw { entry, .. }| format!("{} ({} {:?})", entry.name, entry.element, entry.dims));
    Error::damaged(model, format!("{codes} and {scales} are not the codes and scales of {kind}"))
}

/// Each row's factor, where equal runs of rows have one each.
fn by_row(
    model: &str,
    codes: &Raw,
    factors: Vec<f32>,
) -> Result<impl Fn(usize) -> f32 + Send + Sync + use<>> {
    let (rows, count) = (codes.rows(), factors.len());
    if rows == 0 || !rows.is_multiple_of(count) {
        return Err(Error::damaged(
            model,
            format!("the {rows} rows of {} cannot share {count} scales", codes.entry.name),
        ));
    }
    Ok(move |row: usize| factors[row / (rows / count)])
}

/// `scale` is by row and column. It is asked once for each [`RUN`].
fn fp8(
    codes: Raw,
    columns: usize,
    scale: impl Fn(usize, usize) -> f32 + Send + Sync + 'static,
) -> Result<Weight> {
    let (name, dims) = (codes.entry.name.clone(), codes.dims(columns));
    let exact = converted(&name, DType::F32, &dims, PIECE, move |first, out| {
        let bytes = codes.read(first * columns, out.len() / 4)?;
        let rows = bytes.chunks(columns).zip(out.as_chunks_mut::<4>().0.chunks_mut(columns));
        for (row, (codes, out)) in (first..).zip(rows) {
            for (run, (codes, out)) in codes.chunks(RUN).zip(out.chunks_mut(RUN)).enumerate() {
                let (scale, numbers) = (scale(row, run * RUN), &*E4M3);
                out.iter_mut()
                    .zip(codes)
                    .for_each(|(out, &code)| *out = (scale * numbers[usize::from(code)]).to_le_bytes());
            }
        }
        Ok(())
    })?;
    Ok(if columns.is_multiple_of(RUN) { pewter_graph::blocks::quantize(&exact, DType::Q8_0)? } else { exact })
}

/// `groups` gives the scale and the codes of each group in some rows, from a first one on.
fn nvfp4(
    name: &str,
    dims: &[usize],
    factor: impl Fn(usize) -> f32 + Send + Sync + 'static,
    groups: impl Fn(usize, usize) -> pewter_graph::Result<Vec<(u8, [u8; GROUP])>> + Send + Sync + 'static,
) -> Result<Weight> {
    let (dtype, label) = (DType::FP4_G16, name.to_owned());
    let row_bytes = dtype.bytes(dims.last().copied().unwrap_or(0));
    Ok(converted(name, dtype, dims, PIECE, move |first, out| {
        let groups = groups(first, out.len() / row_bytes)?;
        for (index, (block, pair)) in
            out.as_chunks_mut::<20>().0.iter_mut().zip(groups.as_chunks::<2>().0).enumerate()
        {
            // The codes stand for twice their numbers.
            let factor = factor(first + 20 * index / row_bytes) / 2.0;
            let scales = pair.map(|(scale, _)| f16::from_f32(factor * E4M3[usize::from(scale)]));
            if !scales.iter().all(|scale| scale.is_finite()) {
                return Err(pewter_graph::Error::Invalid(format!(
                    "tensor {label} has a scale that is no number up to 65504; download or convert the model again"
                )));
            }
            block[..4].copy_from_slice(scales.map(f16::to_le_bytes).as_flattened());
            block[4..].copy_from_slice(&array::from_fn::<_, GROUP, _>(|i| pair[0].1[i] | pair[1].1[i] << 4));
        }
        Ok(())
    })?)
}
