//! A lock between processes, named by a path, for the layers above the queue.
//!
//! Like a seat it is a kernel lock: its holder's death frees it, and a forked child never has it.
//! A waiter polls, since a wait in the kernel could keep no timeout. The caller does the sleeping,
//! so one rule serves a thread, an event loop and a greenlet.

use std::path::Path;
use std::time::{Duration, Instant};

use super::Wait;
use crate::error::{Error, Result};
use crate::notices;
use crate::sys::LockFile;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// A pause is this fraction of the wait so far, which bounds the time that polling loses.
const PAUSE_FRACTION: u32 = 16;
const STALL: Duration = Duration::from_micros(Wait::STALL as u64);

/// One would-be holder. Dropping it releases the lock.
pub struct NamedLock {
    file: LockFile,
    waiting_since: Option<Instant>,
    has_logged: bool,
}

impl NamedLock {
    /// Opens the file or directory `path` without locking it. A missing file is made.
    pub fn open(path: &Path) -> Result<Self> {
        let file = LockFile::open(path, true)?.expect("it is made if it is missing");
        Ok(Self { file, waiting_since: None, has_logged: false })
    }

    /// The PID of a live holder of `path`.
    pub fn holder(path: &Path) -> Result<Option<u32>> {
        LockFile::open(path, false)?.map_or(Ok(None), |file| file.holder())
    }

    pub fn identity(&self) -> Result<(u64, u64)> {
        self.file.identity()
    }

    pub fn try_acquire(&self, shared: bool) -> Result<bool> {
        self.file.try_lock(shared)
    }

    /// One step of a wait: None once the lock is held, or else how long to pause.
    ///
    /// As for a queue's lock, a wait is logged once it has lasted `Wait::STALL`, and from then on
    /// it ends in `Stalled` if the caller `is_overdue`.
    pub fn poll(&mut self, is_overdue: impl FnOnce() -> bool) -> Result<Option<Duration>> {
        if self.try_acquire(false)? {
            return Ok(None);
        }
        let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if waited >= STALL {
            if !std::mem::replace(&mut self.has_logged, true) {
                notices::post(self.stall()?);
            }
            if is_overdue() {
                return Err(Error::Stalled(format!("timed out: {}", self.stall()?)));
            }
        }
        Ok(Some((waited / PAUSE_FRACTION).clamp(FIRST_PAUSE, LONGEST_PAUSE)))
    }

    fn stall(&self) -> Result<String> {
        let holder = self.file.holder()?.map_or("a process".into(), |pid| format!("process {pid}"));
        Ok(format!(
            "{holder} holds the lock {} and is not letting go. If it is stopped, continue it or \
             kill it",
            self.file.path().display()
        ))
    }
}
