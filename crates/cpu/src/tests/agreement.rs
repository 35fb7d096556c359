//! Every weight type and op on random values, against the reference.

use pewter_graph::{Activation, DType, Function, Rope, RopePairs, Sampling};

use super::fast::matrix;
use super::*;
use crate::instruction_set::{InstructionSet, usual_cap};

/// Each instruction set of the target, best first: its key, its name and whether the processor has it.
fn instruction_sets() -> Vec<(&'static str, &'static str, bool)> {
    #[cfg(target_arch = "x86_64")]
    let sets = [
        ("avx512", "AVX-512 VNNI", is_x86_feature_detected!("avx512vnni")),
        ("avx-vnni", "AVX-VNNI", is_x86_feature_detected!("avxvnni")),
        ("avx2", "AVX2", is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
    ];
    #[cfg(target_arch = "aarch64")]
    let sets = [
        ("i8mm", "NEON i8mm", std::arch::is_aarch64_feature_detected!("i8mm")),
        ("neon", "NEON", std::arch::is_aarch64_feature_detected!("dotprod")),
    ];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let sets = [];
    sets.into_iter().chain([("portable", "portable", true)]).collect()
}

/// Where the processor is known, as under an emulator, `PEWTER_TEST_SIMD` names what it must get.
#[test]
fn the_processor_gets_its_best_instruction_set_and_the_tests_get_all() {
    let present: Vec<_> = instruction_sets().into_iter().filter(|set| set.2).map(|set| set.1).collect();
    let best = std::env::var("PEWTER_TEST_SIMD").unwrap_or_else(|_| present[0].into());
    assert_eq!(InstructionSet::best_within("".as_ref()).unwrap().name, best);
    let cpus = fast_paths(1);
    let tested = cpus.iter().map(|cpu| cpu.name().rsplit_once(", ").unwrap().1.trim_end_matches(')'));
    assert_eq!(tested.collect::<Vec<_>>(), present);
}

#[test]
fn a_cap_gives_the_best_instruction_set_within_it() {
    let sets = instruction_sets();
    for (at, (key, ..)) in sets.iter().enumerate() {
        let expected = sets[at..].iter().find(|set| set.2).unwrap().1;
        assert_eq!(InstructionSet::best_within(key.as_ref()).unwrap().name, expected);
    }
    let message = InstructionSet::best_within("sse9".as_ref()).err().unwrap().to_string();
    assert!(message.starts_with("PEWTER_CPU_ISA is \"sse9\"; unset it"), "{message}");
    assert!(sets.iter().all(|(key, ..)| message.contains(key)), "{message}");
}

#[test]
fn only_the_m2_and_the_m3_pass_over_i8mm() {
    let caps = ["Apple M2", "Apple M3 Max", "Apple M4 Pro", "Apple M20", "Neoverse V2", ""].map(usual_cap);
    assert_eq!(caps, ["neon", "neon", "", "", "", ""]);
}

#[test]
fn every_weight_type_multiplies_as_the_reference_does() {
    let (mut random, rows) = (Random(4), 37);
    for dtype in DType::WEIGHTS {
        let columns = if dtype.is_quantized() { 352usize.next_multiple_of(dtype.block_len()) } else { 77 };
        let graph = graph(|b| {
            let (x, bias) = (input(b, &[columns]), weight(b, &[rows], &random.values(rows)));
            let weight = matrix(b, dtype, [rows, columns], || random.bits() as u8);
            b.linear(x, weight, Some(bias))
        });
        for tokens in [1, 2, 4, 5, 19, 65] {
            // Whole steps, with 127 of them somewhere in each block, are exact in int8.
            let mut x = random.values(tokens * columns);
            for block in x.chunks_mut(32) {
                block[random.bits() as usize % block.len()] = random.pick(&[-1.0, 1.0]);
                let step = random.pick(&[0.25, 0.5, 1.0]) / 128.0;
                block.iter_mut().for_each(|value| *value = (*value * 127.0).round() * step);
            }
            let expected = run(&Cpu::reference(), &graph, &step(0, tokens), &[&x]);
            // Rounding errors follow the size of the terms, not that of a sum in which they cancel.
            let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let scaled = |values: &[f32]| values.iter().map(|value| value / largest).collect::<Vec<_>>();
            for cpu in fast_paths(2) {
                println!("{dtype}, {tokens} tokens");
                assert_close(&cpu, &scaled(&run(&cpu, &graph, &step(0, tokens), &[&x])), &scaled(&expected));
            }
        }
    }
}

#[test]
fn every_other_op_computes_what_the_reference_does() {
    const DIMS: [usize; 2] = [3, 72];
    fn rope(pairs: RopePairs) -> Rope {
        Rope::new(Random(5).values(33).into(), pairs, 1.5)
    }
    type Record = fn(&mut Builder, Tensor, Tensor) -> Result<Tensor>;
    let records: [Record; 10] = [
        |b, _, _| {
            let mut random = Random(6);
            let table = matrix(b, DType::Q4_K, [1, 256], || random.bits() as u8);
            b.embed(table)
        },
        |b, x, _| b.select_outputs(x),
        |b, x, _| b.transpose(x, 1, 2),
        |b, x, _| {
            let weight = weight(b, &DIMS[1..], &Random(7).values(DIMS[1]));
            b.rms_norm(x, weight, 1e-5)
        },
        |b, x, y| b.gated(x, y, Activation::Silu),
        |b, x, y| b.map(Function::Add, &[x, y]),
        |b, x, y| b.map(Function::Mul, &[x, y]),
        |b, x, _| b.rope(x, &rope(RopePairs::Halves)),
        |b, x, _| b.rope(x, &rope(RopePairs::Adjacent)),
        |b, x, y| {
            let state = b.kv_state(DIMS[0], DIMS[1])?;
            b.cache_write(x, y, state)?;
            b.attention(y, state, 0.5, None)
        },
    ];
    let (mut random, step) = (Random(8), Step { outputs: vec![3, 69], ..step(0, 70) });
    let [x, y] = [(); 2].map(|()| random.values(70 * DIMS[0] * DIMS[1]));
    for record in records {
        let graph = graph(|b| {
            let (x, y) = (input(b, &DIMS), input(b, &DIMS));
            record(b, x, y)
        });
        println!("{}", graph.nodes().last().unwrap().op.name());
        let expected = run(&Cpu::reference(), &graph, &step, &[&x, &y]);
        for cpu in fast_paths(2) {
            assert_close(&cpu, &run(&cpu, &graph, &step, &[&x, &y]), &expected);
        }
    }
}

#[test]
fn sampling_draws_what_the_reference_does() {
    let graph = graph(|b| {
        let logits = input(b, &[1003]);
        let logits = b.select_outputs(logits)?;
        b.sample(logits)
    });
    let logits = Random(9).values(2 * 1003);
    let warm = Sampling { temperature: 1.0, top_k: 40, top_p: 0.9, ..Sampling::greedy() };
    let step = Step { outputs: vec![0, 1], sampling: vec![Sampling::greedy(), warm], ..step(0, 2) };
    let expected = run(&Cpu::reference(), &graph, &step, &[&logits]);
    for cpu in fast_paths(2) {
        // A draw is a token's bits and then its log-probability.
        let found = run(&cpu, &graph, &step, &[&logits]);
        assert_close(&cpu, &found, &expected);
        assert_eq!([0, 2].map(|at| found[at].to_bits()), [0, 2].map(|at| expected[at].to_bits()));
    }
}
