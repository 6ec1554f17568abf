//! Windows 10, from version 1803.
//!
//! This follows Microsoft's documentation, and Wine is more lenient than that. Byte locks are
//! mandatory, a mapped file cannot shrink, and any program that has a file open can keep it from
//! being renamed or deleted.

mod byte_locks;
mod events;
mod files;
mod lock_file;
mod mapping;
mod real;
mod rights;
mod waker;

use std::io;
use std::path::Path;

pub use events::{max_wait_words, wait_on_any};
pub use files::{errno, make_directories};
pub use lock_file::LockFile;
pub use mapping::Mapping;
pub use real::Real;
pub use waker::{Pollable, Waker};

/// There is no fork.
pub fn fork_count() -> u64 {
    0
}

pub use fork_count as generation;

/// A file inherits its rights from its folder, so there is nothing to do but find it.
pub fn share(file: &Path, _directory: &Path) -> io::Result<()> {
    file.symlink_metadata().map(drop)
}

/// Makes an empty file or folder. False if the name is taken.
pub fn make_shared(directory: &Path, name: &Path, is_folder: bool) -> io::Result<bool> {
    let path = directory.join(name);
    let made = match is_folder {
        true => std::fs::create_dir(path),
        false => std::fs::File::create_new(path).map(drop),
    };
    match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

/// The outcome of a call that returns zero for a failure.
fn checked(result: i32) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
