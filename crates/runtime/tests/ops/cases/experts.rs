//! Routing, and the products of a mixture of experts. Logits are inputs, so that both sides make the same choices.

use pewter_graph::Activation::{GeluTanh, ReluSquared, Silu};
use pewter_graph::DType::{self, BF16, F16, IQ3_S, MXFP4, Q4_K, Q6_K, Q8_0};
use pewter_graph::Scoring::{Sigmoid, Softmax};
use pewter_graph::{Builder, Experts, Gating, Groups, Result, Route, Scoring, Stack, Tensor};

use super::decoder::{input, norm, strided_input};
use super::linear::weight;
use crate::harness::random::{Random, vector};
use crate::harness::{Case, steps};

const CLAMPED: Gating = Gating::Clamped { alpha: 1.702, limit: 0.6 };

/// With whether it renormalises.
type How = (Scoring, bool, Option<Groups>);

fn route(
    g: &mut Builder,
    random: &mut Random,
    logits: Tensor,
    choices: usize,
    (scoring, renormalize, groups): How,
) -> Result<Tensor> {
    let count = g.shape(logits).last();
    let (scales, bias) =
        (g.weight(vector(random, count)), (scoring == Sigmoid).then(|| g.weight(vector(random, count))));
    g.route(Route { logits, choices, scoring, bias, renormalize, scales, groups })
}

fn routing(count: usize, choices: usize, how: How) -> Case {
    Case::new(format!("{choices} of {count} by {how:?}"), steps(&[&[1], &[9]]), |g, random| {
        let logits = strided_input(g, &[count])?;
        let routes = route(g, random, logits, choices, how)?;
        // Apart, so that the numbers' size hides no error in the weights.
        (0..2).map(|part| g.slice(routes, 2, part..part + 1)).collect()
    })
    .input_scale(4.0)
}

#[derive(Debug, Clone, Copy)]
pub struct Mixture {
    /// Of `gate`, `up` and `down`.
    pub types: [DType; 3],
    pub count: usize,
    pub choices: usize,
    /// The model's, and an expert's.
    pub widths: [usize; 2],
    /// With a squared ReLU it has no `up`.
    pub gating: Gating,
    /// `gate` and `up` are one tensor.
    pub joined: bool,
    pub bias: bool,
    /// It has a norm before it and a residual after it.
    pub in_layer: bool,
}

impl Mixture {
    pub const SMALL: Self = Self {
        types: [Q8_0; 3],
        count: 5,
        choices: 2,
        widths: [96, 64],
        gating: Gating::Plain(Silu),
        joined: false,
        bias: false,
        in_layer: true,
    };

    pub fn record(self, g: &mut Builder, random: &mut Random, x: Tensor, logits: Tensor) -> Result<Tensor> {
        let Self { types, count, widths: [width, inner], gating, .. } = self;
        let routes = route(g, random, logits, self.choices, (Softmax, true, None))?;
        let mut stack = |dtype: DType, dims: [usize; 2], rows: usize| -> Result<Stack> {
            let bias = self.bias.then(|| weight(g, random, F16, &[count, rows])).transpose()?;
            Ok(Stack { weight: weight(g, random, dtype, &[count, dims[0], dims[1]])?, first_row: 0, bias })
        };
        let gate = stack(types[0], [inner << usize::from(self.joined), width], inner)?;
        let (apart, down) =
            (stack(types[1], [inner, width], inner)?, stack(types[2], [width, inner], width)?);
        let up = if self.joined { Stack { weight: gate.weight, first_row: inner, ..apart } } else { apart };
        let up = (gating != Gating::Plain(ReluSquared)).then_some(up);
        let normed = if self.in_layer { norm(g, random, x)? } else { x };
        let sum = g.experts(Experts { x: normed, routes, gate, up, down, gating })?;
        if self.in_layer { g.add(x, sum) } else { Ok(sum) }
    }

    fn case(self, schedule: &[&[usize]]) -> Case {
        Case::new(format!("{self:?}"), steps(schedule), |g, random| {
            let x = if self.in_layer {
                input(g, &self.widths[..1])
            } else {
                strided_input(g, &self.widths[..1])?
            };
            let logits = input(g, &[self.count]);
            let sum = self.record(g, random, x, logits)?;
            // Without the residual, whose size would hide an error.
            Ok(vec![if self.in_layer {
                g.map(pewter_graph::Function::AddScaled(-1.0), &[sum, x])?
            } else {
                sum
            }])
        })
    }
}

/// Once of heads at one stride, and once of rows that lie further apart.
fn head_products(dtype: DType, dims @ [heads, _, k]: [usize; 3], schedule: &[&[usize]]) -> Case {
    Case::new(format!("a product by heads with {dtype} {dims:?}"), steps(schedule), |g, random| {
        let (weight, inputs) = (
            weight(g, random, dtype, &dims)?,
            [input(g, &[heads, k + 8]), strided_input(g, &[heads, k + 8])?],
        );
        let product = |x| g.slice(x, 2, 0..k).and_then(|x| g.head_linear(x, weight));
        inputs.into_iter().map(product).collect()
    })
}

pub fn experts() -> Vec<Case> {
    const FORMS: &[&[usize]] = &[&[1], &[3], &[70]];
    let small = Mixture::SMALL;
    vec![
        routing(5, 5, (Softmax, false, None)),
        routing(300, 10, (Softmax, true, None)),
        routing(37, 4, (Sigmoid, true, None)),
        routing(48, 5, (Sigmoid, true, Some(Groups { count: 6, kept: 2 }))),
        routing(20, 6, (Softmax, false, Some(Groups { count: 5, kept: 2 }))),
        routing(6, 2, (Softmax, true, None))
            .edit_input(|logits| logits.iter_mut().for_each(|logit| *logit = logit.signum())),
        // So many that pairs are also prepared, and then grouped, before there are tiles.
        Mixture { types: [MXFP4; 3], gating: CLAMPED, bias: true, count: 9, ..small }.case(&[
            &[1],
            &[3],
            &[6],
            &[10],
            &[70],
        ]),
        Mixture { types: [BF16; 3], gating: Gating::Plain(GeluTanh), joined: true, in_layer: false, ..small }
            .case(FORMS),
        Mixture { gating: Gating::Plain(ReluSquared), ..small }.case(FORMS),
        head_products(Q8_0, [3, 64, 96], FORMS),
        Mixture { types: [Q4_K, IQ3_S, Q6_K], count: 9, choices: 3, widths: [256, 256], ..small }.case(FORMS),
    ]
}

/// For buffers of 4000 bytes, which hold three of these experts.
pub fn in_pieces() -> Vec<Case> {
    vec![Mixture { widths: [32, 32], gating: CLAMPED, bias: true, ..Mixture::SMALL }.case(&[
        &[1],
        &[3],
        &[6],
        &[9],
        &[70],
    ])]
}

/// Those of GLM-4.7-Flash, of Qwen3 30B-A3B, of gpt-oss with fewer experts, and of Gemma 4 26B-A4B.
pub fn real_dimensions() -> Vec<Case> {
    const ROWS: &[&[usize]] = &[&[1], &[7], &[14], &[30], &[200]];
    let real = |types, count, choices, widths| Mixture { types, count, choices, widths, ..Mixture::SMALL };
    vec![
        head_products(Q8_0, [20, 512, 192], ROWS),
        head_products(BF16, [20, 256, 512], ROWS),
        real([Q4_K, Q4_K, Q6_K], 128, 8, [2048, 768]).case(ROWS),
        Mixture { gating: CLAMPED, bias: true, ..real([MXFP4; 3], 16, 4, [2880, 2880]) }.case(&[
            &[1],
            &[7],
            &[10],
            &[60],
        ]),
        Mixture { joined: true, ..real([IQ3_S, IQ3_S, Q8_0], 32, 8, [2816, 704]) }.case(ROWS),
    ]
}
