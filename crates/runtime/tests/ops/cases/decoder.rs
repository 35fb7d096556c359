//! The ops of a language model, alone and as a back end may fuse them.

use pewter_graph::{
    Activation, Attention, Builder, CacheKind, DType, Function, Keys, Result, Rope, RopePairs, Rows, Shape,
    Tensor,
};

use crate::harness::random::{Random, matrix, matrix_at, vector};
use crate::harness::{Case, TABLE_ROWS, steps};

/// A row count for each form of the matrix product.
const EVERY_FORM: &[&[usize]] = &[&[1], &[3], &[8], &[5, 2], &[19], &[70], &[201]];
const FEW_FORMS: &[&[usize]] = &[&[1], &[70]];

pub fn input(g: &mut Builder, inner: &[usize]) -> Tensor {
    g.input(Shape::new(Rows::Tokens, inner))
}

/// An input at an odd offset, whose rows are further apart than they are long.
pub fn strided_input(g: &mut Builder, inner: &[usize]) -> Result<Tensor> {
    let len: usize = inner.iter().product();
    let wide = input(g, &[len + 8]);
    let view = g.slice(wide, 1, 3..3 + len)?;
    g.reshape(view, inner)
}

pub fn linear(
    g: &mut Builder,
    random: &mut Random,
    x: Tensor,
    dtype: DType,
    rows: usize,
    bias: bool,
) -> Result<Tensor> {
    let weight = g.weight(matrix(random, dtype, rows, g.shape(x).last()));
    let bias = bias.then(|| g.weight(vector(random, rows)));
    g.linear(x, weight, bias)
}

pub fn norm(g: &mut Builder, random: &mut Random, x: Tensor) -> Result<Tensor> {
    let weight = g.weight(vector(random, g.shape(x).last()));
    g.rms_norm(x, weight, 1e-2)
}

pub fn rope(pairs: RopePairs, count: usize, scale: f32) -> Rope {
    Rope::new((0..count).map(|i| 1e4f32.powf(-(i as f32) / count as f32)).collect(), pairs, scale)
}

pub fn rows() -> Vec<Case> {
    let some = || steps(&[&[1], &[5, 2]]);
    let mut none_wanted = some();
    none_wanted[0].outputs.clear();
    let mut cases = vec![
        Case::new("copy of a transposed view", some(), |g, _| {
            let x = input(g, &[5, 7, 11]);
            let x = g.transpose(x, 1, 3)?;
            Ok(vec![g.slice(x, 2, 2..5)?])
        }),
        Case::new("select outputs", none_wanted, |g, _| {
            let x = strided_input(g, &[301])?;
            Ok(vec![g.select_outputs(x)?])
        }),
        Case::new("fixed rows", some(), |g, random| {
            let x = g.input(Shape::new(Rows::Fixed(9), &[70]));
            let x = norm(g, random, x)?;
            Ok(vec![linear(g, random, x, DType::F32, 41, true)?])
        }),
    ];
    for scale in [1.0, 1e6] {
        let arithmetic = Case::new(format!("add, multiply and gate at {scale}"), some(), |g, _| {
            let (a, b) = (strided_input(g, &[515])?, input(g, &[515]));
            Ok(vec![g.add(a, b)?, g.map(Function::Mul, &[b, a])?, g.gated(a, b, Activation::Silu)?])
        });
        let norms = Case::new(format!("norms at {scale}"), some(), |g, random| {
            let inputs = [strided_input(g, &[1031])?, input(g, &[3, 37])];
            inputs.into_iter().map(|x| norm(g, random, x)).collect()
        });
        cases.extend([arithmetic.input_scale(scale), norms.input_scale(scale)]);
    }
    cases
}

pub fn weight_types() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in DType::WEIGHTS {
        // An odd number of blocks. Dense rows end in the middle of a unit, or do not.
        let widths: &[usize] = match dtype.block_len() {
            1 => &[203, 224],
            32 => &[352],
            64 => &[320],
            128 => &[384],
            _ => &[768],
        };
        for &columns in widths {
            // Each alignment in a file has loads of its own.
            cases.push(Case::new(format!("embed {dtype} of {columns}"), steps(&[&[9]]), |g, random| {
                let embed = |offset| {
                    let table = g.weight(matrix_at(random, offset, dtype, [TABLE_ROWS, columns]));
                    g.embed(table)
                };
                [3, 6, 12, 24, 48].into_iter().map(embed).collect()
            }));
            cases.push(Case::new(format!("linear {dtype} of {columns}"), steps(FEW_FORMS), |g, random| {
                let x = input(g, &[columns]);
                Ok(vec![linear(g, random, x, dtype, 139, false)?])
            }));
        }
    }
    cases
}

/// The two halves of a decoder layer's products, as a back end may fuse them.
fn projections(types: [DType; 3], columns: usize, rows: [usize; 3], schedule: &[&[usize]]) -> Case {
    Case::new(format!("projections {types:?} {rows:?} of {columns}"), steps(schedule), |g, random| {
        let x = input(g, &[columns]);
        let x = norm(g, random, x)?;
        let parts: Vec<Tensor> =
            (0..3).map(|i| linear(g, random, x, types[i], rows[i], i != 1)).collect::<Result<_>>()?;
        Ok(vec![g.copy(parts[0])?, parts[1], parts[2]])
    })
}

fn gated(types: [DType; 2], columns: usize, rows: usize, bias: bool, schedule: &[&[usize]]) -> Case {
    Case::new(format!("gated {types:?} {rows} of {columns}"), steps(schedule), |g, random| {
        let x = input(g, &[columns]);
        let x = norm(g, random, x)?;
        let (gate, up) =
            (linear(g, random, x, types[0], rows, bias)?, linear(g, random, x, types[1], rows, bias)?);
        Ok(vec![g.gated(gate, up, Activation::Silu)?])
    })
}

fn residual(dtype: DType, columns: usize, rows: usize, schedule: &[&[usize]]) -> Case {
    Case::new(format!("residual {dtype} {rows} of {columns}"), steps(schedule), |g, random| {
        let (x, residual) = (input(g, &[columns]), strided_input(g, &[rows])?);
        let y = linear(g, random, x, dtype, rows, false)?;
        Ok(vec![g.add(residual, y)?])
    })
}

pub fn products() -> Vec<Case> {
    use DType::*;
    vec![
        projections([Q4_K, Q5_0, Q6_K], 256, [131, 45, 45], EVERY_FORM),
        projections([BF16, Q8_0, Q8_0], 96, [67, 67, 131], FEW_FORMS).input_scale(1e6),
        gated([Q4_0, Q4_0], 160, 211, true, EVERY_FORM),
        gated([Q8_0, Q4_1], 64, 211, false, FEW_FORMS),
        residual(F16, 96, 77, FEW_FORMS).input_scale(1e6),
        residual(Q8_0, 96, 77, FEW_FORMS).input_scale(1e6),
        // Enough workgroups to be cut into slices.
        residual(Q4_0, 32, 4100, &[&[140]]),
        // Longer than a workgroup can stage at once.
        residual(Q4_K, 67 * 256, 53, &[&[1], &[2], &[19]]),
        Case::new("strided input, and a norm that is also read", steps(FEW_FORMS), |g, random| {
            let x = strided_input(g, &[96])?;
            let normed = norm(g, random, x)?;
            Ok(vec![
                linear(g, random, normed, Q4_0, 59, true)?,
                linear(g, random, x, Q4_0, 59, false)?,
                normed,
            ])
        }),
        Case::new("rows of zeros", steps(FEW_FORMS), |g, random| {
            let x = input(g, &[64]);
            let x = norm(g, random, x)?;
            Ok(vec![linear(g, random, x, Q8_0, 45, true)?])
        })
        .input_scale(0.0),
    ]
}

/// Each has a matrix of between 4000 and 8000 bytes.
pub fn pieces() -> Vec<Case> {
    use DType::*;
    vec![
        Case::new("embed", steps(&[&[40]]), |g, random| {
            let table = g.weight(matrix(random, Q8_0, TABLE_ROWS, 128));
            Ok(vec![g.embed(table)?])
        }),
        projections([Q8_0; 3], 64, [101, 37, 37], &[&[1]]),
        gated([Q8_0; 2], 64, 101, true, &[&[1]]),
        residual(F16, 32, 101, FEW_FORMS),
    ]
}

/// A case for each kernel that uses subgroups.
pub fn reductions() -> Vec<Case> {
    let mut cases = vec![
        projections([DType::Q4_0; 3], 2080, [67, 37, 37], &[&[1], &[2], &[19]]),
        residual(DType::F16, 96, 77, &[&[1]]),
        attend([2, 1, 64], 1.0, None, &[&[260], &[1]]),
    ];
    cases.extend(heads().pop());
    cases.extend(super::sampling::sampling().into_iter().take(1));
    cases
}

pub fn heads() -> Vec<Case> {
    let mut cases = Vec::new();
    for (pairs, head_dim, count) in
        [(RopePairs::Halves, 128, 64), (RopePairs::Halves, 37, 11), (RopePairs::Adjacent, 80, 33)]
    {
        cases.push(Case::new(
            format!("rope {pairs:?}, {count} pairs of {head_dim}"),
            steps(&[&[70, 3], &[1, 1]]),
            |g, _| {
                let x = strided_input(g, &[3, head_dim])?;
                Ok(vec![g.rope(x, &rope(pairs, count, 1.2))?])
            },
        ));
    }
    cases.push(Case::new("norms and rotations into the cache", steps(&[&[67, 3], &[1, 1]]), |g, random| {
        let (q, k, v) = (strided_input(g, &[4, 64])?, strided_input(g, &[2, 64])?, input(g, &[2, 64]));
        let (q, k, v) = (norm(g, random, q)?, norm(g, random, k)?, norm(g, random, v)?);
        let rope = rope(RopePairs::Halves, 32, 1.0);
        let (q, k, state) = (g.rope(q, &rope)?, g.rope(k, &rope)?, g.kv_state(2, 64)?);
        g.cache_write(k, v, state)?;
        Ok(vec![g.attention(q, state, 0.125, None)?, q])
    }));
    cases.push(rotate_and_attend(
        [4, 2, 40],
        rope(RopePairs::Adjacent, 13, 1.1),
        &[&[300, 9], &[1, 1], &[2], &[1]],
    ));
    cases
}

/// As in a decoder, where a GPU may do all of it in one kernel.
fn rotate_and_attend([heads, kv_heads, head_dim]: [usize; 3], rope: Rope, schedule: &[&[usize]]) -> Case {
    Case::new(
        format!("rotation and attention {heads}/{kv_heads} of {head_dim}"),
        steps(schedule),
        |g, random| {
            let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| input(g, &[heads, head_dim]));
            let (q, k) = (norm(g, random, q)?, norm(g, random, k)?);
            let (q, k, state) = (g.rope(q, &rope)?, g.rope(k, &rope)?, g.kv_state(kv_heads, head_dim)?);
            g.cache_write(k, v, state)?;
            Ok(vec![g.attention(q, state, 0.125, None)?])
        },
    )
}

pub fn quantized_cache() -> Vec<Case> {
    // Each block has its own scale, so that taking another's shows.
    let uneven = |values: &mut [f32]| {
        values.iter_mut().enumerate().for_each(|(at, value)| *value /= (1 + at / 32 % 7) as f32);
    };
    let schedule: &[&[usize]] = &[&[262, 3], &[1, 1], &[2]];
    let cases = [
        rotate_and_attend([4, 2, 96], rope(RopePairs::Halves, 48, 1.0), schedule),
        attend([1, 1, 160], 1.0, Some(100), schedule),
    ];
    cases.map(|case| case.cache_type(DType::Q8_0).edit_input(uneven)).into()
}

/// A product of each form and a long context, for every option that a measurement may choose.
pub fn tuned() -> Vec<Case> {
    let schedule: &[&[usize]] = &[&[1], &[3], &[4, 3], &[13], &[35], &[70], &[201]];
    vec![
        gated([DType::Q4_0; 2], 2208, 75, true, schedule),
        attend([2, 1, 32], 1.0, None, &[&[700, 330], &[1], &[1, 1]]),
    ]
}

fn attend(
    [heads, kv_heads, head_dim]: [usize; 3],
    scale: f32,
    window: Option<usize>,
    schedule: &[&[usize]],
) -> Case {
    let name = format!("attention {heads}/{kv_heads} of {head_dim}, scale {scale}, window {window:?}");
    Case::new(name, steps(schedule), |g, _| {
        let (q, k) = (strided_input(g, &[heads, head_dim])?, input(g, &[kv_heads, head_dim]));
        let (v, state) = (strided_input(g, &[kv_heads, head_dim])?, g.kv_state(kv_heads, head_dim)?);
        g.cache_write(k, v, state)?;
        Ok(vec![g.attention(q, state, scale, window)?])
    })
}

/// Settings of attention besides its operands, each strong enough that leaving it out shows.
#[derive(Debug, Clone, Copy, Default)]
pub struct Settings {
    pub causal: bool,
    pub window: Option<usize>,
    pub logit_cap: Option<f32>,
    pub sinks: bool,
}

impl Settings {
    pub fn record(self, g: &mut Builder, random: &mut Random, op: Attention, heads: usize) -> Result<Tensor> {
        let Self { causal, window, logit_cap, sinks } = self;
        let sinks =
            sinks.then(|| vector(random, heads).map(|x| 4.0 * x)).transpose()?.map(|sinks| g.weight(sinks));
        g.attention_with(Attention { causal, window, logit_cap, sinks, ..op })
    }
}

fn attend_with(
    [heads, kv_heads, key_dim, value_dim]: [usize; 4],
    settings: Settings,
    schedule: &[&[usize]],
) -> Case {
    let name = format!("attention {heads}/{kv_heads} of {key_dim} and {value_dim}, {settings:?}");
    Case::new(name, steps(schedule), |g, random| {
        let [q, k, v] =
            [[heads, key_dim], [kv_heads, key_dim], [kv_heads, value_dim]].map(|dims| input(g, &dims));
        let state = g.cache_state(kv_heads, [key_dim, value_dim], CacheKind::Pages)?;
        g.cache_write(k, v, state)?;
        Ok(vec![settings.record(g, random, Attention::new(q, Keys::Cached(state), 0.6), heads)?])
    })
}

/// The keys are joined from two parts, and only the second rotates.
fn latent_attention([heads, rank, rotated]: [usize; 3], pairs: RopePairs, schedule: &[&[usize]]) -> Case {
    Case::new(
        format!("latent attention of {heads} heads of {rank} and {rotated}"),
        steps(schedule),
        |g, _| {
            let (q, rope) = (
                strided_input(g, &[heads, rank + rotated])?,
                Rope { first: rank, ..rope(pairs, rotated / 2, 1.1) },
            );
            let (latent, wide) = (input(g, &[1, rank]), input(g, &[1, rotated + 3]));
            let turning = g.slice(wide, 2, 3..3 + rotated)?;
            let k = g.join_heads(latent, turning)?;
            let (k, q) = (g.rope(k, &rope)?, g.rope(q, &rope)?);
            let state = g.latent_cache(k, rank)?;
            Ok(vec![g.attention(q, state, (rank as f32).powf(-0.25), None)?])
        },
    )
}

/// For all tokens, and for outputs that are single rows and longer runs of a picture.
fn two_way_attention(window: Option<usize>) -> Case {
    let mut steps = steps(&[&[300, 12], &[6, 1], &[1, 1]]);
    steps[0].segments[0].two_way = vec![3..9, 20..290];
    steps[1].segments[0].two_way.push(298..305);
    steps[0].outputs = (0..312).filter(|row| row % 50 < 20 || row % 50 == 27).collect();
    Case::new(format!("attention both ways, window {window:?}"), steps, |g, _| {
        let ([q, k, v], state) = ([2, 1, 1].map(|heads| input(g, &[heads, 32])), g.kv_state(1, 32)?);
        g.cache_write(k, v, state)?;
        let (wanted, plain) = (g.select_outputs(q)?, Attention::new(q, Keys::Cached(state), 0.6));
        [q, wanted]
            .into_iter()
            .map(|q| g.attention_with(Attention { q, causal: true, two_way: true, window, ..plain }))
            .collect()
    })
}

pub fn attention_settings() -> Vec<Case> {
    // Tiles, short segments across a page's end, and lone tokens whose pages are split.
    let schedule: &[&[usize]] = &[&[317, 3], &[6, 1], &[1, 1]];
    let causal = Settings { causal: true, ..Settings::default() };
    vec![
        attend_with([4, 2, 64, 32], Settings { logit_cap: Some(1.5), sinks: true, ..causal }, schedule),
        attend_with([2, 2, 24, 72], Settings::default(), schedule),
        attend_with(
            [1, 1, 32, 32],
            Settings { window: Some(4), sinks: true, ..Settings::default() },
            schedule,
        ),
        latent_attention([3, 64, 32], RopePairs::Adjacent, schedule),
        latent_attention([2, 160, 32], RopePairs::Halves, &[&[70], &[1]]).cache_type(DType::Q8_0),
        two_way_attention(Some(30)),
        attend_with([2, 2, 192, 128], causal, &[&[70], &[1]]).cache_type(DType::Q8_0),
        attend_with([2, 2, 32, 96], causal, &[&[70], &[1]]).cache_type(DType::Q8_0),
    ]
}

pub fn attention() -> Vec<Case> {
    // Prefill and decode, alone and mixed, across page ends, and long enough to be split.
    let mixed: &[&[usize]] = &[&[1, 70, 3], &[1, 1, 61], &[0, 1, 1], &[5, 259, 0], &[1, 2, 1], &[0, 1]];
    let short: &[&[usize]] = &[&[67], &[1]];
    vec![
        attend([6, 2, 64], 1.0, None, mixed),
        attend([2, 1, 128], 0.7, Some(100), mixed),
        attend([1, 1, 80], 1.0, Some(5), mixed),
        attend([2, 1, 256], 0.5, None, short),
        attend([3, 1, 8], 100.0, None, short),
        // Enough workgroups to be cut into slices.
        attend([34, 2, 32], 1.0, None, &[&[35]]),
        attend([34, 2, 8], 1.0, None, &[&[35]]),
        // Keys and values past the range of f16.
        attend([2, 2, 32], 1e-11, None, short).input_scale(1e6),
    ]
}

pub fn real_dimensions() -> Vec<Case> {
    use DType::*;
    let schedule: &[&[usize]] = &[&[1], &[5], &[9], &[20], &[100], &[200]];
    let long: &[&[usize]] = &[&[700, 20], &[1], &[1, 1], &[8]];
    vec![
        rotate_and_attend([32, 32, 128], rope(RopePairs::Adjacent, 64, 1.0), long),
        rotate_and_attend([16, 2, 128], rope(RopePairs::Halves, 64, 1.0), long),
        rotate_and_attend([32, 4, 64], rope(RopePairs::Adjacent, 32, 1.0), long).cache_type(Q8_0),
        latent_attention([20, 512, 64], RopePairs::Adjacent, long),
        latent_attention([20, 512, 64], RopePairs::Adjacent, long).cache_type(Q8_0),
        two_way_attention(None),
        residual(Q5_K, 11008, 2048, schedule),
        projections([Q4_0; 3], 2048, [2048, 256, 256], schedule),
        projections([Q4_K, Q4_K, Q6_K], 2048, [2048, 256, 256], schedule),
        projections([Q4_0; 3], 4096, [4096; 3], &[&[1], &[4], &[9], &[32], &[193]]),
        gated([Q4_K; 2], 2048, 11008, false, &[&[1], &[4], &[9], &[32], &[193]]),
        gated([Q4_0; 2], 2048, 5632, false, schedule),
        residual(Q6_K, 11008, 2048, schedule),
        residual(Q4_0, 11008, 4096, &[&[1], &[4], &[9], &[32], &[193]]),
        residual(F16, 4096, 4096, schedule),
        residual(Q6_K, 2048, 151_936, &[&[1]]),
        attend([32, 4, 64], 0.5, None, &[&[512], &[1]]),
        attend([16, 2, 128], 0.5, None, &[&[512], &[1]]),
        attend([2, 2, 128], 0.5, None, &[&[2100], &[2100], &[1]]),
        super::sampling::filters(32_000, 2),
        super::sampling::filters(151_936, 2),
    ]
}
