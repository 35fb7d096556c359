//! Makes room when a device's memory is short.
//!
//! The pool always gives way. Once a device works in turns, so do weights, each of which comes back from its file
//! at its next use. A model that is larger than the device therefore streams through it.

use std::cmp::Reverse;
use std::sync::Weak;
use std::sync::atomic::Ordering;

use pewter_graph::{Error, Result};

use super::device::{Shared, lock};
use super::engine::Engine;
use super::storage::Storage;

/// Dropping weights waits for the device, so this share of its memory is freed at a time.
const FREED_SHARE: u64 = 16;
/// A pool of over this share holds more than one network's loop reuses.
const POOL_SHARE: u64 = 3;

#[derive(Default)]
pub(super) struct Turns {
    clock: u64,
    /// When the network that runs now took over. `None` if weights stay.
    began: Option<u64>,
    /// Whether the pool may still hold what the network before it left.
    inherited_pool: bool,
    /// Whether work that runs out of memory now will be tried again with fewer weights resident.
    pub can_make_room: bool,
}

impl Turns {
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn begin(&mut self) {
        (self.began, self.inherited_pool) = (Some(self.tick()), true);
    }
}

impl Shared {
    /// Does `work`, and does it again for as long as memory is short and more can be freed.
    pub fn with_room<T>(
        &self,
        engine: &mut Engine,
        mut work: impl FnMut(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        engine.turns.can_make_room = engine.turns.began.is_some();
        loop {
            match work(engine) {
                Err(Error::OutOfMemory(_)) if self.give_way(engine)? => {}
                Err(Error::OutOfMemory(_)) => break,
                result => return result,
            }
        }
        engine.turns.can_make_room = false;
        self.clear_pool(engine)?;
        work(engine)
    }

    /// Whether it found something to free.
    fn give_way(&self, engine: &mut Engine) -> Result<bool> {
        let (Some(began), Some(limit)) = (engine.turns.began, self.info.memory_limit) else {
            return Ok(false);
        };
        let pooled = lock(&self.pool).free_bytes() as u64;
        if std::mem::take(&mut engine.turns.inherited_pool) || pooled > limit / POOL_SHARE {
            return self.clear_pool(engine).map(|()| true);
        }
        let alive = Vec::from_iter(lock(&self.constants).iter().filter_map(Weak::upgrade));
        let mut resident = Vec::from_iter(alive.iter().filter_map(|storage| match &**storage {
            Storage::Constant(constant) if lock(&constant.resident).is_some() => Some(constant),
            _ => None,
        }));
        // Those of other networks go first. Layers run in a cycle, so the latest used is the last to be needed.
        resident.sort_by_key(|constant| {
            let last_use = constant.last_use.load(Ordering::Relaxed);
            (last_use > began, Reverse(last_use))
        });
        engine.let_go()?;
        let mut freed = 0;
        for constant in &resident {
            *lock(&constant.resident) = None;
            freed += constant.host.byte_len() as u64;
            if freed >= limit / FREED_SHARE {
                break;
            }
        }
        Ok(!resident.is_empty())
    }
}
