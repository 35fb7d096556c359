//! Runs layers on a GPU that cannot hold all their weights. In a narrow step the CPU computes what has spilled, and
//! for a wide one those weights pass through the GPU.

use std::collections::VecDeque;
use std::ops::Range;

use pewter_cpu::Cpu;
use pewter_gpu::{Gpu, Spill};
use pewter_graph::{
    Backend, Capacity, Error, Graph, KernelTime, Moves, PAGE_TOKENS, Program, Result, Rows, Segment, Step,
    Tensor, Token,
};

/// The two ways round differently, so the choice goes by these usual rates and not by a clock: a seed then always
/// gives the same reply.
const UPLOADED_BYTES_PER_SECOND: f64 = 1.6e10;
const MULTIPLICATIONS_PER_SECOND_AND_THREAD: f64 = 8e10;
/// Steps that only decode stay on the CPU.
const MIN_CPU_ROWS: usize = 32;

/// A GPU that spills in every layer from `first_layer` on.
pub(crate) struct Spilling<'a> {
    pub gpu: &'a Gpu,
    pub cpu: &'a Cpu,
    pub first_layer: usize,
}

struct Spilled {
    /// Has all nodes.
    gpu: Box<dyn Program>,
    /// Has those of the `parts`.
    cpu: Box<dyn Program>,
    parts: Vec<Part>,
    finished: VecDeque<Vec<Vec<u8>>>,
}

struct Part {
    /// In the graph of each program.
    on_gpu: Range<usize>,
    on_cpu: Range<usize>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    rows: Rows,
    /// With more, streaming takes less time.
    most_rows: usize,
}

impl Backend for Spilling<'_> {
    fn name(&self) -> &str {
        self.gpu.name()
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        let (gpu, spills) = self.gpu.spilling(graph, self.first_layer)?;
        let mut parts = Vec::<Part>::new();
        for Spill { nodes, bytes, .. } in &spills {
            let (stage, start) =
                (graph.stage(nodes.clone())?, parts.last().map_or(0, |last| last.on_cpu.end));
            let parameters: usize = stage.weights().map(|(_, weight)| weight.rows() * weight.columns()).sum();
            let rate = self.cpu.threads() as f64 * MULTIPLICATIONS_PER_SECOND_AND_THREAD;
            let seconds_per_row = (parameters - stage.idle_parameters()) as f64 / rate;
            parts.push(Part {
                on_gpu: nodes.clone(),
                on_cpu: start..start + nodes.len(),
                rows: stage.info(stage.inputs()[0]).shape.rows,
                inputs: stage.inputs().to_vec(),
                outputs: stage.outputs().to_vec(),
                most_rows: MIN_CPU_ROWS
                    .max((*bytes as f64 / UPLOADED_BYTES_PER_SECOND / seconds_per_row) as usize),
            });
        }
        let cpu = self.cpu.compile(&on_host(graph, &spills))?;
        Ok(Box::new(Spilled { gpu, cpu, parts, finished: VecDeque::new() }))
    }
}

/// The graph that the CPU gets.
pub(crate) fn on_host(graph: &Graph, spills: &[Spill]) -> Graph {
    graph.parts(&Vec::from_iter(spills.iter().map(|spill| spill.nodes.clone())))
}

impl Part {
    /// The step in which the CPU computes it, unless the GPU does. Only the number of its rows matters.
    fn step(&self, whole: &Step) -> Option<Step> {
        let len = Some(whole.rows(self.rows)).filter(|rows| (1..=self.most_rows).contains(rows))?;
        whole.runs(self.on_gpu.start).then(|| Step {
            tokens: vec![Token::Id(0); len],
            segments: vec![Segment { len, pages: vec![0; len.div_ceil(PAGE_TOKENS)], ..Segment::default() }],
            outputs: (0..len as u32).filter(|_| self.rows == Rows::Outputs).collect(),
            nodes: Some(self.on_cpu.clone()),
            ..Step::default()
        })
    }
}

impl Spilled {
    /// Gives `run` each program in turn, with its share of the step and what is wanted of it.
    fn take_turns(
        &mut self,
        step: &Step,
        reads: &[Tensor],
        mut run: impl FnMut(&mut dyn Program, &Step, &[Tensor]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Vec<Vec<u8>>> {
        let (mut rest, mut share) = (step.nodes.clone().unwrap_or(0..usize::MAX), step.clone());
        share.sampling.clear();
        for (part, own) in self.parts.iter().filter_map(|part| Some((part, part.step(step)?))) {
            share.nodes = Some(rest.start..part.on_gpu.start);
            let inputs = run(&mut *self.gpu, &share, &part.inputs)?;
            part.inputs.iter().zip(inputs).try_for_each(|(&input, bytes)| self.cpu.write(input, &bytes))?;
            let outputs = run(&mut *self.cpu, &own, &part.outputs)?;
            part.outputs
                .iter()
                .zip(outputs)
                .try_for_each(|(&output, bytes)| self.gpu.write(output, &bytes))?;
            rest.start = part.on_gpu.end;
        }
        run(&mut *self.gpu, &Step { nodes: Some(rest), sampling: step.sampling.clone(), ..share }, reads)
    }

    fn on_cpu(&self, Capacity { tokens, outputs, .. }: Capacity) -> Capacity {
        let most = self.parts.iter().map(|part| part.most_rows).max().unwrap_or(0);
        Capacity { tokens: tokens.max(outputs).min(most), outputs: outputs.min(most), pages: 1, slots: 0 }
    }
}

impl Program for Spilled {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.gpu.reserve(capacity).and_then(|()| self.cpu.reserve(self.on_cpu(capacity)))
    }

    fn guarantee(&mut self, capacity: Capacity) -> Result<()> {
        self.gpu.guarantee(capacity).and_then(|()| self.cpu.guarantee(self.on_cpu(capacity)))
    }

    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> Result<()> {
        self.gpu.compact(capacity, moves)?;
        self.cpu.compact(self.on_cpu(capacity), &Moves::default())
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()> {
        self.gpu.write(input, bytes)
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        let results = self.take_turns(step, reads, |program, step, reads| {
            program.submit(step, reads).and_then(|()| program.wait())
        })?;
        self.finished.push_back(results);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Vec<u8>>> {
        self.finished.pop_front().ok_or_else(|| Error::Invalid("no step is in flight".into()))
    }

    fn is_asynchronous(&self) -> bool {
        false
    }

    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        // An ordinary run first leaves the CPU its real inputs.
        self.submit(step, &[]).and_then(|()| self.wait())?;
        let mut calls = Vec::new();
        self.take_turns(step, &[], |program, step, _| {
            for KernelTime { name, calls: count, total } in program.profile(step)? {
                calls.extend(std::iter::repeat_n((name, total / count as u32), count));
            }
            Ok(Vec::new())
        })?;
        Ok(KernelTime::summarize(calls))
    }

    fn poison(&mut self) -> Result<()> {
        self.gpu.poison().and_then(|()| self.cpu.poison())
    }
}
