//! A semaphore among the threads of one process.
//!
//! A simulator cannot switch threads within its wait, so it must never run out of permits there.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Micros, unpoisoned};

pub struct Semaphore {
    counts: Mutex<Counts>,
    freed: Condvar,
}

struct Counts {
    free: usize,
    /// With none, a release is spared its system call.
    waiting: usize,
}

pub struct Permit(Arc<Semaphore>);

impl Semaphore {
    pub fn new(permits: usize) -> Arc<Self> {
        Arc::new(Self {
            counts: Counts { free: permits, waiting: 0 }.into(),
            freed: Condvar::new(),
        })
    }

    /// None if no permit came free within `duration`.
    pub fn acquire(self: &Arc<Self>, duration: Micros) -> Option<Permit> {
        let mut counts = unpoisoned(&self.counts);
        if counts.free == 0 && duration > 0 {
            counts.waiting += 1;
            let duration = Duration::from_micros(duration as u64);
            let waited = self.freed.wait_timeout_while(counts, duration, |it| it.free == 0);
            counts = waited.unwrap_or_else(PoisonError::into_inner).0;
            counts.waiting -= 1;
        }
        counts.free = counts.free.checked_sub(1)?;
        Some(Permit(Arc::clone(self)))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = unpoisoned(&self.0.counts);
        counts.free += 1;
        if counts.waiting > 0 {
            self.0.freed.notify_one();
        }
    }
}
