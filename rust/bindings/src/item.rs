//! What goes into a queue: a value with its options, and a write that is ready to be stored.

use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyMapping};
use stowq_core::sys::Micros;
use stowq_core::{self as core, Codec, Delay, Headers, PRIORITIES, Write};

use crate::arguments::{Object, Optional, text, wrong_type, wrong_value};
use crate::calls::raised;
use crate::time;

/// A message's options, checked.
#[derive(Default)]
pub struct Options {
    key: Option<String>,
    headers: Vec<u8>,
    delay: Option<Delay>,
    dedup_id: Option<String>,
    priority: i8,
    tenant: Option<String>,
    expires: Option<Delay>,
}

/// The options' names, in the order of `Given`.
const NAMES: [&str; 7] = ["key", "headers", "delay", "dedup_id", "priority", "tenant", "expires"];

/// The options as they were given.
pub type Given<'a, 'py> = [Option<&'a Object<'py>>; NAMES.len()];

fn priority(value: &Object<'_>) -> PyResult<i8> {
    if !value.is_instance_of::<PyInt>() || value.is_instance_of::<PyBool>() {
        return Err(wrong_type("priority", "an integer", value));
    }
    let priority = value.extract().ok().filter(|priority| PRIORITIES.contains(priority));
    priority.ok_or_else(|| wrong_value("priority", "from -100 to 100", value))
}

fn encode_headers(headers: &Object<'_>) -> PyResult<Vec<u8>> {
    let wrong = |_| wrong_type("headers", "a mapping of text to text", headers);
    let mut encoded = Vec::new();
    for pair in headers.cast::<PyMapping>().map_err(wrong)?.items()? {
        let (name, value): (Object<'_>, Object<'_>) = pair.extract()?;
        Headers::push(
            &mut encoded,
            text("a name in headers", &name)?,
            text("a value in headers", &value)?,
        );
    }
    Ok(encoded)
}

impl Options {
    pub fn new(given: Given<'_, '_>) -> PyResult<Self> {
        let [key, headers, delay, dedup_id, urgency, tenant, expires] = given;
        Ok(Self {
            key: key.map(|key| text("key", key).map(str::to_owned)).transpose()?,
            headers: headers.map(encode_headers).transpose()?.unwrap_or_default(),
            delay: delay.map(|delay| time::delay("delay", delay)).transpose()?,
            dedup_id: dedup_id.map(|id| text("dedup_id", id).map(str::to_owned)).transpose()?,
            priority: urgency.map_or(Ok(0), priority)?,
            tenant: tenant.map(|it| text("tenant", it).map(str::to_owned)).transpose()?,
            expires: expires.map(|expires| time::delay("expires", expires)).transpose()?,
        })
    }

    pub fn item<'a>(
        &'a self,
        codec: Codec<'a>,
        body: &'a [u8],
        now: impl Fn() -> Micros,
    ) -> core::Item<'a> {
        core::Item {
            codec,
            key: self.key.as_deref(),
            headers: Headers(&self.headers),
            due: self.delay.and_then(|delay| delay.due(now())),
            dedup_id: self.dedup_id.as_deref(),
            cause: None,
            priority: self.priority,
            tenant: self.tenant.as_deref(),
            expires: self.expires.map(|expires| expires.end(now())),
            body,
        }
    }
}

#[pyclass(module = "stowq", frozen, generic)]
pub struct Item {
    #[pyo3(get)]
    pub value: Py<PyAny>,
    #[pyo3(get)]
    key: Option<Py<PyAny>>,
    #[pyo3(get)]
    headers: Option<Py<PyAny>>,
    #[pyo3(get)]
    delay: Option<Py<PyAny>>,
    #[pyo3(get)]
    dedup_id: Option<Py<PyAny>>,
    #[pyo3(get)]
    tenant: Option<Py<PyAny>>,
    #[pyo3(get)]
    expires: Option<Py<PyAny>>,
    pub options: Options,
}

#[pymethods]
impl Item {
    #[new]
    #[pyo3(signature = (value, *, key = None, headers = None, delay = None, dedup_id = None, priority = Optional::LEFT_OUT, tenant = None, expires = None))]
    #[pyo3(
        text_signature = "(value, *, key=None, headers=None, delay=None, dedup_id=None, priority=0, tenant=None, expires=None)"
    )]
    #[allow(clippy::too_many_arguments)] // They are Python's keywords.
    fn new<'py>(
        value: Object<'py>,
        key: Option<&Object<'py>>,
        headers: Option<&Object<'py>>,
        delay: Option<&Object<'py>>,
        dedup_id: Option<&Object<'py>>,
        priority: Optional<'py>,
        tenant: Option<&Object<'py>>,
        expires: Option<&Object<'py>>,
    ) -> PyResult<Self> {
        let options =
            Options::new([key, headers, delay, dedup_id, priority.0.as_ref(), tenant, expires])?;
        let lane = core::Item { tenant: options.tenant.as_deref(), ..core::Item::default() };
        lane.check().map_err(|error| raised(value.py(), &error))?;
        let [key, headers, delay, dedup_id, tenant, expires] =
            [key, headers, delay, dedup_id, tenant, expires]
                .map(|it| it.map(|it| it.clone().unbind()));
        Ok(Self { value: value.unbind(), key, headers, delay, dedup_id, tenant, expires, options })
    }

    #[getter]
    fn priority(&self) -> i8 {
        self.options.priority
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let Self { key, headers, delay, dedup_id, tenant, expires, .. } = self;
        let priority =
            (self.priority() != 0).then(|| PyInt::new(py, self.priority()).into_any().unbind());
        let options =
            NAMES.into_iter().zip([key, headers, delay, dedup_id, &priority, tenant, expires]);
        let given = options.filter_map(|(name, value)| Some((name, value.as_ref()?.bind(py))));
        let given: String = given.map(|(name, value)| format!(", {name}={value:?}")).collect();
        format!("Item({:?}{given})", self.value.bind(py))
    }
}

#[pyclass(module = "stowq._native", frozen)]
pub struct Prepared(Mutex<Option<Write>>);

impl Prepared {
    pub fn new(write: Write) -> Self {
        Self(Mutex::new(Some(write)))
    }

    /// The write, until `put_back`.
    pub fn take(&self) -> PyResult<Write> {
        let write = self.0.lock().ok().and_then(|mut write| write.take());
        write.ok_or_else(|| PyValueError::new_err("the write is being stored by another thread"))
    }

    fn with<T>(&self, step: impl FnOnce(&mut Write) -> T) -> PyResult<T> {
        let mut write = self.take()?;
        let result = step(&mut write);
        self.put_back(write);
        Ok(result)
    }

    pub fn put_back(&self, write: Write) {
        if let Ok(mut slot) = self.0.lock() {
            *slot = Some(write);
        }
    }
}

#[pymethods]
impl Prepared {
    fn route(&self, partitions: u64) -> PyResult<()> {
        self.with(|write| write.partitions = Some(partitions))
    }

    fn once(&self) -> PyResult<()> {
        self.with(|write| write.once = true)
    }

    fn set_causes(
        &self,
        py: Python<'_>,
        source: u64,
        name: &str,
        offset: u64,
        numbers: Vec<u64>,
    ) -> PyResult<()> {
        let set = self.with(|write| write.set_causes((source, name), offset, &numbers))?;
        set.map_err(|error| raised(py, &error))
    }

    #[getter]
    fn stored(&self) -> PyResult<Vec<u64>> {
        self.with(|write| write.stored().to_vec())
    }
}
