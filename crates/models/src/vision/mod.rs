//! What the vision towers share: their sizes, a processor's usual settings, patches, and the transformer over them.
//!
//! Patches pass through a layer a chunk at a time. So only the pixels, the residual and one layer's keys and values,
//! in F16, grow with the picture.

pub mod gemma3;
pub mod gemma4;
pub mod gemma4_unified;
pub mod idefics3;
pub mod pixtral;
pub mod qwen3_5;
mod siglip;

use std::fmt::Debug;
use std::ops::Range;

use pewter_formats::gguf::{self, Metadata};
use pewter_formats::settings::{MAX_HEAD_DIM, expect_activation, is_positive};
use pewter_formats::{Fields, JsonFile, Tensors};
use pewter_graph::{Activation, DType, RopePairs, Tensor};
use pewter_media::picture::{Filter, Picture};
use serde_json::json;

use crate::nn::Recorder;
use crate::tower::TowerFiles;
use crate::{Error, Result};

const MAX_PIXELS: usize = 1 << 26;
/// A model is planned for a usual picture while it loads, and this bounds the patches of that.
const MAX_MERGE: usize = 16;
const EPS: f32 = 1e-6;

/// The settings that every vision tower and its processor have.
#[derive(Debug)]
struct Vision {
    files: TowerFiles,
    layers: usize,
    width: usize,
    ffn_width: usize,
    heads: usize,
    head_dim: usize,
    eps: f32,
    activation: Activation,
    /// The layers whose results are merged as well as the last one's, and lengthen its rows.
    deepstack: Vec<usize>,
    /// The side of a patch, in pixels.
    patch: usize,
    /// The side of a square of patches that becomes one row.
    merge: usize,
    filter: Filter,
    /// For each channel, what an 8-bit level is multiplied by and what is then added.
    levels: [[f32; 2]; 3],
}

/// What a tower's config class in transformers has for the keys that a file leaves out.
struct Defaults {
    layers: usize,
    width: usize,
    ffn_width: usize,
    heads: usize,
    patch: usize,
}

impl Vision {
    fn from_json(files: &TowerFiles, json: Fields, usual: Defaults, merge: usize) -> Result<Self> {
        let stated = json.get("hidden_act")?.or(json.get("hidden_activation")?);
        expect_activation(json.file(), stated, &["gelu_pytorch_tanh", "gelu", "silu"])?;
        let width = json.get_or("hidden_size", usual.width)?;
        let heads = json.get_or("num_heads", json.get_or("num_attention_heads", usual.heads)?)?;
        Ok(Self {
            files: files.clone(),
            layers: json.get_or("depth", json.get_or("num_hidden_layers", usual.layers)?)?,
            width,
            ffn_width: json.get_or("intermediate_size", usual.ffn_width)?,
            heads,
            head_dim: width / heads.max(1),
            eps: json.get_or("layer_norm_eps", EPS)?,
            activation: match stated {
                Some("gelu") => Activation::Gelu,
                Some("silu") => Activation::Silu,
                _ => Activation::GeluTanh,
            },
            deepstack: Vec::new(),
            patch: json.get_or("patch_size", usual.patch)?,
            merge,
            filter: Filter::Bicubic,
            levels: [[1.0, 0.0]; 3],
        })
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata, merge: usize) -> Result<Self> {
        let size = |key: &str| metadata.require::<usize>(&format!("clip.vision.{key}"));
        let channels = |key: &str| {
            let values = metadata.require::<&[f32]>(key)?.try_into();
            values.map_err(|_| Error::damaged(metadata.file(), format!("{key} should have 3 numbers")))
        };
        let (mean, deviation) = (channels("clip.vision.image_mean")?, channels("clip.vision.image_std")?);
        let (width, heads) = (size("embedding_length")?, size("attention.head_count")?);
        files.refuse_unknown_tensors(size("block_count")?)?;
        Ok(Self {
            files: files.clone(),
            layers: size("block_count")?,
            width,
            ffn_width: size("feed_forward_length")?,
            heads,
            head_dim: width / heads.max(1),
            eps: metadata.require("clip.vision.attention.layer_norm_epsilon")?,
            activation: if metadata.get("clip.use_silu")? == Some(true) {
                Activation::Silu
            } else {
                Activation::GeluTanh
            },
            deepstack: Vec::new(),
            patch: size("patch_size")?,
            merge,
            filter: Filter::Bicubic,
            levels: levels(1.0 / 255.0, mean, deviation),
        })
    }

    /// Reads the image processor's usual settings, and gives all of them. Those beside an mmproj file count only if
    /// their class starts with one of `classes`. `normalizes` is that class's default.
    fn read_processor(&mut self, classes: &[&str], normalizes: bool) -> Result<JsonFile> {
        let is_own = |file: &JsonFile| {
            let class = file.value["image_processor_type"].as_str().unwrap_or_default();
            !self.files.is_mmproj() || classes.iter().any(|own| class.starts_with(own))
        };
        let file = match self.files.processor("image_processor")? {
            Some(file) if is_own(&file) => file,
            _ if self.files.is_mmproj() => return Ok(JsonFile { name: String::new(), value: json!({}) }),
            _ => {
                return Err(Error::Invalid(format!(
                    "{} has no preprocessor_config.json, which says how to prepare pictures; download it too",
                    self.files.path().display()
                )));
            }
        };
        let processor = file.fields()?;
        processor.expect("do_resize", true)?;
        processor.expect("do_center_crop", false)?;
        for (key, size) in
            [("patch_size", self.patch), ("merge_size", self.merge), ("pooling_kernel_size", self.merge)]
        {
            // Pixtral's may have a height and a width.
            if processor.value(key).is_some_and(|stated| *stated.get("height").unwrap_or(stated) != size) {
                return Err(processor.wrong(key, format!("the tower has {size}")));
            }
        }
        if let Some(number) = processor.get("resample")? {
            self.filter = Filter::from_pillow(number).ok_or_else(|| {
                Error::Unsupported(format!(
                    "the model's processor resizes with the filter {number}, which is not supported; set its \
                     \"resample\" to 1 (Lanczos), 2 (bilinear) or 3 (bicubic)"
                ))
            })?;
        }
        let scale = match processor.get_or("do_rescale", true)? {
            true => processor.get_or("rescale_factor", 1.0 / 255.0)?,
            false => 1.0,
        };
        self.levels = match processor.get_or("do_normalize", normalizes)? {
            true => levels(scale, processor.require("image_mean")?, processor.require("image_std")?),
            false => [[scale, 0.0]; 3],
        };
        Ok(file)
    }

    /// As [`TowerFiles::check`], for the whole `tower`, with its own `sizes` and rules.
    fn check(&self, tower: &impl Debug, sizes: &[usize], is_sound: impl Fn() -> bool) -> Result<()> {
        let Self { layers, width, ffn_width, heads, head_dim, eps, patch, merge, levels, .. } = *self;
        let sizes = [&[layers, width, ffn_width, heads, head_dim, patch, merge], sizes].concat();
        self.files.check(tower, &sizes, || {
            let has_finite_levels = levels.as_flattened().iter().all(|value| value.is_finite());
            let is_small = self.row_side() <= 1024 && merge <= MAX_MERGE && head_dim <= MAX_HEAD_DIM;
            is_small && is_positive(eps) && has_finite_levels && is_sound()
        })
    }

    /// How many patches become one row.
    fn merged(&self) -> usize {
        self.merge.pow(2)
    }

    /// The side of the square of pixels that becomes a row.
    fn row_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The row and column of each patch of a grid. Those that become one row follow one another.
    fn places(&self, [rows, columns]: [usize; 2]) -> Vec<[usize; 2]> {
        let (side, across) = (self.merge, columns / self.merge);
        let place = |index: usize| {
            let (square, within) = (index / self.merged(), index % self.merged());
            [square / across * side + within / side, square % across * side + within % side]
        };
        (0..rows * columns).map(place).collect()
    }

    /// The pixels of a `grid` of patches from each of `corners` on, in the order of [`Vision::places`].
    fn patches(&self, picture: &Picture, corners: &[[usize; 2]], grid: [usize; 2]) -> Vec<f32> {
        let places = self.places(grid);
        let corners = corners.iter().flat_map(|corner| {
            places.iter().map(|place| [0, 1].map(|axis| corner[axis] + place[axis] * self.patch))
        });
        picture.squares(&Vec::from_iter(corners), self.patch, self.levels)
    }

    /// The same for a whole picture, resized to the `grid`.
    fn all_patches(&self, picture: Picture, grid: [usize; 2]) -> Vec<f32> {
        self.patches(&picture.resized(grid.map(|side| side * self.patch), self.filter), &[[0, 0]], grid)
    }

    /// A convolution whose windows are the patches, as a product. The pixels `x` are put in the order of its weight
    /// `name`, which so stays in its file. That spans `frames` that all see the same picture.
    fn embed(&self, g: &mut Recorder, name: &str, frames: usize, x: Tensor, bias: bool) -> Result<Tensor> {
        let (&Self { width, patch, .. }, area, [count, len]) = (self, self.patch.pow(2), g.dims(x)?);
        let get = |dims: &[usize]| g.weights.get(name, dims);
        // PyTorch has the channels before the window. So has Ollama, but with the outputs, as GGUF has four axes at
        // most. MLX has them last, as has a linear layer.
        let channels_first = get(&[width, 3, frames, patch, patch])
            .or_else(|error| get(&[width * 3, frames, patch, patch]).map_err(|_| error));
        let (weight, dims, strides) = match channels_first {
            Ok(weight) => (weight, [count, 3, frames, area], [len, 1, 0, 3]),
            Err(error) => {
                let weight = get(&[width, frames, patch, patch, 3]).or_else(|_| get(&[width, frames * len]));
                (weight.map_err(|_| error)?, [count, frames, area, 3], [len, 0, 3, 1])
            }
        };
        let weight = g.weight(weight.reshaped(&[width, frames * len])?);
        let bias = bias.then(|| g.tensor("bias", &[width])).transpose()?;
        let ordered = g.strided(x, 0, &dims, &strides)?;
        let x = g.reshape_all(ordered, &[count, frames * len])?;
        Ok(g.linear(x, weight, bias)?)
    }

    /// The mean of each row's patches in `x`, `[rows, patches, width]`, times `factor`.
    fn pooled(&self, g: &mut Recorder, x: Tensor, factor: f32) -> Result<Tensor> {
        let shares = g.table(&[1, self.merged()], vec![factor / self.merged() as f32; self.merged()]);
        let pooled = g.matmul(shares, x, 1.0, None)?;
        Ok(g.reshape(pooled, &[self.width])?)
    }

    /// Records a network for `count` sequences of `len` patches, each of which attends only to itself.
    ///
    /// `embed` gets a chunk's pixels as `[patches, pixels * 3]`, and which patches those are. After the layers, `merge`
    /// gets a chunk as `[rows, patches, width]`, and makes the language model's rows of it. Its last argument is 0, and
    /// counts on from there for each of [`Vision::deepstack`].
    fn record(
        &self,
        g: &mut Recorder,
        [count, len]: [usize; 2],
        embed: impl Fn(&mut Recorder, Tensor, Range<usize>) -> Result<Tensor>,
        block: &impl Block,
        merge: impl Fn(&mut Recorder, Tensor, usize) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most));
        // A group is the chunks of one sequence, each of whole rows, or else one chunk of several sequences.
        let (group_len, chunk_len) = match g.piece_len / len {
            0 => (len, even(len, g.piece_len).next_multiple_of(self.merged())),
            most => (even(count, most) * len, count * len),
        };
        let pixels = g.argument(&[count * len, 3 * self.patch.pow(2)]);
        let mut chunk = |patches: Range<usize>| -> Result<Chunk> {
            let part = g.slice(pixels, 0, patches.clone())?;
            Ok(Chunk { x: embed(g, part, patches.clone())?, patches, kept: Vec::new() })
        };
        let groups =
            runs(0..count * len, group_len).map(|group| runs(group, chunk_len).map(&mut chunk).collect());
        let mut groups: Vec<Vec<Chunk>> = groups.collect::<Result<_>>()?;
        g.next_layer();
        g.stack(self.files.kind.layers, self.layers, (), |g, index, ()| {
            groups.iter_mut().try_for_each(|group| self.pass(g, block, group, len))?;
            // An abridged graph must hold as many, though it lacks their layers.
            let is_kept = |&&layer: &&usize| if g.is_abridged { index == 0 } else { layer == index };
            for _ in 0..self.deepstack.iter().filter(is_kept).count() {
                for Chunk { x, kept, .. } in groups.iter_mut().flatten() {
                    kept.push(if g.is_abridged { g.copy(*x)? } else { *x });
                }
            }
            Ok(())
        })?;
        let rows = |Chunk { patches, x, kept }| {
            let mut parts = Vec::new();
            for (which, x) in [x].into_iter().chain(kept).enumerate() {
                let x = g.reshape_all(x, &[patches.len() / self.merged(), self.merged(), self.width])?;
                parts.push(merge(g, x, which)?);
            }
            Ok(g.concat(&parts, 1)?)
        };
        groups.into_iter().flatten().map(rows).collect()
    }

    /// Takes a group of sequences of `len` through a layer: first for all their keys and values, and then for the rest.
    fn pass<B: Block>(&self, g: &mut Recorder, block: &B, group: &mut [Chunk], len: usize) -> Result<()> {
        let (&Vision { heads, head_dim, .. }, first) = (self, group[0].patches.start);
        let (count, inner) = (group.iter().map(|chunk| chunk.patches.len()).sum::<usize>(), heads * head_dim);
        let [keys, values] = [g.empty(DType::F16, &[count, inner])?, g.empty(DType::F16, &[count, inner])?];
        let mut only_normed = None;
        for Chunk { patches, x, .. } in &*group {
            let normed = block.attention_norm(g, *x)?;
            for (which, whole) in [(KEYS, keys), (VALUES, values)] {
                let part = block.project(g, which, normed, patches.clone())?;
                let target = g.slice(whole, 0, patches.start - first..patches.end - first)?;
                let dims = g.shape(part).dims(patches.len());
                let target = g.reshape_all(target, &dims)?;
                g.store(part, target)?;
            }
            // Keeping those of several chunks would take as much memory as the residual.
            only_normed = Some(normed).filter(|_| group.len() == 1);
        }
        let (sequences, scale) = (count / len, B::SCALE.unwrap_or((head_dim as f32).sqrt().recip()));
        let by_head = |g: &mut Recorder, x: Tensor, rows: usize| {
            let x = g.reshape_all(x, &[sequences, rows / sequences, heads, head_dim])?;
            g.transpose(x, 1, 2)
        };
        let (keys, values) = (by_head(g, keys, count)?, by_head(g, values, count)?);
        for Chunk { patches, x, .. } in group {
            let normed = only_normed.map_or_else(|| block.attention_norm(g, *x), Ok)?;
            let queries = block.project(g, QUERIES, normed, patches.clone())?;
            let attended = g.empty(DType::F32, &[patches.len(), inner])?;
            let (queries, target) =
                (by_head(g, queries, patches.len())?, by_head(g, attended, patches.len())?);
            let result = g.attend([queries, keys, values], None, scale, false)?;
            g.store(result, target)?;
            *x = block.finish(g, *x, attended)?;
        }
        Ok(())
    }
}

fn runs(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}

fn levels(scale: f32, mean: [f32; 3], deviation: [f32; 3]) -> [[f32; 2]; 3] {
    [0, 1, 2].map(|channel| [scale / deviation[channel], -mean[channel] / deviation[channel]])
}

/// The entries along each axis of an mmproj file's table of positions.
fn positions_in_mmproj(files: &TowerFiles) -> usize {
    files.dims("v.position_embd.weight").iter().rev().nth(1).copied().unwrap_or(0)
}

/// For [`crate::tower::OllamaForm::implied`], with the `mean` and `deviation` of every channel.
fn implied_by_ollama(tensors: &Tensors, mean: f32, deviation: f32) -> Vec<(&'static str, gguf::Value)> {
    let ffn_width = tensors.entry("v.blk.0.ffn_up.weight").and_then(|up| up.dims.first().copied());
    vec![
        ("vision.feed_forward_length", gguf::Value::Integer(ffn_width.unwrap_or(0) as i128)),
        ("vision.attention.layer_norm_epsilon", gguf::Value::Float(1e-6)),
        ("vision.image_mean", gguf::Value::Floats(vec![mean; 3])),
        ("vision.image_std", gguf::Value::Floats(vec![deviation; 3])),
    ]
}

/// The residual of some of a picture's patches.
struct Chunk {
    patches: Range<usize>,
    x: Tensor,
    /// What it was after each layer of [`Vision::deepstack`].
    kept: Vec<Tensor>,
}

/// The cosines and the sines of RoPE over a patch's two coordinates.
#[derive(Clone, Copy)]
struct Rope([Tensor; 2], RopePairs);

impl Rope {
    /// Turns `x`, which has the heads of `patches`. A head is one vector, or two `parts` with a coordinate each.
    fn rotate(self, g: &mut Recorder, x: Tensor, patches: Range<usize>, parts: usize) -> Result<Tensor> {
        let ([_, _, pairs], len) = (g.dims(self.0[0])?, patches.len());
        let [cos, sin] = self.0.map(|whole| {
            let own = g.slice(whole, 0, patches.clone())?;
            g.reshape_all(own, &[len, 1, parts, pairs / parts])
        });
        let heads = g.shape(x).row_len() / (2 * pairs);
        let x = g.reshape_all(x, &[len, heads, parts, 2 * pairs / parts])?;
        Ok(g.rotate(x, cos?, sin?, self.1)?)
    }
}

const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;

/// The layers of a vision transformer, around their attention. Each method records in a layer's scope.
trait Block {
    /// What scores are multiplied by, if not one over the root of the head size.
    const SCALE: Option<f32> = None;

    fn attention_norm(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor>;

    /// The [`QUERIES`], [`KEYS`] or [`VALUES`] of `patches`, with a row for each of the normalised `x`.
    fn project(&self, g: &mut Recorder, which: usize, x: Tensor, patches: Range<usize>) -> Result<Tensor>;

    /// The residual after the layer.
    fn finish(&self, g: &mut Recorder, x: Tensor, attended: Tensor) -> Result<Tensor>;
}

/// The layer of a plain vision transformer, as Qwen3.5 and SigLIP have, by the names of its modules.
struct PlainBlock<'a> {
    vision: &'a Vision,
    rope: Option<Rope>,
    /// Before attention, and before the MLP.
    norms: [&'a str; 2],
    /// For queries, keys, values and the output.
    attention: [&'a str; 4],
    /// The module that has the first three of those as one, if the file has it.
    fused: Option<&'a str>,
    mlp: [&'a str; 2],
}

impl Block for PlainBlock<'_> {
    fn attention_norm(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        g.layer_norm(self.norms[0], x, self.vision.eps)
    }

    fn project(&self, g: &mut Recorder, which: usize, x: Tensor, patches: Range<usize>) -> Result<Tensor> {
        let width = self.vision.width;
        let x = match self.fused {
            Some(fused) => {
                let weights = g.matrices(fused, [width; 3], width)?;
                let biases = g.weights.scope(fused).get("bias", &[3 * width])?.reshaped(&[3, width])?;
                let bias = g.weight(biases.slice_rows(which..which + 1)?.reshaped(&[width])?);
                g.linear(x, weights[which], Some(bias))?
            }
            None => g.project(self.attention[which], x, width, true)?,
        };
        self.rope.filter(|_| which != VALUES).map_or(Ok(x), |rope| rope.rotate(g, x, patches, 1))
    }

    fn finish(&self, g: &mut Recorder, x: Tensor, attended: Tensor) -> Result<Tensor> {
        let (&Vision { width, ffn_width, eps, .. }, [up, down]) = (self.vision, self.mlp);
        let update = g.project(self.attention[3], attended, width, true)?;
        let x = g.add(x, update)?;
        let normed = g.layer_norm(self.norms[1], x, eps)?;
        let update = g.mlp([(up, ffn_width), (down, width)], normed, self.vision.activation)?;
        Ok(g.add(x, update)?)
    }
}
