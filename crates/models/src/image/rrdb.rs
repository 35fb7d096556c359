//! Real-ESRGAN's RRDBNet: dense blocks, three to a residual one, and then two doublings of the size. Its files have the
//! names of basicsr or of the two older ESRGAN releases.

use std::path::Path;

use pewter_formats::component::Component;
use pewter_formats::settings::unsupported;
use pewter_formats::{Summary, Weights};
use pewter_graph::{Activation, DType, Function, Tensor, Window};

use super::identify::{INDEX, only_model};
use super::{COLOURS, Content, Kind, Recorder, Recording, runs};
use crate::Result;
use crate::nn::names::translated;

const LEAK: Activation = Activation::LeakyRelu(0.2);
const RESIDUAL_SCALE: f32 = 0.2;
/// Convolutions of a dense block whose results the later ones also read.
const GROWING: usize = 4;
/// What the two doublings come to.
const GAIN: usize = 4;
/// The rows on either side that reach a row through the doublings and the convolutions after them.
const REACH: usize = 2;

/// Tensors of which any one gives it away, one for each naming.
pub(super) const SIGNS: &[&str] =
    &["body.0.rdb1.conv1.weight", "RRDB_trunk.0.RDB1.conv1.weight", "model.1.sub.0.RDB1.conv1.0.weight"];
/// The weights that basicsr's training saves, the better first.
pub(super) const PREFIXES: [&str; 2] = ["params_ema.", "params."];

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
pub struct Rrdb {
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
    pub config: Rrdb,
    files: Component,
}

impl UpscalerFile {
    /// Opens a safetensors, GGUF or `.pth` file, or a folder with one.
    pub fn open(path: &Path) -> Result<Self> {
        if path.join(INDEX).exists() {
            return Err(Kind::Generator.misused(path));
        }
        Self::new(only_model(path, Kind::Upscaler)?)
    }

    pub(super) fn new(mut files: Component) -> Result<Self> {
        let (file, content) = (files.name(), Content::of(&files.tensors));
        if content != Content::Upscaler {
            return Err(content.refusal(&file, Kind::Upscaler));
        }
        let prefix = PREFIXES.into_iter().find(|prefix| files.tensors.has_prefix(prefix)).unwrap_or("");
        files.tensors.retain(|name| name.starts_with(prefix));
        files.restore()?;
        files.tensors.rename(&file, |name| in_basicsr(&name[prefix.len()..]))?;
        Ok(Self { config: Rrdb::from_shapes(&files)?, files })
    }

    /// By basicsr's names, whichever the file has: `conv_first`, `body.0.rdb1.conv1`, `conv_body`, `conv_up1`,
    /// `conv_up2`, `conv_hr` and `conv_last`.
    pub fn weights(&self) -> Weights<'_> {
        self.files.weights(None)
    }

    /// The graph from a picture of this size, `[3, height, width]`, to the larger one.
    pub fn record(&self, size: [usize; 2], piece_len: usize) -> Result<Recording> {
        let weights = self.weights();
        let recording = Recorder::record(&weights, piece_len, |g| Ok(vec![self.config.record(g, size)?]))?;
        weights.finish().map(|()| recording)
    }

    pub fn summary(&self) -> Summary {
        self.files.summary.clone()
    }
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

impl Rrdb {
    fn from_shapes(shapes: &Component) -> Result<Self> {
        let refusal = |what: String, instead: &str| Err(unsupported(&shapes.name(), what, instead));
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

    /// The side of the squares of pixels that become channels. It must divide a picture's sides.
    pub fn packing(&self) -> usize {
        GAIN / self.scale
    }

    /// The side of the largest square whose maps are each one piece.
    pub fn most_side(&self, piece_len: usize) -> usize {
        (piece_len / self.dense_width()).isqrt() * self.packing()
    }

    fn dense_width(&self) -> usize {
        self.features + GROWING * self.growth
    }

    /// From a picture of this size to a larger one, both with values from 0 to 1.
    fn record(&self, g: &mut Recorder, size: [usize; 2]) -> Result<Tensor> {
        let (picture, side) = (g.argument(&[1, COLOURS, size[0], size[1]]), self.packing());
        let ([height, width], squares) = (size.map(|len| len / side), g.squares(picture, COLOURS, side)?);
        let packed = g.reshape_all(squares, &[1, COLOURS * side * side, height, width])?;
        let first = conv(g, "conv_first", packed, self.features)?;
        let mut x = first;
        for index in 0..self.blocks {
            // A dense block takes its input in among its own maps. Without the copy, those would live as long as `x`.
            let mut update = g.copy(x)?;
            for dense in 1..=3 {
                update = self.dense_block(&mut g.scope(format_args!("body.{index}.rdb{dense}")), update)?;
            }
            x = g.map(Function::AddScaled(RESIDUAL_SCALE), &[x, update])?;
            g.next_layer();
        }
        let body = conv(g, "conv_body", x, self.features)?;
        let (x, mut bands) = (g.add(first, body)?, Vec::new());

        for rows in runs(0..height, g.piece_rows(2 * GAIN * GAIN * self.features * width)) {
            g.next_layer();
            let seen = rows.start.saturating_sub(REACH)..height.min(rows.end + REACH);
            let band = g.slice(x, 2, seen.clone())?;
            let large = self.enlarge(g, band)?;
            let own = GAIN * (rows.start - seen.start)..GAIN * (rows.end - seen.start);
            bands.push(g.slice(large, 2, own)?);
        }
        Ok(g.concat(&bands, 2)?)
    }

    fn dense_block(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let [_, mut filled, height, width] = g.dims(x)?;
        let all = g.empty(DType::F32, &[1, self.dense_width(), height, width])?;
        let own = g.slice(all, 1, 0..filled)?;
        g.store(x, own)?;
        for number in 1..=GROWING {
            let (seen, place) = (g.slice(all, 1, 0..filled)?, g.slice(all, 1, filled..filled + self.growth)?);
            let grown = conv(g, &format!("conv{number}"), seen, self.growth)?;
            let grown = g.activate(grown, LEAK)?;
            g.store(grown, place)?;
            filled += self.growth;
        }
        let update = conv(g, &format!("conv{}", GROWING + 1), all, self.features)?;
        Ok(g.map(Function::AddScaled(RESIDUAL_SCALE), &[own, update])?)
    }

    fn enlarge(&self, g: &mut Recorder, mut x: Tensor) -> Result<Tensor> {
        for (module, doubles) in [("conv_up1", true), ("conv_up2", true), ("conv_hr", false)] {
            x = if doubles { g.upsample(x)? } else { x };
            x = conv(g, module, x, self.features)?;
            x = g.activate(x, LEAK)?;
        }
        conv(g, "conv_last", x, COLOURS)
    }
}

/// A convolution of 3x3 that keeps the size.
fn conv(g: &mut Recorder, name: &str, x: Tensor, outputs: usize) -> Result<Tensor> {
    g.convolve(name, x, [outputs, 3, 3], Window { stride: [1; 2], before: [1; 2], after: [1; 2] })
}
