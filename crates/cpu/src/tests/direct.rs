//! Single nodes on the caller's memory: the harness, and what [`Cpu::run`] promises.

use std::cell::Cell;
use std::sync::Arc;

use half::{bf16, f16};
use pewter_graph::{DType, Function, Norm};

use super::fast::{allocations, matrix};
use super::*;
use crate::reference_row;

pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        DType::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        DType::U32 => values.iter().flat_map(|&value| (value as u32).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes()];
    pewter_graph::blocks::decode(dtype, bytes, &mut values);
    values
}

/// Records a node whose tensors each have a slot.
pub struct Case {
    pub b: Builder,
    pub random: Random,
    slots: Vec<Vec<u8>>,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        Self { b: Builder::new(), random: Random(seed), slots: Vec::new() }
    }

    pub fn holding(&mut self, dtype: DType, dims: &[usize], values: &[f32]) -> Tensor {
        self.slots.push(encode(dtype, values));
        self.b.external(self.slots.len() - 1, dtype, dims, &Shape::fixed(dims).dense_strides(), 0)
    }

    /// Of any type and offset. All but the last `dense` dimensions lie in any order, and may have gaps.
    pub fn laid_out(&mut self, dims: &[usize], dense: usize) -> Tensor {
        let (dtype, offset) = (self.random.pick(&DType::DENSE), self.random.pick(&[0, 3]));
        let mut order: Vec<usize> = (0..dims.len()).collect();
        if self.random.pick(&[false, true]) {
            order[..dims.len() - dense].sort_by_cached_key(|_| self.random.bits());
        }
        let (mut strides, mut len) = (vec![0; dims.len()], 1);
        for &axis in order.iter().rev() {
            strides[axis] = len + if axis + dense < dims.len() { self.random.pick(&[0, 0, 1]) } else { 0 };
            len = strides[axis] * dims[axis];
        }
        self.slots.push(encode(dtype, &self.random.values(offset + len)));
        self.b.external(self.slots.len() - 1, dtype, dims, &strides, offset)
    }

    pub fn any(&mut self, dims: &[usize]) -> Tensor {
        self.laid_out(dims, 0)
    }

    /// A weight of any type, at an odd address.
    pub fn weight(&mut self, dims: &[usize]) -> Tensor {
        let dtype = self.random.pick(&DType::DENSE);
        let bytes = [vec![0], encode(dtype, &self.random.values(dims.iter().product()))].concat();
        self.b.weight(Weight::new("w", dtype, dims, Arc::new(bytes), 1).unwrap())
    }

    /// A tensor or a weight that broadcasts to `dims`.
    pub fn broadcast(&mut self, dims: &[usize]) -> Tensor {
        let dims = &dims[self.random.pick(&[0, 0, 1, 2]).min(dims.len() - 1)..];
        let dims: Vec<usize> = dims.iter().map(|&dim| self.random.pick(&[dim, dim, dim, 1])).collect();
        if self.random.pick(&[false, false, true]) { self.weight(&dims) } else { self.any(&dims) }
    }

    /// Half of the time, nothing.
    pub fn maybe(&mut self, make: impl FnOnce(&mut Self) -> Tensor) -> Option<Tensor> {
        self.random.pick(&[false, true]).then(|| make(self))
    }

    /// Sends `result` to a new tensor whose last `dense` dimensions are dense, or at times over `input`.
    pub fn compare(mut self, result: Tensor, dense: usize, input: Option<Tensor>) {
        let shape = self.b.shape(result).clone();
        let input = input.filter(|&input| *self.b.shape(input) == shape && self.b.can_place(input));
        let target = input.filter(|_| self.random.pick(&[false, true]));
        let target = target.unwrap_or_else(|| self.laid_out(&shape.fixed_dims().unwrap(), dense));
        self.compare_in(result, target);
    }

    /// Checks that the fast paths leave all of the target's slot as the reference does, but for rounding.
    pub fn compare_in(self, result: Tensor, target: Tensor) {
        let dtype = self.b.info(target).dtype;
        let (graph, run) = self.finish(result, target);
        let expected = decode(dtype, &run(&Cpu::reference(), &graph).unwrap());
        // Sums err by the size of their terms, and a small error can tip the rounding to 16 bits.
        let slack = 2e-6 * expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
        let step = match dtype {
            DType::F16 => f16::EPSILON.to_f32(),
            DType::BF16 => bf16::EPSILON.to_f32(),
            _ => 0.0,
        };
        FAST.with(|paths| {
            let results = paths.iter().map(|cpu| run(cpu, &graph).unwrap()).collect::<Vec<_>>();
            assert!(
                results.first() == results.last(),
                "the result depends on the number of threads: {graph:?}"
            );
            for (cpu, found) in paths.iter().zip(results) {
                for (at, (found, expected)) in decode(dtype, &found).into_iter().zip(&expected).enumerate() {
                    let is_close = (found - expected).abs() <= slack + step * expected.abs();
                    assert!(is_close, "{}: element {at} is {found}, not {expected}: {graph:?}", cpu.name());
                }
            }
        });
    }

    /// The graph, and a function that runs it and returns the target's slot.
    pub fn finish(
        mut self,
        result: Tensor,
        target: Tensor,
    ) -> (Graph, impl Fn(&Cpu, &Graph) -> Result<Vec<u8>>) {
        self.b.place(result, target).unwrap();
        let pewter_graph::Origin::External(written) = self.b.info(target).origin else { unreachable!() };
        let run = move |cpu: &Cpu, graph: &Graph| {
            let mut out = self.slots[written].clone();
            let slots = Vec::from_iter(self.slots.iter().map(Vec::as_slice));
            let matrix = match graph.nodes()[0].op {
                pewter_graph::Op::Linear { weight, .. } => Some(cpu.matrix(graph.weight(weight).unwrap())?),
                _ => None,
            };
            cpu.run(graph, &slots, &mut out, matrix.as_ref()).map(|()| out)
        };
        (self.b.finish(), run)
    }

    /// The dense result on each path.
    pub fn results(mut self, result: Tensor, dtype: DType) -> Vec<(Cpu, Vec<u8>)> {
        let dims = self.b.shape(result).fixed_dims().unwrap();
        let target = self.holding(dtype, &dims, &vec![f32::NAN; dims.iter().product()]);
        let (graph, run) = self.finish(result, target);
        all_paths().map(|cpu| (run(&cpu, &graph).unwrap(), cpu)).map(|(bytes, cpu)| (cpu, bytes)).collect()
    }
}

thread_local! {
    /// They last through a test, so that each case meets what earlier ones left in the scratch.
    static FAST: Vec<Cpu> = fast_paths(3).into_iter().chain(fast_paths(1).into_iter().take(1)).collect();
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("it must fail").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

/// Copies `[2, 3]` of F32 from slot 0 to slot 1. Each has its strides and its offset.
fn copy(from: (&[usize], usize), to: (&[usize], usize)) -> Result<Graph> {
    let mut b = Builder::new();
    let (x, target) =
        (b.external(0, DType::F32, &[2, 3], from.0, from.1), b.external(1, DType::F32, &[2, 3], to.0, to.1));
    let result = b.copy(x).unwrap();
    b.place(result, target).map(|()| b.finish())
}

#[test]
fn tensors_must_lie_in_their_slots() {
    let dense = (&[3, 1][..], 0);
    for overlapping in [[0, 1], [2, 1], [1, 1]] {
        assert_fails(copy(dense, (&overlapping, 0)), "repeats elements");
    }
    for cpu in all_paths() {
        let run = |graph: Result<Graph>| cpu.run(&graph.unwrap(), &[&[0; 24]], &mut [0; 24], None);
        run(copy((&[0, 1], 3), (&[1, 2], 0))).unwrap();
        for outside in [(&[3, 1][..], 1), (&[4, 1], 0), (&[usize::MAX, 1], 0), (&[3, 1], usize::MAX)] {
            assert_fails(run(copy(outside, dense)), "24 bytes of slot 0");
            assert_fails(run(copy(dense, outside)), "24 bytes of slot 1");
        }
        assert_fails(run(copy((&[1], 0), dense)), "cannot have the strides");
        let graph = copy(dense, dense).unwrap();
        assert_fails(cpu.run(&graph, &[], &mut [0; 24], None), "the 0 bytes of slot 0");
        assert_fails(cpu.compile(&graph), "external tensor");
        assert_fails(run(Ok(Builder::new().finish())), "one node, not 0");
        assert_fails(run(Ok(super::graph(|b| Ok(input(b, &[2]))))), "neither in a slot nor a weight");
    }
}

#[test]
fn an_id_must_name_a_row() {
    let mut case = Case::new(1);
    let (table, ids) = (case.any(&[3, 2]), case.holding(DType::U32, &[2], &[2., 3.]));
    let (result, target) = (case.b.gather(table, ids).unwrap(), case.laid_out(&[2, 2], 1));
    let (graph, run) = case.finish(result, target);
    all_paths()
        .for_each(|cpu| assert_fails(run(&cpu, &graph), "id 3 is outside an embedding table of 3 rows"));
}

#[test]
fn a_quantised_weight_needs_its_own_matrix() {
    let mut case = Case::new(2);
    let (x, target) =
        (case.holding(DType::F32, &[1, 32], &[0.; 32]), case.holding(DType::F32, &[1, 3], &[0.; 3]));
    let (weight, dense) = (matrix(&mut case.b, DType::Q8_0, [3, 32], || 1), case.weight(&[3, 32]));
    let result = case.b.linear(x, weight, None).unwrap();
    let (graph, cpus) = (case.finish(result, target).0, fast_paths(1));
    let cpu = cpus.last().unwrap();
    let [own, other] = [weight, dense].map(|weight| cpu.matrix(graph.weight(weight).unwrap()).unwrap());
    let run = |matrix| cpu.run(&graph, &[&[0; 128]], &mut [0; 12], matrix);
    run(Some(&own)).unwrap();
    assert_fails(run(Some(&other)), "needs the matrix");
    assert_fails(run(None), "needs the matrix");
    let taller = cpus[0].matrix(graph.weight(weight).unwrap()).unwrap();
    if cpus[0].name().contains("AVX-512") {
        assert_fails(cpu.run(&graph, &[&[0; 128]], &mut [0; 12], Some(&taller)), "needs the matrix");
    }
}

#[test]
fn a_run_allocates_only_its_list_of_inputs_and_survives_the_release_of_its_scratch() {
    fn shared<T: Send + Sync>(value: T) -> T {
        value
    }
    let mut b = Builder::new();
    let [x, target] = [0, 1].map(|slot| b.external(slot, DType::F32, &[20, 20], &[20, 1], 0));
    let result = b.matmul(x, x, 1.0, None).unwrap();
    b.place(result, target).unwrap();
    let (graph, cpu, ones) = (b.finish(), shared(fast_paths(1).remove(0)), [1f32; 400]);
    for _ in 0..2 {
        let (mut out, before) = ([0f32; 400], allocations());
        cpu.run(&graph, &[bytemuck::cast_slice(&ones)], bytemuck::cast_slice_mut(&mut out), None).unwrap();
        assert!(allocations() <= before + 1 && out == [20.; 400]);
        cpu.release_scratch();
    }
}

#[test]
fn a_reference_row_reads_only_what_it_depends_on() {
    let reads = Cell::new(0);
    let position = |_, at: usize| {
        reads.set(reads.get() + 1);
        at as f64
    };
    let mut b = Builder::new();
    let x = b.external(0, DType::F16, &[10_000, 2], &[2, 1], 5);
    let y = b.external(1, DType::F16, &[2, 10_000], &[1, 2], 0);
    b.matmul(x, y, 0.5, None).unwrap();
    let graph = b.finish();
    // The row is 11, 12 and the columns are 8, 9 and 10, 11.
    assert_eq!(reference_row(&graph, &position, &[3], 4..6).unwrap(), [98., 121.]);
    assert_eq!(reads.get(), 6);
    for (index, columns) in [(&[10_000][..], 0..1), (&[0], 0..10_001), (&[], 0..1), (&[0, 0], 0..1)] {
        assert_fails(reference_row(&graph, &position, index, columns), "has no elements");
    }
}

#[test]
fn programs_run_typed_and_broadcast_ops_on_each_token() {
    let mut case = Case::new(3);
    let (scale, table, bias) = (case.weight(&[5]), case.weight(&[3, 2]), case.weight(&[3, 1]));
    let (dense, blocks) = (case.weight(&[32, 15]), matrix(&mut case.b, DType::Q8_0, [3, 32], || 0x11));
    let b = &mut case.b;
    let mut record = || {
        let x = input(b, &[5, 3]);
        let x = b.transpose(x, 1, 2)?;
        let x = b.norm(x, Norm { centred: true, shift: Some(bias), ..Norm::rms(Some(scale), 1e-5) })?;
        let x = b.rotate(x, table, table, pewter_graph::RopePairs::Halves)?;
        let x = b.gated(x, x, pewter_graph::Activation::Gelu)?;
        let x = b.softmax(x)?;
        let x = b.map(Function::AddScaled(2.0), &[x, bias])?;
        b.retype(x, DType::F16)?;
        let x = b.reshape(x, &[15])?;
        let x = b.linear(x, dense, None)?;
        let narrowed = b.slice(x, 1, 1..4)?;
        // Equal elements are exact in int8.
        let first = b.slice(x, 1, 0..1)?;
        let ones = weight(b, &[32], &[1.; 32]);
        let equal = b.map(Function::Mul, &[first, ones])?;
        let y = b.linear(equal, blocks, None)?;
        b.output(narrowed).and(b.output(y))
    };
    record().unwrap();
    let (graph, x) = (case.b.finish(), Random(4).values(7 * 15));
    let outputs = |cpu: &Cpu, tokens: usize| {
        let mut program = poisoned(cpu, &graph, &step(0, 7));
        program.write(graph.inputs()[0], bytemuck::cast_slice(&x)).unwrap();
        program.submit(&step(0, tokens), graph.outputs()).unwrap();
        decode(DType::F16, &program.wait().unwrap().concat())
    };
    for tokens in [1, 7] {
        let expected = outputs(&Cpu::reference(), tokens);
        for cpu in fast_paths(2) {
            let found = outputs(&cpu, tokens);
            assert_eq!([found.len(), expected.len()], [tokens * 6; 2]);
            let is_close =
                |(found, expected): (&f32, &f32)| (found - expected).abs() <= 2e-3 * expected.abs().max(1.0);
            assert!(found.iter().zip(&expected).all(is_close), "{found:?} is not {expected:?}");
        }
    }
}
