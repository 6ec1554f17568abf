//! The core's rules for files, for those that Python keeps beside a queue.

use std::path::PathBuf;

use pyo3::prelude::*;
use stowq_core::sys::{self, Inode};
use stowq_core::tools;

use crate::calls::call;

#[pyfunction]
pub fn check_file_system(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    call(py, |_| tools::check_file_system(&path))
}

#[pyfunction]
pub fn share(py: Python<'_>, path: PathBuf, directory: PathBuf) -> PyResult<()> {
    // The dot makes it the directory itself, should `directory` be a link to it.
    let directory = directory.join(".");
    Ok(py.detach(|| sys::share(Inode::Named(&path), Inode::Named(&directory)))?)
}
