use std::collections::BTreeSet;

/// Hands out the numbers of KV pages, lowest first, so that the device's pools stay small.
#[derive(Debug, Default)]
pub(super) struct Pages {
    free: BTreeSet<u32>,
    /// Every page from this one on is free.
    unused: u32,
}

impl Pages {
    pub fn take(&mut self) -> u32 {
        self.free.pop_first().unwrap_or_else(|| {
            self.unused += 1;
            self.unused - 1
        })
    }

    pub fn give_back(&mut self, pages: impl IntoIterator<Item = u32>) {
        self.free.extend(pages);
    }

    pub fn in_use(&self) -> usize {
        self.unused as usize - self.free.len()
    }
}

/// How many pages to reserve so that `needed` fit. Growing copies the pools, so they double, but not
/// past the `most` that could ever be used.
pub(super) fn grown(reserved: usize, needed: usize, most: usize) -> usize {
    if needed <= reserved { reserved } else { (2 * reserved).min(most).max(needed) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_free_page_is_taken_first() {
        let mut pages = Pages::default();
        assert_eq!([(); 4].map(|()| pages.take()), [0, 1, 2, 3]);
        pages.give_back([3, 1]);
        assert_eq!(pages.in_use(), 2);
        assert_eq!([(); 3].map(|()| pages.take()), [1, 3, 4]);
    }

    #[test]
    fn pools_double_up_to_the_context() {
        assert_eq!(grown(8, 8, 100), 8);
        assert_eq!(grown(8, 9, 100), 16);
        assert_eq!(grown(8, 40, 100), 40);
        assert_eq!(grown(64, 65, 100), 100);
    }
}
