//! The settings of a vision tower and its processor.

use serde_json::{Map, Value};

use super::{TowerFiles, are_sane, beside, is_positive};
use crate::gguf::{self, Metadata};
use crate::{Error, Fields, Result};

const MAX_PIXELS: usize = 1 << 26;
/// Along a picture's side. SmolVLM has 4.
const MAX_TILES: usize = 64;
const GELU: &str = "gelu_pytorch_tanh";
const BICUBIC: u8 = 3;
const LANCZOS: u8 = 1;
/// Those of the published Qwen3.5 and Gemma 4, which an mmproj file seldom records.
const QWEN_PIXELS: [usize; 2] = [1 << 16, 1 << 24];
const GEMMA_ROWS: usize = 280;

#[derive(Debug, Clone, PartialEq)]
pub struct VisionConfig {
    pub family: VisionFamily,
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub eps: f32,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of a square of patches that becomes one row.
    pub merge: usize,
    /// The filter for resizing, as Pillow numbers them.
    pub resample: u8,
    /// For each channel, what an 8-bit level is multiplied by and what is then added.
    pub levels: [[f32; 2]; 3],
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum VisionFamily {
    Qwen3_5 {
        /// The side of the square table of positions.
        positions: usize,
        /// How many frames a patch spans. A picture is that many copies of itself.
        frames: usize,
        /// The least and the most that a picture is resized to.
        pixels: [usize; 2],
    },
    Gemma4 {
        /// The length of the table of positions along each axis.
        positions: usize,
        rope_theta: f32,
        clamps: bool,
        standardizes: bool,
        most_rows: usize,
    },
    Idefics3 {
        /// The side of a tile, in pixels.
        tile: usize,
        /// What a picture's longer side is first resized to.
        longest_side: usize,
        splits: bool,
    },
}

impl TowerFiles {
    /// `None` if there is no vision tower.
    pub fn vision(&self) -> Result<Option<VisionConfig>> {
        let config = match (self.metadata(), self.0.json()) {
            (Some(metadata), _) => self.vision_in_mmproj(metadata)?,
            (None, Some(json)) => {
                let file = self.0.path().join("config.json").display().to_string();
                self.vision_in_folder(Fields::new(&file, json)?)?
            }
            (None, None) => None,
        };
        let Some(mut config) = config else { return Ok(None) };
        let name = self.0.path().display().to_string();
        let ours = |(_, json): &(String, Value)| {
            let kind = json["image_processor_type"].as_str().unwrap_or_default();
            self.metadata().is_none() || config.family.processors().iter().any(|own| kind.starts_with(own))
        };
        match self.processor("image_processor")?.filter(ours) {
            Some((file, json)) => config.read_processor(Fields::new(&file, &json)?)?,
            None if self.metadata().is_some() => {}
            None => {
                return Err(Error::Invalid(format!(
                    "{name} has no preprocessor_config.json, which says how to prepare pictures; download it too"
                )));
            }
        }
        config.check(&name).map(|()| Some(config))
    }

    fn vision_in_folder(&self, model: Fields) -> Result<Option<VisionConfig>> {
        let Some(vision) = model.object("vision_config")? else { return Ok(None) };
        let size = |key: &str, usual: usize| vision.get(key).map(|size| size.unwrap_or(usual));
        let (root, activation, config) = match model.require("model_type")? {
            "qwen3_5" => {
                if vision.get::<Vec<usize>>("deepstack_visual_indexes")?.is_some_and(|deep| !deep.is_empty())
                {
                    return Err(deepstack(vision.file()));
                }
                let rope = vision.object("rope_parameters")?.unwrap_or(vision);
                if let Some(theta) = rope.get::<f64>("rope_theta")?.filter(|&theta| theta != 10_000.0) {
                    return Err(unsupported(vision.file(), &format!("with a rope_theta of {theta}")));
                }
                let family = VisionFamily::Qwen3_5 {
                    positions: size("num_position_embeddings", 2304)?.isqrt(),
                    frames: size("temporal_patch_size", 2)?,
                    pixels: QWEN_PIXELS,
                };
                let sizes =
                    [size("depth", 27)?, size("hidden_size", 1152)?, size("intermediate_size", 4304)?];
                let grid = [size("patch_size", 16)?, size("spatial_merge_size", 2)?];
                ("visual", "hidden_act", VisionConfig::new(family, sizes, size("num_heads", 16)?, grid))
            }
            "gemma4" => {
                let heads = size("num_attention_heads", 12)?;
                if size("num_key_value_heads", 12)? != heads {
                    return Err(unsupported(vision.file(), "whose heads share their keys"));
                }
                if vision.get("attention_bias")? == Some(true) {
                    return Err(unsupported(vision.file(), "with attention_bias"));
                }
                let rope = vision.object("rope_parameters")?.unwrap_or(vision);
                let family = VisionFamily::Gemma4 {
                    positions: size("position_embedding_size", 10_240)?,
                    rope_theta: rope.get("rope_theta")?.unwrap_or(100.0),
                    clamps: vision.get("use_clipped_linears")?.unwrap_or(false),
                    standardizes: vision.get("standardize")?.unwrap_or(false),
                    most_rows: GEMMA_ROWS,
                };
                let sizes = [
                    size("num_hidden_layers", 16)?,
                    size("hidden_size", 768)?,
                    size("intermediate_size", 3072)?,
                ];
                let grid = [size("patch_size", 16)?, size("pooling_kernel_size", 3)?];
                let config = VisionConfig::new(family, sizes, heads, grid);
                let eps = vision.get("rms_norm_eps")?.unwrap_or(config.eps);
                (
                    "vision_tower",
                    "hidden_activation",
                    VisionConfig { head_dim: size("head_dim", 64)?, eps, ..config },
                )
            }
            "idefics3" | "smolvlm" => {
                let tile = size("image_size", 224)?;
                let family = VisionFamily::Idefics3 { tile, longest_side: 4 * 364, splits: true };
                let sizes = [
                    size("num_hidden_layers", 12)?,
                    size("hidden_size", 1152)?,
                    size("intermediate_size", 3072)?,
                ];
                let grid = [size("patch_size", 32)?, model.get("scale_factor")?.unwrap_or(2)];
                let config = VisionConfig::new(family, sizes, size("num_attention_heads", 16)?, grid);
                let eps = vision.get("layer_norm_eps")?.unwrap_or(config.eps);
                ("vision_model", "hidden_act", VisionConfig { eps, ..config })
            }
            _ => return Ok(None),
        };
        match vision.get(activation)? {
            _ if !self.holds(root) => Ok(None),
            None | Some(GELU) => Ok(Some(config)),
            Some(other) => Err(unsupported(vision.file(), &format!("with the activation {other:?}"))),
        }
    }

    fn vision_in_mmproj(&self, metadata: &Metadata) -> Result<Option<VisionConfig>> {
        let Some(projector) = beside::vision_projector(metadata)? else { return Ok(None) };
        let size = |key: &str| metadata.require::<usize>(&format!("clip.vision.{key}"));
        let optional = |key: &str| metadata.get::<usize>(&format!("clip.vision.{key}"));
        let tensors = self.0.tensors();
        let table = tensors.entries().find(|entry| entry.name == "v.position_embd.weight");
        let positions = table.and_then(|table| table.dims.iter().rev().nth(1)).copied().unwrap_or(0);
        let (family, merge) = match projector {
            "qwen3vl_merger" => {
                let deep = metadata.get::<&[bool]>("clip.vision.is_deepstack_layers")?;
                let listed = metadata.value("clip.vision.deepstack_visual_indexes");
                if deep.is_some_and(|layers| layers.contains(&true))
                    || matches!(listed, Some(gguf::Value::Integers(layers)) if !layers.is_empty())
                {
                    return Err(deepstack(metadata.file()));
                }
                let limit = |key: &str, usual: usize| {
                    optional(key).map(|pixels| pixels.filter(|&pixels| pixels > 0).unwrap_or(usual))
                };
                let family = VisionFamily::Qwen3_5 {
                    positions: positions.isqrt(),
                    frames: optional("temporal_patch_size")?.unwrap_or(2),
                    pixels: [
                        limit("image_min_pixels", QWEN_PIXELS[0])?,
                        limit("image_max_pixels", QWEN_PIXELS[1])?,
                    ],
                };
                (family, optional("spatial_merge_size")?.unwrap_or(2))
            }
            "gemma4v" => {
                let family = VisionFamily::Gemma4 {
                    positions,
                    rope_theta: 100.0,
                    clamps: tensors.contains("v.blk.0.attn_q.input_min"),
                    standardizes: tensors.contains("v.std_bias"),
                    most_rows: GEMMA_ROWS,
                };
                (family, optional("projector.scale_factor")?.unwrap_or(3))
            }
            "idefics3" => {
                let tile = size("image_size")?;
                let longest_side = optional("preproc_image_size")?.unwrap_or(tile);
                (VisionFamily::Idefics3 { tile, longest_side, splits: true }, size("projector.scale_factor")?)
            }
            other => return Err(unsupported(metadata.file(), &format!("of the kind {other:?}"))),
        };
        if metadata.get("clip.use_silu")? == Some(true) {
            return Err(unsupported(metadata.file(), "with the activation SiLU"));
        }
        let sizes = [size("block_count")?, size("embedding_length")?, size("feed_forward_length")?];
        let mut config =
            VisionConfig::new(family, sizes, size("attention.head_count")?, [size("patch_size")?, merge]);
        self.check_vision_names(config.layers)?;
        config.eps = metadata.require("clip.vision.attention.layer_norm_epsilon")?;
        let channels = |key: &str| {
            let values = metadata.require::<&[f32]>(key)?.try_into();
            values.map_err(|_| Error::damaged(metadata.file(), format!("{key} should have 3 numbers")))
        };
        config.levels =
            levels(1.0 / 255.0, channels("clip.vision.image_mean")?, channels("clip.vision.image_std")?);
        Ok(Some(config))
    }
}

impl VisionFamily {
    /// How the names of its processors' classes start.
    fn processors(self) -> &'static [&'static str] {
        match self {
            Self::Qwen3_5 { .. } => &["Qwen"],
            Self::Gemma4 { .. } => &["Gemma4"],
            Self::Idefics3 { .. } => &["Idefics3", "SmolVLM"],
        }
    }
}

impl VisionConfig {
    fn new(family: VisionFamily, sizes: [usize; 3], heads: usize, [patch, merge]: [usize; 2]) -> Self {
        let [layers, width, ffn_width] = sizes;
        let resample = if matches!(family, VisionFamily::Idefics3 { .. }) { LANCZOS } else { BICUBIC };
        let (head_dim, levels) = (width / heads.max(1), [[1.0, 0.0]; 3]);
        Self { family, layers, width, ffn_width, heads, head_dim, eps: 1e-6, patch, merge, resample, levels }
    }

    fn read_processor(&mut self, processor: Fields) -> Result<()> {
        let is_on = |key: &str, usual: bool| processor.get(key).map(|on| on.unwrap_or(usual));
        if !is_on("do_resize", true)? {
            return Err(processor.wrong("do_resize", "pictures of any size need resizing"));
        }
        for (key, size) in
            [("patch_size", self.patch), ("merge_size", self.merge), ("pooling_kernel_size", self.merge)]
        {
            if processor.get(key)?.is_some_and(|stated: usize| stated != size) {
                return Err(processor.wrong(key, format!("the tower has {size}")));
            }
        }
        if is_on("do_center_crop", false)? {
            return Err(unsupported(processor.file(), "whose pictures are cropped (do_center_crop)"));
        }
        self.resample = processor.get("resample")?.unwrap_or(self.resample);
        let scale = match is_on("do_rescale", true)? {
            true => processor.get("rescale_factor")?.unwrap_or(1.0 / 255.0),
            false => 1.0,
        };
        self.levels = match is_on("do_normalize", !matches!(self.family, VisionFamily::Gemma4 { .. }))? {
            true => levels(scale, processor.require("image_mean")?, processor.require("image_std")?),
            false => [[scale, 0.0]; 3],
        };
        let nothing = Value::Object(Map::new());
        let edge = |key: &str, edge: &str| {
            Fields::new(processor.file(), processor.value(key).unwrap_or(&nothing))?.get::<usize>(edge)
        };
        match &mut self.family {
            VisionFamily::Qwen3_5 { pixels: [least, most], .. } => {
                *least = processor.get("min_pixels")?.or(edge("size", "shortest_edge")?).unwrap_or(*least);
                *most = processor.get("max_pixels")?.or(edge("size", "longest_edge")?).unwrap_or(*most);
            }
            VisionFamily::Gemma4 { most_rows, .. } => {
                *most_rows = processor.get("max_soft_tokens")?.unwrap_or(*most_rows);
            }
            VisionFamily::Idefics3 { tile, longest_side, splits } => {
                *longest_side = edge("size", "longest_edge")?.unwrap_or(*longest_side);
                *splits = is_on("do_image_splitting", true)?;
                if edge("max_image_size", "longest_edge")?.is_some_and(|side| side != *tile) {
                    return Err(processor.wrong("max_image_size", format!("the tower takes tiles of {tile}")));
                }
            }
        }
        Ok(())
    }

    fn check(&self, name: &str) -> Result<()> {
        let Self { layers, width, ffn_width, heads, head_dim, patch, merge, .. } = *self;
        let is_sound = are_sane(&[layers, width, ffn_width, heads, head_dim, patch, merge])
            && patch * merge <= 1024
            && is_positive(self.eps)
            && self.levels.as_flattened().iter().all(|value| value.is_finite())
            && match self.family {
                VisionFamily::Qwen3_5 { positions, frames, pixels: [least, most] } => {
                    are_sane(&[positions, frames]) && head_dim % 4 == 0 && least <= most && most <= MAX_PIXELS
                }
                VisionFamily::Gemma4 { positions, most_rows, rope_theta, .. } => {
                    are_sane(&[positions, most_rows])
                        && is_positive(rope_theta)
                        && head_dim % 4 == 0
                        && most_rows * (patch * merge).pow(2) <= MAX_PIXELS
                }
                VisionFamily::Idefics3 { tile, longest_side, .. } => {
                    are_sane(&[longest_side])
                        && (patch..=4096).contains(&tile)
                        && tile / patch % merge == 0
                        && longest_side <= MAX_TILES * tile
                }
            };
        match is_sound {
            true => Ok(()),
            false => {
                Err(Error::damaged(name, format!("its vision tower's settings make no sense ({self:?})")))
            }
        }
    }
}

fn levels(scale: f32, mean: [f32; 3], deviation: [f32; 3]) -> [[f32; 2]; 3] {
    [0, 1, 2].map(|channel| [scale / deviation[channel], -mean[channel] / deviation[channel]])
}

fn deepstack(file: &str) -> Error {
    unsupported(file, "that feeds several of the model's layers (DeepStack)")
}

fn unsupported(file: &str, what: &str) -> Error {
    Error::Unsupported(format!(
        "{file} has a vision tower {what}, which is not supported; use that of Qwen3.5, Gemma 4 or SmolVLM"
    ))
}
