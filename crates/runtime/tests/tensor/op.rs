//! An op and its settings as data, which both a device and the reference can run.

use pewter_runtime::Result;
use pewter_runtime::tensor::{
    Activation, AttentionOptions, Conv2dOptions, Device, HeadLayout, Ops, RopePairs, Tensor,
};

/// Its operands are in the order of the method's arguments, and a mask comes last.
#[derive(Debug, Clone)]
pub enum Op {
    Copy,
    Add,
    Mul,
    Scale(f32),
    AddScaled(f32),
    AddGated,
    Activate(Activation),
    Gated(Activation),
    Concat { axis: usize },
    Upsample,
    Softmax,
    RmsNorm { eps: f32 },
    LayerNorm { eps: f32 },
    AdaLayerNorm { eps: f32 },
    GroupNorm { groups: usize, eps: f32 },
    Rope { theta: f32, axes: Vec<usize>, positions: Vec<f32>, pairs: RopePairs, layout: HeadLayout },
    Embedding { ids: Vec<u32> },
    Gemm { alpha: f32, beta: f32 },
    Linear,
    Conv2d { stride: [usize; 2], rows: [usize; 2], columns: [usize; 2] },
    Attention { layout: HeadLayout, scale: Option<f32>, causal: bool, padding: bool },
}

impl Op {
    pub fn apply(&self, device: &Device, ops: &Ops, operands: &[Option<Tensor>]) -> Result<Tensor> {
        let optional = |index: usize| operands.get(index).and_then(Option::as_ref);
        let given = |index: usize| optional(index).expect("the op needs this operand");
        let x = given(0);
        match *self {
            Self::Copy => ops.copy(x),
            Self::Add => ops.add(x, given(1)),
            Self::Mul => ops.mul(x, given(1)),
            Self::Scale(factor) => ops.scale(x, factor),
            Self::AddScaled(factor) => ops.add_scaled(x, given(1), factor),
            Self::AddGated => ops.add_gated(x, given(1), given(2)),
            Self::Activate(activation) => ops.activate(x, activation),
            Self::Gated(activation) => ops.gated(x, given(1), activation),
            Self::Concat { axis } => ops.concat(&Vec::from_iter(operands.iter().flatten()), axis),
            Self::Upsample => ops.upsample_2x(x),
            Self::Softmax => ops.softmax(x),
            Self::RmsNorm { eps } => ops.rms_norm(x, optional(1), eps),
            Self::LayerNorm { eps } => ops.layer_norm(x, optional(1), optional(2), eps),
            Self::AdaLayerNorm { eps } => ops.ada_layer_norm(x, given(1), optional(2), eps),
            Self::GroupNorm { groups, eps } => ops.group_norm(x, groups, optional(1), optional(2), eps),
            Self::Rope { theta, ref axes, ref positions, pairs, layout } => {
                ops.rope(x, &device.rope_table(theta, axes, positions)?, pairs, layout)
            }
            Self::Embedding { ref ids } => ops.embedding(x, ids),
            Self::Gemm { alpha: 1.0, .. } if optional(2).is_none() => ops.matmul(x, given(1)),
            Self::Gemm { alpha, beta } => ops.gemm(alpha, x, given(1), beta, optional(2)),
            Self::Linear => ops.linear(x, given(1), optional(2)),
            Self::Conv2d { stride: [down, across], rows, columns } => {
                let options = Conv2dOptions::new().stride(down, across);
                let even = rows[0] == rows[1] && columns[0] == columns[1];
                let options = if even {
                    options.padding(rows[0], columns[0])
                } else {
                    options.uneven_padding(rows, columns)
                };
                ops.conv2d(x, given(1), optional(2), &options)
            }
            Self::Attention { layout, scale, causal, padding } => {
                let mut options = AttentionOptions::new().layout(layout).causal(causal);
                if let Some(scale) = scale {
                    options = options.scale(scale);
                }
                if let Some(mask) = optional(3) {
                    options = if padding { options.padding_mask(mask) } else { options.mask(mask) };
                }
                ops.attention(x, given(1), given(2), &options)
            }
        }
    }
}
