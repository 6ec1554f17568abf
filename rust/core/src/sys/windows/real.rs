//! `Sys` on Windows.
//!
//! Files are reached by the directory's canonical path. That cannot come to mean another directory,
//! since the file `lock` is kept from being deleted or moved. The locks are bytes of that file:
//!
//! | Byte | Is locked by |
//! |---|---|
//! | 0 | the holder of the open lock |
//! | 1 | each process that has the queue open, in place of the directory |
//! | a PID | the holder of the open lock, so that a waiter can name it |
//! | a seat | the process that has that seat |
//!
//! A seat is taken under the open lock, as all probes of untaken seats are, so the two never meet.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use windows_sys::Win32::Foundation::ERROR_INVALID_HANDLE;
use windows_sys::Win32::System::Performance::{QueryPerformanceCounter, QueryPerformanceFrequency};

use super::byte_locks::ByteLocks;
use super::{Mapping, events, files};
use crate::error::Result;
use crate::sys::dir::{failure_to_open, is_file_system_trusted};
use crate::sys::{
    Access, CONTROL, DirLock, File, LOCK, MANIFEST, Memory, Micros, PID_BITS, SECOND, Slept, Sys,
    random, unpoisoned, wall_clock,
};

const OPEN_LOCK_BYTE: u64 = 0;
const DIRECTORY_BYTE: u64 = 1;
const PID_BYTES: Range<u64> = 2..1 << PID_BITS;

pub struct Real {
    path: PathBuf,
    canonical: PathBuf,
    identity: (u64, u64),
    is_released: AtomicBool,
    locks: Mutex<Option<ByteLocks>>,
}

impl Real {
    pub fn open(path: &Path, create: bool) -> Result<Self> {
        let open = || {
            if path.ancestors().any(Path::is_file) {
                return Err(ErrorKind::NotADirectory.into());
            }
            if create {
                files::make_directories(path)?;
            }
            Ok((path.canonicalize()?, files::directory_identity(path)?))
        };
        let (canonical, identity) =
            open().map_err(|error| failure_to_open(path, create, &error))?;
        let (is_released, locks) = Default::default();
        Ok(Self { path: path.to_owned(), canonical, identity, is_released, locks })
    }

    /// The same for every path to the directory.
    pub fn identity(&self) -> (u64, u64) {
        // A cloned volume has the numbers of its original, but not its paths.
        let place = BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.canonical);
        (self.identity.0 ^ place, self.identity.1)
    }

    fn dir(&self) -> io::Result<&Path> {
        match self.is_released.load(SeqCst) {
            true => Err(io::Error::from_raw_os_error(ERROR_INVALID_HANDLE.cast_signed())),
            false => Ok(&self.canonical),
        }
    }

    fn with_locks<T>(&self, call: impl FnOnce(&mut ByteLocks) -> io::Result<T>) -> io::Result<T> {
        call(match &mut *unpoisoned(&self.locks) {
            Some(locks) => locks,
            none => none.insert(ByteLocks::new(files::open_pinned(&self.dir()?.join(LOCK))?)),
        })
    }

    fn pid_byte(&self) -> u64 {
        u64::from(self.pid()).clamp(PID_BYTES.start, PID_BYTES.end - 1)
    }
}

impl Sys for Real {
    fn path(&self) -> &Path {
        &self.path
    }

    fn is_gone(&self) -> bool {
        match files::directory_identity(&self.path) {
            Ok(found) => found != self.identity,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    fn network_file_system(&self) -> io::Result<Option<String>> {
        let paths = [self.dir()?, &std::path::absolute(&self.path)?];
        let is_refused = !is_file_system_trusted() && paths.into_iter().any(files::is_remote);
        Ok(is_refused.then(|| "a network drive".to_owned()))
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let path = self.dir()?.join(name);
        // While a new manifest is renamed over the old, the name can be denied, or even missing.
        let is_being_replaced = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound)
                && name == MANIFEST
                && path.with_file_name(CONTROL).exists()
        };
        for pause in [1, 4, 16].map(Duration::from_millis) {
            match files::open(&path, access) {
                Err(error) if is_being_replaced(&error) => std::thread::sleep(pause),
                opened => return Ok(Box::new(opened?)),
            }
        }
        Ok(Box::new(files::open(&path, access)?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        files::rename(&self.dir()?.join(from), &self.dir()?.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        files::remove(&self.dir()?.join(name))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        files::list(self.dir()?)
    }

    fn free_space(&self) -> u64 {
        self.dir().and_then(files::free_space).unwrap_or(u64::MAX)
    }

    fn sync_dir(&self) -> io::Result<()> {
        files::sync_directory(self.dir()?)
    }

    /// NTFS flushes a directory's ancestors with it. A flush of the root would take every open file.
    fn sync_ancestors(&self) -> io::Result<()> {
        self.sync_dir()
    }

    fn map(&self, name: &str, words: usize) -> io::Result<Memory> {
        let file = files::open(&self.dir()?.join(name), Access::Write)?;
        Mapping::new(&file, words * 8).map(Memory::mapped)
    }

    fn lock_dir(&self, lock: DirLock) -> io::Result<bool> {
        self.with_locks(|locks| {
            locks.unlock(DIRECTORY_BYTE);
            Ok(lock == DirLock::Unlocked
                || locks.try_lock(DIRECTORY_BYTE, lock == DirLock::Shared)?)
        })
    }

    fn take_seat(&self, seat: u64) -> io::Result<bool> {
        self.with_locks(|locks| locks.try_lock(seat, false))
    }

    fn find_live_seat(&self, seats: Range<u64>) -> io::Result<Option<u64>> {
        self.with_locks(|locks| locks.find(seats))
    }

    fn try_open_lock(&self) -> io::Result<bool> {
        self.with_locks(|locks| {
            let is_taken = locks.try_lock(OPEN_LOCK_BYTE, false)?;
            if is_taken {
                // A probe may be in the way, and then a message about a stall lacks the PID.
                let _ = locks.try_lock(self.pid_byte(), false);
            }
            Ok(is_taken)
        })
    }

    fn open_lock_holder(&self) -> io::Result<Option<u32>> {
        Ok(self.with_locks(|locks| locks.find(PID_BYTES))?.map(|byte| byte as u32))
    }

    fn release_open_lock(&self) {
        if let Some(locks) = &mut *unpoisoned(&self.locks) {
            locks.unlock(self.pid_byte());
            locks.unlock(OPEN_LOCK_BYTE);
        }
    }

    fn release(&self) {
        self.is_released.store(true, SeqCst);
        if let Some(mut locks) = unpoisoned(&self.locks).take() {
            // Before the open lock goes, or the next process would find the queue in sole use.
            locks.unlock(DIRECTORY_BYTE);
        }
    }

    fn wall(&self) -> Micros {
        wall_clock()
    }

    fn monotonic(&self) -> Micros {
        let (mut ticks, mut per_second) = (0, 1);
        // SAFETY: each fills in one integer, and neither can fail.
        unsafe {
            QueryPerformanceCounter(&raw mut ticks);
            QueryPerformanceFrequency(&raw mut per_second);
        }
        ticks / per_second * SECOND + ticks % per_second * SECOND / per_second
    }

    fn random(&self) -> u64 {
        random()
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }

    fn wait(&self, word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
        events::wait_on_any(&[(word, expected)], duration)
    }

    fn notify(&self, word: &AtomicU32, previous: u32) {
        events::notify(word, previous);
    }
}
