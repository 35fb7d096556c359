//! The kernels that fused nodes take, and the operands that a product refuses.

use std::sync::Arc;

use pewter_gpu::internals::lower;
use pewter_gpu::{Profile, Target};
use pewter_graph::DType::{F16, F32};
use pewter_graph::{Adapter, Builder, Graph, LinearOptions, Result, Scales, Tensor, Weight};
use pewter_runtime::{Faults, Network};

use crate::cases::decoder::{self, input};
use crate::cases::linear::{FUSED, Record};
use crate::harness::random::Random;
use crate::trust::User;

fn graph(record: Record) -> Graph {
    let mut g = Builder::new();
    record(&mut g, &mut Random(1)).unwrap().into_iter().for_each(|result| _ = g.output(result).unwrap());
    g.finish()
}

fn kernels(record: Record) -> Vec<&'static str> {
    let target = Target::new(&"apple-m1".parse::<Profile>().unwrap().caps(), None);
    lower(&graph(record), &target)
        .unwrap()
        .dispatches
        .iter()
        .map(|dispatch| dispatch.kernel.template)
        .collect()
}

#[test]
fn fused_nodes_take_no_kernels_of_their_own() {
    let found = Vec::from_iter(FUSED.iter().map(|&(name, record, _)| (name, kernels(record).join(" "))));
    assert_eq!(found, Vec::from_iter(FUSED.iter().map(|&(name, _, expected)| (name, expected.to_owned()))));
}

#[test]
fn sound_fused_kernels_pass_the_self_check() {
    let Some(user) = User::with(Faults::default()) else { return };
    let network = Network::open(&user.options).unwrap();
    FUSED.iter().for_each(|&(_, record, _)| drop(network.compile(&graph(record)).unwrap()));
    let files = user.options.cache_dir.as_ref().unwrap().join("verdicts-v2").read_dir().unwrap();
    let verdicts = Vec::from_iter(files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    // Each finding ends by saying what is done about it.
    assert!(verdicts.len() > FUSED.len() && !verdicts.concat().contains(", so it "), "{verdicts:?}");
}

#[test]
fn a_norm_and_its_projections_fuse_in_any_order() {
    fn record<const APART: bool>(g: &mut Builder, random: &mut Random) -> Result<Vec<Tensor>> {
        let x = input(g, &[64]);
        let (normed, mut results) = (decoder::norm(g, random, x)?, Vec::new());
        for _ in 0..2 {
            results.extend(APART.then(|| g.softmax(x)).transpose()?);
            results.push(decoder::linear(g, random, normed, F16, 32, false)?);
        }
        Ok(results)
    }
    assert_eq!(kernels(record::<true>), [kernels(record::<false>), vec!["softmax"; 2]].concat());
}

#[test]
fn operands_that_do_not_suit_a_product_are_refused() {
    let g = &mut Builder::new();
    let mut zeros = |dims: &[usize]| {
        g.weight(
            Weight::new("w", F32, dims, Arc::new(vec![0; 4 * dims.iter().product::<usize>()]), 0).unwrap(),
        )
    };
    let [matrix, stack, plane, down, up] =
        [&[8, 256][..], &[2, 8, 256], &[1, 2], &[4, 256], &[8, 4]].map(&mut zeros);
    let x = input(g, &[256]);
    let with_scales = |block| LinearOptions { scales: Some(Scales { plane, block }), ..Default::default() };
    let with_adapter =
        |up, scale| LinearOptions { adapter: Some(Adapter { down, up, scale }), ..Default::default() };
    for (weight, options, cause) in [
        (stack, LinearOptions::default(), "expected a matrix"),
        (matrix, with_scales([8, 64]), "a multiple of 128"),
        (matrix, with_scales([0, 128]), "blocks of [0, 128]"),
        (matrix, with_scales([4, 128]), "needs scales of [2, 2]"),
        (matrix, with_adapter(down, 1.0), "second matrix of [8, 4]"),
        (matrix, with_adapter(up, f32::NAN), "finite"),
    ] {
        let error = g.linear_with(x, weight, None, options).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
