//! The memory under tensors, and the pool that it returns to.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use pewter_gpu::Buffer;
use pewter_graph::{Bytes, Error, Result};

#[derive(Clone)]
pub(super) enum Memory {
    Host(Arc<HostBytes>),
    Gpu(Buffer),
}

impl Memory {
    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.layout.size(),
            Self::Gpu(buffer) => buffer.bytes(),
        }
    }

    /// Where the host can reach it, if it can.
    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        match self {
            Self::Host(bytes) => Some(bytes.start),
            Self::Gpu(buffer) => buffer.host_pointer(),
        }
    }
}

/// Zeroed at first, and reached only through its pointer.
pub(super) struct HostBytes {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes, and whoever follows the pointer holds the device's lock or the one mapping.
unsafe impl Send for HostBytes {}
// SAFETY: as above.
unsafe impl Sync for HostBytes {}

impl HostBytes {
    pub fn new(len: usize) -> Result<Self> {
        let allocate = |layout: Layout| {
            // SAFETY: the size is not zero.
            NonNull::new(unsafe { alloc_zeroed(layout) }).map(|start| Self { start, layout })
        };
        // No coarser alignment, or the allocator would write the zeros rather than map them.
        Layout::from_size_align(len.max(1), 16).ok().and_then(allocate).ok_or_else(|| {
            Error::OutOfMemory(format!("cannot allocate {} of memory; use less", Bytes(len as u64)))
        })
    }
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Memory, and the number that orders it in the pool.
pub(super) struct Block {
    pub memory: Memory,
    pub number: u64,
}

#[derive(Default)]
pub(super) struct Pool {
    /// By size and number. Always taking the lowest number gives each round of a loop the same buffers,
    /// and so the same bind groups.
    free: BTreeMap<(usize, u64), Memory>,
    /// What tensors hold, in or out of the pool's care.
    pub held_bytes: usize,
}

impl Pool {
    /// Sizes go up by eighths, so that a tensor that grows a little at a time finds its memory again.
    pub fn size_for(bytes: usize) -> usize {
        bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(16))
    }

    pub fn take(&mut self, size: usize) -> Option<Block> {
        let key = *self.free.range((size, 0)..=(size, u64::MAX)).next()?.0;
        self.free.remove(&key).map(|memory| Block { memory, number: key.1 })
    }

    pub fn put(&mut self, Block { memory, number }: Block) {
        self.free.insert((memory.len(), number), memory);
    }

    pub fn free_bytes(&self) -> usize {
        self.free.values().map(Memory::len).sum()
    }

    pub fn drain(&mut self) -> Vec<Memory> {
        std::mem::take(&mut self.free).into_values().collect()
    }
}
