//! Keeps the values that were used last.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Result;

pub(crate) struct Cache<K, V> {
    /// The longest unused first.
    entries: VecDeque<(K, Arc<V>)>,
    /// The sizes of all values together stay within this.
    limit: usize,
    size: fn(&V) -> usize,
}

impl<K: PartialEq + Clone, V> Cache<K, V> {
    pub fn new(limit: usize, size: fn(&V) -> usize) -> Self {
        Self { entries: VecDeque::new(), limit, size }
    }

    pub fn get(&mut self, key: &K) -> Option<Arc<V>> {
        let entry = self.entries.remove(self.entries.iter().position(|(known, _)| known == key)?)?;
        self.entries.push_back(entry.clone());
        Some(entry.1)
    }

    pub fn put(&mut self, key: &K, value: V) -> Arc<V> {
        let value = Arc::new(value);
        self.entries.push_back((key.clone(), value.clone()));
        while self.entries.iter().map(|(_, value)| (self.size)(value)).sum::<usize>() > self.limit {
            self.entries.pop_front();
        }
        value
    }

    pub fn get_or_make(&mut self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        self.get(key).map_or_else(|| Ok(self.put(key, make()?)), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_unused_goes_first() {
        let mut cache = Cache::new(160, |&size| size);
        cache.put(&0, 80);
        cache.put(&1, 80);
        assert!(cache.get(&0).is_some());
        cache.put(&2, 80);
        assert_eq!([0, 1, 2].map(|key| cache.get(&key).is_some()), [true, false, true]);
    }
}
