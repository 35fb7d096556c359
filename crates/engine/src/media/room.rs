//! The device that towers run on, and the part of a GPU's memory that the language model leaves to them.

use pewter_graph::Bytes;
use pewter_models::TextGraph;
use pewter_models::towers::Tower;
use pewter_runtime::tensor::{self, Device};
use pewter_runtime::{DeviceChoice, ErrorKind, Options};

use super::Towers;
use crate::{Attachment, DeviceError, LoadOptions, Result, engine};

/// There is always room for an attachment of this many rows: for Qwen3.5, a picture of 1920x1080.
const USUAL_ROWS: usize = 2048;
/// For transfers, and for checking a kernel before its first use.
const DEVICE_BYTES: usize = 48 << 20;

fn bytes_for(tower: &dyn Tower, rows: usize) -> u64 {
    (tower.working_bytes(rows.min(tower.most_rows())) + DEVICE_BYTES) as u64
}

fn largest_need(towers: &Towers, rows: usize) -> u64 {
    towers.all().map(|tower| bytes_for(tower, rows)).max().unwrap_or(0)
}

/// The least that is set aside.
pub(crate) fn usual_bytes(towers: &Towers, context: usize) -> u64 {
    largest_need(towers, USUAL_ROWS.min(context))
}

/// What usual attachments need, and for larger ones up to half of what a full context leaves. A GPU that would
/// lose half its memory sets none aside.
pub(crate) fn set_aside(towers: &Towers, model: &TextGraph, options: &LoadOptions) -> Result<u64> {
    let (runtime, requirements) = (&options.runtime, engine::requirements(model, options.context)?);
    let (usual, most) =
        (usual_bytes(towers, requirements.context), largest_need(towers, requirements.context));
    if usual == 0 {
        return Ok(0);
    }
    let adapters = runtime.adapters();
    let Some(first) = runtime.chosen(&adapters)?.first().map(|&rank| &adapters[rank]) else { return Ok(0) };
    let limit = first.caps().memory_limit(runtime.gpu_memory.map(|bytes| bytes.0));
    if usual > limit / 2 {
        return Ok(0);
    }
    if most <= usual {
        return Ok(most);
    }
    // Placement deals with a GPU that cannot run the model.
    let footprint = runtime.target(first)?.footprint(&model.graph);
    let taken =
        footprint.map_or(limit, |footprint| footprint.bytes(requirements.capacity(requirements.context)));
    Ok((limit.saturating_sub(taken) / 2).clamp(usual, most))
}

pub(super) struct Room {
    options: Options,
    on_gpu: bool,
    /// Each is opened when it is first needed, and then keeps only its compiled kernels between attachments.
    gpu: Option<Device>,
    cpu: Option<Device>,
}

impl Room {
    pub fn new(options: &Options, on_gpu: bool) -> Self {
        Self { options: options.clone(), on_gpu, gpu: None, cpu: None }
    }

    /// The attachment's `rows`, each of `width`.
    pub fn encode(
        &mut self,
        tower: &dyn Tower,
        attachment: &Attachment,
        rows: usize,
        width: usize,
    ) -> Result<Vec<f32>> {
        let Attachment { name, bytes, .. } = attachment;
        let (slot, options) = self.choose(name, bytes_for(tower, rows))?;
        let device = slot.take().map_or_else(|| tensor::open_with(&options, None), Ok)?;
        let values = tower.encode(&device, name, bytes);
        // A lost device is dropped, and opened again for the next attachment.
        *slot = device.reset().is_ok().then(|| device.clone());
        let values = values?;
        if values.len() != rows * width || !values.iter().all(|value| value.is_finite()) {
            let message = format_args!(
                "the tower on {} did not give {rows} rows of finite values for {name}; try another device, and if \
                 that fails too, download the model again",
                device.info().name
            );
            return Err(pewter_runtime::error(ErrorKind::Model, message).into());
        }
        Ok(values)
    }

    fn choose(&mut self, name: &str, needed: u64) -> Result<(&mut Option<Device>, Options)> {
        let Options { set_aside, ref device, .. } = self.options;
        if self.on_gpu && needed <= set_aside {
            let first = self.options.chosen(&self.options.adapters())?.first().copied().unwrap_or(0);
            let (device, gpu_memory) = (DeviceChoice::GpuIndex(first), Some(Bytes(set_aside)));
            return Ok((&mut self.gpu, Options { device, gpu_memory, set_aside: 0, ..self.options.clone() }));
        }
        if self.on_gpu {
            let shortage = format!(
                "{name} needs {} of the GPU's memory, but the model leaves {} for attachments",
                Bytes(needed),
                Bytes(set_aside)
            );
            if !device.allows_cpu() {
                return Err(DeviceError::OutOfMemory(format!(
                    "{shortage}; make it smaller, raise --gpu-memory, or let the CPU take it with --device gpu,cpu"
                ))
                .into());
            }
            tracing::warn!("{shortage}, so the CPU encodes it");
        }
        Ok((&mut self.cpu, Options { device: DeviceChoice::Cpu, ..self.options.clone() }))
    }
}
