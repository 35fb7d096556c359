//! Device memory that outlives any graph.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use pewter_graph::{Claim, Error, Result, Storage, ensure};

use crate::device::{Device, STORAGE_USAGE};
use crate::residency::Wired;
use crate::{Event, Gpu, native};

/// Clones share it. It is freed when they are gone and the work that uses it has run.
#[derive(Clone)]
pub struct Buffer(Arc<Inner>);

struct Inner {
    raw: wgpu::Buffer,
    id: u64,
    bytes: usize,
    backing: Backing,
    wired: Option<Wired>,
    _claim: Option<Claim>,
    device: Arc<Device>,
}

enum Backing {
    Device,
    /// Host pages that the device works on in place.
    Shared(MmapRaw),
    /// Weights, which may be used in place in this.
    Weights(Option<Arc<dyn Storage>>),
    /// A wgpu buffer of the caller's.
    Borrowed,
}

impl Drop for Inner {
    fn drop(&mut self) {
        let on_host = match &self.backing {
            Backing::Borrowed => return,
            Backing::Device => false,
            Backing::Shared(_) => true,
            Backing::Weights(mapping) => mapping.is_some(),
        };
        self.wired = None;
        // Cached bind groups would otherwise keep the memory.
        self.raw.destroy();
        if on_host {
            drop(self.device.wait_for(None));
        }
    }
}

impl Buffer {
    /// `bytes` is a multiple of 4.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Self::on(&gpu.device, bytes)
    }

    pub(super) fn on(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        let raw = || device.storage("a tensor", bytes);
        // A buffer that is too large says so, which helps more than that memory is short.
        if bytes as u64 > device.caps.max_binding_bytes {
            raw()?;
        }
        let claim = device.ledger.claim(bytes as u64)?;
        Ok(Self::of(device, raw()?, bytes, Backing::Device, Some(claim)))
    }

    /// The store accounts for it.
    pub(super) fn of_weights(
        device: &Arc<Device>,
        raw: wgpu::Buffer,
        mapping: Option<Arc<dyn Storage>>,
    ) -> Self {
        let bytes = raw.size() as usize;
        Self::of(device, raw, bytes, Backing::Weights(mapping), None)
    }

    pub(super) fn is_wrapped(&self) -> bool {
        matches!(self.0.backing, Backing::Weights(Some(_)))
    }

    /// One that the host can reach too, if the device has unified memory and agrees.
    pub fn shared(gpu: &Gpu, bytes: usize) -> Result<Option<Self>> {
        let Some(alignment) = gpu.caps().wraps().filter(|_| !gpu.device.faults.strike(Event::Wrap)) else {
            return Ok(None);
        };
        let claim = gpu.device.ledger.claim(bytes as u64)?;
        let pages = memmap2::MmapMut::map_anon(bytes.next_multiple_of(alignment)).map(MmapRaw::from);
        let pages =
            pages.map_err(|error| Error::OutOfMemory(format!("cannot map a tensor: {error}; use less")))?;
        // SAFETY: these are whole, writable pages, which `Inner` keeps until the device is idle.
        let raw = unsafe { native::wrap(&gpu.device.raw, pages.as_ptr(), pages.len()) };
        gpu.device.count(|counters| counters.buffers += u64::from(raw.is_some()));
        Ok(raw.map(|raw| Self::of(&gpu.device, raw, bytes, Backing::Shared(pages), Some(claim))))
    }

    /// The caller's own, which is checked to be usable here.
    pub fn borrowed(gpu: &Gpu, raw: wgpu::Buffer) -> Result<Self> {
        ensure!(
            raw.usage().contains(STORAGE_USAGE),
            "the buffer has the usages {:?}, but a tensor needs {STORAGE_USAGE:?}",
            raw.usage()
        );
        let device = &gpu.device;
        let try_clearing = || {
            let mut encoder = device.encoder();
            encoder.clear_buffer(&raw, 0, Some(4));
            // Never submitted.
            drop(encoder.finish());
            Ok(())
        };
        match device.reporter.guarded("taking a buffer", try_clearing) {
            Err(Error::Device(_)) => Err(Error::Invalid(format!(
                "the buffer was destroyed, or was not made on this device of {}; make it on the one that Pewter gives",
                device.caps.name
            ))),
            usable => usable
                .map(|()| Self::of(&gpu.device, raw.clone(), raw.size() as usize, Backing::Borrowed, None)),
        }
    }

    /// The caller's own `MTLBuffer` or `VkBuffer`.
    ///
    /// # Safety
    /// It is null, or is of this device, has `bytes`, can be bound and copied, and outlives the work on it.
    pub unsafe fn from_native(gpu: &Gpu, handle: u64, bytes: u64) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        let adopt = || Ok(unsafe { native::adopt(&gpu.device.raw, handle, bytes as usize) });
        let raw = gpu.device.reporter.guarded("taking a buffer", adopt)?;
        let raw =
            raw.ok_or_else(|| Error::Invalid(format!("the buffer is null, or has under {bytes} bytes")))?;
        // Destroying wgpu's buffer leaves the native one as it is.
        Ok(Self::of(&gpu.device, raw, bytes as usize, Backing::Device, None))
    }

    fn of(
        device: &Arc<Device>,
        raw: wgpu::Buffer,
        bytes: usize,
        backing: Backing,
        claim: Option<Claim>,
    ) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let id = MADE.fetch_add(1, Ordering::Relaxed);
        let wired = matches!(backing, Backing::Weights(_)).then(|| device.wire(&raw)).flatten();
        Self(Arc::new(Inner { device: device.clone(), raw, id, bytes, backing, wired, _claim: claim }))
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// Only one from [`Buffer::shared`] has it.
    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        if let Backing::Shared(pages) = &self.0.backing { NonNull::new(pages.as_mut_ptr()) } else { None }
    }

    pub fn wgpu_buffer(&self) -> &wgpu::Buffer {
        &self.0.raw
    }

    pub fn native_handle(&self) -> Result<u64> {
        let gone = || self.0.device.reporter.failed("sharing a buffer", "it has been destroyed");
        native::handle_of(&self.0.raw).ok_or_else(gone)
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.0.device
    }

    /// No two have the same.
    pub(super) fn id(&self) -> u64 {
        self.0.id
    }
}
