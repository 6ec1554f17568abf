//! The one seam between the core and the operating system.
//!
//! `Sys` and `File` say what the core needs, not how a system provides it. `Real` implements them
//! in `unix` and in `windows`, and the simulator for its model of a machine. What that does not
//! model (fork, wakers, file rights and named locks) is offered as plain types and functions.

mod dir;
mod memory;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod os;
mod per_process;
mod semaphore;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{LockResult, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::SystemTime;

pub(crate) use dir::{Dir, DirFile};
pub use memory::Memory;
pub(crate) use os::{LockFile, Waker, max_wait_words, wait_on_any};
pub use os::{Pollable, Real, errno, fork_count, make_directories, make_shared, share};
pub use per_process::PerProcess;
pub(crate) use semaphore::{Permit, Semaphore};

/// The file that a queue's processes map.
pub(crate) const CONTROL: &str = "control";
/// Starts the name of a file that is on its way out, on a system that renames before it deletes.
pub(crate) const DELETED: &str = ".deleted-";
/// The file whose locks are the seats and the open lock.
pub(crate) const LOCK: &str = "lock";
/// The file that lists the others, and the only one that is replaced while others may open it.
pub const MANIFEST: &str = "manifest";
/// The file that sets disk space aside, so that a queue can drain when the disk is full.
pub(crate) const RESERVE: &str = "reserve";
/// btrfs frees what one call has allocated only as a whole, so the reserve is made in pieces.
pub(crate) const RESERVE_PIECE: u64 = 32 * 1024;

/// A seat's low bits are its process's PID, for messages. Linux's PIDs fit.
pub const PID_BITS: u32 = 22;
/// The numbers that a seat can have.
pub const SEATS: Range<u64> = 1 << PID_BITS..1 << 62;

/// A time or a duration, in microseconds.
pub type Micros = i64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Made if it is missing. What it holds is kept.
    Create,
    /// Made if it is missing, and emptied if not.
    Replace,
}

/// How a process claims a queue's directory: beside others, for itself, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirLock {
    Shared,
    Exclusive,
    Unlocked,
}

/// How a `Sys::wait` ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slept {
    Woken,
    TimedOut,
    Signalled,
}

/// One process's view of one queue's directory, and of the clocks.
pub trait Sys: Send + Sync {
    fn path(&self) -> &Path;

    /// Whether `path` no longer leads to the directory.
    fn is_gone(&self) -> bool {
        false
    }
    /// The name of the directory's file system, if other machines or mounts may be using it too.
    fn network_file_system(&self) -> io::Result<Option<String>>;
    /// Opens a file to exactly those who may write the directory, as a new file is, if it can.
    fn share(&self, _name: &str) {}
    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn list(&self) -> io::Result<Vec<String>>;
    /// The bytes that the file system says are free. A quota may allow fewer.
    fn free_space(&self) -> u64 {
        u64::MAX
    }
    fn sync_dir(&self) -> io::Result<()>;
    /// Puts the directory's own name on disk, and those of the directories above it.
    fn sync_ancestors(&self) -> io::Result<()>;
    /// Maps `words` words of a file. Only those within the file's length may be touched.
    fn map(&self, name: &str, words: usize) -> io::Result<Memory>;
    /// Whether `map` lengthens the file to hold all the words, and keeps it from being shortened.
    fn maps_lengthen(&self) -> bool {
        cfg!(windows)
    }

    // No lock below makes its caller wait. The system frees each when its process dies, and a
    // child process inherits none.

    /// Tries to change this process's lock on the directory. A refusal gives up the one it had.
    fn lock_dir(&self, lock: DirLock) -> io::Result<bool>;
    /// Tries to take `seat`, one of `SEATS`. False if another process has it.
    fn take_seat(&self, seat: u64) -> io::Result<bool>;
    /// Any seat in `seats` that another process has, and so shows to be alive.
    fn find_live_seat(&self, seats: Range<u64>) -> io::Result<Option<u64>>;
    /// Tries to take the open lock, which lets one process at a time open or close the queue.
    fn try_open_lock(&self) -> io::Result<bool>;
    /// The PID of another process that holds the open lock.
    fn open_lock_holder(&self) -> io::Result<Option<u32>>;
    fn release_open_lock(&self);
    /// Gives up the seat and every lock, and closes the directory.
    fn release(&self);

    fn wall(&self) -> Micros;
    /// The same in all processes of the machine, since leases are stored by it.
    fn monotonic(&self) -> Micros;
    fn random(&self) -> u64;
    fn pid(&self) -> u32;
    /// A number that this process has not had before, nor inherited through a fork.
    fn serial(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Relaxed)
    }
    /// A number for the calling thread, which no other thread of this process has had.
    fn thread(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Relaxed));
        NUMBER.with(|number| *number)
    }
    /// Sleeps while `word` holds `expected`, for `duration` at most.
    fn wait(&self, word: &AtomicU32, expected: u32, duration: Micros) -> Slept;
    /// Wakes every thread, of any process, that waits on `word`, which has just left `previous`.
    fn notify(&self, word: &AtomicU32, previous: u32);
    /// Marks a point between two changes to shared words, where a simulator may switch or kill.
    fn preempt(&self) {}
    /// Lets a simulator run the thread that holds a mutex. False if the caller may block on it.
    fn yield_to_holder(&self) -> bool {
        false
    }
}

/// An open file. A read or a write may do only part of its work; `DirFile` completes it.
pub trait File: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize>;
    fn length(&self) -> io::Result<u64>;
    fn truncate(&self, length: u64) -> io::Result<()>;
    /// Reserves space, and lengthens the file with zeros. `Unsupported` if the system cannot.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Drops its synced pages from the cache, so that they are read from the disk.
    fn evict(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// Asks a copy-on-write file system not to copy this file's blocks. That may empty the file.
    fn overwrite_in_place(&self) {}
}

pub fn wall_clock() -> Micros {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as Micros)
}

/// From the kernel, because a generator's state would be the same on both sides of a fork.
pub fn random() -> u64 {
    getrandom::u64().expect("the system gives no random numbers")
}

/// Gives a file a second name.
pub(crate) fn link(file: &Path, name: &Path) -> io::Result<()> {
    std::fs::hard_link(file, name)
}

/// Locks a mutex that is held across calls on `sys`.
///
/// The simulator runs all its threads on one real thread and switches at those calls, so there a
/// waiter has to yield to the holder in place of blocking.
pub(crate) fn lock_in_turn<'a, T>(
    sys: &dyn Sys,
    mutex: &'a Mutex<T>,
) -> LockResult<MutexGuard<'a, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Err(poisoned),
            Err(TryLockError::WouldBlock) if sys.yield_to_holder() => {}
            Err(TryLockError::WouldBlock) => return mutex.lock(),
        }
    }
}

/// Locks a mutex whose contents no panic can leave half-changed.
pub fn unpoisoned<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
