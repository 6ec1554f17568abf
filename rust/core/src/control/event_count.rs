//! An event count: a condition variable between processes that needs no mutex.
//!
//! The word's low bit says that a thread may be waiting, and the rest counts notifications. A
//! waiter calls `prepare_wait`, checks its condition, and then calls `wait`. A notifier changes the
//! condition first. So either the waiter sees the change, or the notifier sees the bit. With no
//! waiter, a notification costs one load.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::sys::{Micros, Slept, Sys};

#[derive(Clone, Copy)]
pub struct EventCount<'a> {
    word: &'a AtomicU32,
    sys: &'a dyn Sys,
}

/// The word as a waiter saw it. A wait on it returns at once if there was a notification since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WaitKey(u32);

impl<'a> EventCount<'a> {
    pub(super) fn new(word: &'a AtomicU32, sys: &'a dyn Sys) -> Self {
        Self { word, sys }
    }

    /// Registers a waiter. The caller checks its condition after this, and before `wait`.
    pub fn prepare_wait(self) -> WaitKey {
        WaitKey(self.word.fetch_or(1, SeqCst) | 1)
    }

    /// Sleeps until a notification. It needs a `duration`, as a notifier may die before it
    /// notifies.
    pub fn wait(self, key: WaitKey, duration: Micros) -> Slept {
        self.sys.wait(self.word, key.0, duration)
    }

    /// The word and its expected value, for `sys::wait_on_any`.
    pub fn wait_target(self, key: WaitKey) -> (&'a AtomicU32, u32) {
        (self.word, key.0)
    }

    /// Wakes every waiter.
    pub fn notify(self) {
        let seen = self.word.load(SeqCst);
        // Adding one clears the bit and raises the count. If the exchange fails, another notifier
        // has done so, and wakes the waiters.
        if seen & 1 == 1
            && self.word.compare_exchange(seen, seen.wrapping_add(1), SeqCst, SeqCst).is_ok()
        {
            self.sys.notify(self.word, seen);
        }
    }
}
