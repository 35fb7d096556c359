//! Hands a model its weights by name, and sees to it that none is left over.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::rc::Rc;

use pewter_graph::{DType, Weight, blocks};

use crate::names::Naming;
use crate::tensors::Tensors;
use crate::{Error, Result};

const COMPARED_BYTES: usize = 1 << 20;

/// A checkpoint's tensors under a name prefix. Names are those of transformers without the leading
/// `model.`, whatever the format: `layers.0.self_attn.q_proj.weight`.
#[derive(Debug, Clone)]
pub struct Weights<'a> {
    source: Rc<Source<'a>>,
    prefix: String,
}

#[derive(Debug)]
struct Source<'a> {
    model: String,
    tensors: &'a Tensors,
    naming: Naming,
    quantize: Option<DType>,
    tally: RefCell<Tally>,
}

#[derive(Debug, Default)]
struct Tally {
    read: BTreeSet<String>,
    /// Matrices that quantising at load converted, and those that it left alone.
    converted: usize,
    already_quantized: usize,
    odd_rows: usize,
}

impl<'a> Weights<'a> {
    pub(crate) fn new(model: String, tensors: &'a Tensors, naming: Naming, quantize: Option<DType>) -> Self {
        let source = Source { model, tensors, naming, quantize, tally: RefCell::default() };
        Self { source: Rc::new(source), prefix: String::new() }
    }

    /// The root scope, with `rename` from a model's name for a tensor to the file's.
    pub fn renamed(&self, rename: fn(&str) -> String) -> Self {
        Self::new(self.source.model.clone(), self.source.tensors, Naming::By(rename), self.source.quantize)
    }

    pub fn scope(&self, name: impl Display) -> Self {
        Self { source: self.source.clone(), prefix: format!("{}{name}.", self.prefix) }
    }

    /// The tensor, which must have `dims`, but for those of 1. A dense matrix is quantised if the checkpoint asks for that.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        self.get_optional(name, dims)?.ok_or_else(|| {
            Error::Invalid(format!(
                "{} lacks the tensor {}; download or convert the model again",
                self.source.model,
                self.name_in_file(name)
            ))
        })
    }

    pub fn get_optional(&self, name: &str, dims: &[usize]) -> Result<Option<Weight>> {
        let Some(weight) = self.stored(name)? else { return Ok(None) };
        if !weight.dims().iter().filter(|&&dim| dim != 1).eq(dims.iter().filter(|&&dim| dim != 1)) {
            return Err(Error::Invalid(format!(
                "in {}, {} has the shape {:?}, but the model's settings imply {dims:?}; \
                 check that its config and weights belong together",
                self.source.model,
                weight.name(),
                weight.dims()
            )));
        }
        if self.source.naming.is_less_one(&self.name_in_file(name)) {
            return Ok(Some(weight.map(|stored| stored + 1.0)?));
        }
        self.quantized(weight.reshaped(dims)?).map(Some)
    }

    /// Lets this scope's weight and bias go unread.
    pub fn pass_over(&self) {
        self.source.tally.borrow_mut().read.extend(["weight", "bias"].map(|name| self.name_in_file(name)));
    }

    /// Whether `name` is there and is no exact copy of `original`. A copy need not be read.
    pub fn differs(&self, name: &str, original: &str) -> Result<bool> {
        let Some(a) = self.stored(name)? else { return Ok(false) };
        let Some(b) = self.stored(original)?.filter(|b| (a.dtype(), a.dims()) == (b.dtype(), b.dims()))
        else {
            return Ok(true);
        };
        let step = COMPARED_BYTES.div_ceil(a.row_bytes());
        let (mut left, mut right) = (Vec::new(), Vec::new());
        for first in (0..a.rows()).step_by(step) {
            for (weight, bytes) in [(&a, &mut left), (&b, &mut right)] {
                bytes.resize(step.min(a.rows() - first) * a.row_bytes(), 0);
                weight.read_rows(first, bytes)?;
            }
            if left != right {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Refuses tensors that were never asked for, since the result would be wrong without them, and
    /// warns of matrices that could not be quantised.
    pub fn finish(self) -> Result<()> {
        let Source { model, tensors, naming, quantize, tally } = &*self.source;
        let tally = tally.borrow();
        let names = tensors.entries().map(|entry| entry.name.as_str());
        unused_tensors(
            model,
            names.filter(|&name| !tally.read.contains(name) && !naming.is_redundant(name)),
        )?;
        if let Some(dtype) = quantize {
            tally.warn_of_unconverted(*dtype);
        }
        Ok(())
    }

    fn name_in_file(&self, name: &str) -> String {
        self.source.naming.name_in_file(&format!("{}{name}", self.prefix))
    }

    fn stored(&self, name: &str) -> Result<Option<Weight>> {
        let name = self.name_in_file(name);
        let weight = self.source.tensors.weight(&name)?;
        self.source.tally.borrow_mut().read.insert(name);
        Ok(weight)
    }

    fn quantized(&self, weight: Weight) -> Result<Weight> {
        let Some(dtype) = self.source.quantize.filter(|_| weight.dims().len() == 2) else {
            return Ok(weight);
        };
        let mut tally = self.source.tally.borrow_mut();
        if weight.dtype().is_quantized() {
            tally.already_quantized += 1;
        } else if !weight.columns().is_multiple_of(dtype.block_len()) {
            tally.odd_rows += 1;
        } else {
            tally.converted += 1;
            return Ok(blocks::quantize(&weight, dtype)?);
        }
        Ok(weight)
    }
}

impl Tally {
    fn warn_of_unconverted(&self, dtype: DType) {
        let Self { converted, already_quantized, odd_rows, .. } = *self;
        let mut reasons = Vec::new();
        if already_quantized > 0 {
            reasons.push(format!("{already_quantized} that are quantised already"));
        }
        if odd_rows > 0 {
            reasons.push(format!("{odd_rows} whose rows are no multiple of {}", dtype.block_len()));
        }
        if !reasons.is_empty() {
            let total = converted + already_quantized + odd_rows;
            let reasons = reasons.join(" and ");
            tracing::warn!("quantised {converted} of {total} matrices to {dtype}; {reasons} keep their type");
        }
    }
}

/// An error if there are any `names`.
pub(crate) fn unused_tensors<'a>(model: &str, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
    let Some(first) = names.next() else { return Ok(()) };
    let others = match names.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Err(Error::Unsupported(format!(
        "{model} holds the tensor {first}{others}, for which the supported form of its architecture has no \
         place; check that its config and weights belong together, or use another version of the model"
    )))
}
