//! Flux.2 klein. Text, picture and references are rows of one sequence. A double block has weights for the text
//! and others for the rest; a single block has one set, and runs attention and feed-forward side by side. All
//! blocks of a kind share one modulation.

use std::ops::Range;

use crate::image::files::Flux2Config;
use pewter_runtime::tensor::{Activation, DType, Device, Ops, RopeTable, Tensor};

use super::layers::{Heads, Joint, Projection, Swiglu, TimeEmbedder};
use super::room::pieces;
use super::{Context, Denoiser, Embeddings, MAX_TOKENS, Planes, Tick};
use crate::eager::{Loader, Result};

/// How far apart reference pictures lie on RoPE's first axis.
const REFERENCE_SPACING: usize = 10;

pub struct Flux2 {
    config: Flux2Config,
    picture_in: Projection,
    text_in: Projection,
    time: TimeEmbedder,
    /// For the text's and the picture's streams, and for single blocks.
    modulations: [Projection; 3],
    /// The text's stream, and then the picture's.
    double: Vec<[Stream; 2]>,
    single: Vec<Single>,
    last_modulation: Projection,
    out: Projection,
    device: Device,
}

struct Stream {
    heads: Heads,
    out: Projection,
    swiglu: Swiglu,
    down: Projection,
}

struct Single {
    heads: Heads,
    swiglu: Swiglu,
    /// Over the results of both.
    out: Projection,
}

/// What the time makes of one norm and one residual.
struct Modulation {
    shift: Tensor,
    scale: Tensor,
    gate: Tensor,
    eps: f32,
}

impl Modulation {
    fn norm(&self, ops: &Ops, x: &Tensor) -> Result<Tensor> {
        Ok(ops.ada_layer_norm(x, &self.scale, Some(&self.shift), self.eps)?)
    }

    fn add(&self, x: &Tensor, update: &Tensor) -> Result<Tensor> {
        Ok(x.device().add_gated(x, &self.gate, update)?)
    }

    fn add_into(&self, out: &Tensor, x: &Tensor, update: &Tensor) -> Result<()> {
        x.device().output(out).add_gated(x, &self.gate, update)?;
        Ok(())
    }
}

impl Flux2 {
    pub fn load(config: &Flux2Config, root: &Loader) -> Result<Self> {
        let Flux2Config { channels, head_dim, ffn_width, eps, .. } = *config;
        let width = config.heads * head_dim;
        let linear = |name: &str, shape| Projection::load(root, name, shape, false);
        let stream = |index: usize, [q, k, v, out, q_norm, k_norm, ff]: [&str; 7]| -> Result<Stream> {
            let block = root.scope("transformer_blocks").scope(index);
            let (attn, ff) = (block.scope("attn"), block.scope(ff));
            let square = |name: &str| Projection::load(&attn, name, [width, width], false);
            Ok(Stream {
                heads: Heads::load(
                    &attn,
                    [square(q)?, square(k)?, square(v)?],
                    [q_norm, k_norm],
                    head_dim,
                    eps,
                )?,
                out: square(out)?,
                swiglu: Swiglu(Projection::load_parts(&ff, "linear_in", width, [ffn_width; 2])?),
                down: Projection::load(&ff, "linear_out", [ffn_width, width], false)?,
            })
        };
        let double = |index: usize| -> Result<[Stream; 2]> {
            let text = [
                "add_q_proj",
                "add_k_proj",
                "add_v_proj",
                "to_add_out",
                "norm_added_q",
                "norm_added_k",
                "ff_context",
            ];
            Ok([
                stream(index, text)?,
                stream(index, ["to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k", "ff"])?,
            ])
        };
        let single = |index: usize| -> Result<Single> {
            let attn = root.scope("single_transformer_blocks").scope(index).scope("attn");
            let [q, k, v, gate, up] = Projection::load_parts(
                &attn,
                "to_qkv_mlp_proj",
                width,
                [width, width, width, ffn_width, ffn_width],
            )?;
            Ok(Single {
                heads: Heads::load(&attn, [q, k, v], ["norm_q", "norm_k"], head_dim, eps)?,
                swiglu: Swiglu([gate, up]),
                out: Projection::load(&attn, "to_out", [width + ffn_width, width], false)?,
            })
        };
        Ok(Self {
            config: config.clone(),
            picture_in: linear("x_embedder", [channels, width])?,
            text_in: linear("context_embedder", [config.text_width, width])?,
            time: TimeEmbedder([
                linear("time_guidance_embed.timestep_embedder.linear_1", [config.time_width, width])?,
                linear("time_guidance_embed.timestep_embedder.linear_2", [width, width])?,
            ]),
            modulations: [
                linear("double_stream_modulation_txt.linear", [width, 6 * width])?,
                linear("double_stream_modulation_img.linear", [width, 6 * width])?,
                linear("single_stream_modulation.linear", [width, 3 * width])?,
            ],
            double: (0..config.double_blocks).map(double).collect::<Result<_>>()?,
            single: (0..config.single_blocks).map(single).collect::<Result<_>>()?,
            last_modulation: linear("norm_out.linear", [width, 2 * width])?,
            out: linear("proj_out", [width, channels])?,
            device: root.device.clone(),
        })
    }

    fn width(&self) -> usize {
        self.config.heads * self.config.head_dim
    }

    /// A token for each place.
    fn embed(&self, Planes { dims: [channels, height, width], values }: &Planes) -> Result<Tensor> {
        let planes = self.device.tensor(values, &[*channels, height * width])?;
        self.picture_in.apply(&self.device, &planes.transpose(0, 1)?)
    }

    fn modulate(&self, projection: &Projection, time: &Tensor) -> Result<Vec<Modulation>> {
        let all = projection.apply(&self.device, time)?;
        let parts = all.split(1, &vec![self.width(); all.len() / self.width()])?;
        let of = |[shift, scale, gate]: [Tensor; 3]| Modulation { shift, scale, gate, eps: self.config.eps };
        Ok(parts.as_chunks().0.iter().cloned().map(of).collect())
    }

    fn double_block(
        &self,
        streams: &[Stream; 2],
        modulations: [&[Modulation]; 2],
        table: &RopeTable,
        x: &Tensor,
    ) -> Result<()> {
        let (device, tokens) = (&self.device, x.dims()[0]);
        let rows = [0..MAX_TOKENS, MAX_TOKENS..tokens];
        let work = device.empty(DType::F32, x.dims())?;
        for (modulation, rows) in modulations.iter().zip(rows.clone()) {
            modulation[0].norm(&device.output(&work.slice(0, rows.clone())?), &x.slice(0, rows)?)?;
        }
        let heads = Vec::from_iter(streams.iter().map(|stream| &stream.heads).zip(rows.clone()));
        Joint::project(&work, table, &heads)?.attend(0..tokens, &work)?;
        for ((stream, modulation), rows) in streams.iter().zip(modulations).zip(rows) {
            for rows in pieces(device, rows, self.config.ffn_width) {
                let (x, attended) = (x.slice(0, rows.clone())?, work.slice(0, rows)?);
                let middle = modulation[0].add(&x, &stream.out.apply(device, &attended)?)?;
                let hidden = stream.swiglu.apply(device, &modulation[1].norm(device, &middle)?)?;
                modulation[1].add_into(&x, &middle, &stream.down.apply(device, &hidden)?)?;
            }
        }
        Ok(())
    }

    /// Updates only the `wanted` rows.
    fn single_block(
        &self,
        block: &Single,
        modulation: &Modulation,
        table: &RopeTable,
        x: &Tensor,
        wanted: Range<usize>,
    ) -> Result<()> {
        let (device, width) = (&self.device, self.width());
        let normed = modulation.norm(device, x)?;
        let joint = Joint::project(&normed, table, &[(&block.heads, 0..x.dims()[0])])?;
        let both_width = width + self.config.ffn_width;
        for rows in pieces(device, wanted, both_width) {
            let both = device.empty(DType::F32, &[rows.len(), both_width])?;
            joint.attend(rows.clone(), &both.slice(1, ..width)?)?;
            block.swiglu.apply(&device.output(&both.slice(1, width..)?), &normed.slice(0, rows.clone())?)?;
            let x = x.slice(0, rows)?;
            modulation.add_into(&x, &x, &block.out.apply(device, &both)?)?;
        }
        Ok(())
    }
}

impl Denoiser for Flux2 {
    fn context(&self, text: &Embeddings, dims: [usize; 3], references: &[Planes]) -> Result<Context> {
        let device = &self.device;
        let mut positions = Vec::from_iter((0..MAX_TOKENS).flat_map(|at| [0, 0, 0, at]));
        let pictures = [dims].into_iter().chain(references.iter().map(|planes| planes.dims));
        for (index, [_, height, width]) in pictures.enumerate() {
            positions.extend(
                (0..height * width).flat_map(|at| [REFERENCE_SPACING * index, at / width, at % width, 0]),
            );
        }
        let positions = Vec::from_iter(positions.into_iter().map(|position| position as f32));
        let references: Vec<Tensor> =
            references.iter().map(|planes| self.embed(planes)).collect::<Result<_>>()?;
        Ok(Context {
            text: self.text_in.apply(device, &text.upload(device, MAX_TOKENS)?)?,
            references: (!references.is_empty())
                .then(|| device.concat(&Vec::from_iter(&references), 0))
                .transpose()?,
            table: device.rope_table(self.config.theta, &self.config.axes, &positions)?,
        })
    }

    fn velocity(&self, context: &Context, latents: &Planes, sigma: f32, tick: Tick) -> Result<Vec<f32>> {
        let (device, table) = (&self.device, &context.table);
        let time = device.activate(&self.time.apply(device, 1000.0 * sigma)?, Activation::Silu)?;
        let [text, picture, single] =
            self.modulations.each_ref().map(|projection| self.modulate(projection, &time));
        let (text, picture, single) = (text?, picture?, single?);
        let x = {
            let own = self.embed(latents)?;
            device.concat(&Vec::from_iter([&context.text, &own].into_iter().chain(&context.references)), 0)?
        };
        let own = MAX_TOKENS..MAX_TOKENS + latents.dims[1] * latents.dims[2];

        let blocks = self.double.len() + self.single.len();
        for index in 0..blocks {
            match index.checked_sub(self.double.len()) {
                None => self.double_block(&self.double[index], [&text, &picture], table, &x)?,
                Some(number) => {
                    let wanted = if index + 1 == blocks { own.clone() } else { 0..x.dims()[0] };
                    self.single_block(&self.single[number], &single[0], table, &x, wanted)?;
                }
            }
            tick((index + 1) as f64 / blocks as f64)?;
        }
        let last = self.last_modulation.apply(device, &time)?.split(1, &[self.width(); 2])?;
        let normed = device.ada_layer_norm(&x.slice(0, own)?, &last[0], Some(&last[1]), self.config.eps)?;
        Ok(self.out.apply(device, &normed)?.transpose(0, 1)?.to_vec()?)
    }
}
