//! Folders that mlx-lm and mlx-vlm wrote. Their tensors are presented as they were before, so that nothing
//! else needs to know of MLX.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pewter_graph::blocks::Affine;
use pewter_graph::{DType, Weight};

use crate::tensors::Origin;
use crate::{ElementType, Error, Fields, Result, TensorEntry, Tensors};

/// Joins the parts of quantised matrices. It changes nothing in a folder that is not MLX's, nor in one whose config
/// alone shows that it cannot run. `model` is for errors.
pub(crate) fn restore(model: &str, config: Fields, tensors: &mut Tensors) -> Result<()> {
    match Quantization::of(config) {
        Ok(Some(quantization)) => quantization.join_parts(model, tensors),
        Ok(None) => refuse_undeclared(config, tensors),
        Err(_) => Ok(()),
    }
}

#[derive(Debug, Clone, Copy)]
enum Setting {
    Affine { bits: usize, group: usize },
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

/// The `quantization` of a `config.json`.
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
        for module in settings.keys() {
            if let Ok(Some(own)) = settings.object(module) {
                by_module.insert(module, Setting::of(own, &format!(" for {module}"))?);
            }
        }
        Ok(Some(Self { usual, by_module }))
    }

    /// Makes one tensor of each module's `weight`, `scales` and `biases`. `model` is for errors.
    fn join_parts(&self, model: &str, tensors: &mut Tensors) -> Result<()> {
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
                tensors.weight_as(name, dtype)?.ok_or_else(|| Error::lacks_tensor(model, name))
            };
            let (bits, group) = match self.by_module.get(&*module).copied().unwrap_or(self.usual) {
                Setting::Affine { bits, group } => (bits, group),
                other => {
                    other.join_floats(model, tensors, [&codes, &scales])?;
                    continue;
                }
            };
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
            tensors.insert(entry, Origin::Derived(weight));
            tensors.remove(&scales);
            tensors.remove(&biases);
        }
        Ok(())
    }
}

impl Setting {
    /// For the modes whose codes are small floats, and have scales but no biases.
    fn join_floats(self, model: &str, tensors: &mut Tensors, parts @ [codes, _]: [&str; 2]) -> Result<()> {
        match self {
            Self::Mxfp8 => tensors.take_fp8(model, parts),
            Self::Nvfp4 => tensors.take_nvfp4(model, codes, parts, vec![1.0]),
            _ => tensors.take_mxfp4(model, codes, parts).and_then(|weight| tensors.put(codes, &weight)),
        }
    }

    /// `place` is for errors. The defaults are MLX's, also in a module's own setting.
    fn of(settings: Fields, place: &str) -> Result<Self> {
        let mode = settings.get_or("mode", "affine")?;
        let (bits, group) = (settings.get_or("bits", 4)?, settings.get_or("group_size", 64)?);
        let kind = match mode {
            "affine" if !Affine::BITS.contains(&bits) => format!("{bits}-bit quantisation"),
            "affine" if !Affine::GROUPS.contains(&group) => format!("quantisation in groups of {group}"),
            "affine" => return Ok(Self::Affine { bits, group }),
            "mxfp4" => return Ok(Self::Mxfp4),
            "mxfp8" => return Ok(Self::Mxfp8),
            "nvfp4" => return Ok(Self::Nvfp4),
            _ => format!("{mode:?} quantisation"),
        };
        Err(Error::Unsupported(format!(
            "{} asks for MLX's {kind}{place}, which is not supported; use an affine version of the model with 2 \
             to 6 or 8 bits in groups of 32, 64 or 128, such as `mlx_lm.convert -q` writes, one in mxfp4, mxfp8 or nvfp4, or a GGUF file",
            settings.file()
        )))
    }
}

/// An error if there are MLX's codes although `config` speaks of no quantisation.
fn refuse_undeclared(config: Fields, tensors: &Tensors) -> Result<()> {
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

/// How MLX names and stores the tensors of an architecture with towers. It leaves other models as they are.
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
        let weights = tensors.entries().filter(|entry| entry.name.ends_with(".weight"));
        for mut entry in Vec::from_iter(weights.cloned()) {
            // A tensor of a type that cannot be used is refused when it is asked for.
            let Ok(Some(stored)) = tensors.weight(&entry.name) else { continue };
            // Stacks of experts are in modules called `switch_mlp` or `switch_glu`, and lie as transformers has them.
            if entry.dims.len() > 2 && !entry.name.contains(".switch_") && !stored.dtype().is_quantized() {
                entry.dims[1..].rotate_right(1);
                tensors.insert(entry, Origin::Deferred(stored, channels_second));
            } else if self.plus_one.iter().any(|end| entry.name.ends_with(end)) {
                tensors.insert(entry, Origin::Deferred(stored, |norm| Ok(norm.map(|value| value - 1.0)?)));
            }
        }
    }
}

/// MLX has the input channels of a convolution's kernel last.
fn channels_second(weight: &Weight) -> Result<Weight> {
    let (size, channels) = (weight.dtype().bytes(1), weight.columns());
    let mut stored = vec![0; weight.byte_len()];
    weight.read_rows(0, &mut stored)?;
    let mut bytes = Vec::with_capacity(stored.len());
    for kernel in stored.chunks_exact(stored.len() / weight.dims()[0]) {
        for channel in 0..channels {
            bytes.extend(kernel.chunks_exact(size).skip(channel).step_by(channels).flatten());
        }
    }
    let mut dims = weight.dims().to_vec();
    dims[1..].rotate_right(1);
    Ok(Weight::new(weight.name(), weight.dtype(), &dims, Arc::new(bytes), 0)?)
}
