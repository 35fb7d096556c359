//! The device buffers of a program, and how they grow.

use std::collections::BTreeMap;
use std::sync::Arc;

use pewter_graph::{Capacity, Claim, Error, Result, State, StateId};

use crate::Footprint;
use crate::constants::Constants;
use crate::device::Device;
use crate::dispatch::{Constant, Resource};
use crate::footprint::pool_bytes;
use crate::residency::Wired;
use crate::upload::upload;

const MIN_STEP_BYTES: usize = 64 << 10;

pub struct Memory {
    footprint: Footprint,
    /// It is dropped first, or the heartbeat could wire a file that is no longer mapped.
    _wired_constants: Vec<Wired>,
    constants: Constants,
    activations: Vec<Growing>,
    pools: BTreeMap<StateId, Pool>,
    step_data: Growing,
    sampled: Growing,
    /// Changes whenever a buffer is replaced, which outdates bind groups.
    generation: u64,
    claim: Claim,
}

struct Pool {
    keys: Growing,
    values: Growing,
    state: State,
}

/// A buffer that one of another size may replace.
struct Growing {
    _wired: Option<Wired>,
    raw: wgpu::Buffer,
}

/// What becomes of a buffer's contents when it grows.
#[derive(PartialEq)]
enum Contents {
    Kept,
    Dropped,
}

impl Memory {
    pub fn new(device: &Arc<Device>, footprint: Footprint, constants: &[Constant]) -> Result<Self> {
        let claim = device.ledger.claim(footprint.bytes(Capacity::default()))?;
        let empty = || Growing::new(device, "a placeholder", 0);
        let pool =
            |&(id, state): &(StateId, State)| Ok((id, Pool { keys: empty()?, values: empty()?, state }));
        let activations = footprint
            .plan
            .buffer_bytes(Capacity::default())
            .map(|bytes| Growing::new(device, "activations", bytes));
        let constants = Constants::new(device, constants, &mut Default::default())?;
        Ok(Self {
            activations: activations.collect::<Result<_>>()?,
            pools: footprint.pools.iter().map(pool).collect::<Result<_>>()?,
            step_data: Growing::new(device, "a step", MIN_STEP_BYTES)?,
            sampled: empty()?,
            _wired_constants: constants.buffers.iter().filter_map(|buffer| device.wire(buffer)).collect(),
            constants,
            footprint,
            generation: 0,
            claim,
        })
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn buffer(&self, resource: Resource) -> Result<&wgpu::Buffer> {
        let buffer = match resource {
            Resource::Value(value) => {
                self.footprint.plan.buffer_of(value).map(|index| &self.activations[index].raw)
            }
            Resource::Constant(index) => self.constants.buffers.get(index),
            Resource::Keys(state) => self.pools.get(&state).map(|pool| &pool.keys.raw),
            Resource::Values(state) => self.pools.get(&state).map(|pool| &pool.values.raw),
            Resource::External(_) => None,
            Resource::StepData => Some(&self.step_data.raw),
            Resource::Sampled => Some(&self.sampled.raw),
        };
        buffer.ok_or_else(|| Error::Invalid(format!("this program has no buffer for {resource:?}")))
    }

    /// If it fails, the buffers are still good for the lesser of the two capacities.
    pub fn resize(&mut self, device: &Device, capacity: Capacity) -> Result<()> {
        self.claim.set(self.footprint.bytes(capacity))?;
        self.generation += 1;
        for (buffer, bytes) in self.activations.iter_mut().zip(self.footprint.plan.buffer_bytes(capacity)) {
            buffer.fit(device, "activations", bytes, Contents::Dropped)?;
        }
        for pool in self.pools.values_mut() {
            for (buffer, bytes) in
                [&mut pool.keys, &mut pool.values].into_iter().zip(pool_bytes(pool.state, capacity))
            {
                buffer.fit(device, "a layer's KV cache", bytes, Contents::Kept)?;
            }
        }
        let sampled = (4 * capacity.outputs).max(self.sampled.raw.size() as usize);
        self.sampled.fit(device, "sampled tokens", sampled, Contents::Kept)
    }

    pub fn reserve_step_data(&mut self, device: &Device, bytes: usize) -> Result<()> {
        if bytes as u64 > self.step_data.raw.size() {
            self.generation += 1;
            self.step_data.fit(device, "a step", bytes.next_power_of_two(), Contents::Dropped)?;
        }
        Ok(())
    }

    pub fn poison(&self, device: &Device) -> Result<()> {
        let pools = self.pools.values().flat_map(|pool| [&pool.keys, &pool.values]);
        for Growing { raw: buffer, .. } in self.activations.iter().chain(pools) {
            // NaN as f32 and as f16.
            let bytes = vec![0xff; buffer.size() as usize];
            upload(device, bytes.len(), &mut Default::default(), |ring| ring.write(buffer, 0, &bytes))?;
        }
        Ok(())
    }
}

impl Growing {
    fn new(device: &Device, what: &str, bytes: usize) -> Result<Self> {
        device.storage(what, bytes).map(|raw| Self { _wired: device.wire(&raw), raw })
    }

    fn fit(&mut self, device: &Device, what: &str, bytes: usize, contents: Contents) -> Result<()> {
        let size = self.raw.size();
        if bytes.max(1).next_multiple_of(16) as u64 == size {
            return Ok(());
        }
        let replacement = Self::new(device, what, bytes)?;
        if contents == Contents::Kept {
            device.reporter.guarded(&format!("growing {what}"), || {
                let mut encoder = device.encoder();
                encoder.copy_buffer_to_buffer(
                    &self.raw,
                    0,
                    &replacement.raw,
                    0,
                    size.min(replacement.raw.size()),
                );
                let submission = device.submit_copies(encoder)?;
                // Waiting frees a large buffer before the next one grows.
                if size > 1 << 22 { device.wait_for(submission) } else { Ok(()) }
            })?;
        }
        *self = replacement;
        Ok(())
    }
}
