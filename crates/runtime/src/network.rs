//! Runs graphs of fixed shapes: towers, encoders and the networks that make pictures.
//!
//! On a GPU their weights stream when memory is short. When even the activations do not fit, or a kernel fails the
//! self-check, the graph runs in stages, whose results wait on the host.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pewter_cpu::Cpu;
use pewter_gpu::{Gpu, Plan, Target, Tier, Weights};
use pewter_graph::{
    Backend, Bytes, Capacity, DType, Error, Graph, KernelTime, Op, Program, Reclaim, Result, Step, Structure,
    Tensor, Weight, blocks, ensure,
};

use crate::check::{SpotChecks, demote};
use crate::{DeviceChoice, Options, device, lock};

/// A layer has up to five pieces alive, beside its whole tensors and its weights.
const PIECE_SHARE: u64 = 12;
/// Larger pieces would make the CPU no faster.
const CPU_PIECE_BYTES: u64 = 64 << 20;
/// The latest graphs keep their weights on the GPU, and fewer of them their activations' buffers too.
const KEPT_PLANS: usize = 8;
const KEPT_PROGRAMS: usize = 4;
/// Quick layers share a step that takes about this long.
const STEP_TIME: Duration = Duration::from_millis(10);
const MAX_STEP_LAYERS: usize = 8;

/// A device, and what one model's graphs have left on it. All of that gives way when its memory is needed.
#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    name: String,
    gpu: Option<Gpu>,
    cpu: OnceLock<Cpu>,
    options: Options,
    checks: Mutex<SpotChecks>,
    /// The latest first.
    kept: Mutex<VecDeque<Arc<Prepared>>>,
}

/// A weight's storage, and its bytes there.
type Address = (usize, Range<usize>);

/// A graph that is ready for a GPU.
struct Prepared {
    key: (Structure, Vec<Address>),
    /// As it was recorded, so that no other weights can come to have those addresses.
    _recorded: Graph,
    /// Each dense weight that matrix units will read, in F16 if it fits that.
    halves: HashMap<Address, Option<Weight>>,
    graph: Graph,
    gpu: Gpu,
    plan: Arc<Plan>,
    weights: Weights,
    on_cpu: Vec<Range<usize>>,
    idle: Mutex<Option<Box<dyn Program>>>,
}

/// A compiled graph.
pub struct Run {
    network: Network,
    graph: Graph,
    prepared: Option<Arc<Prepared>>,
    /// `None` if it runs in stages, each of which is compiled in its turn.
    whole: Option<Box<dyn Program>>,
    /// The inputs of the stages.
    inputs: HashMap<Tensor, Vec<u8>>,
    /// A run was cut short by an error, so that its program may have steps in flight.
    has_failed: bool,
}

type Tick<'a, E> = &'a mut dyn FnMut(f64) -> std::result::Result<(), E>;
type Runner<'a, E> = &'a mut dyn FnMut(&mut dyn Program, &Graph) -> std::result::Result<(), E>;
/// A value of another type than F32 is its bytes, padded to whole words.
type Values = HashMap<Tensor, Vec<f32>>;

fn address(weight: &Weight) -> Address {
    let (storage, bytes) = weight.location();
    (Arc::as_ptr(storage).addr(), bytes)
}

impl Network {
    /// On the first of the chosen devices.
    pub fn open(options: &Options) -> Result<Self> {
        let adapters = options.adapters();
        let gpu = match options.chosen(&adapters)?.first().map(|&rank| device::gpu(&adapters[rank], options))
        {
            Some(Err(error)) if options.device == DeviceChoice::Auto => {
                tracing::warn!("using the CPU, because {error}");
                None
            }
            gpu => gpu.transpose()?,
        };
        let (name, cpu) = match &gpu {
            Some(gpu) => (gpu.name().to_owned(), OnceLock::new()),
            None => device::cpu(options).map(|cpu| (cpu.name().to_owned(), cpu.into()))?,
        };
        let checks = SpotChecks::new(options).into();
        let shared =
            Arc::new(Shared { name, gpu, cpu, options: options.clone(), checks, kept: Mutex::default() });
        shared.gpu.iter().for_each(|gpu| gpu.ledger().add_cache(Arc::<Shared>::downgrade(&shared)));
        Ok(Self(shared))
    }

    /// The name of its device.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.0.gpu.as_ref()
    }

    fn cpu(&self) -> Result<&Cpu> {
        match self.0.cpu.get() {
            Some(cpu) => Ok(cpu),
            None => device::cpu(&self.0.options).map(|cpu| self.0.cpu.get_or_init(|| cpu)),
        }
    }

    /// The most F32 values that a graph should have in a tensor which it can cut into pieces.
    pub fn piece_len(&self) -> usize {
        let on_gpu =
            |gpu: &Gpu| (gpu.memory_limit() / PIECE_SHARE).min(gpu.caps().max_binding_bytes / 16 * 16);
        (self.gpu().map_or(CPU_PIECE_BYTES, on_gpu) / 4) as usize
    }

    /// The memory in which `graph` runs whole: its activations, and on a GPU one layer's weights. Without a `target` it
    /// is the CPU's, with all the weights.
    pub fn working_bytes<'a>(target: impl Into<Option<&'a Target>>, graph: &Graph) -> Result<u64> {
        Ok(match target.into() {
            Some(target) => target.footprint(graph)?.streamed_bytes(Capacity::default()),
            None => pewter_cpu::Footprint::new(graph).bytes(Capacity::default()),
        })
    }

    pub fn compile(&self, graph: &Graph) -> Result<Run> {
        let prepared = self.gpu().map(|gpu| self.prepare(gpu, graph)).transpose()?;
        let whole = match prepared.as_deref() {
            None => Some(self.cpu()?.compile(graph)),
            Some(Prepared { on_cpu, .. }) if !on_cpu.is_empty() => None,
            Some(Prepared { gpu, graph, plan, weights, idle, .. }) => {
                let idle = lock(idle).take();
                Some(idle.map_or_else(|| streaming(gpu, graph, plan.clone(), weights.clone()), Ok))
            }
        };
        let whole = whole.filter(|whole| !matches!(whole, Err(Error::OutOfMemory(_)))).transpose()?;
        let graph = prepared.as_ref().map_or(graph, |prepared| &prepared.graph).clone();
        Ok(Run { network: self.clone(), graph, prepared, whole, inputs: HashMap::new(), has_failed: false })
    }

    fn prepare(&self, gpu: &Gpu, graph: &Graph) -> Result<Arc<Prepared>> {
        let key = (graph.structure(), graph.weights().map(|(_, weight)| address(weight)).collect());
        let earlier = lock(&self.0.kept).clone();
        let prepared = match earlier.iter().find(|prepared| prepared.key == key) {
            Some(known) => known.clone(),
            None => {
                let known =
                    |address: &Address| earlier.iter().find_map(|one| one.halves.get(address).cloned());
                self.prepare_anew(gpu, graph, key, known)?.into()
            }
        };
        let mut kept = lock(&self.0.kept);
        kept.retain(|other| !Arc::ptr_eq(other, &prepared));
        kept.push_front(prepared.clone());
        kept.truncate(KEPT_PLANS);
        kept.iter().skip(KEPT_PROGRAMS).for_each(|old| *lock(&old.idle) = None);
        Ok(prepared)
    }

    /// Matrix units take only F16. A convolution's weight is rounded to that beforehand, or it would be multiplied in
    /// f32. A product's is rounded as it is read, so one that does not fit F16 is kept off them.
    fn prepare_anew(
        &self,
        gpu: &Gpu,
        recorded: &Graph,
        key: (Structure, Vec<Address>),
        known: impl Fn(&Address) -> Option<Option<Weight>>,
    ) -> Result<Prepared> {
        let (mut halves, mut narrowed, mut too_wide) = (HashMap::new(), BTreeMap::new(), Vec::new());
        for (index, node) in recorded.nodes().iter().enumerate().filter(|_| gpu.target().tier == Tier::Matrix)
        {
            let (Op::Linear { weight: tensor, .. } | Op::Conv2d { weight: tensor, .. }) = node.op else {
                continue;
            };
            let is_wide = |weight: &&Weight| matches!(weight.dtype(), DType::F32 | DType::BF16);
            let Some(weight) = recorded.weight(recorded.root(tensor)).filter(is_wide) else { continue };
            let at = address(weight);
            let half =
                halves.get(&at).cloned().or_else(|| known(&at)).map_or_else(|| in_halves(weight), Ok)?;
            match (&node.op, &half) {
                (Op::Conv2d { .. }, Some(half)) => {
                    _ = narrowed.insert(recorded.root(tensor), half.reshaped(weight.dims())?)
                }
                (Op::Linear { .. }, None) => too_wide.push(index),
                _ => {}
            }
            halves.insert(at, half);
        }
        let graph = recorded.clone().with_weights(&narrowed);
        let (mut gpu, (mut plan, mut weights)) = (gpu.clone(), Plan::new(gpu, &graph)?);
        let mut demotions = BTreeMap::new();
        for kernel in too_wide.into_iter().flat_map(|node| plan.kernels(node..node + 1)) {
            demote(&mut demotions, kernel, Tier::Subgroup);
        }
        if !demotions.is_empty() {
            gpu = gpu.with_demotions(demotions.clone());
            (plan, weights) = Plan::new(&gpu, &graph)?;
        }
        let verdict = lock(&self.0.checks).verdict(&gpu, &graph, &plan)?;
        if !verdict.demotions.is_empty() {
            verdict.demotions.iter().for_each(|(kernel, &tier)| demote(&mut demotions, kernel, tier));
            gpu = gpu.with_demotions(demotions);
            (plan, weights) = Plan::new(&gpu, &graph)?;
        }
        let (_recorded, plan, on_cpu) = (recorded.clone(), plan.into(), verdict.on_cpu);
        Ok(Prepared { key, _recorded, halves, graph, gpu, plan, weights, on_cpu, idle: Mutex::default() })
    }
}

fn in_halves(weight: &Weight) -> Result<Option<Weight>> {
    let matrix = weight.reshaped(&[weight.dims()[0], weight.dims()[1..].iter().product()])?;
    blocks::fits_halves(&matrix)?.then(|| blocks::as_halves(&matrix)).transpose()
}

fn streaming(gpu: &Gpu, graph: &Graph, plan: Arc<Plan>, weights: Weights) -> Result<Box<dyn Program>> {
    // Caches would give way in vain.
    let needed = plan.footprint.streamed_bytes(Capacity::default());
    if needed > gpu.memory_limit() {
        return Err(Error::OutOfMemory(format!(
            "one layer needs {}, but {} may use {}; ask for a smaller size, or raise {}",
            Bytes(needed),
            gpu.name(),
            Bytes(gpu.memory_limit()),
            gpu.ledger().option()
        )));
    }
    gpu.streaming(graph, plan, weights)
}

impl Reclaim for Shared {
    fn reclaim(&self, _: u64) -> bool {
        let kept = lock(&self.kept).clone();
        kept.iter().rev().find_map(|prepared| lock(&prepared.idle).take()).is_some()
    }
}

impl Run {
    /// An input keeps its values for later runs.
    pub fn write<T: bytemuck::Pod>(&mut self, input: Tensor, values: &[T]) -> Result<()> {
        match &mut self.whole {
            Some(program) => program.write(input, bytemuck::cast_slice(values))?,
            None => _ = self.inputs.insert(input, bytemuck::cast_slice(values).to_vec()),
        }
        Ok(())
    }

    /// The graph's F32 outputs. `tick` is told the share of the layers that have been started, and an error from it
    /// ends the run.
    pub fn run<E: From<Error>>(&mut self, tick: Tick<E>) -> std::result::Result<Vec<Vec<f32>>, E> {
        let (graph, layers) = (self.graph.clone(), self.graph.layer_count());
        let tick = &mut |started: usize| tick(started as f64 / layers as f64);
        let mut outputs = self.each_stage(&mut |program, stage| run_layers(program, stage, tick))?;
        Ok(graph.outputs().iter().filter_map(|output| outputs.remove(output)).collect())
    }

    /// The time that each kind of kernel takes in one run.
    pub fn profile(&mut self) -> Result<Vec<KernelTime>> {
        let mut kernels = Vec::new();
        self.each_stage(&mut |program, stage| {
            run_layers(program, stage, &mut |_| Result::Ok(()))?;
            program.profile(&Step::default()).map(|times| kernels.extend(times))
        })?;
        let calls =
            |time: KernelTime| std::iter::repeat_n((time.name, time.total / time.calls as u32), time.calls);
        Ok(KernelTime::summarize(kernels.into_iter().flat_map(calls)))
    }

    /// Has `run` compute each stage in turn, and gives the graph's outputs.
    fn each_stage<E: From<Error>>(&mut self, run: Runner<E>) -> std::result::Result<Values, E> {
        let graph = &self.graph;
        if let Some(program) = &mut self.whole {
            return run_stage(&mut **program, graph, Vec::new(), run).inspect_err(|_| self.has_failed = true);
        }
        let on_cpu = self.prepared.as_ref().map_or(&[][..], |prepared| &prepared.on_cpu);
        let is_on_cpu = |node: &usize| on_cpu.iter().any(|nodes| nodes.contains(node));
        let all = Vec::from_iter(0..graph.nodes().len());
        let runs = all.chunk_by(|a, b| is_on_cpu(a) == is_on_cpu(b));
        let mut waiting = VecDeque::from_iter(runs.map(|nodes| nodes[0]..nodes[0] + nodes.len()));
        let mut last_uses = HashMap::new();
        for (at, node) in graph.nodes().iter().enumerate() {
            last_uses
                .extend(node.op.inputs().into_iter().chain(node.output).map(|one| (graph.root(one), at)));
        }
        let mut values = Values::new();
        while let Some(nodes) = waiting.pop_front() {
            let stage = graph.stage(nodes.clone())?;
            let program = match self.prepared.as_ref().filter(|_| !is_on_cpu(&nodes.start)) {
                Some(prepared) => Plan::new(&prepared.gpu, &stage)
                    .and_then(|(plan, weights)| streaming(&prepared.gpu, &stage, plan.into(), weights)),
                None => self.network.cpu()?.compile(&stage),
            };
            let [first, last] = [nodes.start, nodes.end - 1].map(|node| graph.nodes()[node].layer);
            if matches!(program, Err(Error::OutOfMemory(_))) && first < last {
                let middle = graph.layer_nodes(0..first.midpoint(last) + 1).end;
                waiting.push_front(middle..nodes.end);
                waiting.push_front(nodes.start..middle);
                continue;
            }
            let mut program = program?;
            for input in stage.inputs() {
                let made =
                    values.get(input).map(|words| &bytemuck::cast_slice(words)[..byte_len(graph, *input)]);
                let bytes = made.or(self.inputs.get(input).map(Vec::as_slice));
                ensure!(bytes.is_some(), "{input:?} was not written");
                bytes.into_iter().try_for_each(|bytes| program.write(*input, bytes))?;
            }
            let is_spent = |value: &Tensor| last_uses[value] < nodes.end && !graph.outputs().contains(value);
            let spent = values.extract_if(|value, _| is_spent(value)).map(|(_, words)| words).collect();
            values.extend(run_stage(&mut *program, &stage, spent, run)?);
        }
        Ok(values)
    }
}

fn byte_len(graph: &Graph, tensor: Tensor) -> usize {
    let info = graph.info(tensor);
    Capacity::default().rows(info.shape.rows) * info.row_bytes()
}

/// Fresh pages take longer to touch than to fill. So outputs take the place of `spent` values where they can, and the
/// others' pages are touched while the stage runs.
fn run_stage<E: From<Error>>(
    program: &mut dyn Program,
    stage: &Graph,
    mut spent: Vec<Vec<f32>>,
    run: Runner<E>,
) -> std::result::Result<Values, E> {
    let mut values = Values::new();
    let buffer = |&output: &Tensor| {
        let len = byte_len(stage, output).div_ceil(4);
        let same = spent.extract_if(.., |words| words.len() == len).next();
        (output, same.unwrap_or_else(|| vec![f32::NAN; len]))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| values.extend(stage.outputs().iter().map(buffer)));
        run(program, stage)
    })?;
    for (&output, words) in &mut values {
        program.read(output, &mut bytemuck::cast_slice_mut(words)[..byte_len(stage, output)])?;
    }
    Ok(values)
}

/// Runs a few layers at a time, two steps ahead of the device. `tick` gets the number of layers that have been started.
fn run_layers<E: From<Error>>(
    program: &mut dyn Program,
    graph: &Graph,
    tick: &mut dyn FnMut(usize) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let (mut start, end) = (graph.nodes().first().map_or(0, |node| node.layer), graph.layer_count());
    let (mut step_layers, mut in_flight, mut since) = (1, 0, Instant::now());
    for started in start + 1..=end {
        if started - start >= step_layers || started == end {
            let step = Step { nodes: Some(graph.layer_nodes(start..started)), ..Step::default() };
            program.submit(&step, &[])?;
            (start, in_flight) = (started, in_flight + 1);
        }
        if in_flight > 2 {
            program.wait()?;
            let is_quick = std::mem::replace(&mut since, Instant::now()).elapsed() < STEP_TIME;
            step_layers =
                if is_quick && program.is_asynchronous() { 2 * step_layers } else { step_layers / 2 };
            (step_layers, in_flight) = (step_layers.clamp(1, MAX_STEP_LAYERS), in_flight - 1);
        }
        if let Err(error) = tick(started) {
            (0..in_flight).try_for_each(|_| program.wait().map(drop))?;
            return Err(error);
        }
    }
    Ok((0..in_flight).try_for_each(|_| program.wait().map(drop))?)
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Some(prepared) = self.prepared.as_ref().filter(|_| !self.has_failed) {
            let replaced = std::mem::replace(&mut *lock(&prepared.idle), self.whole.take());
            drop(replaced);
        }
    }
}
