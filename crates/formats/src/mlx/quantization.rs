//! MLX's `quantization` in `config.json`, and the three tensors that it makes of each matrix.

use std::collections::{BTreeMap, BTreeSet};

use pewter_graph::DType;
use pewter_graph::blocks::Affine;
use serde_json::Value;

use super::Stored;
use crate::tensors::Tensors;
use crate::{ElementType, Error, Fields, Result, TensorEntry};

#[derive(Debug, Clone, Copy)]
struct Setting {
    bits: usize,
    group: usize,
}

#[derive(Debug)]
pub(crate) struct Quantization<'a> {
    usual: Setting,
    by_module: BTreeMap<&'a str, Setting>,
}

impl<'a> Quantization<'a> {
    /// `None` if the model is not quantised, or not by MLX. A kind that cannot run is an error.
    pub fn of(config: Fields<'a>) -> Result<Option<Self>> {
        let is_mlx = |settings: &Fields| {
            let is_named = ["quant_method", "load_in_4bit", "load_in_8bit"].map(|key| settings.value(key));
            settings.value("bits").is_some() && is_named == [None; 3]
        };
        let places = [config.object("quantization")?, config.object("quantization_config")?];
        let Some(settings) = places.into_iter().flatten().find(is_mlx) else { return Ok(None) };
        let (usual, mut by_module) = (Setting::of(settings, "")?, BTreeMap::new());
        for module in settings.keys().filter(|key| settings.value(key).is_some_and(Value::is_object)) {
            if let Some(own) = settings.object(module)? {
                by_module.insert(module, Setting::of(own, &format!(" for {module}"))?);
            }
        }
        Ok(Some(Self { usual, by_module }))
    }

    /// Makes one tensor of each module's `weight`, `scales` and `biases`. `model` is for errors.
    pub(super) fn join_parts(&self, model: &str, tensors: &mut Tensors) -> Result<()> {
        let modules = tensors.entries().filter_map(|entry| match entry.name.rsplit_once('.')? {
            (module, "scales" | "biases") => Some(module.to_owned()),
            (module, "weight") if holds_codes(entry) => Some(module.to_owned()),
            _ => None,
        });
        for module in BTreeSet::from_iter(modules) {
            let [codes, scales, biases] =
                ["weight", "scales", "biases"].map(|part| format!("{module}.{part}"));
            let part = |name: &str| {
                let dtype = tensors.entry(name).is_some_and(holds_codes).then_some(DType::U32);
                tensors.weight_as(name, dtype)?.ok_or_else(|| {
                    Error::Invalid(format!(
                        "{model} lacks the tensor {name}; download or convert the model again"
                    ))
                })
            };
            let Setting { bits, group } = self.by_module.get(&*module).copied().unwrap_or(self.usual);
            let mut affine =
                Affine { codes: part(&codes)?, scales: part(&scales)?, biases: part(&biases)?, bits, group };
            // MLX goes by the shapes where the config does not name a module. A wrong group then gives a
            // shape that the model refuses.
            let fitting = affine.codes.columns() * 32 / (affine.scales.columns() * group);
            if !self.by_module.contains_key(&*module) && Affine::BITS.contains(&fitting) {
                affine.bits = fitting;
            }
            let element = ElementType::Other(format!("MLX {}-bit g{group}", affine.bits));
            let bytes = affine.codes.byte_len() + affine.scales.byte_len() + affine.biases.byte_len();
            let offset = affine.codes.location().1.start as u64;
            let weight = affine.blocks().map_err(|error| {
                Error::Invalid(format!(
                    "in {model}, {error}; check that its config and weights belong together, or convert it again"
                ))
            })?;
            let entry =
                TensorEntry { name: codes, element, dims: weight.dims().into(), offset, bytes: bytes as u64 };
            tensors.replace(entry, Stored::Quantized(weight));
            tensors.remove(&scales);
            tensors.remove(&biases);
        }
        Ok(())
    }
}

impl Setting {
    /// `place` is for errors. The defaults are MLX's, also in a module's own setting.
    fn of(settings: Fields, place: &str) -> Result<Self> {
        let mode = settings.get("mode")?.unwrap_or("affine");
        let (bits, group) = (settings.get("bits")?.unwrap_or(4), settings.get("group_size")?.unwrap_or(64));
        let kind = match mode {
            "affine" if !Affine::BITS.contains(&bits) => format!("{bits}-bit quantisation"),
            "affine" if !Affine::GROUPS.contains(&group) => format!("quantisation in groups of {group}"),
            "affine" => return Ok(Self { bits, group }),
            _ => format!("{mode:?} quantisation"),
        };
        Err(Error::Unsupported(format!(
            "{} asks for MLX's {kind}{place}, which is not supported; use an affine version of the model with 2 \
             to 6 or 8 bits in groups of 32, 64 or 128, such as `mlx_lm.convert -q` writes, or a GGUF file",
            settings.file()
        )))
    }
}

/// An error if there are MLX's codes although `config` speaks of no quantisation.
pub(super) fn refuse_undeclared(config: Fields, tensors: &Tensors) -> Result<()> {
    let has_scales = |entry: &&TensorEntry| {
        entry.name.strip_suffix(".weight").is_some_and(|module| tensors.contains(&format!("{module}.scales")))
    };
    match tensors.entries().filter(|entry| holds_codes(entry)).find(has_scales) {
        Some(entry) if config.value("quantization_config").is_none() => Err(Error::Invalid(format!(
            "{} has no \"quantization\" with \"bits\", but MLX has quantised {}; use the config that came with \
             the weights",
            config.file(),
            entry.name
        ))),
        _ => Ok(()),
    }
}

fn holds_codes(entry: &TensorEntry) -> bool {
    matches!(&entry.element, ElementType::Other(name) if name == "U32")
}
