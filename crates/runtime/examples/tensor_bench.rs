//! Times the tensor library on the best device, and prints a line of JSON for each figure.
//!
//!     tensor_bench                            every op below, and a chain of small ones
//!     tensor_bench gemm 128,128,32,2,2        ops whose name holds the word, with each of these tiles:
//!                                             rows, columns, depth, subgroups down and across
//!
//! `tools/bench/compare_tensors.py` runs it beside PyTorch.

use std::error::Error;
use std::time::{Duration, Instant};

use pewter_gpu::{GemmTile, Tuning};
use pewter_graph::blocks::Random;
use pewter_runtime::Options;
use pewter_runtime::tensor::{Activation, AttentionOptions, Conv2dOptions, DType, Device, Tensor, open_with};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Op<'a> = Box<dyn Fn() -> pewter_runtime::Result<Tensor> + 'a>;

/// A GPU takes this long to reach its full clock.
const WARM_UP: Duration = Duration::from_millis(700);
const MEASURING: Duration = Duration::from_millis(700);
const CHAIN_OPS: usize = 100;
const CHAIN_ITERATIONS: usize = 10_000;

const OPS: [&str; 15] = [
    "gemm f16",
    "gemm f16 transposed",
    "gemm bf16",
    "gemm f32",
    "gemm f16 one-row",
    "linear q8_0",
    "conv2d f16",
    "conv2d bf16",
    "attention f16",
    "attention bf16",
    "attention f16 one-row",
    "group_norm bf16",
    "layer_norm bf16",
    "softmax bf16",
    "add bf16",
];

fn random(gpu: &Device, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    let count = dims.iter().product();
    Ok(gpu.tensor(&Random(count as u64).numbers(count, 1.0), dims)?.convert(dtype)?)
}

/// The op with this name, at the size that `tools/bench/compare_tensors.py` gives PyTorch.
fn prepare<'a>(gpu: &'a Device, name: &str) -> Result<Op<'a>> {
    let words: Vec<&str> = name.split(' ').collect();
    let dtype = match words[1] {
        "f32" => DType::F32,
        "f16" => DType::F16,
        _ => DType::BF16,
    };
    let make = |dims: &[usize]| random(gpu, dtype, dims);
    let image = matches!(words[0], "conv2d" | "group_norm");
    let x = make(if image {
        &[1, 256, 512, 512]
    } else if words[0] == "attention" {
        &[4608, 24, 128]
    } else {
        &[4096, 4096]
    })?;
    let first = if words.contains(&"one-row") { x.slice(0, ..1)? } else { x.clone() };
    Ok(match words[0] {
        "gemm" => {
            let b = gpu.copy(&x)?.transpose(0, usize::from(words.contains(&"transposed")))?;
            Box::new(move || gpu.matmul(&first, &b))
        }
        "linear" => {
            let weight = gpu.weight(&x.to_vec::<f32>()?, x.dims())?.quantize(DType::Q8_0)?;
            Box::new(move || gpu.linear(&x, &weight, None))
        }
        "conv2d" => {
            let weight = make(&[256, 256, 3, 3])?;
            Box::new(move || gpu.conv2d(&x, &weight, None, &Conv2dOptions::new().padding(1, 1)))
        }
        "attention" => {
            let (k, v) = (gpu.scale(&x, 0.5)?, gpu.copy(&x)?);
            Box::new(move || gpu.attention(&first, &k, &v, &AttentionOptions::new()))
        }
        "group_norm" => Box::new(move || gpu.group_norm(&x, 32, None, None, 1e-6)),
        "layer_norm" => Box::new(move || gpu.layer_norm(&x, None, None, 1e-6)),
        "softmax" => Box::new(move || gpu.softmax(&x)),
        _ => {
            let y = gpu.copy(&x)?;
            Box::new(move || gpu.add(&x, &y))
        }
    })
}

/// The median seconds of a round, after warming up.
fn time(mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for period in [WARM_UP, MEASURING] {
        times.clear();
        let start = Instant::now();
        while start.elapsed() < period || times.len() < 3 {
            let before = Instant::now();
            round()?;
            times.push(before.elapsed().as_secs_f64());
        }
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn time_op(gpu: &Device, name: &str) -> Result<f64> {
    const RUNS: usize = 10;
    let op = prepare(gpu, name)?;
    let round = || {
        let batch = gpu.batch();
        (0..RUNS).try_for_each(|_| op().map(drop))?;
        Ok(batch.end().and_then(|()| gpu.wait())?)
    };
    Ok(time(round)? / RUNS as f64)
}

/// Each op reads the result of the one before.
fn chain(
    gpu: &Device,
    [input, other]: [&Tensor; 2],
    after_each: impl Fn() -> pewter_runtime::Result<()>,
) -> Result<Tensor> {
    let mut x = input.clone();
    for index in 0..CHAIN_OPS {
        x = match index % 5 {
            0 => gpu.rms_norm(&x, None, 1e-6),
            1 => gpu.matmul(&x, other),
            2 => gpu.activate(&x, Activation::Silu),
            3 => gpu.mul(&x, other),
            _ => gpu.add(&x, input),
        }?;
        after_each()?;
    }
    Ok(x)
}

fn time_chain(gpu: &Device) -> Result<()> {
    let (input, other) = (random(gpu, DType::F32, &[64, 64])?, random(gpu, DType::F32, &[64, 64])?);
    let (values, mut result) = (input.to_vec::<f32>()?, vec![0f32; input.len()]);
    let mut iteration = || -> Result<()> {
        let batch = gpu.batch();
        input.write(&values)?;
        chain(gpu, [&input, &other], || Ok(()))?.read(&mut result)?;
        Ok(batch.end()?)
    };
    iteration()?;
    let first = gpu.stats();
    (1..CHAIN_ITERATIONS).try_for_each(|_| iteration())?;
    let last = gpu.stats();
    let batched = time(iteration)?;
    let waiting = time(|| chain(gpu, [&input, &other], || gpu.wait()).map(drop))?;
    let figures = json!({
        "name": "chain",
        "ops": CHAIN_OPS,
        "batched_seconds": batched,
        "waiting_seconds": waiting,
        "iterations": CHAIN_ITERATIONS,
        "later_allocations": last.allocations - first.allocations,
        "later_compilations": last.compilations - first.compilations,
        "later_submissions": last.submissions - first.submissions,
    });
    println!("{figures}");
    Ok(())
}

fn with_tile(text: &str) -> Result<Device> {
    let numbers: Vec<usize> = text.split(',').map(str::parse).collect::<std::result::Result<_, _>>()?;
    let [rows, columns, depth, down, across] = numbers[..] else {
        return Err("a tile is five numbers".into());
    };
    let adapter = pewter_gpu::adapters().into_iter().next().ok_or("a tile needs a GPU")?;
    let gemm = Some(GemmTile::new([rows, columns, depth], [down, across]));
    Ok(open_with(&Options::default(), Some(Tuning { gemm, ..Tuning::for_device(adapter.caps()) }))?)
}

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (word, tiles) = arguments.split_first().map_or(("", &[][..]), |(word, tiles)| (word, tiles));
    for tile in if tiles.is_empty() { vec![None] } else { tiles.iter().map(Some).collect() } {
        let gpu = tile.map_or_else(|| Ok(Device::open()?), |tile| with_tile(tile))?;
        if "chain".contains(word) {
            time_chain(&gpu)?;
        }
        for name in OPS.into_iter().filter(|name| name.contains(word)) {
            println!(
                "{}",
                json!({"name": name, "seconds": time_op(&gpu, name)?, "tile": tile, "device": gpu.info().name})
            );
        }
    }
    Ok(())
}
