use std::sync::Arc;

use pewter_graph::{Activation, Builder, DType, Op, Origin, Rope, RopePairs, Rows, Shape, Weight};

use crate::{assert_fails, input, ones};

#[test]
fn weights_must_fit_their_storage_and_blocks() {
    let new = |dtype, dims: &[usize], offset| Weight::new("w", dtype, dims, Arc::new(vec![0; 68]), offset);
    assert_eq!(new(DType::Q8_0, &[2, 32], 0).unwrap().row_bytes(), 34);
    assert_fails(new(DType::Q8_0, &[2, 32], 1), "does not fit");
    assert_fails(new(DType::F32, &[usize::MAX, 2], 0), "does not fit");
    assert_fails(new(DType::F32, &[1], usize::MAX), "does not fit");
    assert_fails(new(DType::Q8_0, &[2, 16], 0), "needs a multiple of 32");
    assert_fails(new(DType::F32, &[0, 4], 0), "empty shape");
    assert_fails(new(DType::Q8_0, &[2, 32], 0).unwrap().read_rows(1, &mut [0; 68]), "passes the end");
}

#[test]
fn operands_must_agree() {
    let b = &mut Builder::new();
    let (x, wider) = (input(b, &[8]), input(b, &[9]));
    let (matrix, vector) = (ones(b, &[4, 8]), ones(b, &[8]));
    assert_fails(b.linear(wider, matrix, None), "cannot multiply [tokens, 9]");
    assert_fails(b.linear(x, vector, None), "expected a matrix");
    assert_fails(b.linear(x, x, None), "expected a weight");
    assert_fails(b.linear(x, matrix, Some(vector)), "expected a vector of 4");
    assert_fails(b.embed(vector), "expected a matrix");
    assert_fails(b.rms_norm(wider, vector, 1e-5), "expected a vector of 9");
    assert_fails(b.add(x, wider), "differ");
    assert_fails(b.gated(x, wider, Activation::Silu), "differ");
    assert_fails(b.sample(x), "sampling needs [outputs, vocabulary]");
    let outputs = b.select_outputs(x).unwrap();
    assert_fails(b.select_outputs(outputs), "a row for each token");
    assert_fails(b.add(x, outputs), "differ");
    let sampled = b.sample(outputs).unwrap();
    assert_fails(b.copy(sampled), "expected F32, F16 or BF16 elements, found U32");
}

#[test]
fn attention_must_agree_with_its_cache() {
    let b = &mut Builder::new();
    assert_fails(b.kv_state(0, 8), "at least one KV head");
    assert_fails(b.kv_state(2, 12), "multiple of 8");
    let state = b.kv_state(2, 8).unwrap();
    let (flat, three, four, long) =
        (input(b, &[16]), input(b, &[3, 8]), input(b, &[4, 8]), input(b, &[2, 16]));
    assert_fails(b.cache_write(four, four, state), "cannot store");
    assert_fails(b.attention(flat, state, 1.0, None), "expected [tokens, heads, head size]");
    assert_fails(b.attention(three, state, 1.0, None), "cannot share");
    assert_fails(b.attention(long, state, 1.0, None), "cannot share");
    assert_fails(b.attention(four, state, 1.0, Some(0)), "at least one token");
    let rope = |pairs: usize| Rope::new(vec![1.0; pairs].into(), RopePairs::Halves, 1.0);
    assert_fails(b.rope(four, &rope(5)), "cannot rotate 10");
    assert_fails(b.rope(four, &rope(0)), "cannot rotate 0");
    let fixed = b.input(Shape::new(Rows::Fixed(1), &[4, 8]));
    assert_fails(b.rope(fixed, &rope(4)), "expected [tokens, heads, head size]");
}

#[test]
fn views_stay_in_bounds() {
    let b = &mut Builder::new();
    let x = input(b, &[4, 6]);
    assert_fails(b.reshape(x, &[5, 5]), "cannot reshape");
    for (axis, start, end) in [(1, 3, 5), (2, 0, 0), (2, usize::MAX, 2)] {
        assert_fails(b.slice(x, axis, start..end), "cannot take");
    }
    assert_fails(b.slice(x, 0, 0..1), "change from step to step");
    assert_fails(b.slice(x, 3, 0..1), "no axis 3");
    assert_fails(b.transpose(x, 0, 1), "change from step to step");
    assert_fails(b.transpose(x, 1, 3), "no axis 3");
}

#[test]
fn views_share_a_root_and_are_copied_only_when_rows_are_not_dense() {
    let mut b = Builder::new();
    let x = input(&mut b, &[24]);
    let narrowed = b.slice(x, 1, 6..18).unwrap();
    let heads = b.reshape(narrowed, &[3, 4]).unwrap();
    let swapped = b.transpose(heads, 1, 2).unwrap();
    b.add(heads, heads).unwrap();
    b.reshape(swapped, &[12]).unwrap();
    let graph = b.finish();
    let info = graph.info(swapped);
    assert_eq!((&info.shape.inner[..], &info.strides[..], info.offset), (&[4, 3][..], &[24, 1, 4][..], 6));
    assert!(matches!(info.origin, Origin::View(root) if root == x));
    assert_eq!(graph.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>(), ["add", "copy"]);
}

#[test]
fn vectors_are_widened_to_f32() {
    let mut b = Builder::new();
    let x = input(&mut b, &[2]);
    let halves = Weight::new("norm", DType::F16, &[2], Arc::new(vec![0x00, 0x3c, 0x00, 0xc1]), 0).unwrap();
    let halves = b.weight(halves);
    b.rms_norm(x, halves, 0.0).unwrap();
    let graph = b.finish();
    let Op::Norm { norm, .. } = graph.nodes()[0].op else { panic!("expected a norm") };
    let weight = graph.weight(norm.scale.unwrap()).unwrap();
    assert_eq!((weight.dtype(), weight.to_f32().unwrap()), (DType::F32, vec![1.0, -2.5]));
}
