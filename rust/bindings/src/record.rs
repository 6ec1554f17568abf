//! What comes out of a queue: `Record`, `Offer` and `DeadLetter`.

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyString};
use stowq_core::{self as core, Damage, Failure};

use crate::arguments::Object;
use crate::calls::raised;
use crate::values::Values;
use crate::{reports, time};

#[pyclass(module = "stowq", frozen, generic, subclass)]
pub struct Record {
    stored: core::Record,
    values: Arc<Values>,
    /// In place of the body.
    damage: Option<Box<Damage>>,
    value: OnceLock<Py<PyAny>>,
}

impl Record {
    pub fn new(stored: core::Record, values: &Arc<Values>) -> Self {
        Self { stored, values: Arc::clone(values), damage: None, value: OnceLock::new() }
    }

    fn item(&self) -> core::Item<'_> {
        self.stored.view().item()
    }

    fn check_whole(&self, py: Python<'_>) -> PyResult<()> {
        self.damage.clone().map_or(Ok(()), |damage| Err(raised(py, &core::Error::Corrupt(damage))))
    }
}

#[pymethods]
impl Record {
    #[getter]
    fn position(&self) -> u64 {
        self.stored.view().position()
    }

    #[getter]
    fn value<'py>(&self, py: Python<'py>) -> PyResult<&Object<'py>> {
        if self.value.get().is_none() {
            self.check_whole(py)?;
            let _ = self.value.set(self.values.decode(py, self.stored.view())?.unbind());
        }
        Ok(self.value.get().expect("it was just set").bind(py))
    }

    #[getter]
    fn raw<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.check_whole(py).map(|()| PyBytes::new(py, self.item().body))
    }

    #[getter]
    fn codec(&self) -> &str {
        self.item().codec.name()
    }

    #[getter]
    fn key(&self) -> Option<&str> {
        self.item().key
    }

    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.item().headers.into_py_dict(py)
    }

    #[getter]
    fn timestamp<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        time::datetime(py, self.stored.view().time())
    }

    #[getter]
    fn due<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        self.item().due.map(|due| time::datetime(py, due)).transpose()
    }

    #[getter]
    fn dedup_id(&self) -> Option<&str> {
        self.item().dedup_id
    }

    #[getter]
    fn priority(&self) -> i8 {
        self.item().priority
    }

    #[getter]
    fn tenant(&self) -> Option<&str> {
        self.item().tenant
    }

    #[getter]
    fn expires<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        self.item().expires.map(|expires| time::datetime(py, expires)).transpose()
    }

    /// It leaves the value out, which may be huge or secret.
    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let (kind, record) = (this.get_type().name()?, this.get());
        let key = record.key().map(|key| format!(", key {:?}", PyString::new(this.py(), key)));
        let (position, bytes) = (record.position(), record.item().body.len());
        Ok(format!(
            "<stowq.{kind} at position {position}{}, {bytes} bytes>",
            key.unwrap_or_default()
        ))
    }
}

#[pyclass(module = "stowq._native", frozen, extends = Record)]
pub struct Offer {
    #[pyo3(get)]
    is_expired: bool,
}

impl Offer {
    pub fn new<'py>(
        py: Python<'py>,
        core::Offer { record, is_expired }: core::Offer,
        values: &Arc<Values>,
    ) -> PyResult<Bound<'py, Self>> {
        let record = PyClassInitializer::from(Record::new(record, values));
        Bound::new(py, record.add_subclass(Self { is_expired }))
    }
}

#[pyclass(module = "stowq", frozen, extends = Record)]
pub struct DeadLetter {
    #[pyo3(get)]
    queue: std::ffi::OsString,
    #[pyo3(get)]
    group: String,
    #[pyo3(get)]
    attempts: u32,
    failures: Vec<Failure>,
}

impl DeadLetter {
    pub fn new<'py>(
        py: Python<'py>,
        letter: core::DeadLetter,
        values: &Arc<Values>,
        (queue, group): (&core::Queue, &str),
    ) -> PyResult<Bound<'py, Self>> {
        let core::DeadLetter { record, damage, attempts, failures } = letter;
        let record = Record { damage: damage.map(Box::new), ..Record::new(record, values) };
        let letter = Self { queue: queue.path().into(), group: group.into(), attempts, failures };
        Bound::new(py, PyClassInitializer::from(record).add_subclass(letter))
    }
}

#[pymethods]
impl DeadLetter {
    #[getter]
    fn failures<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        reports::failures(py, &self.failures)
    }
}
