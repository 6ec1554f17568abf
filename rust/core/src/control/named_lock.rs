//! A lock between processes, named by a path, for the layers above the queue.
//!
//! Like a seat it is a kernel lock: its holder's death frees it, and a forked child never has it.
//! A waiter polls, since a wait in the kernel could keep no timeout. The caller does the sleeping,
//! so one rule serves a thread and a greenlet.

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
}

impl NamedLock {
    /// Opens the file or directory `path` without locking it. A missing file is made.
    pub fn open(path: &Path) -> Result<Self> {
        let file = LockFile::open(path, true)?.expect("it is made if it is missing");
        Ok(Self { file })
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

    /// Takes the lock, with a `pause` between tries. The outer error is that of a callback.
    ///
    /// As for a queue's lock, a wait is logged once it has lasted `Wait::STALL`, and from then on
    /// it ends in `Stalled` if the caller `is_overdue`.
    pub fn acquire<E>(
        &self,
        pause: impl Fn(Duration) -> std::result::Result<(), E>,
        is_overdue: impl Fn() -> std::result::Result<bool, E>,
    ) -> std::result::Result<Result<()>, E> {
        let (started, mut has_logged) = (Instant::now(), false);
        loop {
            match self.try_acquire(false) {
                Ok(false) => {}
                ended => return Ok(ended.map(drop)),
            }
            let waited = started.elapsed();
            if waited >= STALL {
                if !std::mem::replace(&mut has_logged, true) {
                    notices::post(self.stall());
                }
                if is_overdue()? {
                    return Ok(Err(Error::Stalled(format!("timed out: {}", self.stall()))));
                }
            }
            pause((waited / PAUSE_FRACTION).clamp(FIRST_PAUSE, LONGEST_PAUSE))?;
        }
    }

    fn stall(&self) -> String {
        // macOS cannot name a shared holder.
        let holder = self.file.holder().ok().flatten().filter(|&pid| pid != 0);
        format!(
            "{} holds the lock {} and is not letting go. If it is stopped, continue it or kill it",
            holder.map_or("a process".into(), |pid| format!("process {pid}")),
            self.file.path().display()
        )
    }
}
