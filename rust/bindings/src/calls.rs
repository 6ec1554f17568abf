//! Calling the core: without the GIL, answering signals, and with its errors and notices passed on.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyRange};
use stowq_core::{Error, WaitOptions, notices};

/// Imports a module that `stowq` itself does not. A fork never falls inside the import.
pub fn load<'py>(py: Python<'py>, module: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("stowq._os.fork")?.call_method1("load", (module,))
}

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
        Error::Closed | Error::Complete(_) => "Closed",
        Error::LeaseLost(_) => "LeaseLost",
        Error::Repartitioned => "Repartitioned",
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

pub fn log_notices(py: Python<'_>) -> PyResult<()> {
    if notices::any() {
        let logger = match load(py, "logging") {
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

/// Whether the deadline of an enclosing `stall_timeout` has passed.
pub fn is_overdue(py: Python<'_>) -> PyResult<bool> {
    py.import("stowq._os.waiting")?.call_method0("is_overdue")?.is_truthy()
}

/// Whether gevent has patched this process, so that a sleep in the kernel stops every greenlet.
#[pyfunction]
pub fn is_under_gevent(py: Python<'_>) -> PyResult<bool> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let Some(monkey) =
        MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "gevent.monkey"))?
    else {
        return Ok(false);
    };
    // `saved` lists the patched modules. It is missing while gevent is being imported.
    let saved = monkey.getattr_opt("saved")?;
    saved.map_or(Ok(false), |saved| saved.contains("time"))
}

/// The Python forms of the waiting calls, if a call that may wait for `timeout` needs them.
pub fn cooperative<'py>(
    py: Python<'py>,
    timeout: Option<Duration>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let is_needed = timeout != Some(Duration::ZERO) && is_under_gevent(py)?;
    is_needed.then(|| load(py, "stowq._queue.cooperative")).transpose()
}

/// Runs `work`, and leaves its error for the caller to look at.
pub fn attempt<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl FnOnce(WaitOptions<'_>) -> stowq_core::Result<T> + Send,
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
        let is_overdue = || match Python::try_attach(is_overdue) {
            Some(Err(error)) => {
                interrupt.set(Some(error));
                true
            }
            answer => matches!(answer, Some(Ok(true))),
        };
        (
            work(WaitOptions { timeout, proceed: &proceed, is_overdue: &is_overdue }),
            interrupt.take(),
        )
    });
    log_notices(py)?;
    interrupt.map_or(Ok(result), Err)
}

pub fn call_within<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl FnOnce(WaitOptions<'_>) -> stowq_core::Result<T> + Send,
) -> PyResult<T> {
    attempt(py, timeout, work)?.map_err(|error| raised(py, &error))
}

pub fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(WaitOptions<'_>) -> stowq_core::Result<T> + Send,
) -> PyResult<T> {
    call_within(py, None, work)
}
