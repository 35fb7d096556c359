//! Holds the reference to PyTorch, whose answers `tools/reference/tensor_reference.py` wrote. `crates/cpu/src/tests`
//! holds it to values that are worked out on paper.

use bytemuck::pod_collect_to_vec;
use pewter_graph::{Activation, DType, Function, Norm, RopePairs, Window};
use safetensors::SafeTensors;

use crate::harness::bounds;
use crate::harness::op::Layout::{HeadsFirst, TokensFirst};
use crate::harness::op::{Array, MATMUL, Op, ada_layer_norm, layer_norm};

const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/tensor.safetensors");

fn cases() -> Vec<(&'static str, Op)> {
    let eps = 1.0 / 128.0;
    let rope = |theta, axes: &[usize], positions: &[u8], pairs, layout| {
        let positions = positions.iter().map(|&position| position.into()).collect();
        Op::Rope { theta, axes: axes.into(), positions, pairs, layout }
    };
    let attention = |layout, scale, causal, padding| Op::Attention { layout, scale, causal, padding };
    vec![
        ("copy", Op::Map(Function::Copy)),
        ("add", Op::Map(Function::Add)),
        ("mul", Op::Map(Function::Mul)),
        ("scale", Op::Map(Function::Scale(-1.5))),
        ("add_scaled", Op::Map(Function::AddScaled(0.25))),
        ("add_gated", Op::Map(Function::AddProduct)),
        ("silu", Op::Map(Function::Activate(Activation::Silu))),
        ("gelu", Op::Map(Function::Activate(Activation::Gelu))),
        ("gelu_tanh", Op::Map(Function::Activate(Activation::GeluTanh))),
        ("sigmoid", Op::Map(Function::Activate(Activation::Sigmoid))),
        ("tanh", Op::Map(Function::Activate(Activation::Tanh))),
        ("leaky_relu", Op::Map(Function::Activate(Activation::LeakyRelu(0.25)))),
        ("swiglu", Op::Map(Function::Gate(Activation::Silu))),
        ("concat", Op::Concat { axis: 1 }),
        ("upsample", Op::Upsample),
        ("softmax", Op::Softmax),
        ("rms_norm", Op::Norm(Norm::rms(None, eps))),
        ("head_norm", Op::Norm(Norm::rms(None, eps))),
        ("layer_norm", Op::Norm(layer_norm(eps))),
        ("ada_layer_norm", Op::Norm(ada_layer_norm(eps))),
        ("group_norm", Op::GroupNorm(3, layer_norm(eps))),
        ("embedding", Op::Embedding { ids: vec![3, 0, 3, 1] }),
        ("matmul", MATMUL),
        ("gemm", Op::Gemm { alpha: 0.5, beta: -2.0 }),
        ("linear", Op::Linear),
        ("conv2d", Op::Conv2d(Window { stride: [2, 3], before: [1, 2], after: [1, 2] })),
        ("conv2d_uneven", Op::Conv2d(Window { stride: [2, 2], before: [0, 2], after: [1, 0] })),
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
            let values = pod_collect_to_vec::<u8, f32>(tensor.data()).into_iter().map(f64::from).collect();
            Some(Some(Array { dtype: DType::F32, dims: tensor.shape().into(), values }))
        };
        let (operands, result) = (Vec::from_iter((0..).map_while(operand)), fixture.tensor(name).unwrap());
        let found = bounds::expected(&op, &operands, result.shape(), false, usize::MAX);
        let expected = pod_collect_to_vec::<u8, f64>(result.data());
        assert_eq!(found.len(), expected.len(), "{name}");
        for found in found {
            // Both sides work in f64, on values of about 1.
            assert!(
                (found.value - expected[found.at]).abs() < 1e-12,
                "{name}: {found:?}, not {}",
                expected[found.at]
            );
            assert!(found.error < 1e-3, "{name}: {found:?} would let a fault through");
        }
    }
}
