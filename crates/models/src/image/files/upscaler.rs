//! Real-ESRGAN's RRDBNet, under the names of basicsr or of the two older ESRGAN releases.

use std::path::Path;

use super::content::UPSCALER_PREFIXES;
use super::index::INDEX;
use super::transformer_names::translated;
use super::{Content, Kind, search};
use pewter_formats::component::Component;
use pewter_formats::component::Shapes;
use pewter_formats::settings::unsupported;
use pewter_formats::{Result, Summary, TensorEntry, Weights};

/// Modules in the older releases, and in basicsr.
const MODULES: [(&str, &str); 11] = [
    ("RRDB_trunk", "body"),
    ("trunk_conv", "conv_body"),
    ("upconv1", "conv_up1"),
    ("upconv2", "conv_up2"),
    ("HRconv", "conv_hr"),
    ("model.0", "conv_first"),
    ("model.1.sub", "body"),
    ("model.3", "conv_up1"),
    ("model.6", "conv_up2"),
    ("model.8", "conv_hr"),
    ("model.10", "conv_last"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RrdbConfig {
    pub blocks: usize,
    pub features: usize,
    /// The channels that each convolution of a dense block adds.
    pub growth: usize,
    /// 4, or 2 or 1 where squares of pixels first become channels. The network itself always enlarges by 4.
    pub scale: usize,
}

/// An upscaler's file, mapped.
#[derive(Debug)]
pub struct UpscalerFile {
    pub config: RrdbConfig,
    files: Component,
}

impl UpscalerFile {
    /// Opens a safetensors, GGUF or `.pth` file, or a folder with one.
    pub fn open(path: &Path) -> Result<Self> {
        if path.join(INDEX).exists() {
            return Err(Kind::Generator.misused(path));
        }
        let mut files = search::only_model(path, Kind::Upscaler)?;
        let file = files.name();
        if Content::in_files(&files) != Content::Upscaler {
            return Err(Content::in_files(&files).refusal(&file, Kind::Upscaler));
        }
        let prefix = prefix_of(&Vec::from_iter(files.tensors.entries()));
        files.tensors.retain(|name| name.starts_with(prefix));
        files.restore()?;
        files.tensors.rename(&file, |name| in_basicsr(&name[prefix.len()..]))?;
        Ok(Self { config: RrdbConfig::from_shapes(&Shapes::of(&file, files.tensors.entries()))?, files })
    }

    /// By basicsr's names, whichever the file has: `conv_first`, `body.0.rdb1.conv1`, `conv_body`, `conv_up1`,
    /// `conv_up2`, `conv_hr` and `conv_last`.
    pub fn weights(&self) -> Weights<'_> {
        self.files.weights(None)
    }

    pub fn summary(&self) -> Summary {
        self.files.summary.clone()
    }
}

impl RrdbConfig {
    pub(super) fn from_tensors(file: &str, entries: &[&TensorEntry]) -> Result<Self> {
        let prefix = prefix_of(entries);
        let shape =
            |entry: &&TensorEntry| Some((in_basicsr(entry.name.strip_prefix(prefix)?), entry.dims.clone()));
        Self::from_shapes(&Shapes::new(file, entries.iter().filter_map(shape)))
    }

    fn from_shapes(shapes: &Shapes) -> Result<Self> {
        let refusal = |what: String, instead: &str| Err(unsupported(&shapes.file, what, instead));
        if !shapes.has("conv_up2.weight") || !shapes.has("conv_hr.weight") || shapes.has("conv_up3.weight") {
            return refusal("other than two upsampling stages".into(), "such as RealESRGAN_x4plus or x2plus");
        }
        let scale = match (shapes.size("conv_first.weight", 1)?, shapes.size("conv_last.weight", 0)?) {
            (3, 3) => 4,
            (12, 3) => 2,
            (48, 3) => 1,
            (inputs, outputs) => {
                return refusal(format!("{inputs} channels in and {outputs} out"), "for RGB");
            }
        };
        Ok(Self {
            blocks: shapes.count("body")?,
            features: shapes.size("conv_first.weight", 0)?,
            growth: shapes.size("body.0.rdb1.conv1.weight", 0)?,
            scale,
        })
    }
}

/// What comes before the names of the weights to use.
fn prefix_of(entries: &[&TensorEntry]) -> &'static str {
    let is_used = |prefix: &&str| entries.iter().any(|entry| entry.name.starts_with(prefix));
    UPSCALER_PREFIXES.into_iter().find(is_used).unwrap_or("")
}

fn in_basicsr(name: &str) -> String {
    let name = translated(&MODULES, name).replace(".RDB", ".rdb");
    match Vec::from_iter(name.split('.'))[..] {
        // The first release has this convolution as the last of the blocks, and each of theirs in a list.
        ["body", _, tensor] => format!("conv_body.{tensor}"),
        ["body", block, dense, convolution, "0", tensor] => {
            format!("body.{block}.{dense}.{convolution}.{tensor}")
        }
        _ => name.clone(),
    }
}
