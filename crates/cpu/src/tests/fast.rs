//! What could go wrong only in the fast path, and is unlikely with random values.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use half::f16;
use pewter_graph::{Activation, DType, Rope, RopePairs, Sampling};

use super::*;
use crate::math::{exp, exp_lanes};
use crate::simd::{LANES, MAX_LANES, Narrow, Portable, Simd};

/// Made of the given bytes, changed where needed to keep its elements finite.
pub fn matrix(b: &mut Builder, dtype: DType, dims: [usize; 2], mut byte: impl FnMut() -> u8) -> Tensor {
    let mask = if dtype.is_quantized() { 0xff } else { 0xbf };
    let mut bytes: Vec<u8> = (0..dtype.bytes(dims[0] * dims[1])).map(|_| byte() & mask).collect();
    for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
        // With equal scales a block's halves could cancel, and leave only their rounding.
        for (&at, scale) in dtype.format().scale_offsets.iter().zip([1.0, 0.75].into_iter().cycle()) {
            dtype.format().scale.write(scale / 64.0, &mut block[at..]);
        }
    }
    b.weight(Weight::new("w", dtype, &dims, Arc::new(bytes), 0).unwrap())
}

fn linear(dtype: DType, dims: [usize; 2], byte: impl FnMut() -> u8) -> Graph {
    graph(|b| {
        let (x, weight) = (input(b, &dims[1..]), matrix(b, dtype, dims, byte));
        b.linear(x, weight, None)
    })
}

fn quantized_types() -> impl Iterator<Item = DType> {
    DType::WEIGHTS.into_iter().filter(|dtype| dtype.is_quantized())
}

#[test]
fn the_largest_codes_do_not_overflow_narrow_sums() {
    // Equal activations are exact in int8.
    let x = [[1.0; 256], [-1048576.0; 256], [0.0; 256], [1e-42; 256]].concat();
    for (dtype, byte) in
        quantized_types().flat_map(|dtype| [0x00, 0x7f, 0x80, 0xff].map(|byte| (dtype, byte)))
    {
        let graph = linear(dtype, [3, 256], || byte);
        let expected = run(&Cpu::reference(), &graph, &step(0, 4), &[&x]);
        for cpu in fast_paths(1) {
            assert_close(&cpu, &run(&cpu, &graph, &step(0, 4), &[&x]), &expected);
        }
    }
}

#[test]
fn int8_does_not_hide_a_nan_or_an_infinity() {
    for (dtype, bad) in quantized_types().flat_map(|dtype| [(dtype, f32::NAN), (dtype, f32::NEG_INFINITY)]) {
        let mut x = [1.0; 512];
        x[77] = bad;
        for cpu in fast_paths(1) {
            let out = run(&cpu, &linear(dtype, [1, 256], || 0x35), &step(0, 2), &[&x]);
            assert!(!out[0].is_finite() && out[1].is_finite(), "{dtype}: {out:?}");
        }
    }
}

#[test]
fn a_linear_gives_the_same_bits_for_any_batch_and_thread_count() {
    let (mut random, tokens, dims) = (Random(2), 71, [203, 1280]);
    let x = random.values(tokens * dims[1]);
    for dtype in DType::WEIGHTS {
        let graph = linear(dtype, dims, || random.bits() as u8);
        for (many, one) in fast_paths(3).iter().zip(&fast_paths(1)) {
            let mut program = poisoned(one, &graph, &step(0, 1));
            let singly = x.chunks(dims[1]).flat_map(|x| run_on(&mut *program, &graph, &step(0, 1), &[x]));
            assert!(singly.eq(run(many, &graph, &step(0, tokens), &[&x])), "{dtype} on {}", many.name());
        }
    }
}

#[test]
fn int8_inputs_and_angles_are_reused_only_when_they_are_the_same() {
    let graph = graph(|b| {
        let (x, y) = (input(b, &[32]), input(b, &[32]));
        let rope = |frequency: f32| Rope::new([frequency].into(), RopePairs::Halves, 1.0);
        let mut results = Vec::new();
        for (x, dtype, frequency) in [
            (x, DType::F32, 0.1),
            (x, DType::Q8_0, 0.1),
            (x, DType::Q4_0, 0.2),
            (y, DType::F32, 0.1),
            (y, DType::Q8_0, 0.3),
            (x, DType::Q8_0, 0.3),
        ] {
            let weight = matrix(b, dtype, [2, 32], || 0x3d);
            let product = b.linear(x, weight, None)?;
            let head = b.reshape(product, &[1, 2])?;
            results.push(b.rope(head, &rope(frequency))?);
        }
        results[1..].iter().try_fold(results[0], |sum, &result| b.add(sum, result))
    });
    let inputs: [&[f32]; 2] = [&[1.0; 32], &[-3.0; 32]];
    let expected = run(&Cpu::reference(), &graph, &step(2, 1), &inputs);
    for cpu in fast_paths(1) {
        assert_close(&cpu, &run(&cpu, &graph, &step(2, 1), &inputs), &expected);
    }
}

#[test]
fn attention_split_among_threads_matches_the_reference() {
    let (mut random, depth) = (Random(3), 700);
    let (q, kv) = (random.values(depth * 7 * 24), random.values(depth * 24));
    for window in [None, Some(317)] {
        let graph = graph(|b| {
            let (q, kv, state) = (input(b, &[7, 24]), input(b, &[1, 24]), b.kv_state(1, 24)?);
            b.cache_write(kv, kv, state)?;
            b.attention(q, state, 3.0, window)
        });
        let decode = |cpu: &Cpu| {
            let mut program = poisoned(cpu, &graph, &step(0, depth + 6));
            [step(0, depth), step(depth, 1), step(depth + 1, 5)]
                .map(|step| run_on(&mut *program, &graph, &step, &[&q, &kv]))
                .concat()
        };
        let expected = decode(&Cpu::reference());
        for cpu in fast_paths(4) {
            assert_close(&cpu, &decode(&cpu), &expected);
        }
    }
}

#[test]
fn the_portable_path_widens_every_f16() {
    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    for halves in halves.as_chunks::<LANES>().0 {
        for (found, half) in
            Portable.to_array(Portable.load_f16(bytemuck::cast_slice(halves))).iter().zip(halves)
        {
            assert!(found.to_bits() == half.to_f32().to_bits() || found.is_nan() && half.is_nan(), "{half}");
        }
    }
}

#[test]
fn exp_is_accurate_down_to_zero() {
    fn in_lanes<S: Simd>(s: S, x: f32) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        s.store(exp_lanes(s, s.splat(x)), &mut lanes);
        lanes[0]
    }
    let mut forms: Vec<Box<dyn Fn(f32) -> f32>> = vec![Box::new(exp), Box::new(|x| in_lanes(Portable, x))];
    #[cfg(target_arch = "x86_64")]
    let fused = crate::simd::Avx2::detect();
    #[cfg(target_arch = "aarch64")]
    let fused = crate::simd::Neon::detect();
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let fused = None::<Portable>;
    if let Some(s) = fused {
        forms.push(Box::new(move |x| in_lanes(s, x)));
    }
    for exp in &forms {
        for x in (0..87_000).map(|thousandths| thousandths as f32 / -1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!([0.0, -88.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// How many this thread has made.
pub fn allocations() -> usize {
    ALLOCATIONS.get()
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_ordinary_step_allocates_nothing() {
    let graph = graph(|b| {
        let (table, dense) = (matrix(b, DType::Q8_0, [32, 32], || 1), matrix(b, DType::F16, [32, 32], || 1));
        let (norm, state) = (weight(b, &[32], &[1.0; 32]), b.kv_state(4, 8)?);
        let x = b.embed(table)?;
        let y = b.rms_norm(x, norm, 1e-5)?;
        let y = b.reshape(y, &[4, 8])?;
        let y = b.rope(y, &Rope::new([1.0; 4].into(), RopePairs::Adjacent, 1.0))?;
        b.cache_write(y, y, state)?;
        let y = b.attention(y, state, 1.0, None)?;
        let y = b.transpose(y, 1, 2)?;
        let y = b.reshape(y, &[32])?;
        let y = b.linear(y, dense, None)?;
        let y = b.gated(y, y, Activation::Silu)?;
        let y = b.add(x, y)?;
        let y = b.select_outputs(y)?;
        let logits = b.linear(y, table, None)?;
        b.sample(logits)
    });
    let sampling =
        Sampling { temperature: 1.0, top_k: 5, top_p: 0.9, recent: vec![Token::Id(1)], ..Sampling::greedy() };
    let decode = |position| Step { outputs: vec![0], sampling: vec![sampling.clone()], ..step(position, 1) };
    let mut program = poisoned(&fast_paths(1)[0], &graph, &decode(99));
    for position in 0..100 {
        let (step, before) = (decode(position), ALLOCATIONS.get());
        program.submit(&step, &[]).unwrap();
        program.wait().unwrap();
        assert!(position < 2 || ALLOCATIONS.get() == before, "at position {position}");
    }
}
