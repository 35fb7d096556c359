//! What the vision towers share: their sizes, a processor's usual settings, patches, and the transformer over them.
//!
//! Patches pass through a layer a chunk at a time. So only the pixels, the residual and one layer's keys and values,
//! in F16, grow with the picture.

pub mod gemma4;
pub mod idefics3;
pub mod qwen3_5;

use std::fmt::Debug;
use std::ops::Range;

use pewter_formats::gguf::{self, Metadata};
use pewter_formats::settings::MAX_HEAD_DIM;
use pewter_formats::{Fields, Tensors, Weights};
use pewter_graph::{Activation, Builder, DType, Function, RopePairs, Shape, Tensor};
use pewter_media::picture::{Filter, Picture};
use serde_json::Value;

use crate::nn::{Linear, Norm};
use crate::tower::{Recorder, TowerFiles, is_positive, unsupported};
use crate::{Error, Result};

const MAX_PIXELS: usize = 1 << 26;
/// A model is planned for a usual picture while it loads, and this bounds the patches of that.
const MAX_MERGE: usize = 16;
const EPS: f32 = 1e-6;

/// The settings that every vision tower and its processor have.
#[derive(Debug, Clone, Copy)]
struct Vision {
    layers: usize,
    width: usize,
    ffn_width: usize,
    heads: usize,
    head_dim: usize,
    eps: f32,
    /// The side of a patch, in pixels.
    patch: usize,
    /// The side of a square of patches that becomes one row.
    merge: usize,
    filter: Filter,
    /// For each channel, what an 8-bit level is multiplied by and what is then added.
    levels: [[f32; 2]; 3],
}

impl Vision {
    fn new([layers, width, ffn_width, heads]: [usize; 4], patch: usize, merge: usize) -> Self {
        let (head_dim, filter, levels) = (width / heads.max(1), Filter::Bicubic, [[1.0, 0.0]; 3]);
        Self { layers, width, ffn_width, heads, head_dim, eps: EPS, patch, merge, filter, levels }
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata, merge: usize) -> Result<Self> {
        if metadata.get("clip.use_silu")? == Some(true) {
            return Err(unsupported(metadata.file(), "with the activation SiLU"));
        }
        let size = |key: &str| metadata.require::<usize>(&format!("clip.vision.{key}"));
        let channels = |key: &str| {
            let values = metadata.require::<&[f32]>(key)?.try_into();
            values.map_err(|_| Error::damaged(metadata.file(), format!("{key} should have 3 numbers")))
        };
        let (layers, heads) = (size("block_count")?, size("attention.head_count")?);
        let sizes = [layers, size("embedding_length")?, size("feed_forward_length")?, heads];
        files.refuse_unknown_tensors(layers)?;
        Ok(Self {
            eps: metadata.require("clip.vision.attention.layer_norm_epsilon")?,
            levels: levels(
                1.0 / 255.0,
                channels("clip.vision.image_mean")?,
                channels("clip.vision.image_std")?,
            ),
            ..Self::new(sizes, size("patch_size")?, merge)
        })
    }

    /// `normalizes` is what this kind of processor does by default.
    fn read_processor(&mut self, processor: Fields, normalizes: bool) -> Result<()> {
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
        if let Some(number) = processor.get("resample")? {
            self.filter = Filter::from_pillow(number).ok_or_else(|| {
                Error::Unsupported(format!(
                    "the model's processor resizes with the filter {number}, which is not supported; set its \
                     \"resample\" to 1 (Lanczos), 2 (bilinear) or 3 (bicubic)"
                ))
            })?;
        }
        let scale = match is_on("do_rescale", true)? {
            true => processor.get("rescale_factor")?.unwrap_or(1.0 / 255.0),
            false => 1.0,
        };
        self.levels = match is_on("do_normalize", normalizes)? {
            true => levels(scale, processor.require("image_mean")?, processor.require("image_std")?),
            false => [[scale, 0.0]; 3],
        };
        Ok(())
    }

    /// As [`TowerFiles::check`], for the tower's whole `config`, with its own `sizes` and rules.
    fn check(
        &self,
        files: &TowerFiles,
        config: &impl Debug,
        sizes: &[usize],
        is_sound: impl Fn() -> bool,
    ) -> Result<()> {
        let Self { layers, width, ffn_width, heads, head_dim, eps, patch, merge, levels, .. } = *self;
        files.check(
            config,
            &[&[layers, width, ffn_width, heads, head_dim, patch, merge], sizes].concat(),
            || {
                let has_finite_levels = levels.as_flattened().iter().all(|value| value.is_finite());
                let is_small = self.row_side() <= 1024 && merge <= MAX_MERGE && head_dim <= MAX_HEAD_DIM;
                is_small && is_positive(eps) && has_finite_levels && is_sound()
            },
        )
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

    /// Takes in `count` sequences of `len` patches, each of which attends only to itself. `embed` gets a chunk's
    /// pixels as `[patches, pixels * 3]`, and which patches those are.
    fn embed(
        &self,
        g: &mut Recorder,
        [count, len]: [usize; 2],
        mut embed: impl FnMut(&mut Recorder, Tensor, Range<usize>) -> Result<Tensor>,
    ) -> Result<Patches> {
        let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most));
        // A chunk is whole sequences, or else whole rows of one.
        let (group_len, chunk_len) = match g.chunk_patches / len {
            0 => (len, even(len, g.chunk_patches).next_multiple_of(self.merged())),
            most => (even(count, most) * len, count * len),
        };
        let pixels = g.input(Shape::fixed(&[count * len, 3 * self.patch.pow(2)]));
        let mut chunk = |patches: Range<usize>| -> Result<Chunk> {
            let part = g.slice(pixels, 0, patches.clone())?;
            Ok(Chunk { x: embed(g, part, patches.clone())?, patches })
        };
        let groups =
            runs(0..count * len, group_len).map(|group| runs(group, chunk_len).map(&mut chunk).collect());
        Ok(Patches { vision: *self, pixels, len, groups: groups.collect::<Result<_>>()? })
    }
}

fn runs(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}

fn levels(scale: f32, mean: [f32; 3], deviation: [f32; 3]) -> [[f32; 2]; 3] {
    [0, 1, 2].map(|channel| [scale / deviation[channel], -mean[channel] / deviation[channel]])
}

/// The image processor's settings, after the name of their file. Those beside an mmproj file count only if the name of
/// their class starts with one of `classes`.
fn processor(files: &TowerFiles, classes: &[&str]) -> Result<Option<(String, Value)>> {
    let found = files.processor("image_processor")?;
    if found.is_none() && !files.is_mmproj() {
        return Err(Error::Invalid(format!(
            "{} has no preprocessor_config.json, which says how to prepare pictures; download it too",
            files.path().display()
        )));
    }
    Ok(found.filter(|(_, json)| {
        let class = json["image_processor_type"].as_str().unwrap_or_default();
        !files.is_mmproj() || classes.iter().any(|own| class.starts_with(own))
    }))
}

/// A number in one of a processor's objects, such as `longest_edge` in `size`.
fn edge(processor: Fields, object: &str, edge: &str) -> Result<Option<usize>> {
    Ok(processor.object(object)?.map(|object| object.get(edge)).transpose()?.flatten())
}

fn require_gelu_tanh(config: Fields, key: &str) -> Result<()> {
    match config.get(key)? {
        None | Some("gelu_pytorch_tanh") => Ok(()),
        Some(other) => Err(unsupported(config.file(), format!("with the activation {other:?}"))),
    }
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

/// A convolution whose windows are the patches, as a product. The pixels are put in the order of its weight, which
/// so stays in its file.
struct PatchEmbedding {
    linear: Linear,
    /// The view of a patch's pixels that has them in that order.
    dims: [usize; 3],
    strides: [usize; 3],
}

impl PatchEmbedding {
    /// From the tensor `name`, which spans `frames` that all see the same picture.
    fn load(g: &mut Builder, vision: &Vision, weights: &Weights, name: &str, frames: usize) -> Result<Self> {
        let (&Vision { width, patch, .. }, area) = (vision, vision.patch.pow(2));
        // PyTorch has the channels before the window. So has Ollama, but with the outputs, as GGUF has four axes at
        // most. MLX has them last, as has a linear layer.
        let channels_first = weights
            .get(name, &[width, 3, frames, patch, patch])
            .or_else(|error| weights.get(name, &[width * 3, frames, patch, patch]).map_err(|_| error));
        let (weight, dims, strides) = match channels_first {
            Ok(weight) => (weight, [3, frames, area], [1, 0, 3]),
            Err(error) => {
                let weight = weights.get(name, &[width, frames, patch, patch, 3]);
                let weight = weight.or_else(|_| weights.get(name, &[width, frames * area * 3]));
                (weight.map_err(|_| error)?, [frames, area, 3], [0, 3, 1])
            }
        };
        let weight = g.weight(weight.reshaped(&[width, frames * area * 3])?);
        Ok(Self { linear: Linear { weight, bias: None }, dims, strides })
    }

    fn with_bias(mut self, g: &mut Builder, vision: &Vision, weights: &Weights) -> Result<Self> {
        self.linear.bias = Some(g.weight(weights.get("bias", &[vision.width])?));
        Ok(self)
    }

    fn apply(&self, g: &mut Builder, pixels: Tensor) -> Result<Tensor> {
        let ([patches, len], [a, b, c]) = (g.dims(pixels)?, self.dims);
        let ordered = g.strided(pixels, 0, &[patches, a, b, c], &[&[len], &self.strides[..]].concat())?;
        let x = g.reshape_all(ordered, &[patches, a * b * c])?;
        self.linear.apply(g, x)
    }
}

/// The cosines and sines of RoPE over two axes, each as `[patches, 1, axes, pairs]`.
#[derive(Clone, Copy)]
struct Rope([Tensor; 2]);

impl Rope {
    /// Each axis of `places` turns a quarter as many pairs as a head has elements.
    fn new(g: &mut Recorder, theta: f32, head_dim: usize, places: &[[usize; 2]]) -> Self {
        let (pairs, positions) = (head_dim / 4, places.as_flattened());
        let frequencies =
            Vec::from_iter((0..pairs).map(|pair| f64::from(theta).powf(-(pair as f64) / pairs as f64)));
        let angles = (0..=positions.iter().copied().max().unwrap_or(0))
            .flat_map(|position| frequencies.iter().map(move |frequency| position as f64 * frequency));
        Self([f64::cos, f64::sin].map(|function| {
            let by_position = Vec::from_iter(angles.clone().map(|angle| function(angle) as f32));
            let values = positions.iter().flat_map(|position| &by_position[position * pairs..][..pairs]);
            g.table(&[places.len(), 1, 2, pairs], values.copied())
        }))
    }

    /// Turns `x`, which has the heads of `patches`. A head is one vector, or two `parts` with an axis each, and a
    /// pair's elements lie half a vector apart.
    fn apply(&self, g: &mut Builder, x: Tensor, patches: Range<usize>, parts: usize) -> Result<Tensor> {
        let ([_, _, _, pairs], len) = (g.dims(self.0[0])?, patches.len());
        let mut table = |whole: Tensor| {
            let own = g.slice(whole, 0, patches.clone())?;
            g.reshape_all(own, &[len, 1, parts, 2 * pairs / parts])
        };
        let (cos, sin) = (table(self.0[0])?, table(self.0[1])?);
        let heads = g.shape(x).row_len() / (4 * pairs);
        let x = g.reshape_all(x, &[len, heads, parts, 4 * pairs / parts])?;
        Ok(g.rotate(x, cos, sin, RopePairs::Halves)?)
    }
}

const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;

/// One layer of a vision transformer, around its attention.
trait Block {
    /// What scores are multiplied by, if not one over the root of the head size.
    const SCALE: Option<f32> = None;

    fn attention_norm(&self) -> Norm;

    /// The [`QUERIES`], [`KEYS`] or [`VALUES`] of `patches`, with a row for each.
    fn project(&self, g: &mut Builder, which: usize, normed: Tensor, patches: Range<usize>)
    -> Result<Tensor>;

    /// The residual after the layer.
    fn finish(&self, g: &mut Builder, x: Tensor, attended: Tensor) -> Result<Tensor>;
}

/// The residual of all of a picture's patches.
struct Patches {
    vision: Vision,
    /// The input that they come from.
    pixels: Tensor,
    /// How many attend to one another.
    len: usize,
    /// Each is the chunks of one sequence, or one chunk of several.
    groups: Vec<Vec<Chunk>>,
}

struct Chunk {
    patches: Range<usize>,
    x: Tensor,
}

impl Patches {
    /// Passes them through all the layers, which `load` gets by their numbers.
    fn transform<B: Block>(
        &mut self,
        g: &mut Recorder,
        load: impl Fn(&mut Builder, usize) -> Result<B>,
    ) -> Result<()> {
        g.layers(self.vision.layers, |g, index| {
            let block = load(g, index)?;
            self.groups.iter_mut().try_for_each(|group| pass(g, &self.vision, &block, group, self.len))
        })
    }

    /// Ends the network. `project` gets a chunk as `[rows, patches, width]`, and makes the language model's rows of it.
    /// Returns the input for the pixels.
    fn into_rows(
        self,
        g: &mut Builder,
        project: impl Fn(&mut Builder, Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let merged = self.vision.merged();
        for Chunk { patches, x } in self.groups.into_iter().flatten() {
            let x = g.reshape_all(x, &[patches.len() / merged, merged, self.vision.width])?;
            let rows = project(g, x)?;
            g.output(rows)?;
        }
        Ok(self.pixels)
    }
}

/// Takes a group of sequences of `len` through a layer: first for all their keys and values, and then for the rest.
fn pass<B: Block>(
    g: &mut Builder,
    vision: &Vision,
    block: &B,
    group: &mut [Chunk],
    len: usize,
) -> Result<()> {
    let (&Vision { heads, head_dim, .. }, first) = (vision, group[0].patches.start);
    let (count, inner) = (group.iter().map(|chunk| chunk.patches.len()).sum::<usize>(), heads * head_dim);
    let [keys, values] = [g.empty(DType::F16, &[count, inner])?, g.empty(DType::F16, &[count, inner])?];
    let mut only_normed = None;
    for Chunk { patches, x } in &*group {
        let normed = block.attention_norm().apply(g, *x)?;
        for (which, whole) in [(KEYS, keys), (VALUES, values)] {
            let part = block.project(g, which, normed, patches.clone())?;
            let target = g.slice(whole, 0, patches.start - first..patches.end - first)?;
            let target = g.reshape_all(target, &g.shape(part).dims(patches.len()))?;
            g.store(part, target)?;
        }
        // Keeping those of several chunks would take as much memory as the residual.
        only_normed = Some(normed).filter(|_| group.len() == 1);
    }
    let (sequences, scale) = (count / len, B::SCALE.unwrap_or((head_dim as f32).sqrt().recip()));
    let by_head = |g: &mut Builder, x: Tensor, rows: usize| {
        let x = g.reshape_all(x, &[sequences, rows / sequences, heads, head_dim])?;
        g.transpose(x, 1, 2)
    };
    let (keys, values) = (by_head(g, keys, count)?, by_head(g, values, count)?);
    for Chunk { patches, x } in group {
        let normed = only_normed.map_or_else(|| block.attention_norm().apply(g, *x), Ok)?;
        let queries = block.project(g, QUERIES, normed, patches.clone())?;
        let attended = g.empty(DType::F32, &[patches.len(), inner])?;
        let (queries, target) = (by_head(g, queries, patches.len())?, by_head(g, attended, patches.len())?);
        let result = g.attend([queries, keys, values], None, scale, false)?;
        g.store(result, target)?;
        *x = block.finish(g, *x, attended)?;
    }
    Ok(())
}

/// The layer of a plain vision transformer, as Qwen3.5 and SigLIP have.
struct PlainBlock {
    rope: Option<Rope>,
    attention_norm: Norm,
    qkv: [Linear; 3],
    out: Linear,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

impl Block for PlainBlock {
    fn attention_norm(&self) -> Norm {
        self.attention_norm
    }

    fn project(
        &self,
        g: &mut Builder,
        which: usize,
        normed: Tensor,
        patches: Range<usize>,
    ) -> Result<Tensor> {
        let x = self.qkv[which].apply(g, normed)?;
        self.rope.filter(|_| which != VALUES).map_or(Ok(x), |rope| rope.apply(g, x, patches, 1))
    }

    fn finish(&self, g: &mut Builder, x: Tensor, attended: Tensor) -> Result<Tensor> {
        let update = self.out.apply(g, attended)?;
        let x = g.add(x, update)?;
        let normed = self.mlp_norm.apply(g, x)?;
        let hidden = self.up.apply(g, normed)?;
        let hidden = g.map(Function::Activate(Activation::GeluTanh), &[hidden])?;
        let update = self.down.apply(g, hidden)?;
        Ok(g.add(x, update)?)
    }
}
