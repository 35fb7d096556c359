//! KV pages and slots: who holds each, and by which prefix it can be found.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use pewter_graph::PAGE_TOKENS;

/// Stands for a run of whole pages from the start of a sequence. A number is never used twice.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u64);

/// A page's tokens, and the digests of the media embeddings that start among them.
pub(super) type Contents = ([u32; PAGE_TOKENS], Vec<[u8; 32]>);

/// A full page is found by its contents after a prefix, and gives the prefix that ends with it.
pub(super) type Pages = Pool<(Prefix, Contents), Prefix>;

/// Hands out numbers, lowest first, so that the device's pools stay small. A unit may be published under a key; it then
/// has many holders, or none until its room is needed.
#[derive(Debug)]
pub(super) struct Pool<K, V> {
    units: Vec<Unit<K>>,
    free: BTreeSet<u32>,
    published: HashMap<K, (u32, V)>,
    /// Published units without a holder, the longest unused first.
    idle: BTreeMap<u64, u32>,
    clock: u64,
    /// It grows to this many before it evicts an idle unit.
    pub cache_limit: usize,
    /// The most that there can be.
    pub limit: usize,
}

#[derive(Debug)]
struct Unit<K> {
    holders: usize,
    key: Option<Box<K>>,
    /// Its place in `idle`, while it is there.
    released: u64,
}

impl<K: Clone + Eq + Hash, V: Copy> Pool<K, V> {
    pub fn new(limit: usize) -> Self {
        let (free, published, idle) = Default::default();
        Self { units: Vec::new(), free, published, idle, clock: 0, cache_limit: limit, limit }
    }

    pub fn in_use(&self) -> usize {
        self.units.len() - self.free.len() - self.idle.len()
    }

    pub fn cached(&self) -> usize {
        self.idle.len()
    }

    /// How many more can be taken.
    pub fn available(&self) -> usize {
        self.limit.max(self.units.len()) - self.in_use()
    }

    /// How many there will be once `more` have been taken.
    pub fn count_after(&self, more: usize) -> usize {
        let needed = self.in_use() + more;
        (needed + self.idle.len()).min(self.cache_limit).max(needed).min(self.limit).max(self.units.len())
    }

    /// One must be [`Pool::available`].
    pub fn take(&mut self) -> u32 {
        if self.free.is_empty() && self.count_after(1) == self.units.len() {
            self.evict_oldest();
        }
        let number = self.free.pop_first().unwrap_or_else(|| {
            self.units.push(Unit { holders: 0, key: None, released: 0 });
            self.units.len() as u32 - 1
        });
        self.units[number as usize].holders = 1;
        number
    }

    /// The last are the first to be evicted, since a page cannot be found without those before it.
    pub fn give_back(&mut self, numbers: impl IntoIterator<Item = u32, IntoIter: DoubleEndedIterator>) {
        for number in numbers.into_iter().rev() {
            let unit = &mut self.units[number as usize];
            unit.holders -= 1;
            if unit.holders == 0 && unit.key.is_some() {
                self.clock += 1;
                unit.released = self.clock;
                self.idle.insert(self.clock, number);
            } else if unit.holders == 0 {
                self.free.insert(number);
            }
        }
    }

    /// Lets others find a unit that is held, unless another has its key. Returns the value that the key then has.
    pub fn publish(&mut self, key: K, number: u32, value: V) -> V {
        let entry = self.published.entry(key).or_insert_with_key(|key| {
            self.units[number as usize].key = Some(Box::new(key.clone()));
            (number, value)
        });
        entry.1
    }

    pub fn get(&self, key: &K) -> Option<(u32, V)> {
        self.published.get(key).copied()
    }

    pub fn is_held(&self, number: u32) -> bool {
        self.units[number as usize].holders > 0
    }

    /// Becomes another holder of a published unit.
    pub fn share(&mut self, number: u32) {
        let unit = &mut self.units[number as usize];
        if unit.holders == 0 {
            self.idle.remove(&unit.released);
        }
        unit.holders += 1;
    }

    /// It is free once nobody holds it.
    pub fn unpublish(&mut self, number: u32) {
        let unit = &mut self.units[number as usize];
        if unit.key.take().and_then(|key| self.published.remove(&*key)).is_some() && unit.holders == 0 {
            self.idle.remove(&unit.released);
            self.free.insert(number);
        }
    }

    /// Unpublishes everything.
    pub fn forget(&mut self) {
        (0..self.units.len() as u32).for_each(|number| self.unpublish(number));
    }

    fn evict_oldest(&mut self) {
        if let Some((_, &oldest)) = self.idle.first_key_value() {
            self.unpublish(oldest);
        }
    }

    /// Leaves at most `count` units, which is no fewer than are in use. The longest unused are evicted, and others
    /// get the new numbers that are returned, in the order of their old ones.
    pub fn compact(&mut self, count: usize) -> Vec<(u32, u32)> {
        (count..self.units.len() - self.free.len()).for_each(|_| self.evict_oldest());
        let unused = self.free.split_off(&(count.min(self.units.len()) as u32));
        let outside = (count as u32..self.units.len() as u32).filter(|number| !unused.contains(number));
        let moves = Vec::from_iter(outside.zip(std::iter::from_fn(|| self.free.pop_first())));
        for &(from, to) in &moves {
            self.units.swap(from as usize, to as usize);
            let Unit { holders, key, released } = &self.units[to as usize];
            if let Some((number, _)) = key.as_deref().and_then(|key| self.published.get_mut(key)) {
                *number = to;
            }
            if *holders == 0 {
                self.idle.insert(*released, to);
            }
        }
        self.units.truncate(count);
        moves
    }
}

impl Pages {
    /// Publishes a full page, and returns the prefix that ends with it.
    pub fn publish_after(&mut self, before: Prefix, contents: Contents, number: u32) -> Prefix {
        self.clock += 1;
        self.publish((before, contents), number, Prefix(self.clock))
    }

    /// The published pages that hold `contents` after `before`, each with the prefix that ends with it.
    pub fn find(&self, before: Prefix, contents: impl Iterator<Item = Contents>) -> Vec<(u32, Prefix)> {
        let next = |before: &mut Prefix, contents: Contents| {
            self.get(&(*before, contents)).inspect(|(_, prefix)| *before = *prefix)
        };
        contents.scan(before, next).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes and publishes a page for each value, which fills it.
    fn fill(pages: &mut Pages, values: &[u32]) -> Vec<u32> {
        let mut before = Prefix::default();
        let publish = |&value: &u32| {
            let number = pages.take();
            before = pages.publish_after(before, ([value; PAGE_TOKENS], Vec::new()), number);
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
        let mut pages = Pages::new(usize::MAX);
        assert_eq!([(); 4].map(|()| pages.take()), [0, 1, 2, 3]);
        pages.give_back([3, 1]);
        assert_eq!(pages.in_use(), 2);
        assert_eq!([(); 3].map(|()| pages.take()), [1, 3, 4]);
    }

    #[test]
    fn a_page_is_found_only_after_the_same_tokens() {
        let mut pages = Pages::new(usize::MAX);
        fill(&mut pages, &[7, 8, 9]);
        assert_eq!(
            [&[7, 8, 9, 9][..], &[7, 9], &[8, 9]].map(|values| found(&pages, values)),
            [&[0, 1, 2][..], &[0], &[]]
        );
    }

    #[test]
    fn the_tail_of_the_longest_unused_prefix_goes_first() {
        let mut pages = Pages { cache_limit: 5, ..Pages::new(6) };
        let (old, new) = (fill(&mut pages, &[1, 2]), fill(&mut pages, &[3, 4]));
        pages.give_back(old);
        pages.give_back(new);
        assert_eq!([1, 5, 6].map(|more| pages.count_after(more)), [5, 5, 6]);
        assert_eq!([(); 2].map(|()| pages.take()), [4, 1], "it grows to the cache's limit, and then evicts");
        assert_eq!((found(&pages, &[1, 2]), found(&pages, &[3, 4])), (vec![0], vec![2, 3]));

        pages.share(0);
        assert_eq!((pages.available(), [(); 3].map(|()| pages.take())), (3, [3, 2, 5]));
    }

    #[test]
    fn compacting_keeps_what_is_held_and_the_latest_used() {
        let mut pages = Pages::new(usize::MAX);
        let (old, new, _held) = (fill(&mut pages, &[1, 2, 3]), fill(&mut pages, &[4, 5]), pages.take());
        pages.give_back(old);
        pages.give_back(new);
        assert_eq!(pages.compact(4), [(4, 1), (5, 2)]);
        assert_eq!((found(&pages, &[1, 2, 3]), found(&pages, &[4, 5])), (vec![0], vec![3, 1]));
        pages.limit = 4;
        assert_eq!((pages.is_held(2), [(); 3].map(|()| pages.take())), (true, [0, 1, 3]));
    }
}
