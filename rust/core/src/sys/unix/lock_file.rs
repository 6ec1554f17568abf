//! The kernel's side of a named lock.
//!
//! `flock` excludes other holders, and needs only the right to read. It cannot say who they are, so
//! a holder also read-locks the byte at the offset of its PID, which anyone can ask about.
//!
//! macOS keeps both kinds in one list, where `flock` covers every byte. There the read lock cuts an
//! exclusive `flock` in two, and the first part, which still excludes everyone, ends at the PID.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::fork::Descriptor;
use super::real::{LOCKED, UNLOCKED, range_lock};
use super::rights::make_shared;
use crate::error::Result;
use crate::sys::dir::failure;

#[allow(clippy::unnecessary_cast)] // It is a short on macOS.
const READ_LOCKED: i32 = libc::F_RDLCK as i32;
const FLAGS: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NOFOLLOW);

/// An open file or directory whose lock ends when this is dropped, or its process dies.
pub struct LockFile {
    path: PathBuf,
    file: Descriptor,
}

impl LockFile {
    /// None if the file is missing. With `create` it is made, for those who may write its folder.
    pub fn open(path: &Path, create: bool) -> Result<Option<Self>> {
        let open = || Descriptor::new(|| fs::open(path, FLAGS | OFlags::NONBLOCK, Mode::empty()));
        let file = match (open(), path.parent(), path.file_name()) {
            (Err(error), _, _) if error.kind() == ErrorKind::NotFound && !create => {
                return Ok(None);
            }
            (Err(error), Some(folder), Some(name)) if error.kind() == ErrorKind::NotFound => {
                File::open(folder)
                    .and_then(|folder| make_shared(folder.as_fd(), name.as_ref(), false))
                    .and_then(|_| open())
            }
            (opened, _, _) => opened,
        };
        let file = file.map_err(|error| failure("open", path, &error))?;
        Ok(Some(Self { path: path.to_owned(), file }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn checked<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| failure("lock", &self.path, &error))
    }

    /// The same for every path to the file.
    #[allow(clippy::unnecessary_cast)] // Their types differ between systems.
    pub fn identity(&self) -> Result<(u64, u64)> {
        let stat = self.checked(fs::fstat(&self.file).map_err(Into::into))?;
        Ok((stat.st_dev as u64, stat.st_ino as u64))
    }

    /// False if another holder, in this process or any other, is in the way.
    pub fn try_lock(&self, shared: bool) -> Result<bool> {
        let operation = match shared {
            true => FlockOperation::NonBlockingLockShared,
            false => FlockOperation::NonBlockingLockExclusive,
        };
        match fs::flock(&self.file, operation) {
            Err(Errno::WOULDBLOCK) => return Ok(false),
            locked => self.checked(locked.map_err(Into::into))?,
        }
        let pid = u64::from(std::process::id());
        self.checked(range_lock(self.file.as_fd(), libc::F_OFD_SETLK, READ_LOCKED, pid..pid + 1))?;
        Ok(true)
    }

    /// The PID of another holder, as that process sees itself. On macOS a shared holder's is zero.
    pub fn holder(&self) -> Result<Option<u32>> {
        let found = self.checked(range_lock(self.file.as_fd(), libc::F_OFD_GETLK, LOCKED, 0..0))?;
        let pid = if found.l_start == 0 { found.l_len } else { found.l_start };
        Ok((i32::from(found.l_type) != UNLOCKED).then_some(pid as u32))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Closing would not do: a child between `vfork` and `exec` shares the open file.
        if !self.file.is_inherited() {
            let _ = range_lock(self.file.as_fd(), libc::F_OFD_SETLK, UNLOCKED, 0..0);
            let _ = fs::flock(&self.file, FlockOperation::Unlock);
        }
    }
}
