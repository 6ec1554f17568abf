//! `SharedEvent`.

use std::path::PathBuf;

use pyo3::prelude::*;
use stowq_core as core;

use crate::arguments::Object;
use crate::calls::{call, call_within, raised};
use crate::time;

#[pyclass(module = "stowq._native", frozen)]
pub struct SharedEvent(core::SharedEvent);

#[pymethods]
impl SharedEvent {
    #[classattr]
    const KEYS: usize = core::SharedEvent::KEYS;
    #[classattr]
    const BYTES: u64 = core::SharedEvent::BYTES;

    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        call(py, |_| core::SharedEvent::open(path)).map(Self)
    }

    fn notify(&self, py: Python<'_>, keys: Vec<u64>) -> PyResult<()> {
        self.0.notify(&keys).map_err(|error| raised(py, &error))
    }

    fn count(&self, py: Python<'_>, key: u64) -> PyResult<u64> {
        self.0.count(key).map_err(|error| raised(py, &error))
    }

    fn wait(&self, timeout: &Object<'_>) -> PyResult<Vec<u64>> {
        call_within(timeout.py(), time::timeout(Some(timeout))?, |wait| self.0.wait(wait))
    }
}
