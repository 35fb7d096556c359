//! A program's activations and caches, and how they grow and shrink.

use std::collections::BTreeMap;

use pewter_graph::{Capacity, Claim, Error, Moves, Result, StateId};

use super::Queue;
use super::queue::Command;
use crate::Footprint;
use crate::device::Device;
use crate::dispatch::Resource;
use crate::footprint::unit_bytes;
use crate::residency::Wired;

const MIN_STEP_BYTES: usize = 64 << 10;

pub struct Memory {
    activations: Vec<Resizable>,
    /// The keys and the values of each state.
    pools: BTreeMap<StateId, [Resizable; 2]>,
    step_data: Resizable,
    sampled: Resizable,
    claim: Claim,
}

/// A buffer that one of another size may replace.
struct Resizable {
    _wired: Option<Wired>,
    raw: wgpu::Buffer,
}

/// What becomes of a buffer's contents when it is replaced.
enum Contents<'a> {
    /// With these units moved from past its new end.
    Kept {
        moves: &'a [(u32, u32)],
        unit: u64,
    },
    Dropped,
}

impl Memory {
    pub fn new(device: &Device, footprint: &Footprint) -> Result<Self> {
        let claim = device.ledger.claim(footprint.bytes(Capacity::default()) - footprint.weights())?;
        let empty = || Resizable::new(device, "a placeholder", 0);
        let sizes = footprint.plan.buffer_bytes(Capacity::default());
        Ok(Self {
            activations: sizes
                .map(|bytes| Resizable::new(device, "activations", bytes))
                .collect::<Result<_>>()?,
            pools: footprint
                .pools
                .iter()
                .map(|&(id, _)| Ok((id, [empty()?, empty()?])))
                .collect::<Result<_>>()?,
            step_data: Resizable::new(device, "a step", MIN_STEP_BYTES)?,
            sampled: empty()?,
            claim,
        })
    }

    pub fn buffer(&self, footprint: &Footprint, resource: Resource) -> Result<&wgpu::Buffer> {
        let buffer = match resource {
            Resource::Value(value) => footprint.plan.buffer_of(value).map(|index| &self.activations[index]),
            Resource::Keys(state) => self.pools.get(&state).map(|pool| &pool[0]),
            Resource::Values(state) => self.pools.get(&state).map(|pool| &pool[1]),
            Resource::StepData => Some(&self.step_data),
            Resource::Sampled => Some(&self.sampled),
            Resource::Constant(_) | Resource::External(_) => None,
        };
        let missing = || Error::Invalid(format!("this program has no buffer for {resource:?}"));
        buffer.map(|buffer| &buffer.raw).ok_or_else(missing)
    }

    /// If it fails, the buffers are still good for the lesser of the two capacities.
    pub fn resize(
        &mut self,
        queue: &mut Queue,
        footprint: &Footprint,
        capacity: Capacity,
        moves: &Moves,
    ) -> Result<()> {
        let bytes = footprint.bytes(capacity) - footprint.weights();
        self.claim.set(bytes.max(self.claim.bytes()))?;
        for (buffer, bytes) in self.activations.iter_mut().zip(footprint.plan.buffer_bytes(capacity)) {
            buffer.fit(queue, "activations", bytes, Contents::Dropped)?;
        }
        for (pool, &(_, state)) in self.pools.values_mut().zip(&footprint.pools) {
            for (buffer, unit) in pool.iter_mut().zip(unit_bytes(state)) {
                let moves = Vec::from_iter(moves.units(state).into_iter().filter(|_| unit > 0));
                let contents = Contents::Kept { moves: &moves, unit: unit as u64 };
                buffer.fit(queue, "a layer's KV cache", state.units(capacity) * unit, contents)?;
            }
        }
        let sampled = (4 * capacity.outputs).max(self.sampled.raw.size() as usize);
        self.sampled.fit(queue, "sampled tokens", sampled, Contents::Kept { moves: &[], unit: 0 })?;
        queue.submit()?;
        self.claim.set(bytes)
    }

    pub fn guarantee(&mut self, footprint: &Footprint, capacity: Capacity) -> Result<()> {
        self.claim.guarantee(footprint.bytes(capacity) - footprint.weights())
    }

    /// Says whether the buffer had to be replaced.
    pub fn grow_step_data(&mut self, queue: &mut Queue, bytes: usize) -> Result<bool> {
        let is_short = bytes as u64 > self.step_data.raw.size();
        if is_short {
            self.step_data.fit(queue, "a step", bytes.next_power_of_two(), Contents::Dropped)?;
        }
        Ok(is_short)
    }

    pub fn poison(&self, queue: &mut Queue) -> Result<()> {
        // These bits are NaN as f32 and as f16.
        let mut buffers = self.activations.iter().chain(self.pools.values().flatten());
        buffers
            .try_for_each(|Resizable { raw, .. }| queue.write_raw(raw, 0, &vec![0xff; raw.size() as usize]))
    }
}

impl Resizable {
    fn new(device: &Device, what: &str, bytes: usize) -> Result<Self> {
        device.storage(what, bytes).map(|raw| Self { _wired: device.wire(&raw), raw })
    }

    fn fit(&mut self, queue: &mut Queue, what: &str, bytes: usize, contents: Contents) -> Result<()> {
        let size = self.raw.size();
        if bytes.max(1).next_multiple_of(16) as u64 == size {
            return Ok(());
        }
        let old = std::mem::replace(self, Self::new(&queue.device, what, bytes)?).raw;
        if let Contents::Kept { moves, unit } = contents {
            let moves = moves.iter().map(|&(from, to)| [u64::from(from) * unit, u64::from(to) * unit, unit]);
            for [from, to, len] in [[0, 0, size.min(self.raw.size())]].into_iter().chain(moves) {
                queue.push(Command::Copy { from: (old.clone(), from), to: (self.raw.clone(), to), len });
            }
            drop(old);
            // Waiting frees a large buffer before the next one grows.
            if size > 1 << 22 {
                queue.wait()?;
            }
        }
        Ok(())
    }
}
