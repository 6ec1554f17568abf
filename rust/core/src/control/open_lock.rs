//! The lock that lets one process at a time open or close a queue.
//!
//! Every process that has the queue open holds a shared lock on its directory. So under the open
//! lock, a process that gets the directory's exclusive lock is the only one: at an open it has to
//! recover the queue, and at a close it can leave the queue clean.

use super::Wait;
use crate::error::{Damage, Error, Result};
use crate::sys::{Dir, DirLock, LOCK, MILLISECOND, Micros, SEATS};

/// An exclusive lock on the directory that lasts this long is not that of a dying process.
const SOLE_USE_AFTER: Micros = 300 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpenKind {
    /// Nobody else has the queue open.
    Cold,
    /// Other processes have it open, so `control` is current.
    Warm,
}

/// The lock, held until this is dropped.
pub struct OpenLock<'a>(&'a Dir);

impl<'a> OpenLock<'a> {
    /// Polls for the lock, since a wait in the kernel could keep no timeout.
    pub fn acquire(dir: &'a Dir, wait: &Wait<'_>) -> Result<Self> {
        let mut pause = MILLISECOND / 4;
        let (started, mut has_logged) = (dir.sys.monotonic(), false);
        while !dir.checked("lock", dir.when_free(|| dir.sys.try_open_lock()))? {
            if wait.is_strict() && wait.is_over() {
                return Err(Error::Busy(0));
            }
            if !wait.is_strict() && dir.sys.monotonic() - started >= Wait::STALL {
                let holder = dir.checked("probe the seats of", dir.sys.open_lock_holder())?;
                wait.report_stall(holder.unwrap_or(0), &mut has_logged)?;
            }
            wait.pause(pause)?;
            pause = (pause * 2).min(10 * MILLISECOND);
        }
        Ok(Self(dir))
    }

    fn lock_dir(&self, lock: DirLock) -> Result<bool> {
        self.0.checked("lock", self.0.sys.lock_dir(lock))
    }

    /// Locks the directory. After a cold open the lock is exclusive, until `share`.
    pub fn enter(&self, wait: &Wait<'_>) -> Result<OpenKind> {
        let Self(dir) = self;
        let (started, mut tries) = (dir.sys.monotonic(), 0);
        // A dying process loses its seat and its lock on the directory one after the other. So a
        // lock with no seat, or an exclusive one, is believed only once it has lasted.
        loop {
            // Capped by the tries, so that the time for which this process was stopped is left out.
            let waited = (dir.sys.monotonic() - started).min(tries * 50 * MILLISECOND);
            tries += 1;
            if self.lock_dir(DirLock::Exclusive)? {
                return Ok(OpenKind::Cold);
            }
            let is_shared = self.lock_dir(DirLock::Shared)?;
            if !is_shared && waited > SOLE_USE_AFTER {
                return Err(Error::Unsupported(format!(
                    "the queue {} is in the sole use of stowq.pure or of a repair; open it when \
                     that has finished",
                    dir.shown()
                )));
            }
            if is_shared
                && dir.checked("probe the seats of", dir.sys.find_live_seat(SEATS))?.is_some()
            {
                return Ok(OpenKind::Warm);
            }
            if waited > Wait::STALL {
                let reason = "it was deleted while a process had the queue open";
                return Err(Damage::to_file(dir.path(LOCK), reason).into());
            }
            wait.pause(MILLISECOND)?;
        }
    }

    /// Ends a cold open: lets other processes lock the directory too.
    pub fn share(&self) -> Result<()> {
        match self.lock_dir(DirLock::Shared)? {
            true => Ok(()),
            false => {
                Err(Error::Unsupported(format!("the queue {} is in sole use", self.0.shown())))
            }
        }
    }

    /// Whether this process is the last. If it is not, it has given up its lock on the directory.
    pub fn leave(&self) -> Result<bool> {
        self.lock_dir(DirLock::Exclusive)
    }
}

impl Drop for OpenLock<'_> {
    fn drop(&mut self) {
        self.0.sys.release_open_lock();
    }
}
