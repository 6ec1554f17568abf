//! Locks on single bytes of a file, which belong to one handle and end with its process.
//!
//! Windows cannot be asked who holds a lock. So a probe takes a shared lock on a range for an
//! instant, and a holder that may meet a probe has to try again.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::Foundation::ERROR_LOCK_VIOLATION;
use windows_sys::Win32::Storage::FileSystem::{
    LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx, UnlockFileEx,
};
use windows_sys::Win32::System::IO::OVERLAPPED;

use super::{checked, files};

/// Added to each byte's number. Nobody can read a locked byte, so they lie far beyond the end.
const FIRST_OFFSET: u64 = 1 << 40;

pub struct ByteLocks {
    pub file: File,
    held: BTreeSet<u64>,
}

/// A range as the calls take it: the two halves of its length, and its start.
fn arguments(bytes: &Range<u64>) -> (u32, u32, OVERLAPPED) {
    let (start, length) = (FIRST_OFFSET + bytes.start, bytes.end - bytes.start);
    let mut place = OVERLAPPED::default();
    place.Anonymous.Anonymous.Offset = start as u32;
    place.Anonymous.Anonymous.OffsetHigh = (start >> 32) as u32;
    (length as u32, (length >> 32) as u32, place)
}

impl ByteLocks {
    pub fn new(file: File) -> Self {
        Self { file, held: BTreeSet::new() }
    }

    fn lock_range(&self, bytes: &Range<u64>, shared: bool) -> io::Result<bool> {
        let flags = LOCKFILE_FAIL_IMMEDIATELY | if shared { 0 } else { LOCKFILE_EXCLUSIVE_LOCK };
        let (low, high, mut place) = arguments(bytes);
        let file = self.file.as_raw_handle();
        // SAFETY: the handle is synchronous, so `place` is not used after the call.
        match checked(unsafe { LockFileEx(file, flags, 0, low, high, &raw mut place) }) {
            Err(error) if files::code(&error) == ERROR_LOCK_VIOLATION => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn unlock_range(&self, bytes: &Range<u64>) {
        let (low, high, mut place) = arguments(bytes);
        // SAFETY: as in `lock_range`.
        unsafe { UnlockFileEx(self.file.as_raw_handle(), 0, low, high, &raw mut place) };
    }

    /// Gives up any lock that it has on `byte`, and tries to take a new one.
    pub fn try_lock(&mut self, byte: u64, shared: bool) -> io::Result<bool> {
        self.unlock(byte);
        Ok(self.lock_range(&(byte..byte + 1), shared)? && self.held.insert(byte))
    }

    pub fn unlock(&mut self, byte: u64) {
        if self.held.remove(&byte) {
            self.unlock_range(&(byte..byte + 1));
        }
    }

    fn is_locked(&self, bytes: &Range<u64>) -> io::Result<bool> {
        // Ending a probe of exactly our own byte would end our lock instead.
        if bytes.is_empty() || bytes.end == bytes.start + 1 && self.held.contains(&bytes.start) {
            return Ok(false);
        }
        let is_free = self.lock_range(bytes, true)?;
        if is_free {
            self.unlock_range(bytes);
        }
        Ok(!is_free)
    }

    /// Any of `bytes` on which another handle has an exclusive lock.
    pub fn find(&self, bytes: Range<u64>) -> io::Result<Option<u64>> {
        if !self.is_locked(&bytes)? {
            return Ok(None);
        }
        match bytes.start.midpoint(bytes.end) {
            middle if middle == bytes.start => Ok(Some(middle)),
            middle => match self.find(bytes.start..middle)? {
                None => self.find(middle..bytes.end),
                found => Ok(found),
            },
        }
    }
}

impl Drop for ByteLocks {
    fn drop(&mut self) {
        // Closing would free them too, but Windows does not say how soon.
        self.held.iter().for_each(|&byte| self.unlock_range(&(byte..byte + 1)));
    }
}
