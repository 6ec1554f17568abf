//! Atomic words in a file that several processes map.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::os::Mapping;

pub struct Memory {
    base: NonNull<AtomicU64>,
    words: usize,
    /// One of these two keeps `base` alive.
    mapping: Option<Mapping>,
    _heap: Option<Arc<[AtomicU64]>>,
}

// SAFETY: it is only ever reached through atomics.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Words shared within one process, as a simulator's are.
    pub fn on_heap(words: Arc<[AtomicU64]>) -> Self {
        let base = NonNull::from(&*words).cast();
        Self { base, words: words.len(), mapping: None, _heap: Some(words) }
    }

    pub(super) fn mapped(mapping: Mapping) -> Self {
        let (base, words) = (mapping.base.cast(), mapping.bytes / 8);
        Self { base, words, mapping: Some(mapping), _heap: None }
    }

    /// Whether the SIGBUS handler has shortened the reserve for this mapping since the last call.
    pub(crate) fn has_cut_reserve(&self) -> bool {
        self.mapping.as_ref().is_some_and(Mapping::has_cut_reserve)
    }

    pub fn words<const N: usize>(&self, first: usize) -> &[AtomicU64; N] {
        assert!(first < self.words && N <= self.words - first);
        // SAFETY: they are in bounds, aligned, and live as long as `self`.
        unsafe { self.base.add(first).cast().as_ref() }
    }

    pub fn word(&self, index: usize) -> &AtomicU64 {
        &self.words::<1>(index)[0]
    }

    /// The first half of a word, for a futex. No index is used in both sizes.
    pub fn half_word(&self, index: usize) -> &AtomicU32 {
        assert!(index < self.words);
        // SAFETY: as for `words`.
        unsafe { self.base.add(index).cast().as_ref() }
    }

    /// Replaces the mapping with zeros, so that a thread that still reads the words cannot fault.
    pub(crate) fn detach(&self) {
        self.mapping.as_ref().inspect(|mapping| mapping.detach());
    }
}
