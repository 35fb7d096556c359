//! Calls at the sizes of real networks, checked on sampled elements. A software GPU would take minutes over them.

use pewter_graph::DType::{BF16, F16, F32, Q4_K, Q8_0};
use pewter_graph::{Norm, Window};

use crate::harness::call::{Call, Operand, Values};
use crate::harness::draw::{Calls, Form};
use crate::harness::op::{Layout, MATMUL, Op, layer_norm};

pub fn real_dimensions(calls: &mut Calls) {
    let product = |dtype, [m, k, n]: [usize; 3]| Call::dense(MATMUL, dtype, &[&[m, k], &[k, n]], &[m, n]);
    let linear = |rows: usize, values, dtype| {
        let (x, bias) = (Operand::dense(BF16, &[rows, 3072]).with(values), Operand::dense(F32, &[2048]));
        Call::new(
            Op::Linear,
            [x, Operand::dense(dtype, &[2048, 3072]).weight(), bias.weight()],
            &[rows, 2048],
        )
    };
    let conv2d = |dtype, stride: usize, before: usize| {
        let op = Op::Conv2d(Window { stride: [stride; 2], before: [before; 2], after: [1; 2] });
        Call::dense(
            op,
            dtype,
            &[&[1, 128, 256, 256], &[256, 128, 3, 3], &[256]],
            &[1, 256, 256 / stride, 256 / stride],
        )
    };
    let attention = |dtype, causal, q: &[usize], kv: &[usize]| {
        let op = Op::Attention { layout: Layout::TokensFirst, scale: None, causal, padding: false };
        Call::dense(op, dtype, &[q, kv, kv], q)
    };
    let group_norm = |dtype, values| {
        let [x, weight] = [&[1, 128, 512, 512][..], &[128]].map(|dims| Operand::dense(dtype, dims));
        Call::new(
            Op::GroupNorm(32, layer_norm(1e-6)),
            [x.with(values), weight.clone(), weight],
            &[1, 128, 512, 512],
        )
    };
    let form = calls.reach.form;
    if form != Form::Subgroup {
        calls.list.extend([
            product(F16, [4096; 3]),
            product(BF16, [2049, 3071, 1001]),
            product(F32, [1024, 4096, 1024]),
            linear(1100, Values::Outlier, BF16),
            linear(1100, Values::Huge, Q8_0),
            linear(1, Values::Ordinary, Q4_K),
            linear(1, Values::Ordinary, BF16),
            conv2d(BF16, 1, 1),
            conv2d(F32, 2, 0),
        ]);
    }
    if matches!(form, Form::Portable | Form::Matrix) {
        // A diffusion block, a language model's prompt and its next token, and a VAE's single wide head.
        calls.list.extend([
            attention(BF16, false, &[4352, 24, 128], &[4352, 24, 128]),
            attention(F16, true, &[2000, 32, 128], &[2048, 8, 128]),
            attention(F16, true, &[1, 32, 128], &[9001, 8, 128]),
            attention(F32, false, &[4096, 1, 512], &[4096, 1, 512]),
        ]);
    }
    if matches!(form, Form::Portable | Form::Subgroup) {
        calls.list.extend([
            group_norm(BF16, Values::Ordinary),
            group_norm(F32, Values::LargeMean),
            // More vectors than one dimension of a grid has workgroups.
            Call::dense(Op::Norm(Norm::rms(None, 1e-6)), BF16, &[&[4352, 24, 128], &[128]], &[4352, 24, 128]),
            Call::dense(Op::Softmax, F32, &[&[3, 151_936]], &[3, 151_936]),
        ]);
    }
}
