//! Tells what a file holds from the names of its tensors, since file names and GGUF metadata vary by uploader.

use std::collections::BTreeSet;
use std::path::Path;

use super::index::INDEX;
use super::transformer::Family;
use pewter_formats::CONFIG;
use pewter_formats::component::{Component, holds_tensors, weight_files};
use pewter_formats::{Error, Result, TensorEntry, read_json};

/// What ComfyUI and stable-diffusion.cpp put before a transformer's tensors.
pub(super) const TRANSFORMER_PREFIX: &str = "model.diffusion_model.";
/// The weights that basicsr's training saves, the better first.
pub(super) const UPSCALER_PREFIXES: [&str; 2] = ["params_ema.", "params."];

/// Each content with the tensors that give it away. The first that has them all is taken.
const SIGNS: [(Content, &[&str]); 24] = {
    use Content::{Decoder, OtherGenerator, OtherUpscaler, Transformer, Upscaler, Vae};
    [
        (
            OtherGenerator("Flux.2 dev"),
            &["single_stream_modulation.lin.weight", "guidance_in.in_layer.weight"],
        ),
        (OtherGenerator("Flux.2 dev"), &["time_guidance_embed.guidance_embedder.linear_1.weight"]),
        (Transformer(Family::Flux2), &["single_stream_modulation.lin.weight"]),
        (Transformer(Family::Flux2), &["single_stream_modulation.linear.weight"]),
        (OtherGenerator("Z-Image Omni"), &["cap_pad_token", "siglip_pad_token"]),
        (Transformer(Family::ZImage), &["cap_pad_token"]),
        (OtherGenerator("Lumina 2"), &["cap_embedder.1.weight"]),
        (OtherGenerator("Flux.1"), &["double_blocks.0.img_mod.lin.weight"]),
        (OtherGenerator("Flux.1"), &["single_transformer_blocks.0.proj_mlp.weight"]),
        (OtherGenerator("Qwen-Image"), &["transformer_blocks.0.img_mod.1.weight"]),
        (OtherGenerator("Stable Diffusion 3"), &["joint_blocks.0.x_block.attn.qkv.weight"]),
        (OtherGenerator("Stable Diffusion"), &["input_blocks.0.0.weight"]),
        (OtherUpscaler("ESRGAN+"), &["model.1.sub.0.RDB1.conv1x1.weight"]),
        (Upscaler, &["body.0.rdb1.conv1.weight"]),
        (Upscaler, &["RRDB_trunk.0.RDB1.conv1.weight"]),
        (Upscaler, &["model.1.sub.0.RDB1.conv1.0.weight"]),
        (OtherUpscaler("SRVGGNetCompact"), &["body.0.weight", "body.1.weight", "body.2.weight"]),
        (OtherUpscaler("SwinIR or one of its kin"), &["conv_first.weight", "conv_after_body.weight"]),
        (Vae, &["decoder.conv_in.weight", "decoder.conv_norm_out.weight"]),
        (Vae, &["decoder.conv_in.weight", "decoder.norm_out.weight"]),
        (Decoder, &["token_embd.weight"]),
        (Decoder, &["embed_tokens.weight"]),
        (Decoder, &["model.embed_tokens.weight"]),
        (Decoder, &["model.language_model.embed_tokens.weight"]),
    ]
};

/// What a model does with images.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Generator,
    Upscaler,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Transformer(Family),
    OtherGenerator(&'static str),
    Upscaler,
    OtherUpscaler(&'static str),
    Vae,
    /// A language model, which may serve as a text encoder.
    Decoder,
    Unknown,
}

impl Content {
    pub fn of<'a>(entries: impl Iterator<Item = &'a TensorEntry>) -> Self {
        let names = BTreeSet::from_iter(entries.map(|entry| {
            let mut prefixes = UPSCALER_PREFIXES.into_iter().chain([TRANSFORMER_PREFIX]);
            prefixes.find_map(|prefix| entry.name.strip_prefix(prefix)).unwrap_or(&entry.name)
        }));
        let found = SIGNS.iter().find(|(_, signs)| signs.iter().all(|sign| names.contains(sign)));
        found.map_or(Self::Unknown, |&(content, _)| content)
    }

    pub fn in_files(files: &Component) -> Self {
        Self::of(files.tensors.entries())
    }

    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Transformer(_) | Self::OtherGenerator(_) => Some(Kind::Generator),
            Self::Upscaler | Self::OtherUpscaler(_) => Some(Kind::Upscaler),
            Self::Vae | Self::Decoder | Self::Unknown => None,
        }
    }

    /// Why `file`, which holds this, is no model of the kind `wanted` that can run.
    pub(super) fn refusal(self, file: &str, wanted: Kind) -> Error {
        let instead = match wanted {
            Kind::Generator => "Flux.2 klein or Z-Image",
            Kind::Upscaler => "Real-ESRGAN (RRDBNet), such as RealESRGAN_x4plus",
        };
        match (self, self.kind()) {
            (_, Some(kind)) if kind != wanted => kind.misused(file.as_ref()),
            (Self::OtherGenerator(name) | Self::OtherUpscaler(name), _) => {
                Error::Unsupported(format!("{file} is {name}, which is not supported; use {instead}"))
            }
            (Self::Decoder, _) => Error::Invalid(format!(
                "{file} is a language model; run it with `pewter generate` or `pewter chat`, or name a model \
                 of {instead}"
            )),
            (Self::Vae, _) => Error::Invalid(format!(
                "{file} is only a VAE, which `pewter image` takes with --vae; name a model of {instead}"
            )),
            _ => Error::Unsupported(format!("{file} holds no model of {instead}; name one")),
        }
    }
}

impl Kind {
    /// The error for a model of this kind where another is needed.
    pub(crate) fn misused(self, path: &Path) -> Error {
        let (work, command) = match self {
            Self::Generator => ("makes", "image"),
            Self::Upscaler => ("enlarges", "upscale"),
        };
        Error::Invalid(format!(
            "{} is a model that {work} images; run it with `pewter {command}`",
            path.display()
        ))
    }
}

/// What the model at `path` does with images, supported or not, from headers alone. `None` for models of
/// language and speech.
pub fn kind_of(path: &Path) -> Result<Option<Kind>> {
    if !path.metadata().map_err(Error::io(path))?.is_dir() {
        return if holds_tensors(path) {
            Ok(Content::in_files(&Component::open(path)?).kind())
        } else {
            Ok(None)
        };
    }
    if path.join(INDEX).exists() {
        return Ok(Some(Kind::Generator));
    }
    if Component::is_folder(path) && read_json(&path.join(CONFIG))?["model_type"].is_string() {
        return Ok(None);
    }
    // A damaged file is left for the reader of its own kind to report.
    let files = weight_files(path)?.into_iter().filter_map(|file| Component::open(&file).ok());
    let contents = Vec::from_iter(files.map(|file| Content::in_files(&file)));
    let holds = |kind: &Kind| contents.iter().any(|content| content.kind() == Some(*kind));
    let upscaler = Some(Kind::Upscaler).filter(|_| !contents.contains(&Content::Decoder));
    Ok([Kind::Generator].into_iter().chain(upscaler).find(holds))
}
