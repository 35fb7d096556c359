//! The ops that do not depend on a step, on values that can be worked out on paper or that are extreme.

use half::{bf16, f16};
use pewter_graph::{
    Activation, Adapter, DType, Function, LinearOptions, Norm, RopePairs, Route, Scales, Scoring, Window,
};

use super::arrays::ACTIVATIONS;
use super::direct::{Case, decode, encode};
use super::*;

/// Runs an op on F32 tensors of these dimensions and values.
fn results<const N: usize>(
    inputs: [(&[usize], &[f32]); N],
    record: impl FnOnce(&mut Builder, [Tensor; N]) -> Result<Tensor>,
) -> Vec<(Cpu, Vec<f32>)> {
    let mut case = Case::new(0);
    let inputs = inputs.map(|(dims, values)| case.holding(DType::F32, dims, values));
    let result = record(&mut case.b, inputs).unwrap();
    case.results(result, DType::F32)
        .into_iter()
        .map(|(cpu, bytes)| (cpu, decode(DType::F32, &bytes)))
        .collect()
}

#[track_caller]
fn check<const N: usize>(
    inputs: [(&[usize], &[f32]); N],
    record: impl FnOnce(&mut Builder, [Tensor; N]) -> Result<Tensor>,
    expected: &[f32],
) {
    for (cpu, found) in results(inputs, record) {
        assert_close(&cpu, &found, expected);
    }
}

#[test]
fn stores_round_to_even_and_overflow_to_infinity() {
    let halves = [2049., 2051., 2049.001, 65519.9, 65520., -1e9, 3e-8, -0., f32::NAN];
    let as_halves =
        [2048., 2052., 2050., 65504., f32::INFINITY, f32::NEG_INFINITY, 0.5f32.powi(24), -0., f32::NAN];
    let brains = [257., 259., 257.001, f32::MAX, f32::from_bits(0x7f80_0001), f32::from_bits(u32::MAX)];
    let as_brains = [256., 260., 258., f32::INFINITY, f32::NAN, f32::NAN];
    for (dtype, values, expected) in
        [(DType::F16, &halves[..], &as_halves[..]), (DType::BF16, &brains, &as_brains)]
    {
        let mut case = Case::new(0);
        let x = case.holding(DType::F32, &[values.len()], values);
        let result = case.b.copy(x).unwrap();
        for (cpu, bytes) in case.results(result, dtype) {
            assert_eq!(format!("{:?}", decode(dtype, &bytes)), format!("{expected:?}"), "{}", cpu.name());
        }
    }
}

#[test]
fn a_copy_within_a_type_keeps_every_bit() {
    // Signalling NaNs, which arithmetic would change.
    let nans = [(f16::INFINITY.to_bits() + 1).to_le_bytes(), (bf16::INFINITY.to_bits() + 1).to_le_bytes()];
    let bytes = [nans.concat(), encode(DType::F32, &[f32::from_bits(0x7f80_0001)])].concat();
    for dtype in DType::DENSE {
        let mut case = Case::new(0);
        let weight =
            Weight::new("w", dtype, &[8 / dtype.block_bytes()], std::sync::Arc::new(bytes.clone()), 0);
        let x = case.b.weight(weight.unwrap());
        let result = case.b.copy(x).unwrap();
        case.results(result, dtype).into_iter().for_each(|(_, found)| assert_eq!(found, bytes));
    }
}

#[test]
fn activations_at_one_and_minus_two() {
    let expected = [
        [0.731_058_6, -0.238_405_84],
        [0.841_344_7, -0.045_500_264],
        [0.841_192, -0.045_402_306],
        [0.731_058_6, 0.119_202_92],
        [0.761_594_2, -0.964_027_6],
        [1.0, -0.4],
    ];
    for (activation, expected) in ACTIVATIONS.into_iter().zip(expected) {
        check([(&[2], &[1., -2.])], |b, x| b.map(Function::Activate(activation), &x), &expected);
    }
}

#[test]
fn activations_are_accurate_near_zero_and_far_from_it() {
    let far = [1e-30, 1e-6, 1e-3, 100., 1e6, 1e30].into_iter().flat_map(|x| [x, -x]);
    let x: Vec<f32> = (-500..500).map(|at| at as f32 / 100.).chain(far).chain([f32::NAN]).collect();
    for activation in ACTIVATIONS {
        let mut paths =
            results([(&[x.len()], &x)], |b, x| b.map(Function::Activate(activation), &x)).into_iter();
        let (_, expected) = paths.next().unwrap();
        for (_, found) in paths {
            for ((x, found), expected) in x.iter().zip(found).zip(&expected) {
                let is_close = (found - expected).abs() <= 4e-6 * expected.abs() + 1e-37;
                assert!(
                    is_close || x.is_nan() && found.is_nan(),
                    "{activation:?} of {x} is {found}, not {expected}"
                );
            }
        }
    }
    check(
        [(&[2], &[f32::INFINITY, f32::NEG_INFINITY])],
        |b, x| b.map(Function::Activate(Activation::Tanh), &x),
        &[1., -1.],
    );
}

#[test]
fn norms_keep_a_small_spread_about_a_large_mean_and_do_not_overflow() {
    // The first mean lies between two floats.
    for pair in [[16_777_215., 16_777_214.], [3e30, -1e30]] {
        let (x, expected) = (pair.repeat(10_000), [1., -1.].repeat(10_000));
        let norm = Norm { centred: true, ..Norm::rms(None, 0.0) };
        check([(&[20_000], &x)], |b, [x]| b.norm(x, norm), &expected);
        check([(&[1, 4, 5000], &x)], |b, [x]| b.group_norm(x, 1, norm), &expected);
    }
}

#[test]
fn a_group_norm_scales_and_shifts_each_channel() {
    let inputs =
        [(&[1, 4, 1][..], &[1., 3., 10., 0.][..]), (&[4], &[1., 2., 3., 4.]), (&[4], &[0., 0., 0., 9.])];
    let record = |b: &mut Builder, [x, scale, shift]: [Tensor; 3]| {
        b.group_norm(
            x,
            2,
            Norm { centred: true, eps: 0.0, scale: Some(scale), scale_offset: 1.0, shift: Some(shift) },
        )
    };
    check(inputs, record, &[-2., 3., 4., 4.]);
}

#[test]
fn softmax_gives_nothing_to_what_is_hidden() {
    let x = [
        [1e4, -1e38, 1e4],
        [-1e38, f32::NEG_INFINITY, f32::MIN],
        [-9e37, -1e38, -9e37],
        [0., 3f32.ln(), -1e38],
    ];
    let expected = [[0.5, 0., 0.5], [0.; 3], [0.5, 0., 0.5], [0.25, 0.75, 0.]];
    check([(&[4, 3], x.as_flattened())], |b, [x]| b.softmax(x), expected.as_flattened());
}

#[test]
fn a_convolution_pads_each_side_and_does_not_flip_its_weight() {
    let window = Window { stride: [1, 2], before: [1, 0], after: [0, 1] };
    let inputs = [
        (&[1, 1, 2, 3][..], &[1., 2., 3., 4., 5., 6.][..]),
        (&[1, 1, 2, 2], &[1000., 100., 10., 1.]),
        (&[1], &[0.5]),
    ];
    check(
        inputs,
        |b, [x, weight, bias]| b.conv2d(x, weight, Some(bias), window),
        &[12.5, 30.5, 1245.5, 3060.5],
    );
}

#[test]
fn attention_aligns_the_last_query_with_the_last_key_and_ignores_padding() {
    // The weights are 1 and 2, and the key between them is padding.
    let (k, v) = ([0., f32::NAN, 1.], [3., f32::NAN, 6.]);
    let inputs =
        [(&[1, 1, 4, 1][..], &[1.; 4][..]), (&[1, 1, 3, 1], &k), (&[1, 1, 3, 1], &v), (&[3], &[1., 0., 1.])];
    for (causal, expected) in [(false, [5.; 4]), (true, [0., 3., 3., 5.])] {
        check(inputs, |b, [q, k, v, mask]| b.attend([q, k, v], Some(mask), 2f32.ln(), causal), &expected);
    }
}

#[test]
fn a_rotation_turns_pairs_and_leaves_the_rest() {
    let inputs = [(&[5][..], &[1., 2., 3., 4., 5.][..]), (&[2], &[0., 2.]), (&[2], &[1., 0.])];
    for (pairs, expected) in
        [(RopePairs::Halves, [-3., 4., 1., 8., 5.]), (RopePairs::Adjacent, [-2., 1., 6., 8., 5.])]
    {
        check(inputs, |b, [x, cos, sin]| b.rotate(x, cos, sin, pairs), &expected);
    }
}

#[test]
fn a_product_takes_scales_and_an_adapter() {
    let record = |b: &mut Builder| {
        let (x, matrix) = (input(b, &[2]), weight(b, &[3, 2], &[1., 2., 3., 4., 5., 6.]));
        let scales = Some(Scales { plane: weight(b, &[2, 1], &[2., -1.]), block: [2, 2] });
        let adapter = Some(Adapter {
            down: weight(b, &[1, 2], &[4., 1.]),
            up: weight(b, &[3, 1], &[1., 0., 2.]),
            scale: 0.5,
        });
        let bias = Some(weight(b, &[3], &[100., 200., 300.]));
        b.linear_with(x, matrix, bias, LinearOptions { scales, adapter })
    };
    for cpu in all_paths() {
        // The products 21, 43 and 65 become 42, 86 and -65, and the adapter adds half of 14, 0 and 28.
        assert_close(&cpu, &run(&cpu, &graph(record), &step(0, 1), &[&[1., 10.]]), &[149., 286., 249.]);
    }
}

#[test]
fn routes_are_the_best_experts_with_their_weights() {
    let routes = |scoring, bias: Option<[f32; 4]>, renormalize| {
        graph(|b| {
            let (logits, scales) = (input(b, &[4]), weight(b, &[4], &[1., 2., 1., 10.]));
            let bias = bias.map(|bias| weight(b, &[4], &bias));
            b.route(Route { logits, choices: 2, scoring, bias, renormalize, scales, groups: None })
        })
    };
    // Their softmax is 0.1, 0.3, 0.3 and 0.3, and their sigmoids are 0.5 and 0.75.
    let logits = [1f32, 3., 3., 3.].map(f32::ln);
    for (graph, expected) in [
        (routes(Scoring::Softmax, None, false), [1., 0.6, 2., 0.3]),
        (routes(Scoring::Softmax, None, true), [1., 1., 2., 0.5]),
        (routes(Scoring::Sigmoid, Some([0.5, 0., 0., 0.1]), false), [0., 0.5, 3., 7.5]),
        (routes(Scoring::Sigmoid, Some([0.5, 0., 0., 0.1]), true), [0., 0.4, 3., 6.]),
    ] {
        for cpu in all_paths() {
            assert_close(&cpu, &run(&cpu, &graph, &step(0, 1), &[&logits]), &expected);
        }
    }
}
