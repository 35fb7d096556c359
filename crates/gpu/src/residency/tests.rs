//! The policy, on a set that only reports its calls. The schedules are extremes, so no outcome depends on speed.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::mpsc::{self, Receiver, Sender};

use pewter_graph::{Backend, Builder, Capacity, DType, Graph, Rows, Shape, Storage, Weight};

use super::*;
use crate::{Gpu, Options, Profile, Queue};

const NEVER: Duration = Duration::from_secs(1 << 20);
const ASLEEP: Schedule = Schedule { beat: NEVER, idle: NEVER };

#[derive(Debug, PartialEq)]
enum Call {
    Add(u64, u64),
    Remove(u64),
    Request,
    End,
}

impl ResidencySet for Sender<Call> {
    fn add(&mut self, handle: u64, buffer: &wgpu::Buffer) {
        drop(self.send(Call::Add(handle, buffer.size())));
    }

    fn remove(&mut self, handle: u64) {
        drop(self.send(Call::Remove(handle)));
    }

    fn request(&mut self) {
        drop(self.send(Call::Request));
    }

    fn end(&mut self) {
        drop(self.send(Call::End));
    }
}

fn start(schedule: Schedule) -> (Residency, Receiver<Call>) {
    let (set, calls) = mpsc::channel();
    (Residency::start(Box::new(set), schedule).unwrap(), calls)
}

#[track_caller]
fn next(calls: &Receiver<Call>) -> Call {
    calls.recv_timeout(Duration::from_secs(120)).unwrap()
}

#[test]
fn nothing_is_requested_without_work() {
    let (residency, calls) = start(Schedule { beat: Duration::ZERO, idle: NEVER });
    drop(residency);
    assert_eq!(Vec::from_iter(calls), []);
}

#[test]
fn the_heartbeat_goes_on_after_work_and_ends_with_the_device() {
    let (residency, calls) = start(Schedule { beat: Duration::from_millis(1), idle: NEVER });
    residency.note_work();
    (0..5).for_each(|_| assert_eq!(next(&calls), Call::Request));
    drop(residency);
    // The list ends only once the set is gone.
    assert_eq!(Vec::from_iter(calls.iter().skip_while(|call| *call == Call::Request)), [Call::End]);
}

#[test]
fn an_idle_device_unwires_until_its_next_work() {
    let (residency, calls) = start(Schedule { beat: Duration::ZERO, idle: Duration::ZERO });
    for _ in 0..3 {
        residency.note_work();
        assert_eq!([next(&calls), next(&calls)], [Call::Request, Call::End]);
    }
    drop(residency);
    assert_eq!(Vec::from_iter(calls), []);
}

/// The set's buffers and their sizes, as its calls leave them.
struct Contents {
    calls: Receiver<Call>,
    buffers: BTreeMap<u64, u64>,
    was_requested: bool,
}

impl Contents {
    /// The sizes of the buffers that hold at least `bytes`.
    fn sizes_from(&mut self, bytes: usize) -> Vec<usize> {
        for call in self.calls.try_iter() {
            match call {
                Call::Add(handle, size) => assert_eq!(self.buffers.insert(handle, size), None),
                Call::Remove(handle) => assert!(self.buffers.remove(&handle).is_some()),
                Call::Request => self.was_requested = true,
                Call::End => {}
            }
        }
        let mut sizes =
            Vec::from_iter(self.buffers.values().map(|&size| size as usize).filter(|&size| size >= bytes));
        sizes.sort();
        sizes
    }
}

fn gpu() -> Option<(Gpu, Contents)> {
    let Some(adapter) = crate::adapters().into_iter().next() else {
        pewter_testing::skip("a GPU adapter");
        return None;
    };
    let mut gpu = adapter.confined(Profile::ALL[1]).open(&Options::default()).unwrap();
    let (residency, calls) = start(ASLEEP);
    Arc::get_mut(&mut gpu.device).unwrap().residency = Some(residency);
    Some((gpu, Contents { calls, buffers: BTreeMap::new(), was_requested: false }))
}

const MATRIX_BYTES: usize = 4 * 64 * 1024;

struct Mapped(memmap2::Mmap);

impl Storage for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn is_mapped(&self) -> bool {
        true
    }
}

/// Two neighbours in a mapped file, and one in memory.
fn weights() -> [Weight; 3] {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&vec![0; 2 * MATRIX_BYTES]).unwrap();
    // SAFETY: nothing else can reach the file.
    let mapped: Arc<dyn Storage> = Arc::new(Mapped(unsafe { memmap2::Mmap::map(&file) }.unwrap()));
    [(mapped.clone(), 0), (mapped, MATRIX_BYTES), (Arc::new(vec![0u8; MATRIX_BYTES]), 0)]
        .map(|(storage, start)| Weight::new("weight", DType::F32, &[64, 1024], storage, start).unwrap())
}

fn layer() -> Graph {
    let mut g = Builder::new();
    let x = g.input(Shape::new(Rows::Tokens, &[1024]));
    let [q, k, v] = weights().map(|weight| {
        let weight = g.weight(weight);
        g.linear(x, weight, None).and_then(|flat| g.reshape(flat, &[1, 64])).unwrap()
    });
    let state = g.kv_state(1, 64).unwrap();
    g.cache_write(k, v, state).unwrap();
    let attended = g.attention(q, state, 1.0, None).unwrap();
    g.output(attended).unwrap();
    g.finish()
}

#[test]
fn a_program_wires_its_weights_and_its_current_pools() {
    let Some((gpu, mut contents)) = gpu() else { return };
    let mut program = gpu.compile(&layer()).unwrap();
    let is_wrapped = gpu.counters().wrapped_bytes > 0;
    let weights = if is_wrapped { vec![MATRIX_BYTES, 2 * MATRIX_BYTES] } else { vec![MATRIX_BYTES; 3] };
    assert_eq!(contents.sizes_from(MATRIX_BYTES), weights);
    for pages in [100, 200] {
        program.reserve(Capacity { tokens: 1, outputs: 1, pages, slots: 0 }).unwrap();
        assert_eq!(contents.sizes_from(3 * MATRIX_BYTES), [pages * 64 * 64 * 2; 2]);
    }
    assert_eq!(gpu.wired_bytes(), Some(contents.buffers.values().sum()));
    drop(program);
    assert_eq!((contents.sizes_from(0), gpu.wired_bytes()), (Vec::new(), Some(0)));
    assert!(contents.was_requested || next(&contents.calls) == Call::Request, "submissions are work");
    drop(gpu);
    assert_eq!(Vec::from_iter(contents.calls), [Call::End]);
}

#[test]
fn the_tensor_library_wires_a_weight_until_it_is_dropped() {
    let Some((gpu, mut contents)) = gpu() else { return };
    let mut queue = Queue::new(&gpu).unwrap();
    for weight in weights() {
        let matrix = crate::Weights::of_matrix(&gpu, &weight).unwrap().pin(&mut queue).unwrap();
        assert_eq!(contents.sizes_from(MATRIX_BYTES), [MATRIX_BYTES]);
        drop(matrix);
        assert_eq!(contents.sizes_from(0), [0; 0]);
    }
}
