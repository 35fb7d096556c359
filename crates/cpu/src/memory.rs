//! Zeroed, page-aligned memory that becomes resident only where it is touched.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;
use pewter_graph::{Error, Result, Segment};

use crate::simd::CACHE_LINE;

/// The f32 in a cache line.
pub const LINE: usize = CACHE_LINE / size_of::<f32>();

#[derive(Default)]
pub struct Region<T> {
    map: Option<MmapMut>,
    element: PhantomData<T>,
}

impl<T: Pod> Region<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = (bytes > 0).then(|| MmapMut::map_anon(bytes)).transpose().map_err(|error| {
            Error::OutOfMemory(format!(
                "cannot allocate {} MiB of memory: {error}; use a smaller model, context or batch",
                bytes.div_ceil(1 << 20)
            ))
        })?;
        Ok(Self { map, element: PhantomData })
    }

    /// Asks for large pages, which are quicker to fill and to stream through.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            // A kernel without them refuses, and small pages serve as well.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
    }

    /// Its first `len` elements. If it has to grow for them, the contents are lost.
    pub fn leading(&mut self, len: usize) -> Result<&mut [T]> {
        if len > self.len() {
            *self = Self::new(len)?;
        }
        Ok(&mut self[..len])
    }
}

impl<T: Pod> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.map.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.map.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

/// How much [`carve`] needs for parts of these lengths.
pub fn room_for(parts: &[usize]) -> usize {
    parts.iter().map(|len| len.next_multiple_of(LINE)).sum()
}

/// Parts of `room` that each start a cache line. They hold whatever was left there.
pub fn carve<const N: usize>(mut room: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| {
        let part;
        (part, room) = std::mem::take(&mut room).split_at_mut(len.next_multiple_of(LINE));
        &mut part[..len]
    })
}

/// The units of one layer's state. It grows by adding regions and shrinks by dropping them, so little is copied.
#[derive(Default)]
pub struct Pages {
    page_len: usize,
    /// Each with the number of its first page.
    regions: Vec<(usize, Region<half::f16>)>,
    count: usize,
}

impl Pages {
    pub fn new(page_bytes: usize) -> Self {
        Self { page_len: page_bytes / size_of::<half::f16>(), regions: Vec::new(), count: 0 }
    }

    pub fn reserve(&mut self, count: usize) -> Result<()> {
        const REGION_LEN: usize = 4 << 20;
        while count > self.count {
            let pages = (count - self.count).min(REGION_LEN.div_ceil(self.page_len.max(1)));
            self.regions.push((self.count, Region::new(pages * self.page_len)?));
            self.count += pages;
        }
        Ok(())
    }

    pub fn truncate(&mut self, count: usize) -> Result<()> {
        self.count = self.count.min(count);
        self.regions.retain(|&(first, _)| first < count);
        if let Some((first, last)) = self.regions.last_mut() {
            let len = (self.count - *first) * self.page_len;
            if len < last.len() {
                let mut shorter = Region::new(len)?;
                shorter.copy_from_slice(&last[..len]);
                *last = shorter;
            }
        }
        Ok(())
    }

    /// From the first page of each pair to the second.
    pub fn copy(&mut self, pairs: impl IntoIterator<Item = (u32, u32)>) {
        for (from, to) in pairs {
            let contents = self.page(from).to_vec();
            self.page_mut(to).copy_from_slice(&contents);
        }
    }

    fn locate(&self, page: u32) -> (usize, std::ops::Range<usize>) {
        let region = self.regions.partition_point(|&(first, _)| first <= page as usize) - 1;
        let start = (page as usize - self.regions[region].0) * self.page_len;
        (region, start..start + self.page_len)
    }

    pub fn page(&self, page: u32) -> &[half::f16] {
        let (region, range) = self.locate(page);
        &self.regions[region].1[range]
    }

    pub fn page_mut(&mut self, page: u32) -> &mut [half::f16] {
        let (region, range) = self.locate(page);
        &mut self.regions[region].1[range]
    }

    /// A sequence's state before its token at `position`.
    pub fn slot(&mut self, segment: &Segment, position: usize) -> &mut [f32] {
        let values = bytemuck::cast_slice_mut(self.page_mut(segment.slot.expect("the step was validated")));
        if position == 0 {
            values.fill(0.0);
        }
        values
    }

    pub fn poison(&mut self) {
        self.regions.iter_mut().for_each(|(_, region)| region.fill(half::f16::from_bits(u16::MAX)));
    }
}
