//! Keeps a model's memory wired between turns.
//!
//! macOS unwires a GPU's buffers after about a second without work, and the next step then waits while every page
//! is wired again. A residency set prevents that only while it is requested again and again, so a heartbeat does
//! that, until the device has been idle for some minutes.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::device::lock;
use crate::native;

pub const SCHEDULE: Schedule = Schedule { beat: Duration::from_millis(500), idle: Duration::from_secs(180) };

/// The calls of an `MTLResidencySet`. Buffers go by their native handles.
pub trait ResidencySet: Send {
    /// Takes effect with the next request.
    fn add(&mut self, handle: u64, buffer: &wgpu::Buffer);
    /// Takes effect at once, so that the memory can be freed.
    fn remove(&mut self, handle: u64);
    fn request(&mut self);
    fn end(&mut self);
}

#[derive(Clone, Copy)]
pub struct Schedule {
    /// The time between requests.
    pub beat: Duration,
    /// The time without work after which they stop.
    pub idle: Duration,
}

/// A device's residency set and its heartbeat. Both end when it is dropped.
pub struct Residency {
    members: Arc<Mutex<Members>>,
    pulse: Arc<Pulse>,
    heartbeat: Option<JoinHandle<()>>,
}

/// A buffer's place in the set.
pub struct Wired {
    members: Weak<Mutex<Members>>,
    handle: u64,
}

struct Members {
    set: Box<dyn ResidencySet>,
    /// The bytes of each buffer, and how many hold it. Neighbours in a mapped file share one.
    buffers: HashMap<u64, (u64, usize)>,
}

/// It has a lock of its own, so that a step never waits while a request wires pages.
#[derive(Default)]
struct Pulse {
    activity: Mutex<Activity>,
    changed: Condvar,
}

#[derive(Default)]
struct Activity {
    /// `None` while the heartbeat sleeps.
    last_work: Option<Instant>,
    closed: bool,
}

impl Residency {
    /// `None` if there is no thread to be had, which costs only time.
    pub fn start(set: Box<dyn ResidencySet>, schedule: Schedule) -> Option<Self> {
        let (members, pulse) =
            (Arc::new(Mutex::new(Members { set, buffers: HashMap::new() })), Arc::<Pulse>::default());
        let shared = (members.clone(), pulse.clone());
        let thread = std::thread::Builder::new().name("pewter residency".into());
        let heartbeat = thread.spawn(move || beat(&shared.0, &shared.1, schedule)).ok()?;
        Some(Self { members, pulse, heartbeat: Some(heartbeat) })
    }

    pub fn wire(&self, buffer: &wgpu::Buffer) -> Option<Wired> {
        let handle = native::handle_of(buffer)?;
        let Members { set, buffers } = &mut *lock(&self.members);
        let (_, holders) = buffers.entry(handle).or_insert_with(|| {
            set.add(handle, buffer);
            (buffer.size(), 0)
        });
        *holders += 1;
        Some(Wired { members: Arc::downgrade(&self.members), handle })
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.members).buffers.values().map(|(bytes, _)| bytes).sum()
    }

    /// Only work starts the heartbeat. macOS is reported not to give back what a process wired without ever having
    /// used the GPU.
    pub fn note_work(&self) {
        if lock(&self.pulse.activity).last_work.replace(Instant::now()).is_none() {
            self.pulse.changed.notify_one();
        }
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        lock(&self.pulse.activity).closed = true;
        self.pulse.changed.notify_one();
        drop(self.heartbeat.take().map(JoinHandle::join));
    }
}

impl Drop for Wired {
    fn drop(&mut self) {
        let Some(members) = self.members.upgrade() else { return };
        let Members { set, buffers } = &mut *lock(&members);
        let Entry::Occupied(mut entry) = buffers.entry(self.handle) else { return };
        entry.get_mut().1 -= 1;
        if entry.get().1 == 0 {
            entry.remove();
            set.remove(self.handle);
        }
    }
}

/// The heartbeat's thread. Between spells of work it waits with no timeout, so an idle process is never woken.
fn beat(members: &Mutex<Members>, pulse: &Pulse, schedule: Schedule) {
    while pulse.await_work() {
        loop {
            lock(members).set.request();
            if !pulse.await_beat(schedule) {
                break;
            }
        }
        lock(members).set.end();
    }
}

impl Pulse {
    /// `false` if the device closes first.
    fn await_work(&self) -> bool {
        let is_idle = |activity: &mut Activity| activity.last_work.is_none() && !activity.closed;
        !self.changed.wait_while(lock(&self.activity), is_idle).unwrap_or_else(PoisonError::into_inner).closed
    }

    /// `false` if by then the device has closed, or has been idle for too long.
    fn await_beat(&self, Schedule { beat, idle }: Schedule) -> bool {
        let waited = self.changed.wait_timeout_while(lock(&self.activity), beat, |activity| !activity.closed);
        let (mut activity, _) = waited.unwrap_or_else(PoisonError::into_inner);
        activity.last_work.take_if(|last| last.elapsed() >= idle);
        activity.last_work.is_some() && !activity.closed
    }
}
