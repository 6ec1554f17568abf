//! A handle's codec, as `stowq._queue.codec.Values` describes it, called with no Python frame
//! between.

use std::sync::OnceLock;

use pyo3::exceptions::{PyException, PyOverflowError, PyRecursionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use stowq_core::{Codec, RecordView, TOMBSTONE};

use crate::arguments::{Object, wrong_type};
use crate::calls::own_error;

pub struct Values {
    source: Py<PyAny>,
    name: String,
    is_typed: bool,
    encoder: OnceLock<Py<PyAny>>,
    msgpack: OnceLock<Py<PyAny>>,
    json: OnceLock<Py<PyAny>>,
}

/// `make` runs outside the cell's lock, since it imports, and so may let other threads run or fork.
fn cached<'a, 'py>(
    py: Python<'py>,
    cell: &'a OnceLock<Py<PyAny>>,
    make: impl FnOnce() -> PyResult<Object<'py>>,
) -> PyResult<&'a Object<'py>> {
    if cell.get().is_none() {
        let _ = cell.set(make()?.unbind());
    }
    Ok(cell.get().expect("it was just set").bind(py))
}

fn caused_by(py: Python<'_>, error: PyErr, cause: PyErr) -> PyErr {
    error.set_cause(py, Some(cause));
    error
}

impl Values {
    pub fn new(source: Object<'_>) -> PyResult<Self> {
        Ok(Self {
            name: source.getattr("name")?.extract()?,
            is_typed: source.getattr("typed")?.extract()?,
            source: source.unbind(),
            encoder: OnceLock::new(),
            msgpack: OnceLock::new(),
            json: OnceLock::new(),
        })
    }

    /// Gives `value`'s codec and body to `take`.
    #[inline]
    pub fn encode<T>(
        &self,
        value: &Object<'_>,
        take: impl FnOnce(Codec<'_>, &[u8]) -> PyResult<T>,
    ) -> PyResult<T> {
        let (py, source) = (value.py(), self.source.bind(value.py()));
        if let Ok(bytes) = value.cast::<PyBytes>() {
            if self.is_typed {
                source.call_method1("check_bytes", (value,))?;
            }
            return take(Codec::Bytes, bytes.as_bytes());
        }
        let encoder = cached(py, &self.encoder, || source.call_method0("encoder"))?;
        let body = encoder.call1((value,)).map_err(|cause| {
            if !cause.is_instance_of::<PyOverflowError>(py)
                && !cause.is_instance_of::<PyRecursionError>(py)
            {
                return cause;
            }
            let text = format!("the value cannot be stored: {}", cause.value(py));
            caused_by(py, PyValueError::new_err(text), cause)
        })?;
        let bytes = body
            .cast::<PyBytes>()
            .map_err(|_| wrong_type("what a codec encodes", "bytes", &body))?;
        take(Codec::from_name(&self.name), bytes.as_bytes())
    }

    #[inline]
    pub fn decode<'py>(&self, py: Python<'py>, record: RecordView<'_>) -> PyResult<Object<'py>> {
        let (codec, body) = record.with_item(|item| (item.codec, item.body));
        let body = PyBytes::new(py, body).into_any();
        let decoder = || self.source.bind(py).call_method1("decoder", (codec.name(),));
        let decoded = match codec {
            Codec::Bytes => return Ok(body),
            Codec::Msgpack => {
                cached(py, &self.msgpack, decoder).and_then(|decode| decode.call1((body,)))
            }
            Codec::Json => cached(py, &self.json, decoder).and_then(|decode| decode.call1((body,))),
            TOMBSTONE => return Ok(py.None().into_bound(py)),
            Codec::Named(_) => decoder().and_then(|decode| decode.call1((body,))),
        };
        decoded.or_else(|cause| {
            // A decoder that cannot be imported for now says nothing of the message.
            let refusal = py.import("stowq._errors")?.getattr("StorageError")?;
            if !cause.is_instance_of::<PyException>(py) || cause.is_instance(py, &refusal) {
                return Err(cause);
            }
            let (position, why) = (record.position(), cause.value(py));
            let text = format!("the message at position {position} cannot be decoded: {why}");
            Err(caused_by(py, PyErr::from_value(own_error(py, "DecodeError", &text)?), cause))
        })
    }
}
