//! The ops that take any strides and any dense type, and where their results go.

use std::collections::HashSet;

use pewter_graph::{
    Activation, Builder, DType, Function, Norm, Result, RopePairs, Rows, Shape, Tensor, Weight, Window,
};

use crate::{assert_fails, input, ones};

const UNPADDED: Window = Window { stride: [1; 2], before: [0; 2], after: [0; 2] };

fn external(b: &mut Builder, slot: usize, dims: &[usize]) -> Tensor {
    b.external(slot, DType::F32, dims, &Shape::fixed(dims).dense_strides(), 0)
}

/// The dimensions of an op's result, for operands of `dims`.
fn dims_of<const N: usize>(
    dims: [&[usize]; N],
    record: impl FnOnce(&mut Builder, [Tensor; N]) -> Result<Tensor>,
) -> Result<Vec<usize>> {
    let b = &mut Builder::new();
    let operands = dims.map(|dims| external(b, 0, dims));
    record(b, operands).map(|result| b.shape(result).fixed_dims().unwrap())
}

fn layer_norm(scale: Option<Tensor>, shift: Option<Tensor>) -> Norm {
    Norm { centred: true, shift, ..Norm::rms(scale, 1e-5) }
}

#[test]
fn maps_broadcast() {
    let add = |dims| dims_of(dims, |b, [x, y]| b.add(x, y));
    assert_eq!(add([&[3, 1], &[2, 1, 4]]).unwrap(), [2, 3, 4]);
    assert_fails(add([&[3, 2], &[3]]), "[3, 2] and [3]");
    assert_fails(add([&[1 << 16, 1], &[1 << 15]]), "work in pieces");
    assert_fails(dims_of([&[1]], |b, x| b.map(Function::Add, &x)), "add cannot take 1 operands");
    let b = &mut Builder::new();
    let (x, column, deep) = (input(b, &[1]), ones(b, &[3, 1]), ones(b, &[2, 1, 1]));
    let row = b.external(0, DType::BF16, &[5], &[1], 0);
    let sum = b.add(row, x).unwrap();
    assert_eq!((b.shape(sum), b.info(sum).dtype), (&Shape::new(Rows::Tokens, &[5]), DType::BF16));
    assert_fails(b.add(x, column), "differ");
    assert_fails(b.add(x, deep), "differ");
}

#[test]
fn norms_check_their_parts() {
    let norm = |dims| dims_of(dims, |b, [x, scale, shift]| b.norm(x, layer_norm(Some(scale), Some(shift))));
    assert_eq!(norm([&[2, 3, 4], &[4], &[2, 1, 4]]).unwrap(), [2, 3, 4]);
    assert_fails(norm([&[3, 4], &[3], &[4]]), "scale is [3]");
    assert_fails(norm([&[3, 4], &[4], &[2, 3, 4]]), "shift is [2, 3, 4]");
    assert_fails(dims_of([&[4]], |b, [x]| b.norm(x, Norm::rms(None, f32::NAN))), "epsilon is NaN");
    let group =
        |dims, groups| dims_of(dims, |b, [x, scale]| b.group_norm(x, groups, layer_norm(Some(scale), None)));
    assert_eq!(group([&[2, 6, 5], &[6]], 3).unwrap(), [2, 6, 5]);
    assert_fails(group([&[2, 6, 5], &[6]], 4), "6 channels into 4");
    assert_fails(group([&[2, 6, 5], &[6]], 0), "6 channels into 0");
    assert_fails(group([&[2, 6, 5], &[1]], 3), "must be [6]");
    assert_fails(group([&[6, 5], &[6]], 3), "not [batch, channels, places]");
    let b = &mut Builder::new();
    let scalars = input(b, &[]);
    assert_fails(b.softmax(scalars), "vectors of a fixed length");
}

#[test]
fn products_check_their_shapes() {
    let matmul = |dims| dims_of(dims, |b, [x, y, addend]| b.matmul(x, y, 1.0, Some((addend, 1.0))));
    assert_eq!(matmul([&[2, 1, 3, 4], &[7, 4, 5], &[5]]).unwrap(), [2, 7, 3, 5]);
    assert_fails(matmul([&[3, 4], &[5, 4], &[1]]), "4 columns do not match 5 rows");
    assert_fails(matmul([&[4], &[4, 5], &[1]]), "at least two dimensions");
    assert_fails(matmul([&[2, 3, 4], &[3, 4, 5], &[1]]), "batch dimensions");
    assert_fails(matmul([&[3, 4], &[4, 5], &[3]]), "the addend is [3]");

    let conv = |dims, window| dims_of(dims, |b, [x, weight, bias]| b.conv2d(x, weight, Some(bias), window));
    let window = Window { stride: [2, 1], before: [0, 2], after: [1, 0] };
    assert_eq!(conv([&[2, 3, 8, 5], &[4, 3, 3, 2], &[4]], window).unwrap(), [2, 4, 4, 6]);
    assert_fails(conv([&[1, 3, 8, 5], &[4, 2, 3, 3], &[4]], window), "3 channels and the weight takes 2");
    assert_fails(conv([&[1, 3, 8, 5], &[4, 3, 3, 3], &[3]], window), "must be [4]");
    let small: [&[usize]; 3] = [&[1, 1, 2, 2], &[1, 1, 3, 1], &[1]];
    assert_fails(conv(small, UNPADDED), "larger than the padded input");
    assert_fails(conv(small, Window { stride: [0, 1], ..window }), "stride of 0");
    assert_fails(conv(small, Window { after: [usize::MAX; 2], ..window }), "too large");
}

#[test]
fn attention_rotation_and_gathering_check_their_shapes() {
    let attend = |dims| dims_of(dims, |b, [q, k, v, mask]| b.attend([q, k, v], Some(mask), 1.0, false));
    let (q, k, v) = (&[2, 4, 3, 8][..], &[2, 2, 5, 8][..], &[2, 2, 5, 6][..]);
    assert_eq!(attend([q, k, v, &[2, 1, 1, 5]]).unwrap(), [2, 4, 3, 6]);
    assert_fails(attend([q, v, v, &[1]]), "q has a head size of 8, but k has a head size of 6");
    assert_fails(attend([q, k, &[2, 2, 4, 6], &[1]]), "k has a length of 5, but v has a length of 4");
    assert_fails(attend([&[1, 4, 3, 8], k, v, &[1]]), "q has a batch of 1");
    assert_fails(attend([&[2, 3, 3, 8], k, v, &[1]]), "3 query heads cannot share 2");
    assert_fails(attend([q, k, v, &[2, 5]]), "the mask is [2, 5]");

    let rotate = |dims| dims_of(dims, |b, [x, cos, sin]| b.rotate(x, cos, sin, RopePairs::Halves));
    assert_eq!(rotate([&[3, 2, 7], &[3, 1, 3], &[3, 1, 3]]).unwrap(), [3, 2, 7]);
    assert_fails(rotate([&[3, 7], &[4], &[4]]), "4 pairs in a head of 7");
    assert_fails(rotate([&[3, 7], &[3], &[3, 3]]), "differ from sines");
    assert_fails(rotate([&[3, 7], &[2, 3], &[2, 3]]), "the table is [2, 3]");

    let b = &mut Builder::new();
    let (table, ids) = (external(b, 0, &[9, 4]), b.external(1, DType::U32, &[3], &[1], 0));
    let rows = b.gather(table, ids).unwrap();
    assert_eq!(*b.shape(rows), Shape::fixed(&[3, 4]));
    let (spaced, reals) = (b.external(1, DType::U32, &[3], &[2], 0), external(b, 1, &[3]));
    assert_fails(b.gather(table, spaced), "dense vector of U32");
    assert_fails(b.gather(table, reals), "dense vector of U32");
}

#[test]
fn a_result_shares_a_slot_only_with_the_very_elements_that_it_may_overwrite() {
    let b = &mut Builder::new();
    let [x, y, z] = [0, 1, 2].map(|slot| external(b, slot, &[2, 2]));
    let (same, own) = (external(b, 0, &[2, 2]), b.input(Shape::fixed(&[2, 2])));
    assert!(!b.can_place(x));
    let shifted = b.external(0, DType::F32, &[2, 2], &[2, 1], 4);
    let turned = b.external(0, DType::F32, &[2, 2], &[1, 2], 0);
    let narrower = b.external(0, DType::F16, &[2, 2], &[2, 1], 0);
    b.add(x, y).unwrap();
    assert_eq!([x, same, y, z].map(|target| b.can_place(target)), [true; 4]);
    assert_eq!([shifted, turned, narrower, own].map(|target| b.can_place(target)), [false; 4]);
    b.add(x, turned).unwrap();
    assert!(!b.can_place(x));
    b.norm(x, Norm::rms(Some(y), 0.0)).unwrap();
    assert_eq!([x, y].map(|target| b.can_place(target)), [true, false]);
    b.matmul(x, y, 1.0, Some((z, 1.0))).unwrap();
    assert_eq!([x, y, z].map(|target| b.can_place(target)), [false, false, true]);
    b.matmul(x, y, 1.0, Some((x, 1.0))).unwrap();
    assert!(!b.can_place(x));
}

#[test]
fn only_the_latest_result_is_placed_or_retyped_and_only_as_its_op_can_write() {
    let mut b = Builder::new();
    let (x, weight) = (external(&mut b, 0, &[2, 2]), ones(&mut b, &[2, 2]));
    let (earlier, result) = (b.copy(x).unwrap(), b.linear(x, weight, None).unwrap());
    let (turned, spaced) =
        (b.external(1, DType::F32, &[2, 2], &[1, 2], 0), b.external(1, DType::F16, &[2, 2], &[5, 1], 0));
    assert_fails(b.place(earlier, spaced), "not the latest result");
    assert_fails(b.retype(earlier, DType::F16), "not the latest result");
    assert_fails(b.retype(result, DType::Q8_0), "cannot be Q8_0");
    assert_fails(b.place(result, turned), "linear cannot write straight");
    let flat = external(&mut b, 1, &[4]);
    assert_fails(b.place(result, flat), "the result is [2, 2], but the output is [4]");
    b.place(result, spaced).unwrap();

    let (image, embedded) = (external(&mut b, 0, &[2, 1, 1, 1]), b.embed(weight).unwrap());
    assert_fails(b.retype(embedded, DType::F16), "must stay as it is");
    b.conv2d(image, image, None, UNPADDED).unwrap();
    let targets = [2, 3].map(|stride| b.external(1, DType::F32, &[2, 2, 1, 1], &[stride, 1, 1, 1], 0));
    assert_eq!(targets.map(|target| b.can_place(target)), [true, false]);
    assert_eq!(b.finish().nodes()[1].output, Some(spaced));
}

#[test]
fn only_what_language_models_record_is_fusable() {
    type Record = fn(&mut Builder, Tensor, Tensor) -> Result<Tensor>;
    let is_fusable = |record: Record| {
        let mut b = Builder::new();
        let (x, vector) = (input(&mut b, &[4]), ones(&mut b, &[4]));
        record(&mut b, x, vector).unwrap();
        let graph = b.finish();
        graph.is_fusable(graph.nodes().last().unwrap())
    };
    let fusable: [Record; 5] = [
        |b, x, _| b.slice(x, 1, 1..3).and_then(|x| b.add(x, x)),
        |b, x, _| b.gated(x, x, Activation::Gelu),
        |b, x, vector| b.rms_norm(x, vector, 1e-5),
        |b, x, vector| {
            let weight = ones(b, &[4, 4]);
            b.linear(x, weight, Some(vector))
        },
        |b, x, _| b.select_outputs(x),
    ];
    let general: [Record; 9] = [
        |b, x, vector| b.add(x, vector),
        |b, x, _| b.map(Function::AddScaled(2.0), &[x, x]),
        |b, x, _| b.add(x, x).and_then(|sum| b.retype(sum, DType::F16).map(|()| sum)),
        |b, x, _| b.reshape(x, &[2, 2]).and_then(|x| b.transpose(x, 1, 2)).and_then(|x| b.add(x, x)),
        |b, x, _| b.norm(x, Norm::rms(None, 1e-5)),
        |b, x, vector| b.norm(x, layer_norm(Some(vector), None)),
        |b, x, vector| b.norm(x, Norm { scale_offset: 1.0, ..Norm::rms(Some(vector), 1e-5) }),
        |b, _, _| {
            let (x, weight) = (external(b, 0, &[1, 4]), ones(b, &[4, 4]));
            b.linear(x, weight, None)
        },
        |b, x, _| b.softmax(x),
    ];
    assert_eq!((fusable.map(is_fusable), general.map(is_fusable)), ([true; 5], [false; 9]));
}

/// A GPU reads each of these with other kernels, so they must not share a plan.
#[test]
fn a_structure_holds_how_a_weight_lies() {
    let structure = |weight: Weight| {
        let mut b = Builder::new();
        let (weight, x) = (b.weight(weight), b.external(0, DType::F32, &[1, 32], &[32, 1], 0));
        b.linear(x, weight, None).unwrap();
        b.finish().structure()
    };
    let at =
        |byte| Weight::new("w", DType::Q8_0, &[2, 32], std::sync::Arc::new(vec![0u8; 128]), byte).unwrap();
    let dense = Weight::from_f32("w", &[2, 32], &[1.0; 64]).unwrap();
    assert_eq!(structure(at(0)), structure(at(32)));
    assert_ne!(structure(at(0)), structure(at(1)));
    assert_ne!(structure(at(0)), structure(pewter_graph::blocks::quantize(&dense, DType::Q8_0).unwrap()));
}

#[test]
fn a_structure_holds_everything_but_values() {
    let structure = |value: f32,
                     x: (usize, DType, [usize; 2], usize),
                     record: fn(&mut Builder, Tensor, Tensor) -> Result<Tensor>| {
        let mut b = Builder::new();
        let weight = b.weight(Weight::from_f32("w", &[2], &[value; 2]).unwrap());
        let x = b.external(x.0, x.1, &[2, 2], &x.2, x.3);
        record(&mut b, x, weight).unwrap();
        b.finish().structure()
    };
    let x = (0, DType::F32, [2, 1], 0);
    assert_eq!(structure(1.0, x, Builder::add), structure(2.0, x, Builder::add));
    let different = [
        structure(1.0, x, Builder::add),
        structure(1.0, (1, DType::F32, [2, 1], 0), Builder::add),
        structure(1.0, (0, DType::F16, [2, 1], 0), Builder::add),
        structure(1.0, (0, DType::F32, [1, 2], 0), Builder::add),
        structure(1.0, (0, DType::F32, [2, 1], 1), Builder::add),
        structure(1.0, x, |b, x, w| b.add(w, x)),
        structure(1.0, x, |b, x, w| b.add(x, w).and_then(|sum| b.place(sum, x).map(|()| x))),
        structure(1.0, x, |b, x, w| b.map(Function::AddScaled(1.0), &[x, w])),
        structure(1.0, x, |b, x, w| b.map(Function::AddScaled(2.0), &[x, w])),
        structure(1.0, x, |b, x, w| b.gated(x, w, Activation::Gelu)),
        structure(1.0, x, |b, x, w| b.gated(x, w, Activation::LeakyRelu(0.1))),
        structure(1.0, x, |b, x, w| b.gated(x, w, Activation::LeakyRelu(0.2))),
        structure(1.0, x, |b, x, w| b.norm(x, layer_norm(Some(w), None))),
        structure(1.0, x, |b, x, w| b.norm(x, layer_norm(None, Some(w)))),
        structure(1.0, x, |b, x, w| b.norm(x, Norm::rms(Some(w), 1e-5))),
        structure(1.0, x, |b, x, w| b.norm(x, Norm::rms(Some(w), 1e-6))),
        structure(1.0, x, |b, x, w| b.matmul(x, x, 1.0, Some((w, 2.0)))),
        structure(1.0, x, |b, x, w| b.matmul(x, x, 2.0, Some((w, 1.0)))),
    ];
    assert_eq!(different.iter().collect::<HashSet<_>>().len(), different.len());
}

#[test]
fn nodes_move_together_unless_memory_that_they_use_is_written_between_them() {
    let order = |norms_whole: bool, adds_whole: bool| {
        let mut b = Builder::new();
        let (x, whole) = (b.input(Shape::fixed(&[2, 4])), b.empty(DType::F32, &[2, 4]).unwrap());
        b.store(x, whole).unwrap();
        let normed = b.norm(if norms_whole { whole } else { x }, Norm::rms(None, 1e-5)).unwrap();
        b.softmax(x).and_then(|shares| b.store(shares, whole)).unwrap();
        b.add(normed, if adds_whole { whole } else { x }).unwrap();
        b.output(whole).unwrap();
        Vec::from_iter(b.finish().nodes()[1..].iter().map(|node| node.op.name())).join(" ")
    };
    assert_eq!(order(true, false), "rms_norm add softmax");
    assert_eq!(order(false, true), "softmax rms_norm add");
    assert_eq!(order(true, true), "rms_norm softmax add");
}
