//! Times the products of real models' layers under several tunings, on the best GPU.
//!
//!     sweep 1 own 256,32,2,2           matrix-vector shapes: threads, lanes, team rows, depth
//!     sweep 512 own 128,128,2,2,4      tiles: rows, columns, round units, subgroups down and across
//!
//! The first argument is the number of input rows, and `own` is what the device would choose. It prints
//! microseconds for each product, with the gap between dispatches and the input's preparation.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pewter_gpu::{Gpu, MatvecShape, Options, Tile, Tuning};
use pewter_graph::blocks::Random;
use pewter_graph::{
    Activation, Backend, Builder, DType, Graph, Program, Rows, Segment, Shape, Step, Token, Weight,
};
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Weights are repeated up to this size, so that they do not stay in the GPU's cache.
const WORKING_SET: usize = 120 << 20;
const MEASURING: Duration = Duration::from_secs(10);

/// A type, the input's width and the rows of each matrix: one with a residual, two gated, or three.
const PRODUCTS: &[(DType, usize, &[usize])] = &[
    (DType::Q4_0, 2048, &[2048, 256, 256]),
    (DType::Q4_0, 2048, &[2048]),
    (DType::Q4_0, 2048, &[5632, 5632]),
    (DType::Q4_0, 5632, &[2048]),
    (DType::Q4_K, 2048, &[11008, 11008]),
    (DType::Q4_K, 11008, &[2048]),
    (DType::Q6_K, 11008, &[2048]),
    (DType::Q4_0, 4096, &[4096, 4096, 4096]),
    (DType::Q4_0, 4096, &[4096]),
    (DType::Q4_0, 4096, &[11008, 11008]),
    (DType::Q4_0, 11008, &[4096]),
    (DType::Q6_K, 2048, &[32000]),
];

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let tokens: usize = arguments.next().ok_or("usage: sweep ROWS TUNING...")?.parse()?;
    let names: Vec<String> = arguments.collect();
    let segment = Segment { len: tokens, position: 0, pages: vec![0; tokens] };
    let step = Step { tokens: vec![Token::Id(0); tokens], segments: vec![segment], ..Step::default() };
    let adapter = pewter_gpu::adapters().into_iter().next().ok_or("there is no GPU")?;
    let gpu = adapter.open(&Options { checked: false, ..Options::default() })?;
    let tuned = |name: &String| Ok(gpu.with_tuning(parse_tuning(name, Tuning::for_device(gpu.caps()))?));
    let gpus: Vec<_> = names.iter().map(tuned).collect::<Result<_>>()?;
    let graphs: Vec<_> =
        PRODUCTS.par_iter().map(|&(dtype, width, rows)| record(dtype, width, rows)).collect::<Result<_>>()?;
    let prepare = |gpu: &Gpu| graphs.par_iter().map(|(graph, _)| prepared(gpu, graph, &step)).collect();
    let mut programs: Vec<Vec<_>> = gpus.par_iter().map(prepare).collect::<Result<_>>()?;

    // A GPU takes seconds to raise its clocks, so all are timed several times over and the best counts.
    let mut best = vec![vec![f64::INFINITY; graphs.len()]; gpus.len()];
    let start = Instant::now();
    while start.elapsed() < MEASURING {
        for (program, best) in programs.iter_mut().flatten().zip(best.iter_mut().flatten()) {
            *best = best.min(program.profile(&step)?.iter().map(|kernel| kernel.total.as_secs_f64()).sum());
        }
    }
    println!("{}\n{PRODUCTS:?}", adapter.caps().name);
    for (name, best) in names.iter().zip(best) {
        let each = best
            .iter()
            .zip(&graphs)
            .map(|(seconds, (_, repeats))| format!("{:7.1}", 1e6 * seconds / *repeats as f64));
        println!("{name:<18}{}", String::from_iter(each));
    }
    Ok(())
}

fn parse_tuning(name: &str, own: Tuning) -> Result<Tuning> {
    if name == "own" {
        return Ok(own);
    }
    match *name.split(',').map(str::parse).collect::<std::result::Result<Vec<usize>, _>>()? {
        [threads, lanes, team_rows, depth] => {
            Ok(Tuning { matvec: Some(MatvecShape { threads, lanes, team_rows, depth }), ..own })
        }
        [rows, columns, units, down, across] => {
            Ok(Tuning { tile: Some(Tile::new(rows, columns, units, [down, across])), ..own })
        }
        _ => Err(format!("{name} is neither `own` nor four or five numbers").into()),
    }
}

/// A graph that repeats one product, and how often.
fn record(dtype: DType, width: usize, rows: &[usize]) -> Result<(Graph, usize)> {
    let matrices: Vec<Weight> = rows.iter().map(|&rows| matrix(dtype, rows, width)).collect::<Result<_>>()?;
    let repeats = WORKING_SET.div_ceil(matrices.iter().map(|matrix| matrix.bytes().len()).sum()).max(12);
    let mut g = Builder::new();
    let x = g.input(Shape::new(Rows::Tokens, &[width]));
    let mut residual = g.input(Shape::new(Rows::Tokens, &[rows[0]]));
    let norm = g.weight(Weight::from_f32("norm", &[width], &vec![1.0; width])?);
    for _ in 0..repeats {
        let x = if rows.len() > 1 { g.rms_norm(x, norm, 1e-5)? } else { x };
        let mut results = Vec::new();
        for matrix in &matrices {
            let weight = g.weight(matrix.clone());
            results.push(g.linear(x, weight, None)?);
        }
        match results[..] {
            [result] => residual = g.add(residual, result)?,
            [gate, up] => _ = g.gated(gate, up, Activation::Silu)?,
            _ => {}
        }
    }
    Ok((g.finish(), repeats))
}

fn matrix(dtype: DType, rows: usize, columns: usize) -> Result<Weight> {
    let bytes = Random(1).matrix_bytes(dtype, rows, columns);
    Ok(Weight::new("matrix", dtype, &[rows, columns], Arc::new(bytes), 0)?)
}

fn prepared(gpu: &Gpu, graph: &Graph, step: &Step) -> Result<Box<dyn Program>> {
    let mut program = gpu.compile(graph)?;
    program.reserve(step.needs())?;
    for &input in graph.inputs() {
        let values = Random(2).numbers(step.tokens.len() * graph.info(input).shape.row_len(), 1.0);
        program.write(input, bytemuck::cast_slice(&values))?;
    }
    Ok(program)
}
