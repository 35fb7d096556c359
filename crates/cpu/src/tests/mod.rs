mod agreement;
mod arrays;
mod cache;
mod direct;
mod exact;
mod fast;
mod ops;
mod program;
mod sampling;
mod values;

use std::num::NonZeroUsize;

use pewter_graph::{
    Backend, Builder, Graph, PAGE_TOKENS, Program, Result, Rows, Segment, Shape, Step, Tensor, Token, Weight,
};

use crate::Cpu;

fn fast_paths(threads: usize) -> Vec<Cpu> {
    Cpu::on_each_instruction_set(NonZeroUsize::new(threads)).unwrap()
}

fn all_paths() -> impl Iterator<Item = Cpu> {
    [Cpu::reference()].into_iter().chain(fast_paths(2))
}

/// A graph with one output.
fn graph(record: impl FnOnce(&mut Builder) -> Result<Tensor>) -> Graph {
    let mut builder = Builder::new();
    let result = record(&mut builder).unwrap();
    builder.output(result).unwrap();
    builder.finish()
}

fn input(builder: &mut Builder, inner: &[usize]) -> Tensor {
    builder.input(Shape::new(Rows::Tokens, inner))
}

fn weight(builder: &mut Builder, dims: &[usize], values: &[f32]) -> Tensor {
    builder.weight(Weight::from_f32("w", dims, values).unwrap())
}

/// Tokens of one sequence, whose pages are numbered from 0.
fn step(position: usize, len: usize) -> Step {
    let pages = (0..(position + len).div_ceil(PAGE_TOKENS) as u32).collect();
    Step {
        tokens: vec![Token::Id(0); len],
        segments: vec![Segment { len, position, pages, ..Segment::default() }],
        ..Step::default()
    }
}

fn poisoned(cpu: &Cpu, graph: &Graph, largest: &Step) -> Box<dyn Program> {
    let mut program = cpu.compile(graph).unwrap();
    program.reserve(largest.needs()).unwrap();
    program.poison().unwrap();
    program
}

fn run_on(program: &mut dyn Program, graph: &Graph, step: &Step, inputs: &[&[f32]]) -> Vec<f32> {
    for (&input, values) in graph.inputs().iter().zip(inputs) {
        program.write(input, bytemuck::cast_slice(values)).unwrap();
    }
    program.submit(step, graph.outputs()).unwrap();
    bytemuck::pod_collect_to_vec(&program.wait().unwrap()[0])
}

fn run(cpu: &Cpu, graph: &Graph, step: &Step, inputs: &[&[f32]]) -> Vec<f32> {
    run_on(&mut *poisoned(cpu, graph, step), graph, step, inputs)
}

#[track_caller]
fn assert_close(cpu: &Cpu, found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= 1e-5 * expected.abs().max(1.0);
        assert!(is_close, "{}: element {at} is {found}, not {expected}", cpu.name());
    }
}

struct Random(u64);

impl Random {
    fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.bits() as usize % choices.len()]
    }

    /// Between -1 and 1.
    fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.bits() as i32 as f32 / i32::MAX as f32).collect()
    }
}
