//! A product's further operands, and the maps that are fused after a node.

use pewter_graph::Activation::{Gelu, LeakyRelu, Silu};
use pewter_graph::DType::{self, BF16, F16, F32, Q4_K, Q6_K, Q8_0};
use pewter_graph::Function::{Activate, AddProduct, AddScaled, Scale};
use pewter_graph::{Adapter, Builder, LinearOptions, Norm, Result, Scales, Shape, Tensor, Window};

use super::decoder::{self, input, strided_input};
use crate::harness::random::{Random, matrix};
use crate::harness::{Case, steps};

/// A row count for one row, for a few and for tiles.
const FORMS: &[&[usize]] = &[&[1], &[3], &[19]];

pub fn weight(g: &mut Builder, random: &mut Random, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    let (&columns, outer) = dims.split_last().unwrap();
    Ok(g.weight(matrix(random, dtype, outer.iter().product(), columns).reshaped(dims)?))
}

fn scales(g: &mut Builder, random: &mut Random, dims: &[usize], block: [usize; 2]) -> Result<Option<Scales>> {
    let dims = [0, 1].map(|axis| dims[axis].div_ceil(block[axis]));
    Ok(Some(Scales { plane: weight(g, random, BF16, &dims)?, block }))
}

fn scaled(dtype: DType, dims @ [n, k]: [usize; 2], block: [usize; 2]) -> Case {
    Case::new(format!("{dtype} {dims:?} with scales for {block:?}"), steps(FORMS), |g, random| {
        let options = LinearOptions { scales: scales(g, random, &dims, block)?, ..Default::default() };
        let (x, matrix, bias) =
            (input(g, &[k]), weight(g, random, dtype, &dims)?, weight(g, random, F32, &[n])?);
        Ok(vec![g.linear_with(x, matrix, Some(bias), options)?])
    })
}

fn adapted(dtype: DType, dims @ [n, k]: [usize; 2], rank: usize) -> Case {
    Case::new(format!("{dtype} {dims:?} with an adapter of {rank}"), steps(FORMS), |g, random| {
        let (down, up) = (weight(g, random, BF16, &[rank, k])?, weight(g, random, F16, &[n, rank])?);
        let options =
            LinearOptions { adapter: Some(Adapter { down, up, scale: -0.7 }), ..Default::default() };
        let (x, matrix) = (strided_input(g, &[k])?, weight(g, random, dtype, &dims)?);
        Ok(vec![g.linear_with(x, matrix, None, options)?])
    })
}

pub fn linear_options() -> Vec<Case> {
    vec![
        scaled(F16, [131, 288], [128, 128]),
        scaled(Q6_K, [37, 512], [16, 128]),
        scaled(Q4_K, [37, 256], [1, 256]),
        scaled(F32, [37, 70], [37, 70]),
        adapted(Q8_0, [41, 96], 5),
    ]
}

/// For buffers of 4000 bytes.
pub fn options_in_pieces() -> Vec<Case> {
    vec![scaled(Q8_0, [101, 64], [16, 64]), adapted(Q8_0, [101, 64], 5)]
}

pub type Record = fn(&mut Builder, &mut Random) -> Result<Vec<Tensor>>;

fn fixed(g: &mut Builder, dims: &[usize]) -> Tensor {
    g.input(Shape::fixed(dims))
}

fn feed_forward(g: &mut Builder, random: &mut Random, rows: usize) -> Result<Vec<Tensor>> {
    let (x, factors) = (fixed(g, &[rows, 64]), fixed(g, &[1, 64]));
    let [gate, up] = [(); 2].map(|()| decoder::linear(g, random, x, F16, 75, false));
    let hidden = g.gated(gate?, up?, Silu)?;
    let update = decoder::linear(g, random, hidden, F32, 64, true)?;
    Ok(vec![g.map(AddProduct, &[x, factors, update])?])
}

/// Each graph's name, how it is recorded, and the kernels that it takes on Apple Silicon.
pub const FUSED: &[(&str, Record, &str)] = &[
    (
        "a gate and a gated residual",
        |g, random| feed_forward(g, random, 37),
        "to_halves linear_matrix linear_matrix to_halves linear_matrix",
    ),
    (
        "a gate and a gated residual in one row",
        |g, random| feed_forward(g, random, 1),
        "matvec matvec matvec",
    ),
    (
        "a product whose maps are recorded later, one with an operand that is not ready",
        |g, random| {
            let x = fixed(g, &[3, 64]);
            let product = decoder::linear(g, random, x, Q8_0, 64, true)?;
            let other = g.softmax(x)?;
            let activated = g.map(Activate(Gelu), &[product])?;
            Ok(vec![g.add(other, activated)?, other])
        },
        "softmax stage_rows matvec",
    ),
    (
        "16-bit results, which are rounded on their way",
        |g, random| {
            let x = fixed(g, &[5, 67]);
            let rounded = [F16, BF16].map(|dtype| {
                let scale = Some(weight(g, random, F32, &[67])?);
                let normed = g.norm(x, Norm::rms(scale, 1e-5))?;
                g.retype(normed, dtype)?;
                let activated = g.map(Activate(Silu), &[normed])?;
                g.retype(activated, F32).map(|()| activated)
            });
            rounded.into_iter().collect()
        },
        "norm norm",
    ),
    (
        "a group norm, a convolution and their maps",
        |g, random| {
            let (x, scale) = (fixed(g, &[1, 6, 35]), weight(g, random, F32, &[6])?);
            let normed = g.group_norm(x, 3, Norm { centred: true, ..Norm::rms(Some(scale), 1e-5) })?;
            let activated = g.map(Activate(Silu), &[normed])?;
            let [x, activated] = [x, activated].map(|planes| g.reshape_all(planes, &[1, 6, 5, 7]).unwrap());
            let (filter, window) = (
                weight(g, random, F16, &[6, 6, 3, 3])?,
                Window { stride: [1; 2], before: [1; 2], after: [1; 2] },
            );
            let convolved = g.conv2d(activated, filter, Some(scale), window)?;
            let leaked = g.map(Activate(LeakyRelu(0.2)), &[convolved])?;
            let sum = g.map(AddScaled(-0.6), &[activated, leaked])?;
            Ok(vec![g.add(sum, x)?])
        },
        "group_norm group_norm matmul_matrix",
    ),
    (
        "more maps than a kernel has operands for",
        |g, _| {
            let [a, b, c] = [[2, 9, 20], [2, 20, 20], [2, 1, 20]].map(|dims| fixed(g, &dims));
            let mut x = g.matmul(a, b, 0.5, None)?;
            for function in [AddProduct, AddScaled(0.3), AddProduct, Scale(-2.0)] {
                x = g.map(function, &[x, c, a][..function.operand_count()])?;
            }
            Ok(vec![x])
        },
        "matmul_portable map",
    ),
    (
        "an input that is written between its products",
        |g, random| {
            let (x, whole) = (fixed(g, &[19, 64]), g.empty(F32, &[19, 64])?);
            g.store(x, whole)?;
            let product = decoder::linear(g, random, whole, F16, 64, false)?;
            g.map(Activate(Gelu), &[product]).and_then(|activated| g.store(activated, whole))?;
            Ok(vec![decoder::linear(g, random, whole, F16, 37, false)?])
        },
        "map to_halves linear_matrix map to_halves linear_matrix",
    ),
    (
        "an adapter with a residual",
        |g, random| {
            let (down, up) = (weight(g, random, F16, &[8, 64])?, weight(g, random, F16, &[64, 8])?);
            let options =
                LinearOptions { adapter: Some(Adapter { down, up, scale: 0.5 }), ..Default::default() };
            let (x, matrix) = (fixed(g, &[19, 64]), weight(g, random, F16, &[64, 64])?);
            let product = g.linear_with(x, matrix, None, options)?;
            Ok(vec![g.add(x, product)?])
        },
        "to_halves linear_matrix to_halves linear_matrix linear_matrix",
    ),
];

pub fn fused() -> Vec<Case> {
    FUSED.iter().map(|&(name, record, _)| Case::new(name, steps(&[&[1]]), record)).collect()
}
