//! What is submitted, dispatched, allocated and compiled, and when.

use pewter_runtime::tensor::{Activation, DType, Device, Stats, Tensor, Weight};

use super::devices::{counter, counting, devices, gpu, values};

/// Half of a transformer block, with weights of the type of its activations.
struct Block {
    norm: Weight,
    up: Weight,
}

impl Block {
    fn new(device: &Device, dtype: DType) -> Self {
        let weight = |dims: &[usize]| {
            let bytes = vec![0x3c; dims.iter().product::<usize>() * dtype.block_bytes()];
            device.weight_from_bytes(&bytes, dtype, dims).unwrap()
        };
        Self { norm: weight(&[16]), up: weight(&[32, 16]) }
    }

    /// Every tensor that its four ops make.
    fn run(&self, x: &Tensor) -> Vec<Tensor> {
        let device = x.device();
        let normed = device.rms_norm(x, Some(&self.norm), 1e-5).unwrap();
        let both = device.linear(&normed, &self.up, None).unwrap();
        let halves = both.split(1, &[16, 16]).unwrap();
        let gated = device.gated(&halves[0], &halves[1], Activation::Silu).unwrap();
        let sum = device.add(x, &gated).unwrap();
        vec![normed, both, gated, sum]
    }
}

#[test]
fn a_bf16_chain_takes_half_the_bytes_and_no_more_dispatches() {
    for device in devices() {
        let [single, brain] = [DType::F32, DType::BF16].map(|dtype| {
            let (block, x) = (Block::new(&device, dtype), device.zeros(dtype, &[8, 16]).unwrap());
            let before = device.stats().dispatches;
            let results = block.run(&x);
            assert!(results.iter().all(|result| result.dtype() == dtype));
            let Stats { tensor_bytes, weight_bytes, dispatches, .. } = device.stats();
            (tensor_bytes, weight_bytes, dispatches - before)
        });
        assert_eq!(single, (6 * 128 * 4, 33 * 16 * 4, 4), "{device:?}");
        assert_eq!(brain, (single.0 / 2, single.1 / 2, 4), "{device:?}");
    }
}

#[test]
fn a_loop_allocates_and_compiles_only_in_its_first_round() {
    for device in devices() {
        let (block, x) = (Block::new(&device, DType::BF16), device.zeros(DType::BF16, &[8, 16]).unwrap());
        let round = |index: usize| {
            // Odd rounds submit each op by itself.
            let _batch = index.is_multiple_of(2).then(|| device.batch());
            x.write(&[(index % 3) as f32; 128]).unwrap();
            let rows = device.embedding(&x, &[index as u32 % 8; 8]).unwrap();
            values(&block.run(&rows)[3])
        };
        let first = round(0);
        let (before, results) = (device.stats(), [first, round(1), round(2)]);
        assert!(results[0] != results[1] && results[1] != results[2]);
        let rounds = if device.info().kind == "software" { 100 } else { 10_000 };
        (3..rounds).for_each(|index| assert_eq!(round(index), results[index % 3]));
        let after = device.stats();
        assert_eq!(
            (after.allocations, after.compilations, after.total_bytes()),
            (before.allocations, before.compilations, before.total_bytes()),
            "{device:?}"
        );

        for rows in [5, 9, 23] {
            block.run(&device.zeros(DType::BF16, &[rows, 16]).unwrap());
        }
        assert_eq!(device.stats().compilations, before.compilations, "new shapes on {device:?}");
    }
}

#[test]
fn a_batch_is_one_submission_and_nests() {
    let Some(gpu) = gpu() else { return };
    let (x, one) = (counter(&gpu, &[8]), gpu.tensor(&[1f32; 8], &[8]).unwrap());
    let add = |times: usize| (0..times).for_each(|_| drop(gpu.output(&x).add(&x, &one).unwrap()));
    let submissions = |work: &dyn Fn()| {
        let before = gpu.stats().submissions;
        work();
        gpu.stats().submissions - before
    };
    gpu.wait().unwrap();
    assert_eq!(submissions(&|| add(5)), 5);
    let nested = || {
        let outer = gpu.batch();
        let inner = || {
            add(50);
            let inner = gpu.batch();
            add(50);
            inner.end().unwrap();
        };
        assert_eq!(submissions(&inner), 0);
        assert!(gpu.in_batch());
        outer.end().unwrap();
    };
    assert_eq!(submissions(&nested), 1);
    assert!(!gpu.in_batch());
    assert_eq!(submissions(&|| drop((gpu.batch(), add(3)))), 1);
    assert_eq!(submissions(&|| gpu.batch().end().unwrap()), 0);
    assert_eq!(values(&x), counting(116)[108..]);
}

#[test]
fn a_batch_keeps_order_and_survives_a_read_and_an_error() {
    for device in devices() {
        let batch = device.batch();
        let x = device.tensor(&[1f32, 2.0], &[2]).unwrap();
        let early = device.add(&x, &x).unwrap();
        x.write(&[10f32, 20.0]).unwrap();
        // Each takes the memory that the one before has just left.
        let late = (0..3)
            .fold(x.clone(), |sum, _| device.add(&sum, &device.tensor(&[1f32; 2], &[2]).unwrap()).unwrap());
        let cleared = device.zeros(DType::F32, &[2]).unwrap();
        assert_eq!([values(&early), values(&late), values(&cleared)], [[2.0, 4.0], [13.0, 23.0], [0.0, 0.0]]);
        assert!(device.in_batch() && device.add(&x, &counter(&device, &[3])).is_err());
        let before = device.stats().submissions;
        let sum = device.add(&early, &late).unwrap();
        assert_eq!(device.stats().submissions, before);
        device.wait().unwrap();
        assert!(device.in_batch());
        batch.end().unwrap();
        assert_eq!(values(&sum), [15.0, 27.0]);
    }
}

#[test]
fn transfers_larger_than_the_staging_buffers_keep_order() {
    let Some(gpu) = gpu() else { return };
    let all = counting(5_000_001);
    let _batch = gpu.batch();
    let x = gpu.tensor(&all, &[all.len()]).unwrap();
    let tail = gpu.copy(&x.slice(0, 4_999_999..).unwrap()).unwrap();
    x.slice(0, 1..).unwrap().write(&all[..5_000_000]).unwrap();
    assert!(values(&x)[1..] == all[..5_000_000]);
    assert_eq!(values(&tail), all[4_999_999..]);
}

#[test]
fn threads_share_a_device() {
    for device in devices() {
        let (total, one) =
            (device.zeros(DType::F32, &[8]).unwrap(), device.weight(&[1f32; 8], &[8]).unwrap());
        let work = |thread: usize| {
            for round in 0..30 {
                let _batch = (round % 3 == thread).then(|| device.batch());
                let own = (100 * thread + round) as f32;
                let sum = device.add(&device.tensor(&[own; 8], &[8]).unwrap(), &one).unwrap();
                device.output(&total).add(&total, &one).unwrap();
                if round % 10 == thread {
                    device.reset().unwrap();
                }
                assert_eq!(values(&sum), [own + 1.0; 8]);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        assert_eq!(values(&total), [120.0; 8]);
        assert!(!device.in_batch());
    }
}
