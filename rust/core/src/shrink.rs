//! Giving back the memory of a collection that once was much larger.

use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

pub trait Shrink {
    /// Frees most of the capacity if most is unused. Called after each removal, it costs a constant
    /// on average.
    fn shrink(&mut self);
}

fn target(length: usize, capacity: usize) -> Option<usize> {
    (capacity > 64 && capacity > 8 * length).then_some(2 * length)
}

impl<K: Eq + Hash, V, S: BuildHasher> Shrink for HashMap<K, V, S> {
    fn shrink(&mut self) {
        target(self.len(), self.capacity()).inspect(|&target| self.shrink_to(target));
    }
}

impl<T> Shrink for VecDeque<T> {
    fn shrink(&mut self) {
        target(self.len(), self.capacity()).inspect(|&target| self.shrink_to(target));
    }
}

impl<T> Shrink for BinaryHeap<T> {
    fn shrink(&mut self) {
        target(self.len(), self.capacity()).inspect(|&target| self.shrink_to(target));
    }
}
