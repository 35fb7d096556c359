//! One account of a device's memory, for all that a process has on it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::{Bytes, Error, Result};

pub struct Ledger {
    device: String,
    limit: u64,
    /// The option that raises the limit.
    option: &'static str,
    used: AtomicU64,
    caches: Mutex<Vec<Weak<dyn Reclaim>>>,
}

/// Holds memory that it can do without.
pub trait Reclaim: Send + Sync {
    /// Tries to free `bytes`, and says whether it freed anything. Any thread may call this while it holds any lock, so
    /// it must pass over whatever it would have to wait for.
    fn reclaim(&self, bytes: u64) -> bool;
}

/// A share of a ledger's limit.
pub struct Claim {
    ledger: Arc<Ledger>,
    bytes: u64,
}

impl Ledger {
    pub fn new(device: &str, limit: u64, option: &'static str) -> Arc<Self> {
        Arc::new(Self { device: device.into(), limit, option, used: 0.into(), caches: Mutex::default() })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    /// Caches give way in the order in which they were added.
    pub fn add_cache(&self, cache: Weak<dyn Reclaim>) {
        let mut caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner);
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(cache);
    }

    pub fn claim(self: &Arc<Self>, bytes: u64) -> Result<Claim> {
        let mut claim = Claim { ledger: self.clone(), bytes: 0 };
        claim.set(bytes).map(|()| claim)
    }

    /// Asks the caches for `bytes`, and says whether one freed anything.
    pub fn reclaim(&self, bytes: u64) -> bool {
        let caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner).clone();
        caches.iter().filter_map(Weak::upgrade).any(|cache| cache.reclaim(bytes))
    }
}

impl Claim {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Caches give way to a larger claim.
    pub fn set(&mut self, bytes: u64) -> Result<()> {
        while let Err(total) = self.try_set(bytes) {
            let Ledger { device, limit, option, .. } = &*self.ledger;
            if !self.ledger.reclaim(total - limit) {
                return Err(Error::OutOfMemory(format!(
                    "{device} would need {}, but may use {}; use a shorter context or fewer sequences, or raise {option}",
                    Bytes(total),
                    Bytes(*limit)
                )));
            }
        }
        Ok(())
    }

    /// Takes only memory that is free. The error is what the ledger would have come to.
    pub fn try_set(&mut self, bytes: u64) -> std::result::Result<(), u64> {
        let total = |used: u64| (used - self.bytes).saturating_add(bytes);
        let fitting = |used| Some(total(used)).filter(|&total| total <= self.ledger.limit);
        self.ledger.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fitting).map_err(total)?;
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.ledger.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
