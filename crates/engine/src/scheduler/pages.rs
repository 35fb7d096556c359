//! KV pages: who holds them, and which prefixes they can be found by.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pewter_graph::PAGE_TOKENS;

/// Stands for a run of whole pages from the start of a sequence. A number is never used twice.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u64);

/// A page's tokens, and the digests of the media_embeddings that start among them.
pub(super) type Contents = ([u32; PAGE_TOKENS], Vec<[u8; 32]>);

/// Those, after a prefix.
type Key = (Prefix, Contents);

#[derive(Debug, Default)]
struct Page {
    holders: usize,
    key: Option<Box<Key>>,
    /// Its place in `idle`, while it is there.
    released: u64,
}

/// Hands out the numbers of pages, lowest first, so that the device's pools stay small. A full page may be
/// published; it then has many holders, or none until its room is needed.
#[derive(Debug)]
pub(super) struct Pages {
    all: Vec<Page>,
    free: BTreeSet<u32>,
    published: HashMap<Key, (u32, Prefix)>,
    /// Published pages without a holder, the longest unused first.
    idle: BTreeMap<u64, u32>,
    clock: u64,
    /// The pools grow rather than leave fewer idle pages than this.
    kept: usize,
    /// The most that there can be.
    pub limit: usize,
}

impl Pages {
    pub fn new(kept: usize, limit: usize) -> Self {
        let (free, published, idle) = Default::default();
        Self { all: Vec::new(), free, published, idle, clock: 0, kept, limit }
    }

    pub fn in_use(&self) -> usize {
        self.all.len() - self.free.len() - self.idle.len()
    }

    pub fn cached(&self) -> usize {
        self.idle.len()
    }

    /// How many more can be taken.
    pub fn available(&self) -> usize {
        self.limit.max(self.all.len()) - self.in_use()
    }

    /// How many there will be once `more` have been taken.
    pub fn count_after(&self, more: usize) -> usize {
        let reused = self.free.len() + self.idle.len().saturating_sub(self.kept);
        (self.all.len() + more.saturating_sub(reused)).min(self.limit).max(self.all.len())
    }

    /// One must be [`Pages::available`].
    pub fn take(&mut self) -> u32 {
        let grows = self.count_after(1) > self.all.len();
        let reused = self.free.pop_first().or_else(|| Some((!grows).then(|| self.idle.pop_first())??.1));
        let number = reused.unwrap_or_else(|| {
            self.all.push(Page::default());
            self.all.len() as u32 - 1
        });
        let page = &mut self.all[number as usize];
        page.key.take().and_then(|key| self.published.remove(&*key));
        page.holders = 1;
        number
    }

    /// A sequence's pages, in its order. The last are the first to be evicted, since without the earlier
    /// ones they cannot be found.
    pub fn give_back(&mut self, pages: Vec<u32>) {
        for number in pages.into_iter().rev() {
            let page = &mut self.all[number as usize];
            page.holders -= 1;
            if page.holders == 0 && page.key.is_some() {
                self.clock += 1;
                page.released = self.clock;
                self.idle.insert(self.clock, number);
            } else if page.holders == 0 {
                self.free.insert(number);
            }
        }
    }

    /// Lets others find the full page `number`, unless one with its tokens is known. Returns the prefix that
    /// ends with it.
    pub fn publish(&mut self, before: Prefix, contents: Contents, number: u32) -> Prefix {
        let entry = self.published.entry((before, contents)).or_insert_with_key(|key| {
            self.clock += 1;
            self.all[number as usize].key = Some(Box::new(key.clone()));
            (number, Prefix(self.clock))
        });
        entry.1
    }

    /// The published pages that hold `contents` after `before`, each with the prefix that ends with it.
    pub fn find(&self, before: Prefix, contents: impl Iterator<Item = Contents>) -> Vec<(u32, Prefix)> {
        let next = |before: &mut Prefix, contents: Contents| {
            self.published.get(&(*before, contents)).inspect(|(_, prefix)| *before = *prefix).copied()
        };
        contents.scan(before, next).collect()
    }

    pub fn is_held(&self, number: u32) -> bool {
        self.all[number as usize].holders > 0
    }

    /// Becomes another holder of a page that [`Pages::find`] gave.
    pub fn share(&mut self, number: u32) {
        let page = &mut self.all[number as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released);
        }
        page.holders += 1;
    }

    /// Unpublishes everything.
    pub fn forget(&mut self) {
        self.published.clear();
        self.all.iter_mut().for_each(|page| page.key = None);
        self.free.extend(std::mem::take(&mut self.idle).into_values());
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

    /// Takes and publishes a page for each value, which fills it.
    fn fill(pages: &mut Pages, values: &[u32]) -> Vec<u32> {
        let mut before = Prefix::default();
        let publish = |&value: &u32| {
            let number = pages.take();
            before = pages.publish(before, ([value; PAGE_TOKENS], Vec::new()), number);
            number
        };
        values.iter().map(publish).collect()
    }

    fn found(pages: &Pages, values: &[u32]) -> Vec<u32> {
        let contents = values.iter().map(|&value| ([value; PAGE_TOKENS], Vec::new()));
        pages.find(Prefix::default(), contents).into_iter().map(|(number, _)| number).collect()
    }

    #[test]
    fn the_lowest_free_page_is_taken_first() {
        let mut pages = Pages::new(0, usize::MAX);
        assert_eq!([(); 4].map(|()| pages.take()), [0, 1, 2, 3]);
        pages.give_back(vec![3, 1]);
        assert_eq!(pages.in_use(), 2);
        assert_eq!([(); 3].map(|()| pages.take()), [1, 3, 4]);
    }

    #[test]
    fn a_page_is_found_only_after_the_same_tokens() {
        let mut pages = Pages::new(9, usize::MAX);
        fill(&mut pages, &[7, 8, 9]);
        assert_eq!(
            [&[7, 8, 9, 9][..], &[7, 9], &[8, 9]].map(|values| found(&pages, values)),
            [&[0, 1, 2][..], &[0], &[]]
        );
    }

    #[test]
    fn the_tail_of_the_longest_unused_prefix_goes_first() {
        let mut pages = Pages::new(3, usize::MAX);
        let (old, new) = (fill(&mut pages, &[1, 2]), fill(&mut pages, &[3, 4]));
        pages.give_back(old);
        pages.give_back(new);
        assert_eq!((pages.count_after(1), pages.count_after(2)), (4, 5));
        assert_eq!([(); 2].map(|()| pages.take()), [1, 4], "three are kept, so the pool then grows");
        assert_eq!((found(&pages, &[1, 2]), found(&pages, &[3, 4])), (vec![0], vec![2, 3]));

        pages.limit = 5;
        pages.share(0);
        assert_eq!((pages.available(), pages.take(), pages.take()), (2, 3, 2));
    }

    #[test]
    fn pools_double_up_to_the_context() {
        assert_eq!(grown(8, 8, 100), 8);
        assert_eq!(grown(8, 9, 100), 16);
        assert_eq!(grown(8, 40, 100), 40);
        assert_eq!(grown(64, 65, 100), 100);
    }
}
