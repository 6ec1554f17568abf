//! `Sys` on Linux and macOS.
//!
//! Files are reached through the directory's descriptor, so `chdir` and renaming change nothing.
//! The directory's lock is `flock`. The other locks are bytes of the file `lock`:
//!
//! | Byte | Is locked by |
//! |---|---|
//! | 0 | the holder of the open lock |
//! | a PID | the same process, so that a waiter can name it |
//! | a seat | the process that has that seat |

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::fork::Descriptor;
use super::rights::{self, Inode};
use super::{Mapping, extras, platform};
use crate::error::Result;
use crate::sys::dir::{failure, failure_to_open, is_file_system_trusted};
use crate::sys::{
    Access, DirLock, File, LOCK, Memory, Micros, PID_BITS, PerProcess, SECOND, Slept, Sys, random,
    unpoisoned, wall_clock,
};

const OPEN_LOCK_BYTE: u64 = 0;
const PID_BYTES: Range<u64> = 1..1 << PID_BITS;
const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

static MONOTONIC_OFFSET: PerProcess<Micros> = PerProcess::new();

/// How many words one `wait_on_any` can watch.
pub fn max_wait_words() -> usize {
    if extras::wait_on_many(&[(&AtomicU32::new(0), 1)], 0) { 128 } else { 1 }
}

/// Sleeps until any word leaves its value. The first is in this process's own memory, and the others
/// are mapped. A system that can watch only one watches the last.
pub fn wait_on_any(words: &[(&AtomicU32, u32)], duration: Micros) {
    if !extras::wait_on_many(words, duration.max(0))
        && let Some(&(word, expected)) = words.last()
    {
        let wait = if words.len() == 1 { platform::wait_privately } else { platform::wait };
        wait(word, expected, duration.max(0));
    }
}

pub struct Real {
    path: PathBuf,
    identity: (u64, u64),
    monotonic_offset: Micros,
    /// None once released.
    dir: Mutex<Option<Arc<Descriptor>>>,
    locks: Mutex<Option<Descriptor>>,
}

impl Real {
    pub fn open(path: &Path, create: bool) -> Result<Self> {
        let open = || Descriptor::new(|| fs::open(path, DIRECTORY, Mode::empty()));
        let dir = match open() {
            Err(error) if create && error.kind() == ErrorKind::NotFound => {
                rights::make_directories(path).and_then(|()| open())
            }
            other => other,
        };
        let dir = dir.map_err(|error| failure_to_open(path, create, &error))?;
        let stat = fs::fstat(&dir).map_err(|error| failure("inspect", path, &error.into()))?;
        #[allow(clippy::unnecessary_cast)] // Their types differ between systems.
        let identity = (stat.st_dev as u64, stat.st_ino as u64);
        let dir = Mutex::new(Some(Arc::new(dir)));
        let Ok(&monotonic_offset) =
            MONOTONIC_OFFSET.get_or_try(|| Ok::<_, Infallible>(extras::monotonic_offset()));
        Ok(Self { path: path.to_owned(), identity, monotonic_offset, dir, locks: Mutex::default() })
    }

    /// The same for every path to the directory.
    pub fn identity(&self) -> (u64, u64) {
        self.identity
    }

    fn dir(&self) -> io::Result<Arc<Descriptor>> {
        unpoisoned(&self.dir).clone().ok_or_else(|| Errno::BADF.into())
    }

    fn descriptor(&self, name: &str, access: Access) -> io::Result<Descriptor> {
        let flags = match access {
            Access::Read => OFlags::RDONLY,
            Access::Write | Access::Create => OFlags::RDWR,
            Access::Replace => OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC,
        };
        let dir = self.dir()?;
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let open = || Descriptor::new(|| fs::openat(&*dir, name, flags, Mode::RUSR | Mode::WUSR));
        let file = open().or_else(|error| match (access, error.kind()) {
            (Access::Create, ErrorKind::NotFound) => {
                rights::make_shared(dir.as_fd(), name.as_ref(), false).and_then(|_| open())
            }
            // Another user's process died between making the file and sharing it.
            (Access::Replace, ErrorKind::PermissionDenied) => {
                self.remove(name).map_err(|_| error).and_then(|()| open())
            }
            _ => Err(error),
        })?;
        if access == Access::Replace {
            rights::share(Inode::Open(file.as_fd()), Inode::Open(dir.as_fd()))?;
        }
        Ok(file)
    }

    fn byte_lock(&self, command: i32, kind: i32, range: Range<u64>) -> io::Result<libc::flock> {
        let mut locks = unpoisoned(&self.locks);
        let file = match &mut *locks {
            Some(file) => file,
            unopened => unopened.insert(self.descriptor(LOCK, Access::Create)?),
        };
        range_lock(file.as_fd(), command, kind, range)
    }

    /// Tries to lock, or unlocks, one byte of the file `lock`.
    fn lock_byte(&self, byte: u64, locked: bool) -> io::Result<bool> {
        let kind = if locked { LOCKED } else { UNLOCKED };
        match self.byte_lock(libc::F_OFD_SETLK, kind, byte..byte + 1) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Any byte in `range` that another process has locked.
    fn locked_byte(&self, range: Range<u64>) -> io::Result<Option<u64>> {
        let start = range.start;
        let lock = self.byte_lock(libc::F_OFD_GETLK, LOCKED, range)?;
        Ok((i32::from(lock.l_type) != UNLOCKED).then_some(start.max(lock.l_start as u64)))
    }

    /// Short of the seats by one byte, or the kernel would merge its lock with the lowest seat's.
    fn pid_byte(&self) -> u64 {
        u64::from(self.pid()).clamp(PID_BYTES.start, PID_BYTES.end - 2)
    }
}

/// Sets or tests an open file description lock. Unlike a POSIX lock it belongs to the open file,
/// so closing another descriptor does not drop it, and it works across PID namespaces.
pub(super) fn range_lock(
    file: BorrowedFd<'_>,
    command: i32,
    kind: i32,
    range: Range<u64>,
) -> io::Result<libc::flock> {
    // SAFETY: `flock` is plain integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as libc::c_short;
    lock.l_whence = libc::SEEK_SET as libc::c_short;
    lock.l_start = range.start as libc::off_t;
    lock.l_len = (range.end - range.start) as libc::off_t;
    // SAFETY: the descriptor is open, and these commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

#[allow(clippy::unnecessary_cast)] // They are shorts on macOS.
pub(super) const LOCKED: i32 = libc::F_WRLCK as i32;
#[allow(clippy::unnecessary_cast)]
pub(super) const UNLOCKED: i32 = libc::F_UNLCK as i32;

impl Sys for Real {
    fn is_gone(&self) -> bool {
        match std::fs::metadata(&self.path) {
            Ok(found) => (found.dev(), found.ino()) != self.identity,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn network_file_system(&self) -> io::Result<Option<String>> {
        if is_file_system_trusted() {
            return Ok(None);
        }
        platform::network_file_system(self.dir()?.as_fd())
    }

    fn share(&self, name: &str) {
        if let (Ok(file), Ok(dir)) = (self.descriptor(name, Access::Read), self.dir()) {
            let _ = rights::share(Inode::Open(file.as_fd()), Inode::Open(dir.as_fd()));
        }
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let file = self.descriptor(name, access)?;
        extras::skip_access_time(file.as_fd());
        Ok(Box::new(file))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let dir = self.dir()?;
        Ok(fs::renameat(&*dir, from, &*dir, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(&*self.dir()?, name, AtFlags::empty())?)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::Dir::read_from(&*self.dir()?)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    fn free_space(&self) -> u64 {
        let space = self.dir().and_then(|dir| Ok(fs::fstatvfs(&*dir)?));
        space.map_or(u64::MAX, |space| space.f_bavail.saturating_mul(space.f_frsize))
    }

    fn sync_dir(&self) -> io::Result<()> {
        platform::sync_dir(self.dir()?.as_fd())
    }

    fn sync_ancestors(&self) -> io::Result<()> {
        for ancestor in self.path.canonicalize()?.ancestors().skip(1) {
            // This process cannot have made what it cannot read, or what is on another file system.
            let Ok(dir) = std::fs::File::open(ancestor) else { break };
            if dir.metadata()?.dev() != self.identity.0 {
                break;
            }
            match platform::sync_dir(dir.as_fd()) {
                // The sealed root of macOS passes for the same file system as the users' folders.
                Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => break,
                synced => synced?,
            }
        }
        Ok(())
    }

    fn map(&self, name: &str, words: usize) -> io::Result<Memory> {
        let file = self.descriptor(name, Access::Write)?;
        Mapping::new(file, self.dir()?.as_fd(), name, words * 8).map(Memory::mapped)
    }

    fn lock_dir(&self, lock: DirLock) -> io::Result<bool> {
        let operation = match lock {
            DirLock::Shared => FlockOperation::NonBlockingLockShared,
            DirLock::Exclusive => FlockOperation::NonBlockingLockExclusive,
            DirLock::Unlocked => FlockOperation::Unlock,
        };
        match fs::flock(&*self.dir()?, operation) {
            Err(Errno::WOULDBLOCK) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }

    fn take_seat(&self, seat: u64) -> io::Result<bool> {
        self.lock_byte(seat, true)
    }

    fn find_live_seat(&self, seats: Range<u64>) -> io::Result<Option<u64>> {
        self.locked_byte(seats)
    }

    fn try_open_lock(&self) -> io::Result<bool> {
        let is_taken = self.lock_byte(OPEN_LOCK_BYTE, true)?;
        if is_taken {
            self.lock_byte(self.pid_byte(), true).inspect_err(|_| self.release_open_lock())?;
        }
        Ok(is_taken)
    }

    fn open_lock_holder(&self) -> io::Result<Option<u32>> {
        Ok(self.locked_byte(PID_BYTES)?.map(|byte| byte as u32))
    }

    fn release_open_lock(&self) {
        let _ = self.lock_byte(self.pid_byte(), false);
        let _ = self.lock_byte(OPEN_LOCK_BYTE, false);
    }

    fn release(&self) {
        // Closing would not do: a child between `vfork` and `exec` shares the open files.
        let _ = self.lock_dir(DirLock::Unlocked);
        unpoisoned(&self.dir).take();
        if let Some(file) = unpoisoned(&self.locks).take() {
            let _ = range_lock(file.as_fd(), libc::F_OFD_SETLK, UNLOCKED, 0..0);
        }
    }

    fn wall(&self) -> Micros {
        wall_clock()
    }

    fn monotonic(&self) -> Micros {
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec * SECOND + time.tv_nsec / 1000 - self.monotonic_offset
    }

    fn random(&self) -> u64 {
        random()
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }

    fn wait(&self, word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
        platform::wait(word, expected, duration.max(0))
    }

    fn notify(&self, word: &AtomicU32, _previous: u32) {
        platform::notify(word);
    }
}

impl File for Descriptor {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        Ok(rustix::io::pread(self, buffer, offset)?)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        Ok(rustix::io::pwrite(self, bytes, offset)?)
    }

    fn length(&self) -> io::Result<u64> {
        Ok(fs::fstat(self)?.st_size as u64)
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        Ok(fs::ftruncate(self, length)?)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        extras::allocate(self.as_fd(), range)
    }

    fn sync(&self) -> io::Result<()> {
        platform::sync(self.as_fd())
    }

    fn evict(&self) -> io::Result<()> {
        extras::evict(self.as_fd())
    }

    fn overwrite_in_place(&self) {
        extras::overwrite_in_place(self.as_fd());
    }
}
