//! A file in memory, shared with every process that maps it.

use std::ffi::{CString, c_void};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::bus_error::Guard;
use super::extras;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Mapping {
    pub base: NonNull<c_void>,
    pub bytes: usize,
    guard: Option<&'static Guard>,
}

impl Mapping {
    /// `dir` holds the file, and stays open until the mapping is detached.
    pub fn new(file: impl AsFd, dir: BorrowedFd<'_>, name: &str, bytes: usize) -> io::Result<Self> {
        let name = CString::new(name)?;
        // SAFETY: the kernel picks a free address.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), bytes, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        let guard = extras::is_btrfs(dir).then(|| Guard::take(base as usize, bytes, dir, name));
        Ok(Self { base: NonNull::new(base).expect("mmap gave null"), bytes, guard })
    }

    pub fn has_cut_reserve(&self) -> bool {
        self.guard.is_some_and(Guard::has_cut_reserve)
    }

    pub fn detach(&self) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: this replaces our own mapping in one step, so its addresses stay valid.
        let _ = unsafe { mm::mmap_anonymous(self.base.as_ptr(), self.bytes, READ_WRITE, flags) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.guard.inspect(|guard| guard.release());
        // SAFETY: it is our own mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.base.as_ptr(), self.bytes) };
    }
}
