//! Runs a model's towers on its own device, for one request at a time and in the order of their age.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use pewter_gpu::Target;
use pewter_graph::Bytes;
use pewter_models::nn::Recording;
use pewter_models::tower::Tower;
use pewter_runtime::{DeviceChoice, Network, Options};

use super::{Placed, Towers};
use crate::{Attachment, Cancel, DeviceError, Error, Result, lock};

/// There is always room for an attachment of this many rows: for Qwen3.5, a picture of 1920x1080.
const USUAL_ROWS: usize = 2048;
/// The patches that pass through a layer at a time. More keep a large GPU busy, but make the CPU no faster.
const MIN_CHUNK: usize = 1024;
const MAX_CHUNK: usize = 4096;
/// A chunk gets a patch for each this many bytes of a GPU, and so takes about a hundredth of it.
const GPU_BYTES_PER_PATCH: u64 = 4 << 20;
/// How often a request that waits for the towers is asked whether it is still wanted.
const PATIENCE: Duration = Duration::from_millis(50);

fn chunk_patches(gpu_memory: Option<u64>) -> usize {
    gpu_memory.map_or(0, |bytes| (bytes / GPU_BYTES_PER_PATCH) as usize).clamp(MIN_CHUNK, MAX_CHUNK)
}

/// What an attachment of `size` needs on a GPU with so much memory, or else on the CPU.
fn working_bytes(tower: &dyn Tower, size: [usize; 2], gpu: Option<(&Target, u64)>) -> Result<u64> {
    let graph = tower.abridged(size, chunk_patches(gpu.map(|(_, memory)| memory)))?;
    let bytes = Network::working_bytes(gpu.map(|(target, _)| target), &graph)?;
    // With all the layers, chunks of unequal sizes can cost the planner one more buffer.
    Ok(bytes + bytes / 16)
}

/// The memory that a model should leave free on its first device: what a usual attachment needs there.
pub(crate) fn leave_free(towers: &Towers, context: usize, options: &Options) -> Result<u64> {
    if towers.all().next().is_none() {
        return Ok(0);
    }
    let adapters = options.adapters();
    let first = options.chosen(&adapters)?.first().map(|&rank| &adapters[rank]);
    let target = first.map(|adapter| options.target(adapter)).transpose()?;
    let gpu = target.as_ref().map(|it| (it, it.caps.memory_limit(options.gpu_memory.map(|bytes| bytes.0))));
    // A tower that cannot run says why once something is attached, and text works without it.
    let usual = |tower: &dyn Tower| working_bytes(tower, tower.size_for(USUAL_ROWS.min(context)), gpu).ok();
    Ok(towers.all().filter_map(usual).max().unwrap_or(0))
}

pub(super) struct Encoder {
    options: Options,
    on_gpu: bool,
    /// Each is opened when it is first needed, and keeps the towers' weights while there is room for them.
    gpu: Mutex<Option<Network>>,
    cpu: Mutex<Option<Network>>,
    /// The tickets of the requests that have come, which count up. The first has its turn.
    queue: Mutex<BTreeSet<u64>>,
    moved: Condvar,
}

/// A request's right to run the towers, which share the memory that the model leaves.
pub(super) struct Turn<'a> {
    encoder: &'a Encoder,
    ticket: u64,
}

impl Encoder {
    /// `options` are those that the model was placed with.
    pub fn new(options: &Options, on_gpu: bool) -> Self {
        let (gpu, cpu, queue, moved) = Default::default();
        Self { options: options.clone(), on_gpu, gpu, cpu, queue, moved }
    }

    /// Waits for the requests that came earlier. `cancelled` is asked with no lock held.
    pub fn wait(&self, cancelled: Cancel) -> Result<Turn<'_>> {
        let mut queue = lock(&self.queue);
        let ticket = queue.last().map_or(0, |last| last + 1);
        queue.insert(ticket);
        drop(queue);
        let turn = Turn { encoder: self, ticket };
        while !cancelled() {
            let queue = lock(&self.queue);
            if queue.first() == Some(&ticket) {
                return Ok(turn);
            }
            drop(self.moved.wait_timeout(queue, PATIENCE));
        }
        Err(Error::Cancelled)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.encoder.queue).remove(&self.ticket);
        self.encoder.moved.notify_all();
    }
}

impl Turn<'_> {
    /// The values of the rows for an attachment. `cancelled` is asked between layers.
    pub fn encode(&self, tower: &dyn Tower, placed: &Placed, cancelled: Cancel) -> Result<Vec<f32>> {
        let Encoder { options, on_gpu, gpu, cpu, .. } = self.encoder;
        let mut run_on = |slot: &Mutex<Option<Network>>, options: &Options| {
            let kept = lock(slot).take();
            let network = kept.map_or_else(|| Network::open(options), Ok)?;
            let values = run(&network, tower, placed, cancelled);
            // A device that has failed is opened again for the next attachment.
            let has_failed =
                matches!(values, Err(Error::Device(DeviceError::DeviceLost(_) | DeviceError::Device(_))));
            *lock(slot) = (!has_failed).then_some(network);
            values
        };
        if *on_gpu {
            let result = run_on(gpu, options);
            let Err(Error::Device(DeviceError::OutOfMemory(shortage))) = &result else { return result };
            if !options.device.allows_cpu() {
                let remedy =
                    "make it smaller, raise --gpu-memory, or let the CPU take it with --device gpu,cpu";
                return Err(Error::out_of_memory(format!("{shortage}; {remedy}")));
            }
            tracing::warn!("{shortage}, so the CPU encodes it");
        }
        let result = run_on(cpu, &Options { device: DeviceChoice::Cpu, ..options.clone() });
        let Err(Error::Device(DeviceError::OutOfMemory(shortage))) = &result else { return result };
        Err(Error::out_of_memory(format!("{shortage}; make it smaller, or raise --memory")))
    }
}

/// If memory is short, the error says how much is needed but gives no remedy.
fn run(network: &Network, tower: &dyn Tower, placed: &Placed, cancelled: Cancel) -> Result<Vec<f32>> {
    let (Attachment { name, bytes, .. }, size) = (placed.attachment, placed.layout.size);
    let mut go_on = |_| if cancelled() { Err(Error::Cancelled) } else { Ok(()) };
    let gpu = network.gpu().map(|gpu| (gpu.target(), gpu.memory_limit()));
    go_on(0.0)?;
    let values = tower.content(name, bytes)?;
    let Recording { graph, inputs, tables } = tower.recording(size, chunk_patches(gpu.map(|it| it.1)))?;
    let content = inputs[0];
    require!(
        values.len() == graph.info(content).shape.fixed_dims().iter().flatten().product::<usize>(),
        "{name} does not have the size that its header states; save it again"
    );
    go_on(0.0)?;
    let outputs = network.compile(&graph).map_err(Error::from).and_then(|mut run| {
        run.write(content, &values)?;
        drop(values);
        tables.into_iter().try_for_each(|(input, bits)| run.write(input, &bits))?;
        run.run(&mut go_on)
    });
    let (stage, device) = (format!("encoding {name}"), network.name().to_owned());
    match outputs {
        Ok(outputs) if outputs.iter().flatten().all(|value| value.is_finite()) => Ok(outputs.concat()),
        Ok(_) => Err(Error::NotFinite { stage, device, what: "rows" }),
        Err(Error::Device(DeviceError::OutOfMemory(_))) => {
            let needed = Bytes(working_bytes(tower, size, gpu)?);
            Err(Error::out_of_memory(format!("{name} needs {needed} on {device}, but less is left there")))
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn turns_go_by_age_and_a_cancelled_request_leaves_at_once() {
        let (encoder, served) = (&Encoder::new(&Options::default(), false), &Mutex::new(Vec::new()));
        let first = encoder.wait(&mut || false).unwrap();
        std::thread::scope(|scope| {
            for number in 0..8 {
                let (queued, is_queued) = channel();
                let request = scope.spawn(move || {
                    let mut cancelled = || {
                        _ = queued.send(());
                        number == 3
                    };
                    encoder.wait(&mut cancelled).map(|_turn| lock(served).push(number))
                });
                is_queued.recv().unwrap();
                if number == 3 {
                    assert!(matches!(request.join().unwrap(), Err(Error::Cancelled)));
                }
            }
            assert!(lock(served).is_empty());
            drop(first);
        });
        assert_eq!(*lock(served), [0, 1, 2, 4, 5, 6, 7]);
    }
}
