//! Graphs that between them reach every kind of kernel.

use std::sync::{Arc, LazyLock};

use pewter_graph::{
    Activation, Builder, DType, Delta, Function, Graph, Norm, Result, Rope, RopePairs, Rows, Shape, Storage,
    Tensor, Weight, Window,
};

/// It lies at byte `start` of its file.
fn weight_at(g: &mut Builder, dtype: DType, dims: &[usize], start: usize) -> Result<Tensor> {
    static ZEROS: LazyLock<Arc<dyn Storage>> = LazyLock::new(|| Arc::new(vec![0u8; 256 << 20]));
    Ok(g.weight(Weight::new("weight", dtype, dims, ZEROS.clone(), start)?))
}

fn weight(g: &mut Builder, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    weight_at(g, dtype, dims, 0)
}

fn linear(g: &mut Builder, x: Tensor, dtype: DType, width: usize, biased: bool) -> Result<Tensor> {
    let matrix = weight(g, dtype, &[width, g.shape(x).last()])?;
    let bias = biased.then(|| weight(g, DType::F32, &[width])).transpose()?;
    g.linear(x, matrix, bias)
}

fn norm(g: &mut Builder, x: Tensor) -> Result<Tensor> {
    let scale = weight(g, DType::F32, &[g.shape(x).last()])?;
    g.rms_norm(x, scale, 1e-5)
}

/// An embedding and each form of product: of several types with a bias, gated, and with a residual.
/// The last has rows too long to be staged at once.
fn products(dtype: DType, width: usize) -> Result<Graph> {
    let mut g = Builder::new();
    let table = weight(&mut g, dtype, &[64, width])?;
    let x = g.embed(table)?;
    let normed = norm(&mut g, x)?;
    let parts = [linear(&mut g, normed, dtype, 64, true)?, linear(&mut g, normed, DType::F16, 64, true)?];
    let product = g.map(Function::Mul, &[parts[0], parts[1]])?;
    g.output(product)?;
    let normed = norm(&mut g, x)?;
    let (gate, up) =
        (linear(&mut g, normed, dtype, 8192, false)?, linear(&mut g, normed, dtype, 8192, false)?);
    let hidden = g.gated(gate, up, Activation::Silu)?;
    let down = linear(&mut g, hidden, dtype, width, false)?;
    let sum = g.add(x, down)?;
    g.output(sum)?;
    Ok(g.finish())
}

/// An embedding and one product, whose weight lies at byte `start` of its file.
fn product(dtype: DType, width: usize, start: usize) -> Result<Graph> {
    let mut g = Builder::new();
    let table = weight_at(&mut g, dtype, &[4096, width], start)?;
    let x = g.embed(table)?;
    let y = g.linear(x, table, None)?;
    g.output(y)?;
    Ok(g.finish())
}

fn attention(head_dim: usize, pairs: RopePairs, window: Option<usize>, cache: DType) -> Result<Graph> {
    let mut g = Builder::new();
    let [q, k, v] = [8, 2, 2].map(|heads| g.input(Shape::new(Rows::Tokens, &[heads, head_dim])));
    let rope = Rope::new(vec![0.5; head_dim / 2].into(), pairs, 1.0);
    let (q, k) = (norm(&mut g, q)?, norm(&mut g, k)?);
    let (q, k) = (g.rope(q, &rope)?, g.rope(k, &rope)?);
    let state = g.kv_state(2, head_dim)?;
    g.cache_write(k, v, state)?;
    let attended = g.attention(q, state, 0.125, window)?;
    g.output(attended)?;
    g.finish().with_cache_type(cache)
}

/// Gemma 4's and Qwen3.5's kinds of layer, and a convolution by itself.
fn slotted() -> Result<Graph> {
    let mut g = Builder::new();
    let table = weight(&mut g, DType::Q4_0, &[64, 256])?;
    let x = g.host_rows(table)?;
    let [qkv, z, a] = [8192, 4096, 32].map(|width| g.input(Shape::new(Rows::Tokens, &[width])));
    let [convolution, rate, scale] =
        [&[8192, 4][..], &[32], &[128]].map(|dims| weight(&mut g, DType::F32, dims));
    let (convolution, rate, state) = (convolution?, rate?, g.slot_state(Delta::state_bytes(32, 128))?);
    let delta = Delta {
        qkv: g.causal_conv(qkv, convolution, None, true)?,
        z,
        a,
        b: a,
        rate,
        a_bias: rate,
        norm: scale?,
        eps: 1e-6,
        heads: 32,
        size: 128,
        key_heads: 16,
        tiled: true,
        state,
    };
    let read = g.gated_delta(delta)?;
    let (short, bias) = (weight(&mut g, DType::F32, &[4096, 3])?, weight(&mut g, DType::F32, &[4096])?);
    let read = g.causal_conv(read, short, Some(bias), false)?;
    let gate = linear(&mut g, read, DType::Q4_0, 256, false)?;
    let gated = g.gated(gate, x, Activation::GeluTanh)?;

    let (head, ring) = (g.reshape(gated, &[1, 256])?, g.ring_state(1, 256, 512)?);
    g.cache_write(head, head, ring)?;
    let wanted = g.select_outputs(head)?;
    let axes = Some([1; 32].into());
    let q = g.rope(wanted, &Rope { axes, ..Rope::new([0.5; 32].into(), RopePairs::Halves, 1.0) })?;
    let attended = g.attention(q, ring, 1.0, Some(512))?;
    g.output(attended)?;
    Ok(g.finish())
}

fn rows_and_sampling() -> Result<Graph> {
    let mut g = Builder::new();
    let [a, b] = [0, 1].map(|_| g.input(Shape::new(Rows::Tokens, &[50_000])));
    let (gated, copy) = (g.gated(a, b, Activation::Silu)?, g.copy(b)?);
    let sum = g.add(gated, copy)?;
    let normed = norm(&mut g, sum)?;
    let (part, scale) = (g.slice(a, 1, 0..2560)?, weight(&mut g, DType::F32, &[2560])?);
    g.norm(part, Norm { shift: Some(part), ..Norm::rms(Some(scale), 1e-6) })?;
    let logits = g.select_outputs(normed)?;
    let sampled = g.sample(logits)?;
    g.output(sampled)?;
    Ok(g.finish())
}

/// Each op over arrays. With a `width` that is odd, they move single elements.
fn arrays(dtype: DType, width: usize) -> Result<Graph> {
    let mut g = Builder::new();
    let mut slots = 0..;
    let mut array = |g: &mut Builder, dtype: DType, dims: &[usize]| {
        g.external(slots.next().unwrap_or(0), dtype, dims, &Shape::fixed(dims).dense_strides(), 0)
    };
    let [x, y] = [(); 2].map(|()| array(&mut g, dtype, &[2, 4, width, width]));
    let (matrix, vector) = (array(&mut g, dtype, &[width, width]), array(&mut g, dtype, &[width]));
    let (filter, channels) = (array(&mut g, dtype, &[4, 4, 3, 3]), array(&mut g, dtype, &[4]));
    let (half, turns) = (array(&mut g, DType::F16, &[width, width]), array(&mut g, DType::F32, &[width, 16]));
    let (planes, ids) = (array(&mut g, dtype, &[2, 4, width]), array(&mut g, DType::U32, &[5]));

    use Activation::*;
    for activation in [Silu, Gelu, GeluTanh, Sigmoid, Tanh, LeakyRelu(0.2)] {
        g.map(Function::Activate(activation), &[x])?;
    }
    g.copy(x)?;
    for to in DType::DENSE {
        let converted = g.copy(x)?;
        g.retype(converted, to)?;
    }
    let sum = g.add(x, y)?;
    g.place(sum, x)?;
    g.gated(x, y, Silu)?;
    g.map(Function::Mul, &[x, vector])?;
    g.map(Function::Scale(0.5), &[x])?;
    g.norm(x, Norm::rms(None, 1e-5))?;
    g.map(Function::AddProduct, &[x, vector, y])?;
    g.map(Function::Clamp, &[x, vector, y])?;
    g.softmax(x)?;
    let affine = |both: Tensor| Norm { centred: true, shift: Some(both), ..Norm::rms(Some(both), 1e-5) };
    g.norm(x, affine(vector))?;
    g.group_norm(planes, 2, affine(channels))?;
    g.matmul(x, y, 1.0, Some((vector, 1.0)))?;
    let across = g.external(0, dtype, &[width, width], &[1, width], 0);
    g.matmul(across, half, 1.0, None)?;
    g.conv2d(x, filter, Some(channels), Window { stride: [2, 1], before: [1; 2], after: [1; 2] })?;
    let (picture, point) =
        (array(&mut g, dtype, &[1, 4, 256, 256]), array(&mut g, DType::F16, &[128, 4, 1, 1]));
    g.conv2d(picture, point, None, Window { stride: [1; 2], before: [0; 2], after: [0; 2] })?;
    let tall = array(&mut g, dtype, &[8192, width]);
    g.matmul(tall, half, 1.0, None)?;
    g.attend([x, y, y], Some(vector), 1.0, true)?;
    let halves = array(&mut g, DType::F16, &[2, 4, width, width]);
    g.attend([x, halves, halves], None, 1.0, false)?;
    g.rotate(x, turns, turns, RopePairs::Adjacent)?;
    g.rotate(x, turns, turns, RopePairs::Halves)?;
    g.gather(matrix, ids)?;
    let table = weight(&mut g, if width.is_multiple_of(32) { DType::Q8_0 } else { dtype }, &[width, width])?;
    let row = array(&mut g, dtype, &[1, width]);
    g.linear(matrix, table, Some(vector))?;
    g.linear(row, table, None)?;
    g.matmul(row, matrix, 1.0, None)?;
    g.matmul(row, across, 1.0, None)?;
    let query = array(&mut g, dtype, &[2, 4, 1, width]);
    g.attend([query, x, y], None, 1.0, false)?;
    g.gather(table, ids)?;
    Ok(g.finish())
}

/// The tensor library's products and lookups, whose rows are fixed and come with each dispatch.
fn products_of_arrays(dtype: DType) -> Result<Graph> {
    let mut g = Builder::new();
    let (table, ids) = (weight(&mut g, dtype, &[512, 512])?, g.external(0, DType::U32, &[5], &[1], 0));
    g.gather(table, ids)?;
    for (rows, input) in [(1, DType::F32), (3, DType::F16), (300, DType::BF16)] {
        let x = g.external(1, input, &[rows, 512], &[512, 1], 0);
        g.linear(x, table, None)?;
    }
    Ok(g.finish())
}

/// Each architecture and format of language model, as recorded from a checkpoint.
pub fn models() -> Vec<Graph> {
    let names =
        ["llama", "qwen2", "qwen3", "qwen3_5", "gemma4", "idefics3", "gguf/llama-mixed.gguf", "mlx/qwen3"];
    let names = names.into_iter().chain([
        "families/gpt_oss.gguf",
        "families/granitemoe",
        "families/deepseek_v3.gguf",
        "families/nemotron_h_moe.gguf",
    ]);
    let record = |name| pewter_models::build(&pewter_models::open(&pewter_testing::fixture(name))?);
    names.map(|name| record(name).unwrap().graph).collect()
}

/// The ops of language models, but for products.
pub fn layers() -> Vec<Graph> {
    let adjacent = [64, 80, 256].map(|head_dim| attention(head_dim, RopePairs::Adjacent, None, DType::F16));
    let halves = [(128, DType::F16), (128, DType::Q8_0), (256, DType::Q8_0), (512, DType::Q8_0)]
        .map(|(head_dim, cache)| attention(head_dim, RopePairs::Halves, Some(1024), cache));
    adjacent.into_iter().chain(halves).chain([slotted(), rows_and_sampling()]).map(Result::unwrap).collect()
}

/// The ops that towers, Whisper and image models run on.
pub fn tensor_ops() -> Vec<Graph> {
    let dense =
        DType::DENSE.into_iter().flat_map(|dtype| [64, 67, 128, 256].map(|width| arrays(dtype, width)));
    dense.chain(DType::WEIGHTS.map(products_of_arrays)).map(Result::unwrap).collect()
}

/// Rows of whole units for every type, and dense ones that end within a unit.
fn types_and_widths(whole: usize) -> impl Iterator<Item = (DType, usize)> {
    DType::WEIGHTS.map(|dtype| (dtype, whole)).into_iter().chain(DType::DENSE.map(|dtype| (dtype, 70)))
}

pub fn every_form_of(dtype: DType) -> Graph {
    products(dtype, 512).unwrap()
}

pub fn every_form_of_every_type() -> Vec<Graph> {
    types_and_widths(512).map(|(dtype, width)| products(dtype, width).unwrap()).collect()
}

pub fn a_product_of(dtype: DType) -> Graph {
    product(dtype, 4096, 0).unwrap()
}

pub fn a_product_of_every_type(start: usize) -> Vec<Graph> {
    types_and_widths(4096).map(|(dtype, width)| product(dtype, width, start).unwrap()).collect()
}
