//! A back end that lowers graphs as a GPU does, and runs each dispatch from its MSL.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use pewter_gpu::Target;
use pewter_gpu::internals::{
    Constant, Dispatch, HostTable, Lowered, Resource, Shader, Slice, copy_of_matrix, lower, pack_step,
    pool_bytes,
};
use pewter_graph::{Backend, Capacity, Error, Graph, KernelTime, MemoryPlan, Program, Result, Step, Tensor};
use rayon::prelude::*;

use crate::buffer::Buffer;
use crate::kernel::Kernel;
use crate::{Clang, Source};

/// That of macOS 12, the oldest.
const LANGUAGE_VERSION: (u8, u8) = (2, 4);

type Compiled = std::result::Result<Arc<Kernel>, String>;

#[derive(Clone)]
pub struct Executor {
    clang: &'static Clang,
    target: Target,
    simd_width: usize,
    edit: Arc<dyn Fn(String) -> String + Send + Sync>,
    /// By their keys.
    kernels: Arc<Mutex<HashMap<String, Arc<OnceLock<Compiled>>>>>,
    templates: Arc<Mutex<BTreeSet<&'static str>>>,
}

impl Executor {
    /// With simdgroups of `simd_width`, or `None` after [`pewter_testing::skip`].
    pub fn new(target: Target, simd_width: usize) -> Option<Self> {
        let (kernels, templates) = Default::default();
        Some(Self {
            clang: Clang::find()?,
            target,
            simd_width,
            edit: Arc::new(|same| same),
            kernels,
            templates,
        })
    }

    /// Plants a fault in the MSL of every kernel.
    pub fn with_edit(self, edit: impl Fn(String) -> String + Send + Sync + 'static) -> Self {
        Self { edit: Arc::new(edit), kernels: Arc::default(), ..self }
    }

    /// Those of the kernels that it and its clones have run.
    pub fn templates_run(&self) -> BTreeSet<&'static str> {
        self.templates.lock().unwrap().clone()
    }

    fn kernel(&self, dispatch: &Dispatch) -> Result<Arc<Kernel>> {
        let compile = || {
            let shader = Shader::new(dispatch).map_err(|error| error.to_string())?;
            let msl = shader.run_time_msl(LANGUAGE_VERSION, false).map_err(|error| error.to_string())?;
            let source = Source::new(&dispatch.label, &(self.edit)(msl))?;
            Kernel::new(self.clang, &source, shader.workgroup_size(), &shader.workgroup_bytes()).map(Arc::new)
        };
        self.templates.lock().unwrap().insert(dispatch.kernel.template);
        let place = self.kernels.lock().unwrap().entry(dispatch.kernel.key()).or_default().clone();
        place.get_or_init(compile).clone().map_err(Error::Device)
    }
}

impl Backend for Executor {
    fn name(&self) -> &str {
        &self.target.caps.name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        let Lowered { dispatches, constants, plan, .. } = lower(graph, &self.target)?;
        let (mut buffers, mut origins) = (HashMap::new(), BTreeMap::new());
        for (index, constant) in constants.iter().enumerate() {
            let buffer = match constant {
                Constant::Matrix { weight, layout } => {
                    let (origin, bytes) = copy_of_matrix(weight, layout)?;
                    origins.insert(index, origin as u32);
                    Buffer::holding(origin, &bytes)
                }
                Constant::Origin { matrix } => Buffer::holding(0, &origins[matrix].to_ne_bytes()),
                Constant::Words(words) => Buffer::holding(0, bytemuck::cast_slice(words)),
            };
            buffers.insert(Resource::Constant(index), buffer);
        }
        let mut program = Replay {
            executor: self.clone(),
            graph: graph.clone(),
            kernels: vec![None; dispatches.len()],
            dispatches,
            plan,
            buffers,
            host_table: HostTable::of(graph),
            capacity: Capacity::default(),
            sampled_rows: 0,
            finished: VecDeque::new(),
        };
        program.reserve(Capacity::default())?;
        Ok(Box::new(program))
    }
}

struct Replay {
    executor: Executor,
    graph: Graph,
    dispatches: Vec<Dispatch>,
    /// Each is compiled when a step first needs it, since most never run in a test.
    kernels: Vec<Option<Arc<Kernel>>>,
    plan: MemoryPlan,
    /// Here a value's number is that of a buffer in the plan.
    buffers: HashMap<Resource, Buffer>,
    host_table: Option<HostTable>,
    capacity: Capacity,
    sampled_rows: usize,
    finished: VecDeque<Vec<Vec<u8>>>,
}

impl Replay {
    fn key(&self, resource: Resource) -> Result<Resource> {
        let key = match resource {
            Resource::Value(value) => self.plan.buffer_of(value).map(Resource::Value),
            other => Some(other),
        };
        key.filter(|key| self.buffers.contains_key(key))
            .ok_or_else(|| Error::Invalid(format!("this program has no buffer for {resource:?}")))
    }

    fn bytes_of(&mut self, tensor: Tensor) -> Result<&mut [u8]> {
        let key = self.key(Resource::Value(tensor.index()))?;
        Ok(self.buffers.get_mut(&key).unwrap().bytes())
    }

    fn read(&mut self, tensor: Tensor, step: &Step) -> Result<Vec<u8>> {
        let info = self.graph.info(tensor);
        let len = step.rows(info.shape.rows) * info.row_bytes();
        Ok(self.bytes_of(tensor)?[..len].to_vec())
    }

    fn run(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        step.validate(self.capacity, self.graph.vocabulary(), self.sampled_rows)?;
        step.validate_slots(self.graph.slotted())?;
        let mut words = Vec::new();
        let sizes = pack_step(step, &mut words);
        if let Some(table) = &self.host_table {
            table.make_room(step, &mut words);
            table.fill(step, &mut words)?;
        }
        self.buffers.insert(Resource::StepData, Buffer::holding(0, bytemuck::cast_slice(&words)));

        // With no work allowed, a dispatch is cut as finely as it can be.
        let slices = self.dispatches.iter().map(|dispatch| Ok(dispatch.slices(&sizes, 0.0)?.collect()));
        let slices: Vec<Vec<Slice>> = slices.collect::<Result<_>>()?;
        (&mut self.kernels, &self.dispatches, &slices).into_par_iter().try_for_each(
            |(kernel, dispatch, slices)| {
                if kernel.is_none() && !slices.is_empty() {
                    *kernel = Some(self.executor.kernel(dispatch)?);
                }
                Result::Ok(())
            },
        )?;
        let mut times = Vec::new();
        for (index, slices) in slices.iter().enumerate() {
            for slice in slices {
                let started = Instant::now();
                self.start(index, slice)?;
                times.push((self.dispatches[index].label.clone(), started.elapsed()));
            }
        }

        if sizes.samples > 0 {
            self.sampled_rows = sizes.samples;
            if let Some(sampled) = self.host_table.as_ref().and_then(|table| table.sampled) {
                let draws = self.read(sampled, step)?;
                self.host_table.iter_mut().for_each(|table| table.note_draws(&draws));
            }
        }
        Ok(KernelTime::summarize(times))
    }

    fn start(&self, index: usize, slice: &Slice) -> Result<()> {
        let immediates =
            (!slice.params().is_empty()).then(|| Buffer::holding(0, bytemuck::cast_slice(slice.params())));
        // No kernel may read the buffers' sizes, since one from a library is not given them.
        let sizes = Buffer::new(0);
        let bound = self.dispatches[index]
            .bindings
            .iter()
            .map(|binding| Ok(&self.buffers[&self.key(binding.resource)?]));
        let buffers: Vec<&Buffer> =
            immediates.iter().map(Ok).chain(bound).chain([Ok(&sizes)]).collect::<Result<_>>()?;
        let kernel = self.kernels[index].as_ref().expect("it was compiled for this step");
        // SAFETY: the buffers are this program's own, and the kernel was lowered for them and this step.
        unsafe { kernel.dispatch(slice.grid, self.executor.simd_width, &buffers) }.map_err(Error::Device)
    }
}

impl Program for Replay {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.capacity = self.capacity.union(capacity);
        let values = (0..).map(Resource::Value).zip(self.plan.buffer_bytes(self.capacity));
        let pools = self.graph.used_states().flat_map(|(id, state)| {
            [Resource::Keys(id), Resource::Values(id)].into_iter().zip(pool_bytes(state, self.capacity))
        });
        for (resource, bytes) in values.chain(pools).chain([(Resource::Sampled, 4 * self.capacity.outputs)]) {
            self.buffers.entry(resource).or_insert_with(|| Buffer::new(1)).grow(bytes);
        }
        Ok(())
    }

    fn guarantee(&mut self, _: Capacity) -> Result<()> {
        Ok(())
    }

    fn compact(&mut self, _: Capacity, _: &pewter_graph::Moves) -> Result<()> {
        Err(Error::Unsupported("a replay keeps its buffers".into()))
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()> {
        self.bytes_of(input).map(|all| all[..bytes.len()].copy_from_slice(bytes))
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        self.run(step)?;
        let reads = reads.iter().map(|&tensor| self.read(tensor, step)).collect::<Result<_>>()?;
        self.finished.push_back(reads);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Vec<u8>>> {
        self.finished.pop_front().ok_or_else(|| Error::Invalid("no step was submitted".into()))
    }

    fn is_asynchronous(&self) -> bool {
        false
    }

    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        self.run(step)
    }

    fn poison(&mut self) -> Result<()> {
        for (resource, buffer) in &mut self.buffers {
            if matches!(resource, Resource::Value(_) | Resource::Keys(_) | Resource::Values(_)) {
                buffer.bytes().fill(0xff);
            }
        }
        Ok(())
    }
}
