//! Graphs of the ops that do not depend on a step, with the settings that only a graph has.

use pewter_graph::DType::{self, BF16, F16, F32};
use pewter_graph::{
    Activation, Attention, Builder, Function, Keys, Norm, Result, RopePairs, Shape, Tensor, Window,
};

use super::decoder::Settings;
use crate::harness::random::{Random, matrix};
use crate::harness::{Case, steps};

fn case(name: String, record: impl FnOnce(&mut Builder, &mut Random) -> Result<Vec<Tensor>>) -> Case {
    Case::new(name, steps(&[&[1]]), record)
}

/// The copy that rounds it is what tests the stores of 16-bit types.
fn array(g: &mut Builder, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    let input = g.input(Shape::fixed(dims));
    if dtype == F32 {
        return Ok(input);
    }
    let copy = g.copy(input)?;
    g.retype(copy, dtype).map(|()| copy)
}

/// Keeps the latest result from being rounded to its operands' type, which would hide a small error.
fn unrounded(g: &mut Builder, result: Tensor) -> Result<Tensor> {
    g.retype(result, F32).map(|()| result)
}

fn elementwise(dtype: DType, width: usize, functions: &[Function]) -> Case {
    case(format!("maps of {width} {dtype}"), |g, _| {
        let operands =
            [array(g, dtype, &[3, 5, width])?, array(g, dtype, &[width])?, array(g, F32, &[3, 1, width])?];
        let map = |&function: &Function| {
            g.map(function, &operands[..function.operand_count()]).and_then(|result| unrounded(g, result))
        };
        functions.iter().map(map).collect()
    })
    .input_scale(12.0)
}

fn reductions(dtype: DType, width: usize) -> Case {
    case(format!("norms, softmax and rotations of {width} {dtype}"), |g, _| {
        let (x, vector) = (array(g, dtype, &[2, 6, width])?, array(g, dtype, &[width])?);
        let (channels, turns) = (array(g, dtype, &[6])?, [(); 2].map(|()| g.input(Shape::fixed(&[6, 16]))));
        let affine = |both: Tensor| Norm { centred: true, shift: Some(both), ..Norm::rms(Some(both), 1e-5) };
        let pairs = if dtype == F32 { RopePairs::Halves } else { RopePairs::Adjacent };
        Ok(vec![
            g.norm(x, affine(vector)).and_then(|result| unrounded(g, result))?,
            g.group_norm(x, 3, affine(channels)).and_then(|result| unrounded(g, result))?,
            g.softmax(x).and_then(|result| unrounded(g, result))?,
            g.rotate(x, turns[0], turns[1], pairs).and_then(|result| unrounded(g, result))?,
        ])
    })
    .input_scale(5.0)
}

fn assembled() -> Case {
    case("tensors written in parts, and views of weights".into(), |g, random| {
        let (x, weight) = (array(g, F32, &[9, 64])?, g.weight(matrix(random, F32, 40, 64)));
        let whole = g.empty(F32, &[9, 104])?;
        let (left, right) = (g.slice(whole, 1, 0..40)?, g.slice(whole, 1, 40..104)?);
        g.linear(x, weight, None).and_then(|product| g.store(product, left))?;
        let rows = g.slice(weight, 0, 5..14)?;
        g.add(x, rows).and_then(|sum| g.store(sum, right))?;
        Ok(vec![whole, g.concat(&[right, rows], 0)?])
    })
}

/// With `transposed`, the second operand lies along k.
fn matmul(types: [DType; 2], [m, n, k]: [usize; 3], transposed: bool) -> Case {
    case(format!("matmul {types:?} {m}x{n}x{k}, transposed {transposed}"), |g, _| {
        let (a, addend) = (array(g, types[0], &[2, m, k])?, array(g, F32, &[n])?);
        let b = match transposed {
            true => array(g, types[1], &[2, n, k]).and_then(|b| g.transpose(b, 1, 2))?,
            false => array(g, types[1], &[k, n])?,
        };
        let product = g.matmul(a, b, 0.7, Some((addend, -1.5)))?;
        Ok(vec![unrounded(g, product)?])
    })
}

fn conv2d(dtype: DType, side: usize, window: Window) -> Case {
    case(format!("conv2d {dtype} by {side}x{side}"), |g, _| {
        let (x, filter) = (array(g, dtype, &[2, 9, 13, 11])?, array(g, dtype, &[37, 9, side, side])?);
        let bias = array(g, F32, &[37])?;
        let result = g.conv2d(x, filter, Some(bias), window)?;
        Ok(vec![unrounded(g, result)?])
    })
}

/// It is causal unless it has a mask.
fn attend(dtype: DType, [queries, keys, size]: [usize; 3], masked: bool) -> Case {
    case(format!("attend {dtype} {queries} to {keys} of {size}, masked {masked}"), |g, _| {
        let q = array(g, dtype, &[1, 4, queries, size])?;
        let [k, v] = [(); 2].map(|()| array(g, dtype, &[1, 2, keys, size]));
        let mask = masked.then(|| array(g, F32, &[queries, keys])).transpose()?;
        let result = g.attend([q, k?, v?], mask, 0.6, !masked)?;
        Ok(vec![unrounded(g, result)?])
    })
}

fn attend_with(dtype: DType, [queries, keys, size, value_size]: [usize; 4], settings: Settings) -> Case {
    case(
        format!("attend {dtype} {queries} to {keys} of {size} and {value_size}, {settings:?}"),
        |g, random| {
            let q = array(g, dtype, &[2, 4, queries, size])?;
            let [k, v] = [size, value_size].map(|size| array(g, dtype, &[2, 2, keys, size]));
            let result = settings.record(
                g,
                random,
                Attention::new(q, Keys::Tensors { k: k?, v: v?, mask: None }, 0.6),
                4,
            )?;
            Ok(vec![unrounded(g, result)?])
        },
    )
}

/// Each of the three algorithms with each setting.
pub fn settings_over_tensors() -> Vec<Case> {
    let all = Settings { causal: true, window: Some(40), logit_cap: Some(1.5), sinks: true };
    let both_ways = Settings { window: Some(9), ..Settings::default() };
    vec![
        attend_with(BF16, [70, 170, 64, 32], all),
        attend_with(F32, [3, 330, 22, 140], all),
        attend_with(F32, [70, 170, 22, 140], all),
        // The first queries lie so far before the first key that they see none.
        attend_with(F16, [100, 75, 32, 32], both_ways),
        attend_with(F16, [4, 30, 32, 32], Settings { window: Some(2), ..both_ways }),
    ]
}

fn linear(x: DType, dtype: DType, rows: usize) -> Case {
    case(format!("linear {rows} rows of {x} by {dtype}"), |g, random| {
        let (x, bias) = (array(g, x, &[rows, 256])?, array(g, F32, &[75])?);
        let weight = g.weight(matrix(random, dtype, 75, 256));
        let result = g.linear(x, weight, Some(bias))?;
        Ok(vec![unrounded(g, result)?])
    })
}

pub fn arrays() -> Vec<Case> {
    use Activation::*;
    use Function::*;
    let activations = [Silu, Gelu, GeluTanh, Sigmoid, Tanh, LeakyRelu(0.2)].map(Activate);
    vec![
        elementwise(F32, 260, &activations),
        elementwise(F16, 67, &[Gate(Gelu), AddScaled(0.3), Rsqrt(0.1)]),
        elementwise(BF16, 128, &[AddProduct, Scale(-1.7), Clamp]),
        assembled(),
        reductions(F32, 1100),
        reductions(BF16, 67),
        matmul([F32; 2], [70, 67, 75], false),
        matmul([F16; 2], [200, 264, 96], true),
        matmul([BF16, F16], [37, 45, 75], false).input_scale(1e4),
        matmul([F32, BF16], [40, 72, 64], true).input_scale(1e-6),
        matmul([F32, F16], [1, 72, 300], false),
        matmul([BF16; 2], [3, 45, 131], true),
        conv2d(F16, 3, Window { stride: [1; 2], before: [1; 2], after: [1; 2] }),
        conv2d(F32, 2, Window { stride: [2, 1], before: [0; 2], after: [1, 0] }),
        attend(F16, [70, 135, 64], false),
        attend(BF16, [37, 70, 128], true),
        attend(F32, [70, 70, 45], true),
        attend(F16, [2, 300, 160], false),
        linear(F16, DType::Q4_K, 1),
        linear(BF16, DType::Q8_0, 3),
        linear(F16, DType::Q4_0, 40),
    ]
}
