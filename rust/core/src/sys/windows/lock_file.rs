//! The kernel's side of a named lock.
//!
//! One byte excludes other holders, and is never probed. A holder also locks a byte of its own that
//! tells its PID, which anyone can probe. A directory has no bytes, so a file in it stands for it.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::byte_locks::ByteLocks;
use super::files;
use crate::error::Result;
use crate::sys::dir::failure;
use crate::sys::{Access, unpoisoned};

const IN_DIRECTORY: &str = ".lock";
const LOCK_BYTE: u64 = 0;
/// A holder's byte is its PID, followed by this many bits that part the holders in one process.
const HOLDER_BITS: u32 = 24;
const HOLDER_BYTES: Range<u64> = 1..1 << (u32::BITS + HOLDER_BITS);
/// A probe lasts microseconds, unless its thread is put aside.
const TRIES_PAST_PROBES: u32 = 1000;

/// An open file or directory whose lock ends when this is dropped, or its process dies.
pub struct LockFile {
    path: PathBuf,
    locks: Mutex<ByteLocks>,
    own_byte: u64,
}

impl LockFile {
    /// None if the file is missing. With `create` it is made.
    pub fn open(path: &Path, create: bool) -> Result<Option<Self>> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let name = if path.is_dir() { path.join(IN_DIRECTORY) } else { path.to_owned() };
        let file = match files::open(&name, Access::Read) {
            Err(error) if error.kind() == ErrorKind::NotFound && !create => return Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound => files::open(&name, Access::Create),
            opened => opened,
        };
        let locks = ByteLocks::new(file.map_err(|error| failure("open", path, &error))?).into();
        let number = OPENED.fetch_add(1, Relaxed) % (1 << HOLDER_BITS);
        let own_byte = u64::from(std::process::id()) << HOLDER_BITS | number;
        Ok(Some(Self { path: path.to_owned(), locks, own_byte }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn with<T>(&self, call: impl FnOnce(&mut ByteLocks) -> io::Result<T>) -> Result<T> {
        call(&mut unpoisoned(&self.locks)).map_err(|error| failure("lock", &self.path, &error))
    }

    /// The same for every path to the file.
    pub fn identity(&self) -> Result<(u64, u64)> {
        self.with(|locks| files::identity(&locks.file))
    }

    /// False if another holder, in this process or any other, is in the way.
    pub fn try_lock(&self, shared: bool) -> Result<bool> {
        self.with(|locks| {
            if locks.try_lock(LOCK_BYTE, shared)? {
                for _ in 0..TRIES_PAST_PROBES {
                    if locks.try_lock(self.own_byte, false)? {
                        return Ok(true);
                    }
                    std::thread::sleep(Duration::from_micros(200));
                }
            }
            // A holder that no probe can see would be taken for dead.
            locks.unlock(self.own_byte);
            locks.unlock(LOCK_BYTE);
            Ok(false)
        })
    }

    /// The PID of another holder.
    pub fn holder(&self) -> Result<Option<u32>> {
        Ok(self.with(|locks| locks.find(HOLDER_BYTES))?.map(|byte| (byte >> HOLDER_BITS) as u32))
    }
}
