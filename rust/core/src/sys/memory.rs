//! Atomic words in a file that several processes map.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::bus_error::Guard;
use super::platform;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Memory {
    base: NonNull<AtomicU64>,
    words: usize,
    /// Keeps `base` alive when it is not a mapping.
    heap: Option<Arc<[AtomicU64]>>,
    guard: Option<&'static Guard>,
}

// SAFETY: it is only ever reached through atomics.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Words shared within one process, as a simulator's are.
    pub fn on_heap(words: Arc<[AtomicU64]>) -> Self {
        let base = NonNull::from(&*words).cast();
        Self { base, words: words.len(), heap: Some(words), guard: None }
    }

    /// `dir` holds the file, and stays open until the words are detached.
    pub(super) fn map(
        file: impl AsFd,
        dir: BorrowedFd<'_>,
        name: &str,
        words: usize,
    ) -> io::Result<Self> {
        let name = std::ffi::CString::new(name)?;
        // SAFETY: the kernel picks a free address.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), words * 8, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        let guard =
            platform::is_btrfs(dir).then(|| Guard::take(base as usize, words * 8, dir, name));
        let base = NonNull::new(base.cast()).expect("mmap gave null");
        Ok(Self { base, words, heap: None, guard })
    }

    /// Whether the SIGBUS handler has shortened the reserve for this mapping since the last call.
    pub(crate) fn has_cut_reserve(&self) -> bool {
        self.guard.is_some_and(Guard::has_cut_reserve)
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
        if self.heap.is_none() {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED;
            // SAFETY: this replaces our own mapping in one step, so its addresses stay valid.
            let _ = unsafe {
                mm::mmap_anonymous(self.base.as_ptr().cast(), self.words * 8, READ_WRITE, flags)
            };
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.guard.inspect(|guard| guard.release());
        if self.heap.is_none() {
            // SAFETY: it is our own mapping, and nothing borrows it any more.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.words * 8) };
        }
    }
}
