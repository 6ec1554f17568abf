//! Durations and datetimes, to and from the core's microseconds.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyDateTime, PyDelta, PyFloat, PyInt, PyTzInfo};
use stowq_core::Delay;
use stowq_core::sys::{Micros, SECOND};

use crate::arguments::{Object, number, wrong_type, wrong_value};

const DAY: Micros = 86_400 * SECOND;
/// A thousand years: a time that far off is still a `datetime`.
const MAX_SECONDS: f64 = 1000.0 * 365.0 * 86_400.0;
/// The first and the last day that a `datetime` can name, counted from 1970.
const DAYS: (Micros, Micros) = (-719_162, 2_932_896);

/// Goes before any use of `datetime`, which is too slow to import for a script that needs none.
/// PyO3 caches its types without the GIL, and a child forked just then would hang on the cache.
fn load_datetime(py: Python<'_>) -> PyResult<()> {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    if IS_LOADED.load(Acquire) {
        return Ok(());
    }
    let no_fork = py.import("stowq._os.fork")?.call_method0("no_fork")?;
    no_fork.call_method0("__enter__")?;
    let loaded = PyTzInfo::utc(py).and_then(|_| PyDelta::new(py, 0, 0, 0, false));
    no_fork.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    loaded.map(|_| IS_LOADED.store(true, Release))
}

fn unbounded_seconds(name: &str, value: &Object<'_>) -> PyResult<f64> {
    let is_number = value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>();
    if !is_number {
        load_datetime(value.py())?;
    }
    let seconds = match !is_number && value.is_instance_of::<PyDelta>() {
        true => value.call_method0("total_seconds")?.extract()?,
        false => {
            number(name, value).map_err(|_| wrong_type(name, "seconds or a timedelta", value))?
        }
    };
    if seconds >= 0.0 { Ok(seconds) } else { Err(wrong_value(name, "zero or more", value)) }
}

#[pyfunction]
pub fn seconds(name: &str, value: &Object<'_>) -> PyResult<f64> {
    let seconds = unbounded_seconds(name, value)?;
    if seconds <= MAX_SECONDS {
        Ok(seconds)
    } else {
        Err(wrong_value(name, "under 1,000 years", value))
    }
}

pub fn duration(name: &str, value: &Object<'_>) -> PyResult<Micros> {
    Ok((seconds(name, value)? * SECOND as f64).round() as Micros)
}

pub fn in_seconds(duration: Micros) -> f64 {
    duration as f64 / SECOND as f64
}

pub fn lease(value: &Object<'_>) -> PyResult<Micros> {
    Some(duration("lease", value)?)
        .filter(|&lease| lease > 0)
        .ok_or_else(|| wrong_value("lease", "above zero", value))
}

pub fn timeout(value: Option<&Object<'_>>) -> PyResult<Option<Duration>> {
    let seconds = value.map(|value| unbounded_seconds("timeout", value)).transpose()?;
    Ok(seconds.filter(|&seconds| seconds <= MAX_SECONDS).map(Duration::from_secs_f64))
}

#[pyfunction]
pub fn timeout_seconds(value: Option<&Object<'_>>) -> PyResult<Option<f64>> {
    Ok(timeout(value)?.map(|timeout| timeout.as_secs_f64()))
}

fn epoch(py: Python<'_>) -> PyResult<Bound<'_, PyDateTime>> {
    // It is set under the GIL, and nothing waits in it, so a fork cannot leave it half set.
    static EPOCH: OnceLock<Py<PyDateTime>> = OnceLock::new();
    if let Some(epoch) = EPOCH.get() {
        return Ok(epoch.bind(py).clone());
    }
    load_datetime(py)?;
    let epoch = PyDateTime::new(py, 1970, 1, 1, 0, 0, 0, 0, Some(&*PyTzInfo::utc(py)?))?;
    Ok(EPOCH.get_or_init(|| epoch.unbind()).bind(py).clone())
}

/// None if it is no `datetime`.
pub fn instant(name: &str, value: &Object<'_>) -> PyResult<Option<Micros>> {
    let py = value.py();
    load_datetime(value.py())?;
    if !value.is_instance_of::<PyDateTime>() {
        return Ok(None);
    }
    if value.call_method0("utcoffset")?.is_none() {
        return Err(wrong_value(name, "an aware datetime, with a time zone such as UTC", value));
    }
    value.sub(epoch(py)?)?.floor_div(PyDelta::new(py, 0, 0, 1, false)?)?.extract().map(Some)
}

/// A duration, or the `datetime` at which it ends.
pub fn delay(name: &str, value: &Object<'_>) -> PyResult<Delay> {
    let is_number = value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>();
    match if is_number { None } else { instant(name, value)? } {
        Some(time) => Ok(Delay::Until(time)),
        None => duration(name, value).map(Delay::For),
    }
}

pub fn datetime(py: Python<'_>, time: Micros) -> PyResult<Object<'_>> {
    let time = time.clamp(DAYS.0 * DAY, (DAYS.1 + 1) * DAY - 1);
    let (days, rest) = (time.div_euclid(DAY), time.rem_euclid(DAY));
    load_datetime(py)?;
    let since =
        PyDelta::new(py, days as i32, (rest / SECOND) as i32, (rest % SECOND) as i32, false)?;
    epoch(py)?.add(since)
}
