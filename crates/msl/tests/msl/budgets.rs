//! What the rules of thumb take of a Mac: threadgroup memory, registers, and time in one piece.

use std::collections::BTreeMap;
use std::process::Command;

use pewter_gpu::internals::{Shader, lower, pack_step};
use pewter_gpu::{Profile, Target};
use pewter_graph::{DType, Graph, PAGE_TOKENS, Segment, Step, Token};

use crate::graphs;

fn apple_silicon() -> Target {
    Target::new(&"apple-m1".parse::<Profile>().unwrap().caps(), None)
}

fn every_kind_of_kernel() -> Vec<Graph> {
    let products = [DType::Q4_K, DType::Q6_K, DType::BF16].map(graphs::every_form_of).into();
    [graphs::layers(), graphs::tensor_ops(), graphs::a_product_of_every_type(0), products].concat()
}

#[test]
#[ignore = "takes minutes"]
fn a_radeon_spills_no_registers() {
    let radeon = Target::new(&"radeon-5500m".parse::<Profile>().unwrap().caps(), None);
    let spills = |graph: &Graph, target: &Target| {
        let folder = tempfile::tempdir().unwrap();
        pewter_gpu::export(graph, target, folder.path()).unwrap();
        let tool = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/bench/radeon.py");
        !Command::new("python3").arg(tool).arg(folder.path()).status().unwrap().success()
    };
    let spilling = every_kind_of_kernel()
        .into_iter()
        .filter(|graph| spills(graph, &radeon) | spills(graph, &apple_silicon()));
    assert_eq!(spilling.count(), 0);
}

#[test]
fn apple_silicon_takes_at_most_16_kib_in_a_threadgroup() {
    let graphs = every_kind_of_kernel();
    let dispatches = graphs.iter().flat_map(|graph| lower(graph, &apple_silicon()).unwrap().dispatches);
    let dispatches = BTreeMap::from_iter(dispatches.map(|dispatch| (dispatch.kernel.key(), dispatch)));
    let mut most = BTreeMap::new();
    for dispatch in dispatches.values() {
        let variables = Shader::new(dispatch).unwrap().workgroup_bytes();
        let bytes: usize = variables.iter().map(|bytes| bytes.next_multiple_of(16)).sum();
        most.entry(dispatch.kernel.template).and_modify(|most| *most = bytes.max(*most)).or_insert(bytes);
    }
    println!("{most:?}");
    assert!(most["attention_matrix"] > 0 && most.values().all(|&bytes| bytes <= 16 << 10));
}

/// macOS 26 kills work of a few hundred milliseconds.
#[test]
fn a_long_prompt_is_cut_within_its_products_and_its_attention() {
    const TOKENS: usize = 512;
    const DEPTH: usize = 100_000;
    let pages = (0..(DEPTH + TOKENS).div_ceil(PAGE_TOKENS) as u32).collect();
    let segments = vec![Segment { len: TOKENS, position: DEPTH, pages, ..Segment::default() }];
    let step = Step { tokens: vec![Token::Id(0); TOKENS], segments, ..Step::default() };
    let sizes = pack_step(&step, &mut Vec::new());
    let mut cut = Vec::new();
    for graph in [&graphs::layers()[..3], &[graphs::every_form_of(DType::Q4_K)]].concat() {
        for dispatch in lower(&graph, &apple_silicon()).unwrap().dispatches {
            let ([x, ..], work) = ((dispatch.grid)(&sizes), dispatch.work.of(&sizes));
            let slices = Vec::from_iter(dispatch.slices(&sizes, work / 2.0).unwrap());
            if work > 1e9 && !slices.is_empty() {
                assert!(slices.iter().all(|slice| slice.work <= work / 2.0), "{}", dispatch.label);
                assert_eq!(slices.iter().map(|slice| slice.grid[0] as usize).sum::<usize>(), x);
                cut.push(dispatch.kernel.template);
            }
        }
    }
    cut.dedup();
    assert_eq!(cut, ["attention_matrix", "attention_tiled", "linear_matrix"]);
}
