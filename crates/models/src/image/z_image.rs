//! Z-Image. The picture and the caption each pass through a few blocks of their own, and then through the rest as
//! one sequence. Each block has a norm before and after both of its halves.

use crate::image::files::ZImageConfig;
use pewter_runtime::tensor::{Activation, DType, Device, RopeTable, Tensor};

use super::layers::{Heads, Joint, Projection, Swiglu, TimeEmbedder};
use super::room::pieces;
use super::{Context, Denoiser, Embeddings, Planes, Tick};
use crate::eager::{Loader, Result};

/// The picture and the caption are each padded to a multiple of this, with a learned token.
const ROW_MULTIPLE: usize = 32;
/// Latents on a side of a token.
const PATCH: usize = 2;
const TIME_WIDTH: usize = 256;
const TIME_HIDDEN_WIDTH: usize = 1024;
const HEAD_EPS: f32 = 1e-5;
const LAST_EPS: f32 = 1e-6;

pub struct ZImage {
    config: ZImageConfig,
    time: TimeEmbedder,
    picture_in: Projection,
    picture_padding: Tensor,
    picture_blocks: Vec<Block>,
    caption_norm: Tensor,
    caption_in: Projection,
    caption_padding: Tensor,
    caption_blocks: Vec<Block>,
    blocks: Vec<Block>,
    last_modulation: Projection,
    out: Projection,
    device: Device,
}

struct Block {
    /// Before and after attention, and then the same for feed-forward.
    norms: [Tensor; 4],
    /// To a scale or a gate for each norm. The caption's blocks have none.
    modulation: Option<Projection>,
    heads: Heads,
    out: Projection,
    swiglu: Swiglu,
    down: Projection,
}

impl Block {
    fn load(config: &ZImageConfig, root: &Loader, modulated: bool) -> Result<Self> {
        let ZImageConfig { width, ffn_width, .. } = *config;
        let (attention, feed_forward) = (root.scope("attention"), root.scope("feed_forward"));
        let square = |name: &str| Projection::load(&attention, name, [width, width], false);
        let wide = |name: &str| Projection::load(&feed_forward, name, [width, ffn_width], false);
        let norm = |name: &str| root.scope(name).tensor("weight", &[width]);
        let modulation =
            || Projection::load(root, "adaLN_modulation.0", [width.min(TIME_WIDTH), 4 * width], true);
        let projections = [square("to_q")?, square("to_k")?, square("to_v")?];
        Ok(Self {
            norms: [
                norm("attention_norm1")?,
                norm("attention_norm2")?,
                norm("ffn_norm1")?,
                norm("ffn_norm2")?,
            ],
            modulation: modulated.then(modulation).transpose()?,
            heads: Heads::load(
                &attention,
                projections,
                ["norm_q", "norm_k"],
                width / config.heads,
                HEAD_EPS,
            )?,
            out: square("to_out.0")?,
            swiglu: Swiglu([wide("w1")?, wide("w3")?]),
            down: Projection::load(&feed_forward, "w2", [ffn_width, width], false)?,
        })
    }

    /// The norms' weights, times `1 + scale` before a half and `tanh(gate)` after it.
    fn norms_at(&self, time: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let Some((modulation, time)) = self.modulation.as_ref().zip(time) else {
            return Ok(self.norms.to_vec());
        };
        let device = time.device();
        let (parts, wide) = (modulation.apply(&device, time)?, device.output_type(DType::F32));
        let parts = parts.split(1, &[self.norms[0].len(); 4])?;
        let modulated = |(index, (norm, part)): (usize, (&Tensor, &Tensor))| match index % 2 {
            0 => Ok(wide.add_gated(norm, norm, part)?),
            _ => Ok(wide.gated(part, norm, Activation::Tanh)?),
        };
        self.norms.iter().zip(&parts).enumerate().map(modulated).collect()
    }

    /// Updates `x`.
    fn run(&self, config: &ZImageConfig, x: &Tensor, table: &RopeTable, time: Option<&Tensor>) -> Result<()> {
        let (device, all, norms) = (x.device(), 0..x.dims()[0], self.norms_at(time)?);
        let norm = |index: usize, x: &Tensor| device.rms_norm(x, Some(&norms[index]), config.eps);
        let work = norm(0, x)?;
        Joint::project(&work, table, &[(&self.heads, all.clone())])?.attend(all.clone(), &work)?;
        for rows in pieces(&device, all, config.ffn_width) {
            let (x, attended) = (x.slice(0, rows.clone())?, work.slice(0, rows)?);
            let middle = device.add(&x, &norm(1, &self.out.apply(&device, &attended)?)?)?;
            let hidden = self.swiglu.apply(&device, &norm(2, &middle)?)?;
            device.output(&x).add(&middle, &norm(3, &self.down.apply(&device, &hidden)?)?)?;
        }
        Ok(())
    }
}

impl ZImage {
    pub fn load(config: &ZImageConfig, root: &Loader) -> Result<Self> {
        let ZImageConfig { width, text_width, refiner_layers, .. } = *config;
        let (patch_len, time_width) = (PATCH * PATCH * config.channels, width.min(TIME_WIDTH));
        let linear = |name: &str, shape| Projection::load(root, name, shape, true);
        let blocks = |name: &str, count: usize, modulated: bool| -> Result<Vec<Block>> {
            (0..count).map(|index| Block::load(config, &root.scope(name).scope(index), modulated)).collect()
        };
        Ok(Self {
            config: config.clone(),
            time: TimeEmbedder([
                linear("t_embedder.mlp.0", [TIME_WIDTH, TIME_HIDDEN_WIDTH])?,
                linear("t_embedder.mlp.2", [TIME_HIDDEN_WIDTH, time_width])?,
            ]),
            picture_in: linear("all_x_embedder.2-1", [patch_len, width])?,
            picture_padding: root.tensor("x_pad_token", &[width])?,
            picture_blocks: blocks("noise_refiner", refiner_layers, true)?,
            caption_norm: root.tensor("cap_embedder.0.weight", &[text_width])?,
            caption_in: linear("cap_embedder.1", [text_width, width])?,
            caption_padding: root.tensor("cap_pad_token", &[width])?,
            caption_blocks: blocks("context_refiner", refiner_layers, false)?,
            blocks: blocks("layers", config.layers, true)?,
            last_modulation: linear("all_final_layer.2-1.adaLN_modulation.1", [time_width, width])?,
            out: linear("all_final_layer.2-1.linear", [width, patch_len])?,
            device: root.device.clone(),
        })
    }

    /// Fills `out` with the projected `rows`, and then with `padding`.
    fn embed(&self, projection: &Projection, rows: &Tensor, padding: &Tensor, out: &Tensor) -> Result<()> {
        let (device, count) = (&self.device, rows.dims()[0]);
        projection.apply(&device.output(&out.slice(0, ..count)?), rows)?;
        if count < out.dims()[0] {
            let rest = out.slice(0, count..)?;
            device.output(&rest).copy(&padding.strided(0, rest.dims(), &[0, 1])?)?;
        }
        Ok(())
    }
}

impl Denoiser for ZImage {
    fn context(&self, text: &Embeddings, [_, height, width]: [usize; 3], _: &[Planes]) -> Result<Context> {
        let (device, config, across) = (&self.device, &self.config, width / PATCH);
        let (patches, caption_rows) = (height / PATCH * across, text.tokens.next_multiple_of(ROW_MULTIPLE));
        let picture_rows = patches.next_multiple_of(ROW_MULTIPLE);
        let in_picture =
            |at: usize| if at < patches { [caption_rows + 1, at / across, at % across] } else { [0; 3] };
        let positions = (0..picture_rows).map(in_picture).chain((1..=caption_rows).map(|at| [at, 0, 0]));
        let positions = Vec::from_iter(positions.flatten().map(|position| position as f32));
        let table = device.rope_table(config.theta, &config.axes, &positions)?;

        let caption = device.empty(DType::F32, &[caption_rows, config.width])?;
        let normed =
            device.rms_norm(&text.upload(device, text.tokens)?, Some(&self.caption_norm), config.eps)?;
        self.embed(&self.caption_in, &normed, &self.caption_padding, &caption)?;
        for block in &self.caption_blocks {
            block.run(config, &caption, &table.slice(picture_rows..)?, None)?;
        }
        Ok(Context { text: caption, references: None, table })
    }

    fn velocity(&self, context: &Context, latents: &Planes, sigma: f32, tick: Tick) -> Result<Vec<f32>> {
        let (device, config, [channels, height, width]) = (&self.device, &self.config, latents.dims);
        let (down, across) = (height / PATCH, width / PATCH);
        // Its time runs from noise to the picture.
        let time = self.time.apply(device, (1.0 - sigma) * config.time_scale)?;
        let planes = device.tensor(&latents.values, &[channels, down, PATCH, across, PATCH])?;
        let patches = device.copy(&planes.permute(&[1, 3, 2, 4, 0])?)?;
        let patches = patches.reshape(&[down * across, PATCH * PATCH * channels])?;

        let x = device.empty(DType::F32, &[context.table.tokens(), config.width])?;
        let picture_rows = (down * across).next_multiple_of(ROW_MULTIPLE);
        let (picture, picture_table) = (x.slice(0, ..picture_rows)?, context.table.slice(..picture_rows)?);
        self.embed(&self.picture_in, &patches, &self.picture_padding, &picture)?;
        device.output(&x.slice(0, picture_rows..)?).copy(&context.text)?;
        let alone = self.picture_blocks.iter().map(|block| (block, &picture, &picture_table));
        let together = self.blocks.iter().map(|block| (block, &x, &context.table));
        for ((block, x, table), done) in alone.chain(together).zip(1..) {
            block.run(config, x, table, Some(&time))?;
            tick(f64::from(done) / (self.picture_blocks.len() + self.blocks.len()) as f64)?;
        }

        let scale = self.last_modulation.apply(device, &device.activate(&time, Activation::Silu)?)?;
        let normed = device.ada_layer_norm(&x.slice(0, ..down * across)?, &scale, None, LAST_EPS)?;
        let patches = self.out.apply(device, &normed)?.reshape(&[down, across, PATCH, PATCH, channels])?;
        Ok(device.scale(&patches.permute(&[4, 0, 2, 1, 3])?, -1.0)?.to_vec()?)
    }
}
