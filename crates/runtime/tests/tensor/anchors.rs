//! Holds the reference loops to PyTorch, whose answers `tools/reference/tensor_reference.py` wrote.

use bytemuck::pod_collect_to_vec;
use pewter_runtime::tensor::HeadLayout::{HeadsFirst, TokensFirst};
use pewter_runtime::tensor::{Activation, DType, RopePairs};
use safetensors::SafeTensors;

use crate::op::Op;
use crate::reference::{Array, Reference};

const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/tensor.safetensors");

fn cases() -> Vec<(&'static str, Op)> {
    let eps = 1.0 / 128.0;
    let rope = |theta, axes: &[usize], positions: &[u8], pairs, layout| {
        let positions = positions.iter().map(|&position| position.into()).collect();
        Op::Rope { theta, axes: axes.into(), positions, pairs, layout }
    };
    let attention = |layout, scale, causal, padding| Op::Attention { layout, scale, causal, padding };
    vec![
        ("copy", Op::Copy),
        ("add", Op::Add),
        ("mul", Op::Mul),
        ("scale", Op::Scale(-1.5)),
        ("add_scaled", Op::AddScaled(0.25)),
        ("add_gated", Op::AddGated),
        ("silu", Op::Activate(Activation::Silu)),
        ("gelu", Op::Activate(Activation::Gelu)),
        ("gelu_tanh", Op::Activate(Activation::GeluTanh)),
        ("sigmoid", Op::Activate(Activation::Sigmoid)),
        ("tanh", Op::Activate(Activation::Tanh)),
        ("leaky_relu", Op::Activate(Activation::LeakyRelu(0.25))),
        ("swiglu", Op::Gated(Activation::Silu)),
        ("concat", Op::Concat { axis: 1 }),
        ("upsample", Op::Upsample),
        ("softmax", Op::Softmax),
        ("rms_norm", Op::RmsNorm { eps }),
        ("head_norm", Op::RmsNorm { eps }),
        ("layer_norm", Op::LayerNorm { eps }),
        ("ada_layer_norm", Op::AdaLayerNorm { eps }),
        ("group_norm", Op::GroupNorm { groups: 3, eps }),
        ("embedding", Op::Embedding { ids: vec![3, 0, 3, 1] }),
        ("matmul", Op::Gemm { alpha: 1.0, beta: 0.0 }),
        ("gemm", Op::Gemm { alpha: 0.5, beta: -2.0 }),
        ("linear", Op::Linear),
        ("conv2d", Op::Conv2d { stride: [2, 3], rows: [1, 1], columns: [2, 2] }),
        ("conv2d_uneven", Op::Conv2d { stride: [2, 2], rows: [0, 1], columns: [2, 0] }),
        ("rope_halves", rope(1e4, &[6], &[5, 6, 7], RopePairs::Halves, HeadsFirst)),
        (
            "rope_adjacent",
            rope(2000.0, &[2, 4, 6], &[0, 0, 0, 1, 0, 3, 1, 2, 5], RopePairs::Adjacent, TokensFirst),
        ),
        ("attention_gqa", attention(TokensFirst, None, false, false)),
        ("attention_causal", attention(HeadsFirst, Some(0.25), true, false)),
        ("attention_padding", attention(HeadsFirst, None, false, true)),
        ("attention_mask", attention(HeadsFirst, None, false, false)),
    ]
}

#[test]
fn the_reference_agrees_with_pytorch() {
    let fixture = SafeTensors::deserialize(FIXTURE).unwrap();
    for (name, op) in cases() {
        let operand = |index: usize| {
            let tensor = fixture.tensor(&format!("{name}.{index}")).ok()?;
            Some(Array {
                dtype: DType::F32,
                dims: tensor.shape().into(),
                values: pod_collect_to_vec(tensor.data()),
            })
        };
        let (operands, result) = ([0, 1, 2, 3].map(operand), fixture.tensor(name).unwrap());
        let (reference, expected) =
            (Reference::of(&op, &operands, false), pod_collect_to_vec::<u8, f64>(result.data()));
        assert_eq!(reference.dims, result.shape(), "{name}");
        let found = (0..expected.len() / reference.run_len).flat_map(&reference.run);
        for (index, (found, expected)) in found.zip(expected).enumerate() {
            // Both sides work in f64, on values of about 1.
            assert!(
                (found.value - expected).abs() < 1e-12,
                "{name}, element {index}: {found:?}, not {expected}"
            );
            assert!(found.error < 1e-3, "{name}, element {index}: {found:?} would let a fault through");
        }
    }
}
