//! A short segment gives each token the bits that it would get alone, which speculative decoding relies on.

use pewter_graph::{Backend, Builder, DType, EXACT_TOKENS, Graph, Result, RopePairs, Step};

use crate::cases::decoder::{linear, norm, rope};
use crate::cases::experts::Mixture;
use crate::harness::random::{Random, matrix};
use crate::harness::{Subject, TABLE_ROWS, steps};
use crate::subjects;

struct Layer {
    dtype: DType,
    cache: DType,
    width: usize,
    /// Query heads, KV heads and their size.
    heads: [usize; 3],
    /// Tokens before the segments that are compared.
    context: usize,
}

impl Layer {
    fn record(&self) -> Result<Graph> {
        let Self { dtype, width, heads: [heads, kv_heads, head_dim], .. } = *self;
        let (mut builder, random) = (Builder::new(), &mut Random(7));
        let g = &mut builder;
        let table = g.weight(matrix(random, DType::F32, TABLE_ROWS, width));
        let x = g.embed(table)?;
        let normed = norm(g, random, x)?;
        let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| {
            let flat = linear(g, random, normed, dtype, heads * head_dim, true)?;
            g.reshape(flat, &[heads, head_dim])
        });
        let (q, k) = (norm(g, random, q?)?, norm(g, random, k?)?);
        let rope = rope(RopePairs::Halves, head_dim / 2, 1.0);
        let (q, k, state) = (g.rope(q, &rope)?, g.rope(k, &rope)?, g.kv_state(kv_heads, head_dim)?);
        g.cache_write(k, v?, state)?;
        let attended = g.attention(q, state, 0.3, None)?;
        let attended = g.reshape(attended, &[heads * head_dim])?;
        let update = linear(g, random, attended, dtype, width, false)?;
        let x = g.add(x, update)?;
        // With so few experts, a step that need not be exact would take tiles from four rows on.
        let mixture =
            Mixture { types: [dtype; 3], widths: [width, dtype.block_len().max(64)], ..Mixture::SMALL };
        let logits = linear(g, random, x, DType::F32, mixture.count, false)?;
        let x = mixture.record(g, random, x, logits)?;
        let normed = norm(g, random, x)?;
        let [gate, up] = [(); 2].map(|()| linear(g, random, normed, dtype, width + 5, false));
        let hidden = g.gated(gate?, up?, pewter_graph::Activation::Silu)?;
        g.output(hidden)?;
        builder.finish().with_cache_type(self.cache)
    }

    fn check(&self, subjects: &[Subject]) {
        let graph = self.record().unwrap();
        let together = steps(&[&[self.context], &[EXACT_TOKENS], &[2], &[5]]);
        let alone = steps(&[&[&[self.context][..]][..], &[&[1][..]; EXACT_TOKENS + 7]].concat());
        for subject in subjects {
            let (name, backend) = (&subject.name, subject.backend().unwrap());
            let [together, alone] = [&together, &alone].map(|steps| run(backend, &graph, steps).unwrap());
            assert!(alone.iter().flatten().all(|&bits| f32::from_bits(bits).is_finite()), "{name}");
            let differing = together.iter().zip(&alone).position(|(together, alone)| together != alone);
            assert_eq!(differing, None, "{} with a {} cache on {name}", self.dtype, self.cache);
        }
    }
}

/// A row for each token after the first step.
fn run(backend: &dyn Backend, graph: &Graph, steps: &[Step]) -> Result<Vec<Vec<u32>>> {
    let (mut program, mut rows) = (backend.compile(graph)?, Vec::new());
    for step in steps {
        program.reserve(step.needs())?;
        program.submit(step, graph.outputs())?;
        let bytes = program.wait()?.concat();
        rows.extend(bytes.chunks(bytes.len() / step.tokens.len()).map(bytemuck::pod_collect_to_vec));
    }
    Ok(rows.split_off(steps[0].tokens.len()))
}

/// Their segments cross the length from which a GPU splits attention.
const SMALL: [Layer; 2] = [
    Layer { dtype: DType::Q4_0, cache: DType::F16, width: 96, heads: [2, 1, 32], context: 251 },
    Layer { dtype: DType::F16, cache: DType::Q8_0, width: 64, heads: [2, 1, 32], context: 251 },
];

pub fn check(subjects: &[Subject]) {
    SMALL.iter().for_each(|layer| layer.check(subjects));
}

#[test]
fn on_the_gpu() {
    check(&subjects::gpus());
}

#[test]
#[ignore = "needs a real GPU"]
fn at_real_dimensions() {
    let subjects = subjects::gpus();
    let layers = [
        Layer { dtype: DType::Q4_K, cache: DType::F16, width: 2048, heads: [16, 2, 128], context: 508 },
        Layer { dtype: DType::Q6_K, cache: DType::Q8_0, width: 2048, heads: [32, 4, 64], context: 3000 },
        Layer { dtype: DType::Q4_0, cache: DType::F16, width: 11008, heads: [32, 32, 128], context: 60 },
        Layer { dtype: DType::Q8_0, cache: DType::F16, width: 576, heads: [9, 3, 64], context: 1020 },
        Layer { dtype: DType::BF16, cache: DType::F16, width: 4608, heads: [9, 3, 64], context: 251 },
    ];
    layers.iter().for_each(|layer| layer.check(&subjects));
}
