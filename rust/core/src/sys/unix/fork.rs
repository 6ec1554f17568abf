//! Surviving `fork`.
//!
//! A child inherits descriptors, whose kernel locks would keep a dead parent's seat alive, and
//! mutexes that may be held by threads that it does not have. So the child closes every
//! descriptor of ours at once, and never touches or frees the state that it inherited.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use crate::sys::unpoisoned;

/// Changes only in a new child, before it has a second thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> =
        const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(Some(unpoisoned(&DESCRIPTORS)));
}

extern "C" fn in_parent() {
    HELD_FOR_FORK.take();
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Some(mut descriptors) = HELD_FOR_FORK.take() {
        for &descriptor in descriptors.iter() {
            // SAFETY: its `Descriptor` is of the parent's generation, so is never used again.
            drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
        }
        descriptors.clear();
    }
}

/// How many forks lie between the process that first used stowq and this one.
pub fn fork_count() -> u64 {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are plain functions that live as long as the process.
        let status =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        assert_eq!(status, 0, "pthread_atfork failed");
    });
    GENERATION.load(Relaxed)
}

/// `fork_count`, for a caller that has called that before.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// Runs `work` while no fork can begin. It must not open or close a `Descriptor`.
pub(super) fn without_fork(work: impl FnOnce()) {
    fork_count();
    let _forks_wait = unpoisoned(&DESCRIPTORS);
    work();
}

/// A descriptor that a forked child does not keep.
pub(super) struct Descriptor {
    raw: RawFd,
    generation: u64,
}

impl Descriptor {
    /// No fork can fall between `open` and the descriptors' being listed.
    pub fn all<const N: usize>(
        open: impl FnOnce() -> io::Result<[OwnedFd; N]>,
    ) -> io::Result<[Self; N]> {
        let generation = fork_count();
        let mut descriptors = unpoisoned(&DESCRIPTORS);
        Ok(open()?.map(|owned| {
            let raw = owned.into_raw_fd();
            descriptors.insert(raw);
            Self { raw, generation }
        }))
    }

    /// Whether it is a parent's, which the fork has closed.
    pub fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }

    pub fn new(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let [descriptor] = Self::all(|| Ok([open()?]))?;
        Ok(descriptor)
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert_eq!(self.generation, GENERATION.load(Relaxed), "a descriptor was used after fork");
        // SAFETY: in its own generation it is open until it is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let mut descriptors = unpoisoned(&DESCRIPTORS);
            descriptors.remove(&self.raw);
            // SAFETY: it is open, and this is its only owner.
            drop(unsafe { OwnedFd::from_raw_fd(self.raw) });
        }
    }
}
