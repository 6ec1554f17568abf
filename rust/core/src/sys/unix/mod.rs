//! Linux and macOS.

mod bus_error;
#[cfg_attr(any(not(target_os = "linux"), feature = "portable"), path = "no_extras.rs")]
mod extras;
mod fork;
mod lock_file;
mod mapping;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;
mod real;
mod rights;
mod waker;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

pub use fork::{fork_count, generation};
pub use lock_file::LockFile;
pub use mapping::Mapping;
pub use real::{Real, max_wait_words, wait_on_any};
use rights::Inode;
pub use rights::make_directories;
pub use waker::{Pollable, Waker};

/// The error's number in `errno.h`.
pub fn errno(error: &io::Error) -> Option<i32> {
    error.raw_os_error()
}

/// Opens `file`, which may be a folder, to exactly those who may write `directory`.
pub fn share(file: &Path, directory: &Path) -> io::Result<()> {
    // The dot makes it the directory itself, should `directory` be a link to it.
    rights::share(Inode::Named(file), Inode::Named(&directory.join(".")))
}

/// Makes an empty file or folder that is shared from the start. False if the name is taken.
pub fn make_shared(directory: &Path, name: &Path, is_folder: bool) -> io::Result<bool> {
    rights::make_shared(File::open(directory)?.as_fd(), name, is_folder)
}
