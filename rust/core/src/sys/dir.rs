//! `Sys` as the layers above use it: whole reads and writes, and errors that name their file.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use super::os::errno;
use super::{Access, File, MILLISECOND, Memory, Micros, SECOND, Sys};
use crate::error::{Error, Result};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
/// The unit in which the system's cache reads, and so fails to.
const PAGE: u64 = 4096;
/// The environment variable with which a user vouches for a file system that would be refused.
const TRUST_SWITCH: &str = "STOWQ_TRUST_FILESYSTEM";
/// How long a file that another program keeps busy is waited for. It is less than a stall.
pub(super) const BUSY_FOR: Micros = 2 * SECOND;

pub(super) fn is_file_system_trusted() -> bool {
    std::env::var_os(TRUST_SWITCH).is_some_and(|value| value == "1")
}

/// A bad sector, or a wrong checksum on a file system that keeps them.
fn is_unreadable(error: &io::Error) -> bool {
    errno(error) == Some(libc::EIO)
}

pub(super) fn failure(action: &str, path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot {action} {}: {error}", path.display());
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            Error::DiskFull(format!("{message}. Nothing was stored; free some space on the disk"))
        }
        _ if action == "read" && is_unreadable(error) => Error::Storage {
            message: format!("{message}. If that lasts, `stowq verify` says what is lost"),
            errno: errno(error),
        },
        _ => Error::Storage { message, errno: errno(error) },
    }
}

/// Why the directory `path` could not be opened, or with `create`, made.
pub(super) fn failure_to_open(path: &Path, create: bool, error: &io::Error) -> Error {
    let shown = path.display();
    match error.kind() {
        ErrorKind::NotFound if !create => {
            Error::NotFound(format!("there is no queue at {shown}: check the path"))
        }
        ErrorKind::NotADirectory => Error::Invalid(format!(
            "{shown} is a file or lies under one, and a queue needs a directory of its own"
        )),
        _ => failure("open the queue", path, error),
    }
}

/// A queue's directory.
#[derive(Clone)]
pub struct Dir {
    pub sys: Arc<dyn Sys>,
    has_spared_a_file: Arc<AtomicBool>,
}

impl Dir {
    pub fn new(sys: Arc<dyn Sys>) -> Self {
        Self { sys, has_spared_a_file: Arc::default() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.sys.path().join(name)
    }

    pub fn shown(&self) -> std::path::Display<'_> {
        self.sys.path().display()
    }

    /// Names the directory in the error of a call on it.
    pub fn checked<T>(&self, action: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| failure(action, self.sys.path(), &error))
    }

    /// Refuses a file system on which two processes may not see the same locks and pages.
    pub fn check_file_system(&self) -> Result<()> {
        match self.checked("inspect", self.sys.network_file_system())? {
            None => Ok(()),
            Some(kind) => Err(Error::Unsupported(format!(
                "{} is on a network file system, or one that may be ({kind}), where processes can \
                 overwrite each other's messages. Use a local disk, or stowq.nats to span machines. \
                 If you know that only one kernel and one mount use it, set {TRUST_SWITCH}=1",
                self.shown()
            ))),
        }
    }

    /// Repeats a call while its file is busy, as Windows says of one that a virus scanner has open.
    pub fn when_free<T>(&self, call: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut waited = 0;
        loop {
            match call() {
                Err(error) if error.kind() == ErrorKind::ResourceBusy && waited < BUSY_FOR => {}
                result => return result,
            }
            let pause = (waited / 4).max(MILLISECOND);
            self.sys.wait(&0.into(), 0, pause);
            waited += pause;
        }
    }

    /// None if the file is missing.
    pub fn open(&self, name: &str, access: Access) -> Result<Option<DirFile>> {
        match self.create(name, access) {
            Err(Error::Storage { errno: Some(libc::ENOENT), .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Opens a file for the tools: pages that the disk cannot read come back as zeros, which fail
    /// their checksums. For every other caller that is an error, since it may be transient.
    pub fn open_to_salvage(&self, name: &str) -> Result<Option<DirFile>> {
        let file = self.open(name, Access::Read)?;
        Ok(file.map(|file| DirFile { salvages: true, ..file }))
    }

    pub fn create(&self, name: &str, access: Access) -> Result<DirFile> {
        let path = self.path(name);
        match self.when_free(|| self.sys.open(name, access)) {
            Ok(file) => {
                let opened = Arc::new(Opened { file, path, bad_page: OnceLock::new() });
                Ok(DirFile { opened, salvages: false })
            }
            Err(error) => Err(failure("open", &path, &error)),
        }
    }

    pub fn map(&self, name: &str, words: usize) -> Result<Memory> {
        let mapped = self.when_free(|| self.sys.map(name, words));
        mapped.map_err(|error| failure("map", &self.path(name), &error))
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let renamed = self.when_free(|| self.sys.rename(from, to));
        renamed.map_err(|error| failure("replace", &self.path(to), &error))
    }

    /// Deletes a file, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        match self.when_free(|| self.sys.remove(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.map_err(|error| failure("delete", &self.path(name), &error)),
        }
    }

    /// Deletes a file that nothing refers to. A failure is ignored: a later sweep deletes it.
    pub fn discard(&self, name: &str) {
        if self.sys.remove(name).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
            self.has_spared_a_file.store(true, SeqCst);
        }
    }

    /// Whether `discard` has found a file busy since the last call.
    pub fn has_spared_a_file(&self) -> bool {
        self.has_spared_a_file.swap(false, SeqCst)
    }

    pub fn list(&self) -> Result<Vec<String>> {
        self.checked("list", self.sys.list())
    }

    pub fn sync(&self) -> Result<()> {
        self.checked("sync", self.when_free(|| self.sys.sync_dir()))
    }
}

struct Opened {
    file: Box<dyn File>,
    path: PathBuf,
    bad_page: OnceLock<u64>,
}

#[derive(Clone)]
pub struct DirFile {
    opened: Arc<Opened>,
    salvages: bool,
}

impl DirFile {
    pub fn path(&self) -> &Path {
        &self.opened.path
    }

    /// The first offset for which a salvaging read has given zeros.
    pub fn bad_page(&self) -> Option<u64> {
        self.opened.bad_page.get().copied()
    }

    fn checked<T>(&self, action: &str, call: impl Fn(&dyn File) -> io::Result<T>) -> Result<T> {
        loop {
            match call(&*self.opened.file) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result.map_err(|error| failure(action, self.path(), &error)),
            }
        }
    }

    /// The bytes in `range`, or fewer where the file ends.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        let mut filled = 0;
        while filled < bytes.len() {
            let (rest, offset) = (&mut bytes[filled..], range.start + filled as u64);
            let read = match self.opened.file.read_at(rest, offset) {
                Err(error) if self.salvages && is_unreadable(&error) => self.salvage(rest, offset),
                read => read,
            };
            match read {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(failure("read", self.path(), &error)),
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    /// Reads up to the end of a page, so that one bad page does not hide its neighbours.
    fn salvage(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Opened { file, bad_page, .. } = &*self.opened;
        let end = (offset + 1).next_multiple_of(PAGE).min(file.length()?);
        let length = buffer.len().min(end.saturating_sub(offset) as usize);
        match file.read_at(&mut buffer[..length], offset) {
            Err(error) if is_unreadable(&error) => {
                let _ = bad_page.set(offset);
                buffer[..length].fill(0);
                Ok(length)
            }
            read => read,
        }
    }

    pub fn write(&self, mut bytes: &[u8], mut offset: u64) -> Result<()> {
        while !bytes.is_empty() {
            let count = self.checked("write", |file| match file.write_at(bytes, offset)? {
                0 => Err(ErrorKind::WriteZero.into()),
                count => Ok(count),
            })?;
            bytes = &bytes[count..];
            offset += count as u64;
        }
        Ok(())
    }

    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        self.zero_in_steps(range, PAGE)
    }

    pub fn zero_in_steps(&self, range: Range<u64>, step: u64) -> Result<()> {
        let mut offset = range.start;
        while offset < range.end {
            let end = (offset + 1).next_multiple_of(step).min(range.end);
            self.write(&ZEROS[..(end - offset) as usize], offset)?;
            offset = end;
        }
        Ok(())
    }

    /// Claims the disk space for `range`, which lies past the file's contents.
    pub fn allocate(&self, range: Range<u64>) -> Result<()> {
        match self.opened.file.allocate(range.clone()) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Interrupted) =>
            {
                self.zero(range)
            }
            result => result.map_err(|error| failure("extend", self.path(), &error)),
        }
    }

    pub fn length(&self) -> Result<u64> {
        self.checked("measure", |file| file.length())
    }

    pub fn truncate(&self, length: u64) -> Result<()> {
        self.checked("truncate", |file| file.truncate(length))
    }

    pub fn sync(&self) -> Result<()> {
        self.checked("sync", |file| file.sync())
    }

    /// Drops the file's synced pages from the system's cache. False if the system cannot.
    pub fn evict(&self) -> bool {
        self.opened.file.evict().is_ok()
    }

    pub fn overwrite_in_place(&self) {
        self.opened.file.overwrite_in_place();
    }
}
