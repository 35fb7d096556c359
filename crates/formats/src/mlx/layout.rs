//! What MLX changes in a model with towers, quantised or not. It leaves other models as they are.

use super::Stored;
use crate::tensors::Tensors;
use crate::{ElementType, Result, TensorEntry};

/// How MLX names and stores an architecture's tensors.
#[derive(Debug)]
pub struct MlxLayout {
    /// A tensor that has this name only in MLX.
    pub mark: &'static str,
    /// The start of a name in MLX and in transformers. The first that fits applies.
    pub prefixes: &'static [(&'static str, &'static str)],
    /// The ends of the names of norms whose weights have the 1 that the model adds.
    pub plus_one: &'static [&'static str],
}

impl MlxLayout {
    pub const HEAD: (&str, &str) = ("language_model.lm_head.", "lm_head.");
    pub const DECODER: (&str, &str) = ("language_model.model.", "model.language_model.");

    /// `model` is for errors.
    pub(crate) fn undo(&self, model: &str, tensors: &mut Tensors) -> Result<()> {
        if !tensors.contains(self.mark) {
            return Ok(());
        }
        // A file may have MLX's names and transformers' values. MLX too tells by the depthwise kernels.
        let is_unchanged =
            |entry: &TensorEntry| entry.name.ends_with("conv1d.weight") && entry.dims.last() != Some(&1);
        if !tensors.entries().any(is_unchanged) {
            self.restore_values(tensors);
        }
        tensors.rename(model, |name| {
            let renamed =
                |(mlx, original): &(&str, &str)| Some(format!("{original}{}", name.strip_prefix(mlx)?));
            self.prefixes.iter().find_map(renamed).unwrap_or_else(|| name.to_owned())
        })
    }

    fn restore_values(&self, tensors: &mut Tensors) {
        let is_kernel =
            |entry: &TensorEntry| entry.dims.len() > 2 && !matches!(entry.element, ElementType::Other(_));
        let is_plus_one = |entry: &TensorEntry| self.plus_one.iter().any(|end| entry.name.ends_with(end));
        let changed = tensors.entries().filter(|entry| entry.name.ends_with(".weight"));
        for mut entry in
            Vec::from_iter(changed.filter(|entry| is_kernel(entry) || is_plus_one(entry)).cloned())
        {
            // One of a type that cannot be used is refused when it is asked for.
            let Ok(Some(weight)) = tensors.weight(&entry.name) else { continue };
            let stored = if is_kernel(&entry) {
                entry.dims[1..].rotate_right(1);
                Stored::ChannelsLast(weight)
            } else {
                Stored::PlusOne(weight)
            };
            tensors.replace(entry, stored);
        }
    }
}
