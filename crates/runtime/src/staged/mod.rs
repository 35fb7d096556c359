#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use pewter_graph::{
    Backend, Capacity, Error, Graph, KernelTime, Moves, Op, Program, Result, Sampled, Step, Tensor, Token,
    ensure,
};

/// Consecutive nodes and the device that runs them.
pub struct Placement<'a> {
    pub backend: &'a dyn Backend,
    pub nodes: Range<usize>,
}

/// Compiles a graph for the devices of `placements`, which must cover its nodes in order.
pub fn compile(graph: &Graph, placements: &[Placement]) -> Result<Box<dyn Program>> {
    let end = placements
        .iter()
        .try_fold(0, |end, Placement { nodes, .. }| (nodes.start == end).then_some(nodes.end));
    ensure!(
        end == Some(graph.nodes().len()) && placements.iter().all(|placement| !placement.nodes.is_empty()),
        "a placement must give each of the graph's {} nodes one device, in order",
        graph.nodes().len()
    );
    match placements {
        [only] => only.backend.compile(graph),
        _ => Ok(Box::new(Staged::new(graph, placements)?)),
    }
}

/// Runs the stages one after another and carries their results through the host.
struct Staged {
    stages: Vec<CompiledStage>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// The result of the graph's sampling op, and what it held after the latest step with sampling.
    sample: Option<Tensor>,
    sampled: Vec<Sampled>,
    finished: VecDeque<Vec<Vec<u8>>>,
}

struct CompiledStage {
    program: Box<dyn Program>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    samples: bool,
}

fn sample_result(graph: &Graph) -> Option<Tensor> {
    graph.nodes().iter().find(|node| matches!(node.op, Op::Sample { .. }))?.output
}

impl Staged {
    fn new(graph: &Graph, placements: &[Placement]) -> Result<Self> {
        let sample = sample_result(graph);
        ensure!(
            sample.is_none_or(|sample| graph.outputs().contains(&sample)),
            "a graph that is split over devices must make its sampled tokens an output"
        );
        let stages = placements.iter().map(|Placement { backend, nodes }| {
            let graph = graph.stage(nodes.clone())?;
            Ok(CompiledStage {
                program: backend.compile(&graph)?,
                inputs: graph.inputs().to_vec(),
                outputs: graph.outputs().to_vec(),
                samples: sample_result(&graph).is_some(),
            })
        });
        Ok(Self {
            stages: stages.collect::<Result<_>>()?,
            inputs: graph.inputs().to_vec(),
            outputs: graph.outputs().to_vec(),
            sample,
            sampled: Vec::new(),
            finished: VecDeque::new(),
        })
    }

    /// The step with ids in place of [`Token::Sampled`], as the first stage cannot see what the last drew.
    fn resolve(&self, step: &Step) -> Result<Step> {
        let mut step = step.clone();
        let recent = step.sampling.iter_mut().flat_map(|sampling| &mut sampling.recent);
        for token in step.tokens.iter_mut().chain(recent) {
            if let Token::Sampled(row) = *token {
                let drawn = (self.sampled.get(row as usize))
                    .ok_or_else(|| Error::Invalid(format!("no earlier step sampled an output row {row}")))?;
                *token = Token::Id(if drawn.token == Sampled::NOT_FINITE { 0 } else { drawn.token });
            }
        }
        Ok(step)
    }

    fn run(&mut self, step: &Step, reads: &[Tensor]) -> Result<Vec<Vec<u8>>> {
        let sample = self.sample.filter(|_| !step.sampling.is_empty());
        let without_sampling = Step { sampling: Vec::new(), ..step.clone() };
        let mut values: HashMap<Tensor, Vec<u8>> = HashMap::new();
        for index in 0..self.stages.len() {
            let (done, later) = self.stages.split_at_mut(index + 1);
            let stage = &mut done[index];
            for input in &stage.inputs {
                if let Some(bytes) = values.get(input).filter(|bytes| !bytes.is_empty()) {
                    stage.program.write(*input, bytes)?;
                }
            }
            let is_wanted = |output: &Tensor| {
                reads.contains(output)
                    || sample == Some(*output)
                    || later.iter().any(|stage| stage.inputs.contains(output))
            };
            let wanted: Vec<Tensor> = stage.outputs.iter().copied().filter(is_wanted).collect();
            stage.program.submit(if stage.samples { step } else { &without_sampling }, &wanted)?;
            values.extend(wanted.into_iter().zip(stage.program.wait()?));
        }
        if let Some(sample) = sample {
            self.sampled = bytemuck::pod_collect_to_vec(&values[&sample]);
        }
        Ok(reads.iter().map(|read| values[read].clone()).collect())
    }
}

impl Program for Staged {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.stages.iter_mut().try_for_each(|stage| stage.program.reserve(capacity))
    }

    fn guarantee(&mut self, capacity: Capacity) -> Result<()> {
        self.stages.iter_mut().try_for_each(|stage| stage.program.guarantee(capacity))
    }

    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> Result<()> {
        self.stages.iter_mut().try_for_each(|stage| stage.program.compact(capacity, moves))
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()> {
        ensure!(self.inputs.contains(&input), "{input:?} is not an input of the graph");
        let mut readers = self.stages.iter_mut().filter(|stage| stage.inputs.contains(&input));
        readers.try_for_each(|stage| stage.program.write(input, bytes))
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        for read in reads {
            ensure!(self.outputs.contains(read), "{read:?} is not an output of the graph");
        }
        let results = self.run(&self.resolve(step)?, reads)?;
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
        // An ordinary run first leaves each stage its real inputs.
        let step = self.resolve(step)?;
        self.run(&step, &[])?;
        let without_sampling = Step { sampling: Vec::new(), ..step.clone() };
        let mut kernels = Vec::new();
        for (index, stage) in self.stages.iter_mut().enumerate() {
            let times = stage.program.profile(if stage.samples { &step } else { &without_sampling })?;
            let labelled =
                |time: KernelTime| KernelTime { name: format!("stage {index}: {}", time.name), ..time };
            kernels.extend(times.into_iter().map(labelled));
        }
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.total));
        Ok(kernels)
    }

    fn poison(&mut self) -> Result<()> {
        self.stages.iter_mut().try_for_each(|stage| stage.program.poison())
    }
}
