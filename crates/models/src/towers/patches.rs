//! What the vision towers share: cutting a picture into patches, and passing them through a layer.
//!
//! Patches are worked on a chunk at a time. So only the residual and one layer's keys and values grow with
//! the picture.

use std::ops::Range;

use pewter_formats::towers::{TowerFiles, VisionConfig};
use pewter_media::picture::{Filter, Picture};
use pewter_runtime::tensor::{AttentionOptions, DType, Device, Tensor, internal};

use crate::eager::{Linear, Loader, Result};

const CHUNK_PATCHES: usize = 1024;

pub struct Vision {
    files: TowerFiles,
    pub config: VisionConfig,
    pub filter: Filter,
    /// That of the language model.
    pub out_width: usize,
}

/// Each method gets the residual of one chunk, and where that lies among all the patches.
pub trait Layer {
    /// What scores are multiplied by, if not one over the root of the head size.
    const SCALE: Option<f32> = None;

    /// As `[patches, heads, size]`, like the queries.
    fn keys_and_values(&self, x: &Tensor, chunk: Range<usize>) -> Result<[Tensor; 2]>;

    fn queries(&self, x: &Tensor, chunk: Range<usize>) -> Result<Tensor>;

    /// Adds the rest of the layer to `x`, in place.
    fn update(&self, x: &Tensor, attended: &Tensor) -> Result<()>;
}

impl Vision {
    pub fn new(files: &TowerFiles, config: VisionConfig, out_width: usize) -> Result<Self> {
        let filter = Filter::from_pillow(config.resample).ok_or_else(|| {
            pewter_formats::Error::Unsupported(format!(
                "the model's processor resizes with the filter {}, which is not supported; set its \"resample\" \
                 to 1 (Lanczos), 2 (bilinear) or 3 (bicubic)",
                config.resample
            ))
        })?;
        Ok(Self { files: files.clone(), config, filter, out_width })
    }

    pub fn loader<'a>(&'a self, device: &'a Device) -> Loader<'a> {
        Loader { device, weights: self.files.vision_weights(&self.config) }
    }

    /// The patches that become one row.
    pub fn merged(&self) -> usize {
        self.config.merge.pow(2)
    }

    /// The row and column of each patch of a grid. Those that become one row follow one another.
    pub fn places(&self, [rows, columns]: [usize; 2]) -> Vec<[usize; 2]> {
        let (side, across) = (self.config.merge, columns / self.config.merge);
        let place = |index: usize| {
            let (square, within) = (index / self.merged(), index % self.merged());
            [square / across * side + within / side, square % across * side + within % side]
        };
        (0..rows * columns).map(place).collect()
    }

    /// Runs of about equal length, of whole rows' patches.
    pub fn chunks(&self, patches: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = patches.div_ceil(patches.div_ceil(CHUNK_PATCHES)).next_multiple_of(self.merged());
        (0..patches).step_by(len).map(move |start| start..patches.min(start + len))
    }

    /// The layer `name`, from a patch's pixels to the tower's width.
    pub fn patch_layer(&self, load: &Loader, name: &str, bias: bool) -> Result<Linear> {
        Ok(Linear {
            weight: internal::constant(load.device, self.files.patch_weight(&self.config, name)?)?,
            bias: bias.then(|| load.scope(name).tensor("bias", &[self.config.width])).transpose()?,
        })
    }

    /// A residual of all of a picture, resized to a `grid` of patches, and where each of them lies.
    pub fn embed_whole(
        &self,
        layer: Linear,
        picture: Picture,
        grid: [usize; 2],
    ) -> Result<(Tensor, Vec<[usize; 2]>)> {
        let (picture, places) =
            (picture.resized(grid.map(|side| side * self.config.patch), self.filter), self.places(grid));
        Ok((self.embed(&layer, &picture, [0, 0], &places)?, places))
    }

    /// A residual of the patches at `places` from the pixel `corner` on, each through `layer`.
    pub fn embed(
        &self,
        layer: &Linear,
        picture: &Picture,
        corner: [usize; 2],
        places: &[[usize; 2]],
    ) -> Result<Tensor> {
        let (device, &VisionConfig { width, patch, levels, .. }) = (layer.weight.device(), &self.config);
        let x = device.empty(DType::F32, &[places.len(), width])?;
        let corners =
            Vec::from_iter(places.iter().map(|place| [0, 1].map(|axis| corner[axis] + place[axis] * patch)));
        for chunk in self.chunks(places.len()) {
            let pixels = picture.squares(&corners[chunk.clone()], patch, levels);
            let pixels = device.tensor(&pixels, &[chunk.len(), 3 * patch * patch])?;
            layer.apply(&device.output(&x.slice(0, chunk)?), &pixels)?;
        }
        Ok(x)
    }

    /// Passes each of `residuals`, whose patches attend to one another, through the layers in place.
    pub fn run<L: Layer>(
        &self,
        device: &Device,
        residuals: &[Tensor],
        load: impl Fn(usize) -> Result<L>,
    ) -> Result<()> {
        for index in 0..self.config.layers {
            // The weights of the layer before go only once the device has finished with them.
            device.clear_pool()?;
            let (batch, layer) = (device.batch(), load(index)?);
            residuals.iter().try_for_each(|x| self.pass(device, &layer, x))?;
            batch.end()?;
        }
        Ok(device.clear_pool()?)
    }

    fn pass<L: Layer>(&self, device: &Device, layer: &L, x: &Tensor) -> Result<()> {
        let (patches, VisionConfig { heads, head_dim, .. }) = (x.dims()[0], self.config.clone());
        let whole = || device.empty(DType::F16, &[patches, heads, head_dim]);
        let (keys, values) = (whole()?, whole()?);
        for chunk in self.chunks(patches) {
            let parts = layer.keys_and_values(&x.slice(0, chunk.clone())?, chunk.clone())?;
            for (all, part) in [&keys, &values].into_iter().zip(&parts) {
                device.output(&all.slice(0, chunk.clone())?).copy(part)?;
            }
        }
        let options =
            L::SCALE.map_or_else(AttentionOptions::new, |scale| AttentionOptions::new().scale(scale));
        for chunk in self.chunks(patches) {
            let (x, len) = (x.slice(0, chunk.clone())?, chunk.len());
            let attended = device.attention(&layer.queries(&x, chunk)?, &keys, &values, &options)?;
            layer.update(&x, &attended.reshape(&[len, heads * head_dim])?)?;
        }
        Ok(())
    }

    /// The rows that `project` makes of the residual, which it gets a chunk at a time as `[rows, merged, width]`.
    pub fn rows(&self, x: &Tensor, project: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<f32>> {
        let mut rows = Vec::new();
        for chunk in self.chunks(x.dims()[0]) {
            let dims = [chunk.len() / self.merged(), self.merged(), self.config.width];
            rows.extend(project(&x.slice(0, chunk)?.reshape(&dims)?)?.to_vec::<f32>()?);
        }
        Ok(rows)
    }

    /// For a picture of `rows`, if the weights outside the layers have at most `outer_weights` elements at once.
    pub fn working_bytes(&self, rows: usize, outer_weights: usize) -> usize {
        let VisionConfig { width, ffn_width, heads, head_dim, patch, .. } = self.config;
        let (patches, inner) = (rows * self.merged(), width.max(heads * head_dim));
        let weights = (inner * (4 * inner + 3 * ffn_width)).max(outer_weights + 3 * patch * patch * width);
        // The residual, the keys and values at half its size each, and the angles of RoPE.
        let whole = patches * (2 * inner + head_dim);
        let chunk =
            patches.min(CHUNK_PATCHES + self.merged()) * (8 * inner + 3 * ffn_width + 3 * patch * patch);
        // A tensor is rounded up by at most an eighth.
        size_of::<f32>() * (weights + (whole + chunk) * 9 / 8)
    }
}
