//! Gemma 4's vision tower. A picture is resized to fill a fixed number of rows, each the mean of a square of
//! patches.

use std::ops::Range;

use pewter_formats::towers::VisionConfig;
use pewter_media::picture::{self, Picture};
use pewter_runtime::tensor::{Activation, Device, HeadLayout, RopePairs, RopeTable, Tensor, internal};

use super::patches::{Layer, Vision};
use super::{Span, Tower};
use crate::eager::{ClampedLinear, Loader, Result};

pub struct Gemma {
    pub vision: Vision,
    /// The length of the table of positions along each axis.
    pub positions: usize,
    pub rope_theta: f32,
    pub clamps: bool,
    pub standardizes: bool,
    pub most_rows: usize,
}

impl Tower for Gemma {
    fn placeholder(&self) -> &'static str {
        "<|image|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> Result<Vec<Span>> {
        let [rows, columns] = self.grid(name, picture::size(name, bytes)?)?;
        let rows = Span::Rows { count: rows * columns, grid: None };
        Ok(vec![Span::Text("<|image>".into()), rows, Span::Text("<image|>".into())])
    }

    fn encode(&self, device: &Device, name: &str, bytes: &[u8]) -> Result<Vec<f32>> {
        let (vision, picture) = (&self.vision, Picture::decode(name, bytes)?);
        let VisionConfig { width, head_dim, eps, merge, .. } = vision.config;
        let grid = self.grid(name, picture.size())?.map(|side| side * merge);
        let root = vision.loader(device);
        let (load, layer) = (
            root.scope("vision_tower"),
            vision.patch_layer(&root, "vision_tower.patch_embedder.input_proj", false)?,
        );
        let (x, places) = vision.embed_whole(layer, picture, grid)?;
        self.add_positions(&load, &x, grid, &places)?;
        let table = |axis: usize| {
            let positions = Vec::from_iter(places.iter().map(|place| place[axis] as f32));
            device.rope_table(self.rope_theta, &[head_dim / 2], &positions)
        };
        let rope = [table(1)?, table(0)?];
        let layers = load.scope("encoder.layers");
        vision.run(device, std::slice::from_ref(&x), |index| self.block(&layers.scope(index), &rope))?;

        let merged = vision.merged();
        let pooling = device.tensor(&vec![(width as f32).sqrt() / merged as f32; merged], &[1, merged])?;
        let standard = |name: &str| self.standardizes.then(|| load.tensor(name, &[width])).transpose();
        let standard = standard("std_bias")?.zip(standard("std_scale")?);
        let projection =
            root.linear("embed_vision.embedding_projection", [width, vision.out_width], false)?;
        vision.rows(&x, |x| {
            let mut pooled = device.matmul(&pooling, x)?;
            if let Some((bias, scale)) = &standard {
                pooled = device.mul(&device.add_scaled(&pooled, bias, -1.0)?, scale)?;
            }
            projection.apply(device, &device.rms_norm(&pooled, None, eps)?)
        })
    }

    fn most_rows(&self) -> usize {
        self.most_rows
    }

    fn working_bytes(&self, rows: usize) -> usize {
        let VisionConfig { width, merge, .. } = self.vision.config;
        self.vision.working_bytes(rows, width * self.vision.out_width.max((rows + 1) * merge))
    }
}

impl Gemma {
    /// How many rows high and wide a picture of `size` becomes.
    fn grid(&self, name: &str, size @ [height, width]: [usize; 2]) -> Result<[usize; 2]> {
        let VisionConfig { patch, merge, .. } = self.vision.config;
        let factor = ((self.most_rows * (patch * merge).pow(2)) as f64 / (height * width) as f64).sqrt();
        let grid = match size.map(|len| (factor * len as f64 / (patch * merge) as f64) as usize) {
            [0, _] => [1, (width / height).clamp(1, self.most_rows)],
            [_, 0] => [(height / width).clamp(1, self.most_rows), 1],
            grid => grid,
        };
        if grid[0].max(grid[1]) * merge > self.positions {
            return Err(pewter_media::Error(format!(
                "{name} has {width}x{height} pixels, which is too long and narrow for this model; crop it"
            ))
            .into());
        }
        Ok(grid)
    }

    /// The table has a half for columns and a half for rows, of which a picture needs only the first entries.
    fn add_positions(
        &self,
        load: &Loader,
        x: &Tensor,
        grid: [usize; 2],
        places: &[[usize; 2]],
    ) -> Result<()> {
        let (device, width) = (load.device, self.vision.config.width);
        let table =
            load.weights.get("patch_embedder.position_embedding_table", &[2, self.positions, width])?;
        for (axis, first) in [(1, 0), (0, self.positions)] {
            let entries = table.slice_rows(first..first + grid[axis]).map_err(pewter_formats::Error::from)?;
            let entries = internal::constant(device, entries)?;
            for chunk in self.vision.chunks(places.len()) {
                let ids = Vec::from_iter(places[chunk.clone()].iter().map(|place| place[axis] as u32));
                let x = x.slice(0, chunk)?;
                device.output(&x).add(&x, &device.embedding(&entries, &ids)?)?;
            }
        }
        Ok(())
    }

    fn block<'a>(&'a self, load: &Loader<'a>, rope: &'a [RopeTable; 2]) -> Result<Block<'a>> {
        let VisionConfig { width, ffn_width, heads, head_dim, .. } = self.vision.config;
        let norm = |name: &str, len: usize| load.scope(name).tensor("weight", &[len]);
        let linear = |name: &str, shape: [usize; 2]| load.clamped_linear(name, shape, self.clamps);
        let inner = heads * head_dim;
        Ok(Block {
            device: load.device,
            config: &self.vision.config,
            rope,
            before_attention: norm("input_layernorm", width)?,
            q: linear("self_attn.q_proj", [width, inner])?,
            k: linear("self_attn.k_proj", [width, inner])?,
            v: linear("self_attn.v_proj", [width, inner])?,
            q_norm: norm("self_attn.q_norm", head_dim)?,
            k_norm: norm("self_attn.k_norm", head_dim)?,
            out: linear("self_attn.o_proj", [inner, width])?,
            after_attention: norm("post_attention_layernorm", width)?,
            before_mlp: norm("pre_feedforward_layernorm", width)?,
            gate: linear("mlp.gate_proj", [width, ffn_width])?,
            up: linear("mlp.up_proj", [width, ffn_width])?,
            down: linear("mlp.down_proj", [ffn_width, width])?,
            after_mlp: norm("post_feedforward_layernorm", width)?,
        })
    }
}

struct Block<'a> {
    device: &'a Device,
    config: &'a VisionConfig,
    /// For the first half of a head, which turns with the column, and the second, which turns with the row.
    rope: &'a [RopeTable; 2],
    before_attention: Tensor,
    q: ClampedLinear,
    k: ClampedLinear,
    v: ClampedLinear,
    q_norm: Tensor,
    k_norm: Tensor,
    out: ClampedLinear,
    after_attention: Tensor,
    before_mlp: Tensor,
    gate: ClampedLinear,
    up: ClampedLinear,
    down: ClampedLinear,
    after_mlp: Tensor,
}

impl Block<'_> {
    fn norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        Ok(self.device.rms_norm(x, Some(weight), self.config.eps)?)
    }

    fn normed_heads(
        &self,
        x: &Tensor,
        projection: &ClampedLinear,
        weight: Option<&Tensor>,
    ) -> Result<Tensor> {
        let VisionConfig { heads, head_dim, eps, .. } = *self.config;
        let heads = projection.apply(self.device, x)?.reshape(&[x.dims()[0], heads, head_dim])?;
        Ok(self.device.rms_norm(&heads, weight, eps)?)
    }

    fn rotated(&self, x: Tensor, chunk: Range<usize>) -> Result<Tensor> {
        for (half, table) in x.split(2, &[self.config.head_dim / 2; 2])?.iter().zip(self.rope) {
            let table = table.slice(chunk.clone())?;
            self.device.output(half).rope(half, &table, RopePairs::Halves, HeadLayout::TokensFirst)?;
        }
        Ok(x)
    }
}

impl Layer for Block<'_> {
    const SCALE: Option<f32> = Some(1.0);

    fn keys_and_values(&self, x: &Tensor, chunk: Range<usize>) -> Result<[Tensor; 2]> {
        let x = self.norm(x, &self.before_attention)?;
        let keys = self.rotated(self.normed_heads(&x, &self.k, Some(&self.k_norm))?, chunk)?;
        Ok([keys, self.normed_heads(&x, &self.v, None)?])
    }

    fn queries(&self, x: &Tensor, chunk: Range<usize>) -> Result<Tensor> {
        let x = self.norm(x, &self.before_attention)?;
        self.rotated(self.normed_heads(&x, &self.q, Some(&self.q_norm))?, chunk)
    }

    fn update(&self, x: &Tensor, attended: &Tensor) -> Result<()> {
        let ops = self.device;
        ops.output(x).add(x, &self.norm(&self.out.apply(ops, attended)?, &self.after_attention)?)?;
        let normed = self.norm(x, &self.before_mlp)?;
        let hidden = self.gate.apply(ops, &normed)?;
        ops.output(&hidden).gated(&hidden, &self.up.apply(ops, &normed)?, Activation::GeluTanh)?;
        ops.output(x).add(x, &self.norm(&self.down.apply(ops, &hidden)?, &self.after_mlp)?)?;
        Ok(())
    }
}
