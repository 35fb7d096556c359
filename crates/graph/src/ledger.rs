//! One account of a device's memory, for all that a process has on it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::{Bytes, Error, Result};

const HOST_OPTION: &str = "--memory";

#[derive(Debug)]
pub struct Ledger {
    device: String,
    limit: u64,
    /// The option that raises the limit.
    option: &'static str,
    used: AtomicU64,
    /// Unified memory is the host's too, so each claim counts in both ledgers.
    host: Option<Arc<Ledger>>,
    caches: Mutex<Vec<Weak<dyn Reclaim>>>,
}

/// Holds memory that it can do without. Any thread may call it while it holds any lock, so it must not wait for
/// anything that a thread could hold while it claims memory.
pub trait Reclaim: Send + Sync {
    /// Tries to free `bytes` that nothing is using, and says whether it freed anything.
    fn reclaim(&self, bytes: u64) -> bool;

    /// The same for memory whose work must then be done again. It is asked only when no cache has anything left.
    fn preempt(&self, _bytes: u64) -> bool {
        false
    }
}

/// A share of a ledger's limit.
pub struct Claim {
    ledger: Arc<Ledger>,
    bytes: u64,
    /// The ledger counts at least this much.
    guaranteed: u64,
}

impl Ledger {
    pub fn of_host(limit: u64) -> Arc<Self> {
        Self::new("the host", limit, HOST_OPTION, None)
    }

    /// A GPU with unified memory has a `host`.
    pub fn of_gpu(name: &str, limit: u64, host: Option<Arc<Self>>) -> Arc<Self> {
        match host.as_ref().map(|host| host.limit).filter(|&hosts| hosts < limit) {
            Some(hosts) => Self::new(name, hosts, HOST_OPTION, host),
            None => Self::new(name, limit, "--gpu-memory", host),
        }
    }

    fn new(device: &str, limit: u64, option: &'static str, host: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self {
            device: device.into(),
            limit,
            option,
            used: 0.into(),
            host,
            caches: Mutex::default(),
        })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The option that raises the limit.
    pub fn option(&self) -> &'static str {
        self.option
    }

    pub fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    /// What can be claimed without any cache giving way.
    pub fn free(&self) -> u64 {
        (self.limit - self.used()).min(self.host.as_ref().map_or(u64::MAX, |host| host.free()))
    }

    /// Whether its memory is the system's RAM.
    pub fn is_hosts(&self) -> bool {
        self.host.is_some() || self.option == HOST_OPTION
    }

    /// The cache that was added last gives way first, so a device's weights go last.
    pub fn add_cache(&self, cache: Weak<dyn Reclaim>) {
        self.host.iter().for_each(|host| host.add_cache(cache.clone()));
        let mut caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner);
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(cache);
    }

    pub fn claim(self: &Arc<Self>, bytes: u64) -> Result<Claim> {
        let mut claim = Claim { ledger: self.clone(), bytes: 0, guaranteed: 0 };
        claim.set(bytes).map(|()| claim)
    }

    /// The same for memory that only saves time. Caches give way to it, but nothing is preempted.
    pub fn claim_spare(self: &Arc<Self>, bytes: u64) -> Option<Claim> {
        let mut claim = Claim { ledger: self.clone(), bytes: 0, guaranteed: 0 };
        claim.insist_on(bytes, false).ok()?;
        claim.bytes = bytes;
        Some(claim)
    }

    /// Asks the caches for `bytes`, and says whether one freed anything.
    pub fn reclaim(&self, bytes: u64) -> bool {
        self.ask(|cache| cache.reclaim(bytes))
    }

    fn ask(&self, has_freed: impl Fn(Arc<dyn Reclaim>) -> bool) -> bool {
        let caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner).clone();
        caches.iter().rev().filter_map(Weak::upgrade).any(has_freed)
    }

    /// Counts `new` bytes in place of `old`. The error is the ledger that is short, and what it would have come to.
    fn replace(&self, old: u64, new: u64) -> std::result::Result<(), (&Self, u64)> {
        let total = |used: u64| (used - old).saturating_add(new);
        let fitting = |used| Some(total(used)).filter(|&total| total <= self.limit);
        let before = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fitting);
        before.map_err(|used| (self, total(used)))?;
        let on_host = self.host.as_ref().map_or(Ok(()), |host| host.replace(old, new));
        on_host.inspect_err(|_| _ = self.used.fetch_sub(new - old, Ordering::Relaxed))
    }
}

impl Claim {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Caches give way to a larger claim.
    pub fn set(&mut self, bytes: u64) -> Result<()> {
        self.insist_on(bytes.max(self.guaranteed), true).map(|()| self.bytes = bytes)
    }

    /// Moves some of its bytes to a claim of their own. It must have no guarantee.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        assert!(bytes <= self.bytes && self.guaranteed == 0);
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), bytes, guaranteed: 0 }
    }

    /// Keeps `bytes` from all others, so that setting the claim to as much can never fail.
    pub fn guarantee(&mut self, bytes: u64) -> Result<()> {
        self.insist_on(bytes.max(self.bytes), true).map(|()| self.guaranteed = bytes)
    }

    fn counted(&self) -> u64 {
        self.bytes.max(self.guaranteed)
    }

    fn insist_on(&self, bytes: u64, preempts: bool) -> Result<()> {
        while let Err((short @ Ledger { device, limit, option, .. }, total)) =
            self.ledger.replace(self.counted(), bytes)
        {
            let preempt = || preempts && short.ask(|cache| cache.preempt(total - limit));
            // No cache is emptied for a claim that can never fit.
            let has_freed = bytes <= *limit && (short.reclaim(total - limit) || preempt());
            // Other threads may have freed memory meanwhile, or borrowed what can be asked for again.
            if !has_freed && (bytes > *limit || short.used().saturating_add(bytes - self.counted()) == total)
            {
                return Err(Error::OutOfMemory(format!(
                    "{device} would need {}, but may use {}; use a shorter context or fewer sequences, or raise {option}",
                    Bytes(total),
                    Bytes(*limit)
                )));
            }
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Less always fits.
        _ = self.ledger.replace(self.counted(), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What it can spare, and what it is working in.
    struct Holder([Mutex<Option<Claim>>; 2]);

    impl Reclaim for Holder {
        fn reclaim(&self, _: u64) -> bool {
            self.0[0].lock().unwrap().take().is_some()
        }

        fn preempt(&self, _: u64) -> bool {
            self.0[1].lock().unwrap().take().is_some()
        }
    }

    #[test]
    fn unified_memory_counts_on_the_host_and_gives_way_to_it() {
        let host = Ledger::of_host(100);
        let gpu = Ledger::of_gpu("a GPU", 80, Some(host.clone()));
        let holders = [(); 2].map(|()| Arc::new(Holder([10, 20].map(|bytes| gpu.claim(bytes).ok().into()))));
        holders.iter().for_each(|holder| gpu.add_cache(Arc::<Holder>::downgrade(holder)));
        assert!(host.claim(101).is_err() && gpu.used() == 60, "nothing gives way in vain");
        let mut on_host = host.claim(60).unwrap();
        assert_eq!((gpu.used(), gpu.free()), (40, 0), "both caches went before any work");
        assert!(gpu.claim_spare(1).is_none());
        on_host.set(100).unwrap();
        let message = gpu.claim(1).err().unwrap().to_string();
        assert!(message.contains("raise --memory") && gpu.used() == 0, "{message}");
    }

    #[test]
    fn what_is_guaranteed_goes_to_nobody_else() {
        let host = Ledger::of_host(100);
        let mut claim = host.claim(10).unwrap();
        claim.guarantee(70).unwrap();
        assert!(host.claim(31).is_err());
        let other = host.claim(30).unwrap();
        assert!(claim.set(70).is_ok() && claim.set(71).is_err() && claim.set(5).is_ok());
        assert_eq!(host.used(), 100);
        drop((claim, other));
        assert_eq!(host.used(), 0);
    }
}
