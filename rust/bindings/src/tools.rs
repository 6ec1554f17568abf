//! `verify`, `repair` and `backup`, whose findings come as plain data.

use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use stowq_core::tools::{self, Progress};
use stowq_core::{Damage, WaitOptions};

use crate::calls::{attempt, raised};

/// Runs a tool. An exception in `progress`, or a signal's, stops it.
fn run<T: Send>(
    py: Python<'_>,
    progress: Option<Py<PyAny>>,
    tool: impl FnOnce(Progress<'_>, WaitOptions<'_>) -> stowq_core::Result<T> + Send,
) -> PyResult<T> {
    let stopped = OnceLock::new();
    let report = |done: u64, total: u64| {
        let reported = Python::attach(|py| {
            py.check_signals()?;
            progress.as_ref().map_or(Ok(()), |progress| progress.call1(py, (done, total)).map(drop))
        });
        reported.map_err(|error| stopped.set(error)).is_ok()
    };
    let result = attempt(py, None, |wait| tool(&report, wait))?;
    result.map_err(|error| stopped.into_inner().unwrap_or_else(|| raised(py, &error)))
}

fn listed<'py>(py: Python<'py>, damage: &[Damage]) -> PyResult<Vec<Bound<'py, PyDict>>> {
    let each = damage.iter().map(|Damage { file, offset, positions, reason }| {
        let bounds = [("first", positions.start), ("end", positions.end)];
        let fields = bounds
            .map(|(name, at)| (name, (!positions.is_empty()).then_some(at)))
            .into_py_dict(py)?;
        fields.set_item("file", file.file_name())?;
        fields.set_item("offset", offset)?;
        fields.set_item("reason", reason).map(|()| fields)
    });
    each.collect()
}

#[pyfunction]
#[pyo3(signature = (path, progress = None))]
pub fn verify(
    py: Python<'_>,
    path: PathBuf,
    progress: Option<Py<PyAny>>,
) -> PyResult<Bound<'_, PyDict>> {
    let found = run(py, progress, |progress, _| tools::verify(&path, progress))?;
    let fields = [("files", found.files), ("bytes", found.bytes), ("messages", found.messages)];
    let fields = fields.into_py_dict(py)?;
    fields.set_item("damage", listed(py, &found.damage)?).map(|()| fields)
}

#[pyfunction]
#[pyo3(signature = (path, aside, progress = None))]
pub fn repair(
    py: Python<'_>,
    path: PathBuf,
    aside: PathBuf,
    progress: Option<Py<PyAny>>,
) -> PyResult<Bound<'_, PyDict>> {
    let done = run(py, progress, |progress, wait| tools::repair(&path, &aside, progress, wait))?;
    let fields = [("kept_aside", done.kept_aside), ("notes", done.notes)].into_py_dict(py)?;
    fields
        .set_item("lost", done.lost.iter().map(|run| (run.start, run.end)).collect::<Vec<_>>())?;
    fields.set_item("messages", done.messages)?;
    fields.set_item("damage", listed(py, &done.damage)?).map(|()| fields)
}

#[pyfunction]
#[pyo3(signature = (path, destination, progress = None))]
pub fn backup(
    py: Python<'_>,
    path: PathBuf,
    destination: PathBuf,
    progress: Option<Py<PyAny>>,
) -> PyResult<Bound<'_, PyDict>> {
    let done =
        run(py, progress, |progress, wait| tools::backup(&path, &destination, progress, wait))?;
    [("files", done.files), ("bytes", done.bytes)].into_py_dict(py)
}
