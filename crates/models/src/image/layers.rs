//! What the image networks share.

use std::ops::Range;

use pewter_runtime::tensor::{
    Activation, AttentionOptions, Conv2dOptions, DType, Device, HeadLayout, Ops, RopePairs, RopeTable,
    Tensor, internal,
};

use crate::eager::{Loader, Result};

/// A linear layer on the language models' kernels.
pub struct Projection {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Projection {
    /// From `inputs` columns to `outputs`.
    pub fn load(root: &Loader, name: &str, shape: [usize; 2], bias: bool) -> Result<Self> {
        let linear = root.linear(name, shape, bias)?;
        Ok(Self { weight: linear.weight, bias: linear.bias })
    }

    /// The projections that lie one after another in one matrix. Apart, none has a huge result.
    pub fn load_parts<const N: usize>(
        root: &Loader,
        name: &str,
        inputs: usize,
        outputs: [usize; N],
    ) -> Result<[Self; N]> {
        let whole = root.weights.scope(name).get("weight", &[outputs.iter().sum(), inputs])?;
        let (mut parts, mut start) = (Vec::new(), 0);
        for rows in outputs {
            parts.push(internal::constant(root.device, whole.slice_rows(start..start + rows)?)?);
            start += rows;
        }
        Ok(std::array::from_fn(|index| Self { weight: parts[index].clone(), bias: None }))
    }

    pub fn apply(&self, ops: &Ops, x: &Tensor) -> Result<Tensor> {
        Ok(internal::linear(ops, x, &self.weight, self.bias.as_ref())?)
    }
}

/// The gate and `up` of a feed-forward block.
pub struct Swiglu(pub [Projection; 2]);

impl Swiglu {
    pub fn apply(&self, ops: &Ops, x: &Tensor) -> Result<Tensor> {
        let device = x.device();
        let (gate, up) = (self.0[0].apply(&device, x)?, self.0[1].apply(&device, x)?);
        Ok(ops.gated(&gate, &up, Activation::Silu)?)
    }
}

/// Two layers over the sines and cosines of a time.
pub struct TimeEmbedder(pub [Projection; 2]);

impl TimeEmbedder {
    pub fn apply(&self, device: &Device, time: f32) -> Result<Tensor> {
        const LONGEST_PERIOD: f32 = 10_000.0;
        let half = self.0[0].weight.dims()[1] / 2;
        let angles = (0..half).map(|index| time * (-LONGEST_PERIOD.ln() * index as f32 / half as f32).exp());
        let waves = Vec::from_iter(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        let hidden = self.0[0].apply(device, &device.tensor(&waves, &[1, waves.len()])?)?;
        self.0[1].apply(device, &device.activate(&hidden, Activation::Silu)?)
    }
}

/// The projections to queries, keys and values, and the norms of the first two.
pub struct Heads {
    projections: [Projection; 3],
    norms: [Tensor; 2],
    eps: f32,
    /// Whether the norms keep queries and keys well within the range of F16.
    bounded: bool,
}

impl Heads {
    pub fn load(
        root: &Loader,
        projections: [Projection; 3],
        norms: [&str; 2],
        size: usize,
        eps: f32,
    ) -> Result<Self> {
        let mut bounded = true;
        let mut norm = |name: &str| -> Result<Tensor> {
            let weight = root.weights.scope(name).get("weight", &[size])?;
            let peak = weight.to_f32()?.into_iter().map(f32::abs).fold(0.0, f32::max);
            bounded &= (0.01..30_000.0 / (size as f32).sqrt()).contains(&peak);
            Ok(internal::constant(root.device, weight)?)
        };
        let norms = [norm(norms[0])?, norm(norms[1])?];
        Ok(Self { projections, norms, eps, bounded })
    }
}

/// The queries, keys and values of all tokens, each `[tokens, heads, size]`.
pub struct Joint([Tensor; 3]);

impl Joint {
    /// `streams` has the layers of each run of the rows of `x`.
    pub fn project(x: &Tensor, table: &RopeTable, streams: &[(&Heads, Range<usize>)]) -> Result<Self> {
        let (device, size) = (x.device(), 2 * table.pairs());
        let dims = [x.dims()[0], x.dims()[1] / size, size];
        // Values have no norm to bound them.
        let narrow = if streams.iter().all(|(heads, _)| heads.bounded) { DType::F16 } else { DType::F32 };
        let all =
            [device.empty(narrow, &dims)?, device.empty(narrow, &dims)?, device.empty(DType::F32, &dims)?];
        for (heads, rows) in streams {
            let (x, table) = (x.slice(0, rows.clone())?, table.slice(rows.clone())?);
            for ((projection, norm), out) in heads.projections.iter().zip(&heads.norms).zip(&all) {
                let plain = projection.apply(&device, &x)?.reshape(&[rows.len(), dims[1], size])?;
                let normed = device.rms_norm(&plain, Some(norm), heads.eps)?;
                let out = device.output(&out.slice(0, rows.clone())?);
                out.rope(&normed, &table, RopePairs::Adjacent, HeadLayout::TokensFirst)?;
            }
            let values = all[2].slice(0, rows.clone())?.reshape(x.dims())?;
            heads.projections[2].apply(&device.output(&values), &x)?;
        }
        Ok(Self(all))
    }

    /// Writes what the queries of `rows` find among all tokens to `out`, `[rows, width]`.
    pub fn attend(&self, rows: Range<usize>, out: &Tensor) -> Result<()> {
        let ([q, k, v], options) = (&self.0, AttentionOptions::new());
        let q = q.slice(0, rows)?;
        out.device().output(&out.reshape(q.dims())?).attention(&q, k, v, &options)?;
        Ok(())
    }
}

/// A square convolution with a bias.
pub struct Conv {
    weight: Tensor,
    bias: Tensor,
}

impl Conv {
    pub fn load(root: &Loader, name: &str, [inputs, outputs]: [usize; 2], side: usize) -> Result<Self> {
        let (scope, dims) = (root.scope(name), [outputs, inputs, side, side]);
        let weight = scope.weights.get("weight", &dims)?.reshaped(&[outputs, inputs * side * side])?;
        let weight = internal::operand_of_products(root.device, weight)?.reshape(&dims)?;
        Ok(Self { weight, bias: scope.tensor("bias", &[outputs])? })
    }

    pub fn outputs(&self) -> usize {
        self.weight.dims()[0]
    }

    pub fn side(&self) -> usize {
        self.weight.dims()[2]
    }

    /// With the padding that keeps the size.
    pub fn apply(&self, ops: &Ops, x: &Tensor) -> Result<Tensor> {
        self.apply_with(ops, x, Conv2dOptions::new().padding(self.side() / 2, self.side() / 2))
    }

    pub fn apply_with(&self, ops: &Ops, x: &Tensor, options: Conv2dOptions) -> Result<Tensor> {
        Ok(ops.conv2d(x, &self.weight, Some(&self.bias), &options)?)
    }
}
