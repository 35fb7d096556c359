//! The sizes of real networks, checked on sampled elements. A software GPU would take minutes over them.

use pewter_runtime::tensor::DType::{BF16, F16, F32, Q4_K, Q8_0};
use pewter_runtime::tensor::{HeadLayout, bf16};

use crate::case::{Case, Operand, Values};
use crate::op::Op;
use crate::subjects::{Form, Subject, gpu};

fn check(forms: &[Form], cases: &[Case]) {
    for subject in forms.iter().filter_map(|&form| Subject::open(form)) {
        cases.iter().for_each(|case| case.check(&subject));
        subject.conclude();
    }
}

const PRODUCT_FORMS: [Form; 3] = [Form::Matrix, Form::MatrixAsOnMetal, Form::Portable];

#[test]
#[ignore = "needs a real GPU"]
fn gemm() {
    let product = |dtype, [m, k, n]: [usize; 3]| {
        Case::new(
            Op::Gemm { alpha: 1.0, beta: 0.0 },
            [[m, k], [k, n]].map(|dims| Operand::dense(dtype, &dims)),
        )
    };
    let cases =
        [product(F16, [4096; 3]), product(BF16, [2049, 3071, 1001]), product(F32, [1024, 4096, 1024])];
    check(&PRODUCT_FORMS, &cases);
}

#[test]
#[ignore = "needs a real GPU"]
fn linear() {
    let layer = |rows: usize, values, dtype| {
        let (x, bias) = (Operand::dense(BF16, &[rows, 3072]).with(values), Operand::dense(F32, &[2048]));
        Case::new(Op::Linear, [x, Operand::dense(dtype, &[2048, 3072]).weight(), bias.weight()])
    };
    let cases = [
        layer(1100, Values::Outlier, BF16),
        layer(1100, Values::Huge, Q8_0),
        layer(1, Values::Ordinary, Q4_K),
        layer(1, Values::Ordinary, BF16),
    ];
    check(&PRODUCT_FORMS, &cases);
}

#[test]
#[ignore = "needs a real GPU"]
fn conv2d() {
    let layer = |dtype, stride: usize, padding| {
        let operands =
            [&[1, 128, 256, 256][..], &[256, 128, 3, 3], &[256]].map(|dims| Operand::dense(dtype, dims));
        Case::new(Op::Conv2d { stride: [stride; 2], rows: padding, columns: padding }, operands)
    };
    check(&PRODUCT_FORMS, &[layer(BF16, 1, [1, 1]), layer(F32, 2, [0, 1])]);
}

#[test]
#[ignore = "needs a real GPU"]
fn attention() {
    let layer = |dtype, causal, q: [usize; 3], kv: [usize; 3]| {
        let op = Op::Attention { layout: HeadLayout::TokensFirst, scale: None, causal, padding: false };
        Case::new(op, [q, kv, kv].map(|dims| Operand::dense(dtype, &dims)))
    };
    // A diffusion block, a language model's prompt and its next token, and a VAE's single wide head.
    let cases = [
        layer(BF16, false, [4352, 24, 128], [4352, 24, 128]),
        layer(F16, true, [2000, 32, 128], [2048, 8, 128]),
        layer(F16, true, [1, 32, 128], [9001, 8, 128]),
        layer(F32, false, [4096, 1, 512], [4096, 1, 512]),
    ];
    check(&[Form::Matrix, Form::Portable], &cases);
}

#[test]
#[ignore = "needs a real GPU"]
fn norms_and_softmax() {
    let group_norm = |dtype, values| {
        let [x, weight] = [&[1, 128, 512, 512][..], &[128]].map(|dims| Operand::dense(dtype, dims));
        Case::new(Op::GroupNorm { groups: 32, eps: 1e-6 }, [x.with(values), weight.clone(), weight])
    };
    let cases = [
        group_norm(BF16, Values::Ordinary),
        group_norm(F32, Values::LargeMean),
        // More vectors than one dimension of a grid has workgroups.
        Case::new(
            Op::RmsNorm { eps: 1e-6 },
            [&[4352, 24, 128][..], &[128]].map(|dims| Operand::dense(BF16, dims)),
        ),
        Case::new(Op::Softmax, [Operand::dense(F32, &[3, 151_936])]),
    ];
    check(&[Form::Subgroup, Form::Portable], &cases);
}

#[test]
#[ignore = "needs a real GPU"]
fn over_70_million_elements() {
    let Some(gpu) = gpu() else { return };
    // Small whole numbers are exact in BF16, and a period of 251 divides no grid's width.
    let x = Vec::from_iter((0..72_000_000).map(|index| bf16::from_f32((index % 251) as f32)));
    let (x, one) = (gpu.tensor(&x, &[x.len()]).unwrap(), gpu.tensor(&[1f32], &[1]).unwrap());
    for start in [0, 3] {
        let x = x.slice(0, start..).unwrap();
        for (result, factor, addend) in [(gpu.add(&x, &x), 2, 0), (gpu.output_type(F16).add(&x, &one), 1, 1)]
        {
            let found = result.unwrap().to_vec::<f32>().unwrap();
            let is_wrong = |&index: &usize| found[index] != ((start + index) % 251 * factor + addend) as f32;
            assert_eq!((0..found.len()).find(is_wrong), None, "{factor} x + {addend}, from element {start}");
        }
    }
}
