//! A wrong shape, type or device is an error that names both sides, and changes nothing.

use pewter_graph::{Activation, Function, Norm, Window};
use pewter_runtime::tensor::HeadLayout::TokensFirst;
use pewter_runtime::tensor::{AttentionOptions, Conv2dOptions, DType, Device, RopePairs, Tensor};

use super::devices::{counter, counting, cpu, devices, gpu, refused, values};
use crate::harness::op::{Layout, Op, ada_layer_norm, layer_norm};

type Dims = &'static [usize];

/// An op with operands that suit it, and the dimensions of its result.
struct Call(Op, &'static [Dims], Dims);

fn calls() -> Vec<Call> {
    const X: Dims = &[2, 6];
    let (eps, layout) = (1e-5, Layout::TokensFirst);
    let rope = Op::Rope {
        theta: 1e4,
        axes: vec![4],
        positions: counting(3),
        pairs: pewter_graph::RopePairs::Halves,
        layout,
    };
    let attention = |padding| Op::Attention { layout, scale: None, causal: true, padding };
    let conv2d = Op::Conv2d(Window { stride: [1; 2], before: [0; 2], after: [0; 2] });
    vec![
        Call(Op::Map(Function::Copy), &[X], X),
        Call(Op::Map(Function::Add), &[X, &[6]], X),
        Call(Op::Map(Function::Mul), &[X, &[6]], X),
        Call(Op::Map(Function::Scale(2.0)), &[X], X),
        Call(Op::Map(Function::AddScaled(2.0)), &[X, X], X),
        Call(Op::Map(Function::AddProduct), &[X, X, X], X),
        Call(Op::Map(Function::Activate(Activation::Silu)), &[X], X),
        Call(Op::Map(Function::Gate(Activation::Silu)), &[X, X], X),
        Call(Op::Concat { axis: 0 }, &[X, &[3, 6]], &[5, 6]),
        Call(Op::Upsample, &[X], &[4, 12]),
        Call(Op::Softmax, &[X], X),
        Call(Op::Norm(Norm::rms(None, eps)), &[X, &[6]], X),
        Call(Op::Norm(layer_norm(eps)), &[X, &[6], &[6]], X),
        Call(Op::Norm(ada_layer_norm(eps)), &[X, &[6], &[6]], X),
        Call(Op::GroupNorm(2, layer_norm(eps)), &[&[2, 6, 3], &[6], &[6]], &[2, 6, 3]),
        Call(rope, &[&[3, 2, 4]], &[3, 2, 4]),
        Call(Op::Embedding { ids: vec![1, 0, 1] }, &[X], &[3, 6]),
        Call(Op::Gemm { alpha: 1.0, beta: 1.0 }, &[X, &[6, 3], &[2, 3]], &[2, 3]),
        Call(Op::Linear, &[X, &[3, 6], &[3]], &[2, 3]),
        Call(conv2d, &[&[1, 2, 4, 4], &[3, 2, 3, 3], &[3]], &[1, 3, 2, 2]),
        Call(attention(true), &[&[3, 4, 6], &[5, 2, 6], &[5, 2, 6], &[5]], &[3, 4, 6]),
        Call(attention(false), &[&[3, 4, 6], &[5, 2, 6], &[5, 2, 6], &[3, 5]], &[3, 4, 6]),
    ]
}

impl Call {
    fn operands(&self, device: &Device) -> Vec<Option<Tensor>> {
        self.1.iter().map(|dims| Some(counter(device, dims))).collect()
    }

    /// Expects an error with all of `parts` when one operand is replaced, and an output that is as it was.
    #[track_caller]
    fn refuses(&self, device: &Device, index: usize, operand: &Tensor, parts: &[&str]) {
        println!("{:?} on {device:?}, with {operand:?} as operand {index}", self.0);
        let (mut operands, out) = (self.operands(device), counter(device, self.2));
        operands[index] = Some(operand.clone());
        refused(self.0.apply(device, &device.output(&out), &operands), parts);
        assert_eq!(values(&out), counting(out.len()));
    }
}

#[test]
fn these_calls_are_right_as_they_stand() {
    let cpu = cpu();
    for call in calls() {
        assert_eq!(call.0.apply(&cpu, &cpu, &call.operands(&cpu)).unwrap().dims(), call.2, "{:?}", call.0);
    }
}

#[test]
fn an_operand_of_the_wrong_shape_is_named_with_what_it_does_not_fit() {
    for device in devices() {
        for call in calls() {
            // The first operand is what the others must fit.
            for index in 1..call.1.len() {
                let mut dims = call.1[index].to_vec();
                let (axis, other) = match (&call.0, index) {
                    (Op::Gemm { .. }, 1) => (0, "[2, 6]"),
                    (Op::Gemm { .. }, _) => (1, "[2, 3]"),
                    (Op::Conv2d(_), 1) => (1, "[1, 2, 4, 4]"),
                    (Op::Conv2d(_) | Op::Linear, 2) => (0, "[3]"),
                    (Op::GroupNorm(..), _) => (0, "[6]"),
                    (Op::Attention { padding: false, .. }, 3) => (1, "[1, 4, 3, 5]"),
                    (Op::Attention { .. }, 2 | 3) => (0, "[5, 2, 6]"),
                    (Op::Attention { .. }, _) => (2, "[3, 4, 6]"),
                    _ => (dims.len() - 1, "[2, 6]"),
                };
                dims[axis] = 7;
                call.refuses(&device, index, &counter(&device, &dims), &[&format!("{dims:?}"), other]);
            }
        }
    }
}

#[test]
fn a_block_type_is_only_for_the_matrix_of_linear_and_embedding() {
    for device in devices() {
        let blocks = device.weight_from_bytes(&[0; 68], DType::Q8_0, &[2, 32]).unwrap();
        let (x, out) = (counter(&device, &[2, 32]), counter(&device, &[2, 32]));
        let (ops, parts) = (device.output(&out), ["Q8_0 [2, 32]", "F32, F16 or BF16"]);
        for call in calls().into_iter().filter(|call| call.1[0] == [2, 6] && call.2 == [2, 6]) {
            for index in 0..call.1.len() {
                let mut operands = vec![Some(x.clone()); call.1.len()];
                operands[index] = Some(Tensor::clone(&blocks));
                refused(call.0.apply(&device, &ops, &operands), &parts);
            }
        }
        refused(ops.matmul(&counter(&device, &[2, 2]), &blocks), &parts);
        refused(ops.linear(&blocks, &counter(&device, &[32, 32]), None), &parts);
        refused(ops.concat(&[&x, &blocks], 0), &parts);
        refused(ops.upsample_2x(&blocks), &parts);
        refused(ops.group_norm(&blocks, 2, None, None, 1e-5), &parts);
        refused(ops.conv2d(&x, &blocks, None, &Conv2dOptions::new()), &parts);
        assert_eq!(values(&out), counting(64));

        refused(blocks.transpose(0, 1), &["Q8_0 [2, 32]", "no views"]);
        refused(device.zeros(DType::Q4_K, &[256]), &["Q4_K", "F32, F16 or BF16"]);
        refused(x.convert(DType::Q8_0), &["Q8_0", "F32, F16 or BF16"]);
        for call in calls() {
            let result = call.0.apply(&device, &device.output_type(DType::Q8_0), &call.operands(&device));
            refused(result, &["Q8_0", "F32, F16 or BF16"]);
        }
    }
}

#[test]
fn an_operand_or_an_output_on_another_device_is_named_with_both_devices() {
    let Some(gpu) = gpu() else { return };
    let pairs = [(gpu.clone(), cpu(), "gpu:0"), (cpu(), gpu, "gpu:0"), (cpu(), cpu(), "opened separately")];
    for (here, there, name) in pairs {
        for call in calls() {
            for (index, dims) in call.1.iter().enumerate() {
                call.refuses(&here, index, &counter(&there, dims), &["cpu", name]);
                let weight = there.weight(&counting(dims.iter().product()), dims).unwrap();
                call.refuses(&here, index, &weight, &["cpu", name]);
            }
            let out = counter(&there, call.2);
            refused(call.0.apply(&here, &here.output(&out), &call.operands(&here)), &["output", "cpu", name]);
            assert_eq!(values(&out), counting(out.len()));
        }
        let [own, other] = [&here, &there].map(|device| device.rope_table(1e4, &[2], &[0.0]).unwrap());
        refused(
            here.rope(&counter(&here, &[1, 1, 2]), &other, RopePairs::Halves, TokensFirst),
            &["cpu", name],
        );
        refused(own.join(&other), &["cpu", name]);
    }
}

#[test]
fn an_output_must_have_the_results_shape_and_be_writable() {
    for device in devices() {
        for call in calls() {
            let (len, shape) = (call.2.iter().product(), format!("{:?}", call.2));
            let into = |out: &Tensor| call.0.apply(&device, &device.output(out), &call.operands(&device));
            let flat = counter(&device, &[len]);
            refused(into(&flat), &[&shape, &format!("[{len}]")]);
            refused(into(&flat.strided(0, call.2, &vec![0; call.2.len()]).unwrap()), &[&shape, "repeat"]);
            assert_eq!(values(&flat), counting(len));
            refused(into(&device.weight(&counting(len), call.2).unwrap()), &[&shape, "constant"]);
        }
    }
}

#[test]
fn settings_that_do_not_fit_are_refused() {
    for device in devices() {
        let of = |dims: &[usize]| counter(&device, dims);
        let (x, image, window) = (of(&[2, 6]), of(&[1, 2, 4, 4]), Conv2dOptions::new());
        refused(device.matmul(&of(&[6]), &x), &["[6]", "[2, 6]"]);
        refused(device.matmul(&of(&[2, 1, 2]), &of(&[3, 2, 1])), &["[2, 1, 2]", "[3, 2, 1]"]);
        refused(device.gemm(1.0, &x, &of(&[6, 2]), 0.5, None), &["0.5", "no c"]);
        refused(device.embedding(&x, &[0, 2]), &["id 2", "[2, 6]"]);
        refused(device.embedding(&x, &[]), &["empty"]);
        refused(device.embedding(&image, &[0]), &["[1, 2, 4, 4]", "[rows, width]"]);
        refused(device.conv2d(&x, &image, None, &window), &["[2, 6]", "[batch, channels, height, width]"]);
        refused(device.conv2d(&image, &of(&[1, 2, 5, 1]), None, &window), &["[1, 2, 4, 4]", "[1, 2, 5, 1]"]);
        refused(device.conv2d(&image, &image, None, &window.stride(0, 1)), &["stride"]);
        refused(device.conv2d(&image, &image, None, &window.padding(usize::MAX, 0)), &["too large"]);
        refused(device.conv2d(&image, &image, None, &window.padding(1 << 20, 1 << 20)), &["elements"]);
        refused(device.concat(&[], 0), &["nothing"]);
        refused(device.concat(&[&x, &x], 2), &["[2, 6]", "axis 2"]);
        refused(device.concat(&[&x, &image], 0), &["[2, 6]", "[1, 2, 4, 4]"]);
        refused(device.upsample_2x(&of(&[6])), &["[6]", "height, width"]);
        for groups in [0, 4] {
            refused(
                device.group_norm(&x, groups, None, None, 1e-5),
                &["6 channels", &format!("{groups} equal")],
            );
        }
        refused(device.group_norm(&of(&[6]), 2, None, None, 1e-5), &["[6]", "channels"]);
        refused(device.rms_norm(&x, None, -1.0), &["-1"]);
        refused(device.layer_norm(&x, None, None, f32::NAN), &["NaN"]);

        let (options, heads) = (AttentionOptions::new(), of(&[5, 2, 6]));
        refused(device.attention(&x, &heads, &heads, &options), &["[2, 6]", "tokens, heads, size"]);
        refused(device.attention(&of(&[5, 3, 6]), &heads, &heads, &options), &["[5, 3, 6]", "[5, 2, 6]"]);
        refused(
            device.attention(&of(&[2, 5, 2, 6]), &heads, &heads, &options),
            &["[2, 5, 2, 6]", "[5, 2, 6]"],
        );
        let turn = |size, tokens| {
            let table = device.rope_table(1e4, &[size], &counting(tokens))?;
            device.rope(&heads, &table, RopePairs::Adjacent, TokensFirst)
        };
        refused(turn(6, 4), &["5 tokens", "has 4"]);
        refused(turn(8, 5), &["4 pairs", "head of 6"]);
        refused(turn(3, 5), &["[3]", "even"]);
        refused(device.rope_table(0.0, &[2], &[0.0]), &["theta"]);
        refused(device.rope_table(1e4, &[2, 2], &[0.0; 3]), &["3 positions", "2 axes"]);
        refused(device.rope_table_from(&[1.0; 4], &[0.0; 2], 2), &["4 cosines", "2 sines"]);
    }
}

#[test]
fn sizes_that_do_not_fit_are_refused() {
    for device in devices() {
        refused(device.tensor(&[0f32; 5], &[2, 3]), &["5 values", "[2, 3]"]);
        refused(device.weight(&[0f32; 5], &[2, 3]), &["5 values", "[2, 3]"]);
        let x = counter(&device, &[2, 3]);
        refused(x.write(&[0f32; 7]), &["7 values", "[2, 3]"]);
        refused(x.read(&mut [0f32; 7]), &["7 values", "[2, 3]"]);
        assert_eq!(values(&x), counting(6));
        for dims in [&[][..], &[3, 0], &[1; 9], &[1 << 31], &[usize::MAX, 2]] {
            refused(device.empty(DType::F32, dims), &[&format!("{dims:?}")]);
        }
        let [column, row] = [[1 << 16, 1], [1, 1 << 16]].map(|dims| x.strided(0, &dims, &[0, 0]).unwrap());
        refused(device.add(&column, &row), &["[65536, 65536]"]);
    }
}
