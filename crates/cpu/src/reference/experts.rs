//! A mixture of experts, a row at a time.

use pewter_graph::{Experts, Gating, Result, Route, Scoring, Stack};

use super::rows::activate;
use super::steps::{dot, sigmoid, weight, wide};
use crate::executor::{Call, weight_of};

pub fn route(op: &Route, call: Call, row: usize, out: &mut [f32]) -> Result<()> {
    let (logits, scales) = (wide(call.rows(op.logits).row(row)), weight(call.graph, op.scales)?);
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
    let score = |expert: usize| match op.scoring {
        Scoring::Softmax => (logits[expert] - top).exp() / total,
        Scoring::Sigmoid => sigmoid(logits[expert]),
    };
    // Without a bias the logits are in the order of the scores, and do not underflow.
    let bias = op.bias.map(|bias| weight(call.graph, bias)).transpose()?;
    let merit = |expert: usize| bias.as_ref().map_or(logits[expert], |bias| score(expert) + bias[expert]);
    let mut chosen = Vec::from_iter(0..logits.len());
    chosen.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
    if let Some(groups) = op.groups {
        let each = logits.len() / groups.count;
        let of_group = |group: usize| -> f64 {
            let members = chosen.iter().filter(|&&expert| expert / each == group);
            members
                .take(if op.scoring == Scoring::Softmax { 1 } else { 2 })
                .map(|&expert| merit(expert))
                .sum()
        };
        let mut best = Vec::from_iter(0..groups.count);
        best.sort_by(|&a, &b| of_group(b).total_cmp(&of_group(a)));
        chosen.retain(|expert| best[..groups.kept].contains(&(expert / each)));
    }
    chosen.truncate(op.choices);
    let sum = chosen.iter().copied().map(score).sum::<f64>() + f64::from(Route::LEAST_SUM);
    for (out, expert) in out.as_chunks_mut().0.iter_mut().zip(chosen) {
        *out =
            [expert as f32, (score(expert) / if op.renormalize { sum } else { 1.0 } * scales[expert]) as f32];
    }
    Ok(())
}

pub fn experts(op: &Experts, call: Call, row: usize, out: &mut [f32]) -> Result<()> {
    let (x, inner) = (wide(call.rows(op.x).row(row)), weight_of(call.graph, op.down.weight).columns());
    let mut sums = vec![0.0; out.len()];
    for &[expert, share] in call.rows(op.routes).row(row).as_chunks().0 {
        let project = |Stack { weight, first_row, bias }: Stack, x: &[f64], rows: usize| {
            let (stack, expert) = (weight_of(call.graph, weight), expert as usize);
            let matrix = wide(&stack.rows_to_f32(expert * stack.dims()[1] + first_row, rows)?);
            let bias =
                bias.map_or(Ok(vec![0.0; rows]), |bias| weight_of(call.graph, bias).rows_to_f32(expert, 1))?;
            Result::Ok(Vec::from_iter(
                matrix.chunks(x.len()).zip(wide(&bias)).map(|(row, bias)| dot(row, x) + bias),
            ))
        };
        let up = op.up.map_or(Ok(vec![1.0; inner]), |up| project(up, &x, inner))?;
        let both = project(op.gate, &x, inner)?.into_iter().zip(up);
        let hidden = Vec::from_iter(both.map(|(gate, up)| match op.gating {
            Gating::Plain(activation) => activate(activation, gate) * up,
            Gating::Clamped { alpha, limit } => {
                let (gate, up) = (gate.min(limit.into()), up.clamp((-limit).into(), limit.into()));
                gate * sigmoid(f64::from(alpha) * gate) * (up + 1.0)
            }
        }));
        for (sum, result) in sums.iter_mut().zip(project(op.down, &hidden, x.len())?) {
            *sum += f64::from(share) * result;
        }
    }
    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
    Ok(())
}
