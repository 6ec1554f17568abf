//! The core's rules for files, for those that Python keeps beside a queue.

use std::io;
use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use stowq_core::sys;
use stowq_core::tools;

use crate::calls::call;

#[pyfunction]
pub fn check_file_system(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    call(py, |_| tools::check_file_system(&path))
}

#[pyfunction]
pub fn share(py: Python<'_>, path: PathBuf, directory: PathBuf) -> PyResult<()> {
    py.detach(|| sys::share(&path, &directory)).map_err(|error| os_error(&error, path))
}

#[pyfunction]
pub fn make_directories(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    py.detach(|| sys::make_directories(&path)).map_err(|error| os_error(&error, path))
}

#[pyfunction]
pub fn make_shared(
    py: Python<'_>,
    directory: PathBuf,
    name: PathBuf,
    is_folder: bool,
) -> PyResult<bool> {
    let make = || sys::make_shared(&directory, &name, is_folder);
    py.detach(make).map_err(|error| os_error(&error, directory.join(&name)))
}

/// As Python's own calls raise it, with `errno` and `filename`.
fn os_error(error: &io::Error, path: PathBuf) -> PyErr {
    let text = error.to_string();
    let cause = text.split_once(" (os error").map_or(&*text, |(cause, _)| cause).to_owned();
    PyOSError::new_err((sys::errno(error), cause, path.into_os_string()))
}
