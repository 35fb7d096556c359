//! An open device: its errors, its buffers and its queue.

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pewter_graph::{Bytes, Error, Ledger, Result};
use wgpu::BufferUsages;

use crate::compiler::{Compiler, Pipeline};
use crate::exec::Store;
use crate::exec::budget::SubmissionBudget;
use crate::exec::fence::Fence;
use crate::residency::{self, Residency, Wired};
use crate::{Caps, Event, Faults, Options, native};

pub const STORAGE_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// How long an error waits to learn whether the device was lost.
const LOSS_WAIT: Duration = Duration::from_secs(10);

pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub caps: Caps,
    pub compiler: Compiler,
    pub faults: Faults,
    pub ledger: Arc<Ledger>,
    pub reporter: Reporter,
    pub residency: Option<Residency>,
    pub(crate) store: Arc<Store>,
    /// It is made for the first queue, since it has a kernel.
    fence: Mutex<Option<Arc<Fence>>>,
    budget: Mutex<SubmissionBudget>,
    counters: Mutex<Counters>,
    warned_of_copies: Once,
    _closer: Closer,
}

/// NVIDIA's driver can hang or crash when one thread opens or closes a device while another does.
pub fn driver_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds the last references, so that the device closes in its turn. Every wgpu object is a reference too,
/// so whatever owns both those and the [`Device`] must declare the device last.
struct Closer(Option<(wgpu::Queue, wgpu::Device)>);

impl Drop for Closer {
    fn drop(&mut self) {
        let _turn = driver_turn();
        self.0 = None;
    }
}

/// What a device has done since it was opened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    /// What its programs hold now.
    pub memory_bytes: u64,
    /// Weights that are used in place in their mapped file.
    pub wrapped_bytes: u64,
    /// Weights that were copied. They count as uploaded too.
    pub copied_bytes: u64,
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    pub buffers: u64,
    pub submissions: u64,
}

/// Turns what wgpu reports, and would otherwise panic over, into errors.
#[derive(Clone)]
pub struct Reporter {
    device: wgpu::Device,
    name: String,
    /// Why the device can no longer be trusted.
    loss: Arc<OnceLock<String>>,
}

impl Reporter {
    fn new(device: &wgpu::Device, name: &str) -> Self {
        let loss = Arc::new(OnceLock::new());
        let (uncaptured, lost) = (loss.clone(), loss.clone());
        device.on_uncaptured_error(Arc::new(move |error| drop(uncaptured.set(error.to_string()))));
        device.set_device_lost_callback(move |_, message| {
            drop(lost.set(format!("the device was lost. {message}")))
        });
        Self { device: device.clone(), name: name.into(), loss }
    }

    /// Runs `work` and turns whatever wgpu reports meanwhile into an error about `what`.
    pub fn guarded<T>(&self, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [validation, internal, memory] =
            [Validation, Internal, OutOfMemory].map(|kind| self.device.push_error_scope(kind));
        let result = work();
        let [memory, internal, validation] =
            [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        let reported = internal.or(validation);
        if result.is_err() || reported.is_some() {
            // A loss is announced only by a poll that finds no work under way.
            drop(self.device.poll(wgpu::PollType::Wait { submission_index: None, timeout: Some(LOSS_WAIT) }));
        }
        match (self.loss.get(), reported) {
            _ if memory.is_some() => Err(self.out_of_memory(what)),
            (Some(cause), _) => Err(self.lost(what, cause)),
            (None, Some(error)) => Err(self.failed(what, error)),
            (None, None) => result,
        }
    }

    pub fn failed(&self, what: &str, cause: impl Display) -> Error {
        // A loss that went unnoticed would leave the device to every model that is loaded later.
        drop(self.device.poll(wgpu::PollType::Poll));
        if let Some(loss) = self.loss.get() {
            return self.lost(what, loss);
        }
        let cause = cause.to_string();
        Error::Device(format!("{} failed while {what}: {}; try --device cpu", self.name, cause.trim_end()))
    }

    /// No buffer can be trusted after this, so all later work fails too.
    pub fn dropped_work(&self) -> Error {
        let cause = self.loss.get_or_init(|| "the work was dropped, perhaps by the system's watchdog".into());
        self.lost("running its work", cause)
    }

    fn lost(&self, what: &str, cause: &str) -> Error {
        let cause = cause.trim_end_matches(['.', ' ', '\n']);
        Error::DeviceLost(format!(
            "{} failed while {what}: {cause}; load the model again, or try --device cpu",
            self.name
        ))
    }

    fn out_of_memory(&self, what: &str) -> Error {
        Error::OutOfMemory(format!(
            "{} ran out of memory while {what}; use a shorter context, a lower --gpu-memory or --device cpu",
            self.name
        ))
    }
}

impl Device {
    pub fn new(
        raw: wgpu::Device,
        queue: wgpu::Queue,
        caps: Caps,
        ledger: Arc<Ledger>,
        options: &Options,
    ) -> Self {
        let reporter = Reporter::new(&raw, &caps.name);
        let set = caps.wires().then(|| native::residency_set(&raw)).flatten();
        let store = Arc::new(Store::default());
        ledger.add_cache(Arc::<Store>::downgrade(&store));
        Self {
            compiler: Compiler::new(raw.clone(), reporter.clone(), options),
            ledger,
            faults: options.faults.clone(),
            residency: set.and_then(|set| Residency::start(set, residency::SCHEDULE)),
            store,
            fence: Mutex::default(),
            budget: Mutex::default(),
            counters: Mutex::default(),
            warned_of_copies: Once::new(),
            _closer: Closer(Some((queue.clone(), raw.clone()))),
            raw,
            queue,
            caps,
            reporter,
        }
    }

    /// Whether it was lost or dropped work, so that nothing more can run on it.
    pub fn is_lost(&self) -> bool {
        self.reporter.loss.get().is_some()
    }

    pub fn warn_of_copies(&self) {
        let name = &self.caps.name;
        self.warned_of_copies.call_once(|| {
            tracing::warn!("{name} cannot use the model's file in place, so the weights are copied")
        });
    }

    /// Whether it can time the dispatches within a pass.
    pub fn has_timestamps(&self) -> bool {
        let needed = wgpu::Features::TIMESTAMP_QUERY | wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES;
        self.raw.features().contains(needed) && !self.faults.strike(Event::Timestamps)
    }

    pub fn counters(&self) -> Counters {
        Counters { memory_bytes: self.ledger.used(), ..self.count(|counters| *counters) }
    }

    pub fn count<T>(&self, change: impl FnOnce(&mut Counters) -> T) -> T {
        change(&mut lock(&self.counters))
    }

    /// A buffer of at least `bytes` that kernels can bind as an array of vectors. The host cannot map
    /// it, so a discrete GPU keeps it in its own memory.
    pub fn storage(&self, what: &str, bytes: usize) -> Result<wgpu::Buffer> {
        if bytes.next_multiple_of(16) as u64 > self.caps.max_binding_bytes {
            return Err(Error::OutOfMemory(format!(
                "{what} would take {}, but the largest buffer on {} holds {}; use a shorter context or --device cpu",
                Bytes(bytes as u64),
                self.caps.name,
                Bytes(self.caps.max_binding_bytes)
            )));
        }
        self.buffer(what, bytes, STORAGE_USAGE)
    }

    pub fn buffer(&self, what: &str, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let size = bytes.max(1).next_multiple_of(16) as u64;
        let doing = format!("allocating {} for {what}", Bytes(size));
        if self.faults.strike(Event::Allocation) {
            return Err(self.reporter.out_of_memory(&doing));
        }
        self.count(|counters| counters.buffers += 1);
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor = wgpu::BufferDescriptor { label: Some(what), size, usage, mapped_at_creation };
        self.reporter.guarded(&doing, || Ok(self.raw.create_buffer(&descriptor)))
    }

    /// Keeps a buffer wired between turns, where that can be done, until the result is dropped.
    pub fn wire(&self, buffer: &wgpu::Buffer) -> Option<Wired> {
        self.residency.as_ref()?.wire(buffer)
    }

    /// Binds whole buffers, in the order of the pipeline's slots.
    pub fn bind_group<'a>(
        &self,
        pipeline: &Pipeline,
        buffers: impl IntoIterator<Item = &'a wgpu::Buffer>,
    ) -> wgpu::BindGroup {
        let entry = |(buffer, binding): (&'a wgpu::Buffer, u32)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        };
        let entries = Vec::from_iter(buffers.into_iter().zip(0..).map(entry));
        self.raw.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.layout,
            entries: &entries,
        })
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    pub(crate) fn fence(&self) -> Result<Arc<Fence>> {
        match &mut *lock(&self.fence) {
            Some(fence) => Ok(fence.clone()),
            none => Ok(none.insert(Fence::new(self)?.into()).clone()),
        }
    }

    pub(crate) fn budget(&self) -> MutexGuard<'_, SubmissionBudget> {
        lock(&self.budget)
    }

    /// Only the fence calls this, so that it knows of all work.
    pub(crate) fn submit(&self, commands: wgpu::CommandBuffer) -> Result<wgpu::SubmissionIndex> {
        self.count(|counters| counters.submissions += 1);
        self.residency.iter().for_each(Residency::note_work);
        self.queue
            .submit([commands])
            .ok_or_else(|| self.reporter.failed("submitting work", "the driver refused it"))
    }

    /// Blocks until a submission has run and its buffers are mapped; without one, until all have.
    pub fn wait_for(&self, submission: impl Into<Option<wgpu::SubmissionIndex>>) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index: submission.into(), timeout: None };
        self.raw.poll(wait).map(drop).map_err(|error| self.reporter.failed("waiting for its work", error))
    }

    /// Looks for the end of a submission without sleeping, for a while. To wake takes longer than a layer of a model.
    pub fn spin_for(&self, submission: &wgpu::SubmissionIndex) {
        let (start, timeout) = (Instant::now(), Some(Duration::ZERO));
        let look =
            || self.raw.poll(wgpu::PollType::Wait { submission_index: Some(submission.clone()), timeout });
        while look().is_err() && start.elapsed() < Duration::from_millis(2) {}
    }
}
