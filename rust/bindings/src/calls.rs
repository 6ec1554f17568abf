//! Calling the core: without the GIL, answering signals, and with its errors and notices passed on.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyRange;
use stowq_core::{Error, Patience, notices};

/// An exception of one of the classes in `stowq._errors`.
pub fn own_error<'py>(py: Python<'py>, class: &str, text: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("stowq._errors")?.getattr(class)?.call1((text,))
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let text = error.to_string();
    let class = match error {
        Error::Full(_) => "Full",
        Error::DiskFull(_) => "DiskFull",
        Error::TooLarge(_) => "TooLarge",
        Error::Closed => "Closed",
        Error::LeaseLost(_) => "LeaseLost",
        Error::NotFound(_) => "NotFound",
        Error::Corrupt(_) => "Corrupt",
        Error::Poisoned(_) => "Poisoned",
        Error::Unsupported(_) => "Unsupported",
        Error::Stalled(_) | Error::Busy(_) => "Stalled",
        Error::Interrupted => "Error",
        Error::Invalid(_) => return Err(PyValueError::new_err(text)),
        Error::Storage { .. } => "StorageError",
    };
    let exception = own_error(py, class, &text)?;
    match error {
        Error::Storage { errno, .. } => exception.setattr("errno", errno)?,
        Error::Corrupt(damage) => {
            let (first, end) = (damage.positions.start as isize, damage.positions.end as isize);
            exception.setattr("file", damage.file.as_os_str())?;
            exception.setattr("offset", damage.offset)?;
            exception.setattr("positions", PyRange::new(py, first, end)?)?;
        }
        _ => {}
    }
    Ok(exception)
}

pub fn raised(py: Python<'_>, error: &Error) -> PyErr {
    exception(py, error).map_or_else(|other| other, PyErr::from_value)
}

fn log_notices(py: Python<'_>) -> PyResult<()> {
    if notices::any() {
        let logger = match py.import("logging") {
            // With no descriptor to spare the notices wait, and the call keeps its own outcome.
            Err(error) if error.is_instance_of::<PyOSError>(py) => return Ok(()),
            logging => logging?.call_method1("getLogger", ("stowq",))?,
        };
        for notice in notices::take() {
            logger.call_method1("warning", ("%s", notice))?;
        }
    }
    Ok(())
}

/// Runs `work`, and leaves its error for the caller to look at.
pub fn attempt<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl FnOnce(Patience<'_>) -> stowq_core::Result<T> + Send,
) -> PyResult<stowq_core::Result<T>> {
    let (result, interrupt) = py.detach(|| {
        let interrupt = Cell::new(None);
        let proceed =
            || match Python::try_attach(|py| py.check_signals().and_then(|()| log_notices(py))) {
                Some(Err(error)) => {
                    interrupt.set(Some(error));
                    false
                }
                _ => true,
            };
        (work(Patience { timeout, proceed: &proceed }), interrupt.take())
    });
    log_notices(py)?;
    interrupt.map_or(Ok(result), Err)
}

pub fn call_within<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl FnOnce(Patience<'_>) -> stowq_core::Result<T> + Send,
) -> PyResult<T> {
    attempt(py, timeout, work)?.map_err(|error| raised(py, &error))
}

pub fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(Patience<'_>) -> stowq_core::Result<T> + Send,
) -> PyResult<T> {
    call_within(py, None, work)
}
