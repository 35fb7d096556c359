//! What [`Program`] promises.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pewter_graph::{Capacity, DType, Ledger, Sampled, Sampling, Storage};

use super::*;
use crate::Pool;

/// A model of three tokens in which each is followed by the next.
fn counter() -> Graph {
    graph(|b| {
        let table = weight(b, &[3, 3], &[0., 1., 0., 0., 0., 1., 1., 0., 0.]);
        let x = b.embed(table)?;
        let logits = b.select_outputs(x)?;
        b.sample(logits)
    })
}

fn drawing(token: Token, sampling: Sampling) -> Step {
    Step { tokens: vec![token], outputs: vec![0], sampling: vec![sampling], ..step(0, 1) }
}

fn drawn(program: &mut dyn Program) -> u32 {
    bytemuck::pod_read_unaligned::<Sampled>(&program.wait().unwrap()[0]).token
}

#[test]
fn sampled_tokens_feed_later_steps_across_growth_and_steps_that_draw_nothing() {
    let (graph, next) = (counter(), drawing(Token::Sampled(0), Sampling::greedy()));
    let nothing_allowed = Sampling { mask: Some([0].into()), ..Sampling::greedy() };
    for cpu in all_paths() {
        let mut program = poisoned(&cpu, &graph, &next);
        assert!(program.submit(&next, &[]).unwrap_err().to_string().contains("no earlier step sampled"));
        program.submit(&drawing(Token::Id(0), Sampling::greedy()), graph.outputs()).unwrap();
        program.reserve(Capacity { tokens: 5000, outputs: 5000, pages: 9, slots: 0 }).unwrap();
        program.submit(&next, graph.outputs()).unwrap();
        assert_eq!([drawn(&mut *program), drawn(&mut *program)], [1, 2]);

        program.submit(&Step { outputs: vec![0], ..step(0, 1) }, &[]).unwrap();
        assert!(program.wait().unwrap().is_empty());
        for step in [&next, &next, &drawing(Token::Id(1), nothing_allowed.clone()), &next] {
            program.submit(step, graph.outputs()).unwrap();
        }
        assert_eq!([(); 4].map(|()| drawn(&mut *program)), [0, 1, Sampled::NOT_FINITE, 1]);
    }
}

#[test]
fn pages_outlive_growth() {
    let graph = graph(|b| {
        let (zeros, v, state) = (input(b, &[1, 8]), input(b, &[1, 8]), b.kv_state(1, 8)?);
        b.cache_write(zeros, v, state)?;
        b.attention(zeros, state, 1.0, None)
    });
    for cpu in all_paths() {
        let mut program = poisoned(&cpu, &graph, &step(0, 64));
        run_on(&mut *program, &graph, &step(0, 64), &[&[0.; 512], &[1.; 512]]);
        program.reserve(step(64, 1).needs()).unwrap();
        assert_close(&cpu, &run_on(&mut *program, &graph, &step(64, 1), &[&[0.; 8], &[66.; 8]]), &[2.; 8]);
    }
}

#[test]
fn a_profile_counts_the_kernels_that_ran() {
    let step = Step { outputs: vec![0], ..step(0, 1) };
    for cpu in all_paths() {
        let times = poisoned(&cpu, &counter(), &step).profile(&step).unwrap();
        let mut calls: Vec<_> = times.iter().map(|kernel| (kernel.name.as_str(), kernel.calls)).collect();
        calls.sort();
        assert_eq!(calls, [("embed", 1), ("select_outputs", 1)]);
    }
}

#[test]
fn misuse_is_an_error() {
    let graph = graph(|b| Ok(input(b, &[2])));
    let (input, output) = (graph.inputs()[0], graph.outputs()[0]);
    let says = |result: Result<()>, words: &str| assert!(result.unwrap_err().to_string().contains(words));
    for cpu in all_paths() {
        let mut program = poisoned(&cpu, &graph, &step(0, 1));
        says(program.wait().map(drop), "no submitted step");
        says(program.write(output, &[0; 8]), "not an input");
        says(program.write(input, &[0; 4]), "cannot write 4 bytes");
        says(program.write(input, &[0; 16]), "cannot write 16 bytes");
        says(program.submit(&step(0, 1), &[input]), "not an output");
        says(program.submit(&step(0, 2), &[]), "is reserved");
        says(program.reserve(Capacity { tokens: usize::MAX, ..Capacity::default() }), "smaller context");
        assert!(run_on(&mut *program, &graph, &step(0, 1), &[]).iter().all(|value| value.is_nan()));
    }
    says(Cpu::new(NonZeroUsize::new(usize::MAX)).map(drop), "at most");
}

/// It counts the bytes that are read from it.
struct Counted(Vec<u8>, AtomicUsize);

impl Storage for Counted {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> std::io::Result<()> {
        self.1.fetch_add(out.len(), Relaxed);
        self.0.read_at(offset, out)
    }
}

#[test]
fn the_latest_weights_are_repacked_once_and_give_way_when_idle() {
    const BYTES: usize = 16 * 34;
    let (file, ledger) = (Arc::new(Counted(vec![0; 2 * BYTES], 0.into())), Ledger::of_host(10_000));
    let cpu = Cpu::sharing(Pool::new(NonZeroUsize::MIN).unwrap().into(), ledger.clone()).unwrap();
    let compile = |offset: usize, rows: usize| {
        let mut b = Builder::new();
        let weight = b.weight(Weight::new("w", DType::Q8_0, &[16, 32], file.clone(), offset).unwrap());
        let x = b.input(Shape::fixed(&[rows, 32]));
        b.linear(x, weight, None).unwrap();
        cpu.compile(&b.finish()).unwrap()
    };
    let read_and_held = || [file.1.load(Relaxed), ledger.used() as usize];
    drop(compile(0, 1));
    assert_eq!(read_and_held(), [BYTES, BYTES]);
    let program = compile(0, 2);
    assert!(!ledger.reclaim(1), "they are in use");
    assert_eq!(read_and_held(), [BYTES, BYTES + 2 * 4 * (32 + 16)]);
    drop(program);
    drop(compile(BYTES, 1));
    assert_eq!(read_and_held(), [2 * BYTES, BYTES], "only the latest stay");
    assert!(ledger.claim(10_000).is_ok());
    assert_eq!(ledger.used(), 0);
}
