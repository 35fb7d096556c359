//! An op that does not depend on a step, as data: the tensor library can apply it, and it can be recorded in a graph.

use pewter_graph::{Builder, DType, Function, Norm, Origin, Result, RopePairs, Tensor, View, Window};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    TokensFirst,
    HeadsFirst,
}

/// Its operands are in the order of the library's arguments, and a mask comes last. A norm's scale and shift are operands too.
#[derive(Debug, Clone)]
pub enum Op {
    Map(Function),
    Concat { axis: usize },
    Upsample,
    Softmax,
    Norm(Norm),
    GroupNorm(usize, Norm),
    Rope { theta: f32, axes: Vec<usize>, positions: Vec<f32>, pairs: RopePairs, layout: Layout },
    Embedding { ids: Vec<u32> },
    Gemm { alpha: f32, beta: f32 },
    Linear,
    Conv2d(Window),
    Attention { layout: Layout, scale: Option<f32>, causal: bool, padding: bool },
}

pub const MATMUL: Op = Op::Gemm { alpha: 1.0, beta: 0.0 };

pub fn layer_norm(eps: f32) -> Norm {
    Norm { centred: true, ..Norm::rms(None, eps) }
}

pub fn ada_layer_norm(eps: f32) -> Norm {
    Norm { scale_offset: 1.0, ..layer_norm(eps) }
}

/// An operand's values in row-major order, already rounded to its type.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub dims: Vec<usize>,
    pub values: Vec<f64>,
}

impl Op {
    /// What a graph takes as further operands, and the library as settings.
    pub fn tables(&self) -> Vec<Array> {
        match self {
            Self::Embedding { ids } => {
                let values = ids.iter().map(|&id| id.into()).collect();
                vec![Array { dtype: DType::U32, dims: vec![ids.len()], values }]
            }
            Self::Rope { theta, axes, positions, layout, .. } => {
                let angles = positions.iter().zip(axes.iter().cycle()).flat_map(|(&position, &size)| {
                    let period = move |even: usize| f64::from(*theta).powf(even as f64 / size as f64);
                    (0..size).step_by(2).map(move |even| f64::from(position) / period(even))
                });
                let (tokens, pairs) = (positions.len() / axes.len(), axes.iter().sum::<usize>() / 2);
                let dims =
                    if *layout == Layout::TokensFirst { [tokens, 1, pairs] } else { [1, tokens, pairs] };
                let table = |part| Array {
                    dtype: DType::F32,
                    dims: dims.into(),
                    values: angles.clone().map(part).collect(),
                };
                [f64::cos, f64::sin].map(table).into()
            }
            _ => Vec::new(),
        }
    }

    /// Records nodes that leave its result in `out`. The tables follow the other `operands`.
    pub fn record(&self, g: &mut Builder, operands: &[Option<Tensor>], mut out: Tensor) -> Result<()> {
        let optional = |index: usize| operands.get(index).copied().flatten();
        let given = |index: usize| optional(index).expect("the op needs this operand");
        let (x, affine) = (given(0), |norm| Norm { scale: optional(1), shift: optional(2), ..norm });
        let dims = view(g, x).dims;
        let result = match *self {
            Self::Map(function) => g.map(function, &Vec::from_iter((0..operands.len()).map(given)))?,
            Self::Concat { axis } => {
                let mut start = 0;
                for &part in operands.iter().flatten() {
                    let end = start + view(g, part).dims[axis];
                    g.slice(out, axis, start..end).and_then(|place| g.store(part, place))?;
                    start = end;
                }
                return Ok(());
            }
            Self::Upsample => {
                let (outer, &[height, width]) = dims.split_last_chunk().unwrap();
                let planes = g.reshape_all(x, &[outer.iter().product(), height, width])?;
                let (View { dims, strides, offset }, root) = (view(g, planes), root(g, planes));
                let strides = [strides[0], strides[1], 0, strides[2], 0];
                let repeated = g.strided(root, offset, &[dims[0], height, 2, width, 2], &strides)?;
                g.copy(repeated)?
            }
            Self::Softmax => g.softmax(x)?,
            Self::Norm(norm) => g.norm(x, affine(norm))?,
            Self::GroupNorm(groups, norm) => {
                let planes = g.reshape_all(x, &[dims[0], dims[1], dims[2..].iter().product()])?;
                g.group_norm(planes, groups, affine(norm))?
            }
            Self::Rope { pairs, .. } => g.rotate(x, given(1), given(2), pairs)?,
            Self::Embedding { .. } => g.gather(x, given(1))?,
            Self::Gemm { alpha, beta } => {
                g.matmul(x, given(1), alpha, optional(2).filter(|_| beta != 0.0).map(|c| (c, beta)))?
            }
            Self::Linear => {
                let (&k, outer) = dims.split_last().unwrap();
                let rows = g.reshape_all(x, &[outer.iter().product(), k])?;
                if matches!(g.info(given(1)).origin, Origin::Weight(_)) {
                    g.linear(rows, given(1), optional(2))?
                } else {
                    let columns = g.transpose(given(1), 0, 1)?;
                    g.matmul(rows, columns, 1.0, optional(2).map(|bias| (bias, 1.0)))?
                }
            }
            Self::Conv2d(window) => g.conv2d(x, given(1), optional(2), window)?,
            Self::Attention { layout, scale, causal, padding } => {
                let mut heads_first = |x: Tensor| {
                    let batched =
                        g.reshape_all(x, [&[1], &view(g, x).dims[..]].concat().last_chunk::<4>().unwrap())?;
                    if layout == Layout::TokensFirst { g.transpose(batched, 1, 2) } else { Ok(batched) }
                };
                let heads = [heads_first(x)?, heads_first(given(1))?, heads_first(given(2))?];
                out = heads_first(out)?;
                let mut mask = optional(3);
                if let Some(mask) = mask.as_mut().filter(|_| padding) {
                    let keys = g.shape(*mask).innermost();
                    *mask = g.reshape_all(*mask, &[view(g, *mask).len() / keys, 1, 1, keys])?;
                }
                g.attend(heads, mask, scale.unwrap_or((dims[dims.len() - 1] as f32).sqrt().recip()), causal)?
            }
        };
        // The result goes straight to `out` if that has a view of its shape. Either way it is rounded only once.
        g.retype(result, g.info(out).dtype)?;
        let (own, wanted) = (view(g, result).dims, view(g, out));
        match wanted.reshape(&own)? {
            Some(_) => g.reshape_all(out, &own).and_then(|out| g.store(result, out)),
            None => g.reshape_all(result, &wanted.dims).and_then(|result| g.store(result, out)),
        }
    }
}

fn view(g: &Builder, x: Tensor) -> View {
    let info = g.info(x);
    View { dims: info.shape.fixed_dims().unwrap(), strides: info.strides.clone(), offset: info.offset }
}

fn root(g: &Builder, x: Tensor) -> Tensor {
    if let Origin::View(root) = g.info(x).origin { root } else { x }
}
