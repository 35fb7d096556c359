//! What fast math may do to kernels whose answers stay right: change last bits, and fold a NaN away.

use std::sync::Arc;

use pewter_graph::{Builder, DType, Graph, Sampled, Sampling, Step};
use pewter_runtime::{Compiled, Faults, Tier};

use crate::cases::decoder::{linear, norm};
use crate::harness::random::{Random, matrix};
use crate::harness::{TABLE_ROWS, steps};
use crate::trust::User;

const SUM: &str = "var value = fma(sums.x, scale, extra.bias);";

/// Attention, and then a norm, a head of 300 logits and the sampler.
fn model() -> Graph {
    let (mut builder, random) = (Builder::new(), &mut Random(9));
    let g = &mut builder;
    let table = g.weight(matrix(random, DType::F32, TABLE_ROWS, 64));
    let x = g.embed(table).unwrap();
    let q = linear(g, random, x, DType::F32, 32, false).and_then(|q| g.reshape(q, &[1, 32])).unwrap();
    let state = g.kv_state(1, 32).unwrap();
    g.cache_write(q, q, state).unwrap();
    let attended = g.attention(q, state, 0.2, None).and_then(|heads| g.reshape(heads, &[32])).unwrap();
    let normed = g.select_outputs(attended).and_then(|wanted| norm(g, random, wanted)).unwrap();
    let sampled =
        linear(g, random, normed, DType::F32, 300, false).and_then(|logits| g.sample(logits)).unwrap();
    g.output(sampled).unwrap();
    builder.finish()
}

/// Whose compiler makes `edit` to the kernels whose label has `label` in it.
fn user(label: &'static str, edit: impl Fn(String) -> String + Send + Sync + 'static) -> Option<User> {
    let edit = move |name: &str, source: String| if name.contains(label) { edit(source) } else { source };
    let mut user = User::with(Faults { edit_kernel: Some(Arc::new(edit)), ..Faults::default() })?;
    user.options.max_tier = Some(Tier::Portable);
    Some(user)
}

fn inexact(compiled: &Compiled) -> Vec<&str> {
    compiled.loads[0].verdict.inexact.iter().map(String::as_str).collect()
}

#[test]
fn a_last_bit_that_depends_on_the_step_is_found_and_remembered() {
    // Only the last row of the longest exact step is off.
    let nudge = format!("{SUM} if row == 7u {{ value = bitcast<f32>(bitcast<u32>(value) ^ 1u); }}");
    let Some(mut user) = user("300x32", move |source| source.replace(SUM, &nudge)) else { return };
    for _ in 0..2 {
        let (compiled, warnings) = user.load_graph(&model()).unwrap();
        assert!(inexact(&compiled).contains(&"matvec F32 300x32"), "{:?}", compiled.loads);
        assert!(!inexact(&compiled).contains(&"matvec F32 32x64"), "{:?}", compiled.loads);
        assert_eq!((warnings.len(), compiled.gpus[0].target().demotions.len()), (0, 0), "{warnings:?}");
        user.options.faults = Faults::default();
    }
    user.options.repeat_self_check = true;
    let (compiled, warnings) = user.load_graph(&model()).unwrap();
    assert_eq!((inexact(&compiled), warnings), (Vec::new(), Vec::new()));
}

#[test]
fn attention_is_compared_too() {
    let drift = |source: String| {
        let signature = "(words: vec2<u32>) -> vec4<f32>";
        let scaled = "return unpack_exactly(words) * (1.0 + 1e-6 * f32(step_data[TOKEN_COUNT]));";
        source.replace("fn unpack_halves(", "fn unpack_exactly(")
            + &format!("fn unpack_halves{signature} {{ {scaled} }}")
    };
    let Some(user) = user("attention", drift) else { return };
    let (compiled, warnings) = user.load_graph(&model()).unwrap();
    assert!(inexact(&compiled).iter().any(|name| name.starts_with("attention")), "{:?}", compiled.loads);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn a_head_that_folds_a_nan_away_costs_a_warning() {
    let fold = format!("{SUM} if (bitcast<u32>(value) & 0x7f800000u) == 0x7f800000u {{ value = 0.0; }}");
    let Some(user) = user("mat", move |source| source.replace(SUM, &fold)) else { return };
    let (compiled, warnings) = user.load_graph(&model()).unwrap();
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.contains("300x32") && !warning.contains("32x64") && warning.contains("NaN"), "{warning}");
    assert!(!compiled.device.contains("cpu") && inexact(&compiled).is_empty());
}

#[test]
fn a_sampler_that_misses_a_nan_runs_on_the_cpu() {
    // The logit is passed over, and the others are drawn from.
    let Some(user) = user("sample", |source| source.replace("best = Best(-MASKED, -1.0);", "")) else {
        return;
    };
    let mut g = Builder::new();
    let logits = g.input(pewter_graph::Shape::new(pewter_graph::Rows::Outputs, &[300]));
    let sampled = g.sample(logits).unwrap();
    g.output(sampled).unwrap();
    let (mut compiled, warnings) = user.load_graph(&g.finish()).unwrap();
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.contains("not finite") && warning.contains("on the CPU"), "{warning}");

    let step = Step { outputs: vec![0], sampling: vec![Sampling::greedy()], ..steps(&[&[1]]).remove(0) };
    let values: [f32; 300] = std::array::from_fn(|token| if token == 9 { f32::NAN } else { 1.0 });
    compiled.program.reserve(step.needs()).unwrap();
    compiled.program.write(logits, bytemuck::cast_slice(&values)).unwrap();
    compiled.program.submit(&step, &[sampled]).unwrap();
    let drawn: Sampled = bytemuck::pod_read_unaligned(&compiled.program.wait().unwrap()[0]);
    assert_eq!(drawn.token, Sampled::NOT_FINITE);
}
