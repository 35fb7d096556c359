//! Hands a model its weights by name, and sees to it that none is left over.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::rc::Rc;

use pewter_graph::{DType, Weight, blocks};

use crate::tensors::Tensors;
use crate::{Error, Result};

const COMPARED_BYTES: usize = 1 << 20;

/// How a model's names for its tensors lead to those of a file. A function from the one to the other is enough.
pub trait Naming {
    fn name_in_file(&self, name: &str) -> String;

    /// Whether the model is right without a tensor: another part's, or a table that is computed anew.
    fn is_redundant(&self, _name_in_file: &str) -> bool {
        false
    }

    /// Whether a tensor holds a norm's weight less one, where the model takes the weight itself.
    fn is_less_one(&self, _name_in_file: &str) -> bool {
        false
    }
}

impl<F: Fn(&str) -> String> Naming for F {
    fn name_in_file(&self, name: &str) -> String {
        self(name)
    }
}

/// A checkpoint's tensors under a name prefix, by the model's own names whatever the format. A name gives the same
/// storage each time, for as long as the checkpoint is open.
#[derive(Clone)]
pub struct Weights<'a> {
    source: Rc<Source<'a>>,
    prefix: String,
}

struct Source<'a> {
    model: String,
    tensors: &'a Tensors,
    naming: Box<dyn Naming>,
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
    /// The root scope. `model` is for errors, and dense matrices are converted to `quantize`.
    pub fn new(
        model: String,
        tensors: &'a Tensors,
        naming: impl Naming + 'static,
        quantize: Option<DType>,
    ) -> Self {
        let source = Source { model, tensors, naming: Box::new(naming), quantize, tally: RefCell::default() };
        Self { source: Rc::new(source), prefix: String::new() }
    }

    pub fn scope(&self, name: impl Display) -> Self {
        Self { source: self.source.clone(), prefix: format!("{}{name}.", self.prefix) }
    }

    /// The tensor, which must have `dims`, but for those of 1. A dense matrix is quantised if the checkpoint asks for that.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        self.get_optional(name, dims)?
            .ok_or_else(|| Error::lacks_tensor(&self.source.model, &self.name_in_file(name)))
    }

    pub fn get_optional(&self, name: &str, dims: &[usize]) -> Result<Option<Weight>> {
        let quantized =
            |weight: Weight| if dims.len() == 2 { self.quantized(name, weight) } else { Ok(weight) };
        self.checked(name, dims)?.map(quantized).transpose()
    }

    /// The same for a stack of matrices.
    pub fn get_stack(&self, name: &str, dims: [usize; 3]) -> Result<Weight> {
        self.quantized(name, self.get_as_stored(name, &dims)?)
    }

    /// The same for a matrix that is never quantised at load.
    pub fn get_as_stored(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        self.checked(name, dims)?
            .ok_or_else(|| Error::lacks_tensor(&self.source.model, &self.name_in_file(name)))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.source.tensors.contains(&self.name_in_file(name))
    }

    fn checked(&self, name: &str, dims: &[usize]) -> Result<Option<Weight>> {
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
            return self.derived(&format!("{name} + 1"), || Ok(weight.map(|stored| stored + 1.0)?)).map(Some);
        }
        Ok(Some(weight.reshaped(dims)?))
    }

    /// A weight of the model's own making, such as a join of others, which is made once for this scope and `label`.
    /// Get its parts before this call, or [`Weights::finish`] will find them unread the second time.
    pub fn derived(&self, label: &str, make: impl FnOnce() -> Result<Weight>) -> Result<Weight> {
        let key = format!("{}{label} {} {:?}", self.prefix, self.name_in_file(label), self.source.quantize);
        self.source.tensors.derived(&key, make)
    }

    /// Lets this scope's weight and bias go unread.
    pub fn pass_over(&self) {
        self.source.tally.borrow_mut().read.extend(["weight", "bias"].map(|name| self.name_in_file(name)));
    }

    /// Whether `name` is there and is no exact copy of `original`. A copy need not be read.
    pub fn differs(&self, name: &str, original: &str) -> Result<bool> {
        let Some(a) = self.stored(name)? else { return Ok(false) };
        let is_alike = |b: &Weight| (a.dtype(), a.dims()) == (b.dtype(), b.dims());
        let Some(b) = self.stored(original)?.filter(is_alike) else { return Ok(true) };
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
        let is_unused = |name: &&str| !tally.read.contains(*name) && !naming.is_redundant(name);
        unused_tensors(model, tensors.names().filter(is_unused))?;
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

    fn quantized(&self, name: &str, weight: Weight) -> Result<Weight> {
        let Some(dtype) = self.source.quantize else { return Ok(weight) };
        let mut tally = self.source.tally.borrow_mut();
        if weight.dtype().is_quantized() {
            tally.already_quantized += 1;
        } else if !weight.columns().is_multiple_of(dtype.block_len()) {
            tally.odd_rows += 1;
        } else {
            tally.converted += 1;
            return self
                .derived(&format!("{name} {:?}", weight.dims()), || Ok(blocks::quantize(&weight, dtype)?));
        }
        Ok(weight)
    }
}

impl Tally {
    fn warn_of_unconverted(&self, dtype: DType) {
        let Self { converted, already_quantized, odd_rows, .. } = *self;
        let odd = format!("whose rows are no multiple of {}", dtype.block_len());
        let reasons = [(already_quantized, "that are quantised already"), (odd_rows, &odd)];
        let reasons =
            reasons.iter().filter(|(count, _)| *count > 0).map(|(count, why)| format!("{count} {why}"));
        let (reasons, total) =
            (Vec::from_iter(reasons).join(" and "), converted + already_quantized + odd_rows);
        if converted < total {
            tracing::warn!("quantised {converted} of {total} matrices to {dtype}; {reasons} keep their type");
        }
    }
}

/// An error if there are any `names`.
pub fn unused_tensors<'a>(model: &str, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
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
