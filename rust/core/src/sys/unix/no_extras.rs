//! Doing without `extras.rs`: on macOS, and on Linux with the feature `portable`, which tests this.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;

use super::rights::{Acl, Inode};
use crate::sys::Micros;

pub fn monotonic_offset() -> Micros {
    0
}

/// The access control lists of macOS are of another kind, so only the mode is used.
pub fn read_acl(_: Inode<'_>) -> Option<Acl> {
    None
}

pub fn write_acl(_: Inode<'_>, _: &Acl) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn skip_access_time(_: BorrowedFd<'_>) {}

pub fn allocate(_: BorrowedFd<'_>, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn evict(_: BorrowedFd<'_>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn is_btrfs(_: BorrowedFd<'_>) -> bool {
    false
}

pub fn overwrite_in_place(_: BorrowedFd<'_>) {}

pub fn wait_on_many(_: &[(&AtomicU32, u32)], _: Micros) -> bool {
    false
}
