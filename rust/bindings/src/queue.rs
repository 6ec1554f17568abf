//! `Queue`.

use std::cell::Cell;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use stowq_core::{self as core, Durability, Positions, Settings, Start, TenantLimits, Write};

use crate::arguments::{
    self, Object, Optional, at_least_one, text, whole_number, wrong_type, wrong_value,
};
use crate::calls::{attempt, call, call_within, cooperative, is_under_gevent, load, raised};
use crate::detached::Detached;
use crate::item::{Given, Item, Options, Prepared};
use crate::values::Values;
use crate::{reports, time};

#[pyclass(module = "stowq._native", frozen, generic, subclass)]
pub struct Queue {
    pub core: Detached<core::Queue>,
    pub values: Arc<Values>,
}

thread_local! {
    /// The last write's memory. Fresh pages for each batch would cost more than filling them.
    static SPARE: Cell<Option<Box<Write>>> = const { Cell::new(None) };
}

/// A sequence of integers.
pub fn listed<'py>(py: Python<'py>, positions: &Positions) -> PyResult<Object<'py>> {
    match positions {
        Positions::Runs(runs) => {
            let runs: Vec<_> = runs.iter().map(|run| (run.start, run.end)).collect();
            load(py, "stowq._queue.positions")?.call_method1("Positions", (runs,))
        }
        _ => positions.iter().collect::<Vec<_>>().into_bound_py_any(py),
    }
}

impl Queue {
    fn push(&self, write: &mut Write, value: &Object<'_>, options: &Options) -> PyResult<()> {
        self.values.encode(value, |codec, body| {
            let pushed = write.push(&options.item(codec, body, || self.core.now()));
            pushed.map_err(|error| raised(value.py(), &error))
        })
    }

    pub fn write_one(&self, value: &Object<'_>, given: Given<'_, '_>) -> PyResult<Box<Write>> {
        let mut write = SPARE.take().unwrap_or_default();
        self.push(&mut write, value, &Options::new(given)?).map(|()| write)
    }

    pub fn write_many(&self, values: &Object<'_>, atomic: bool) -> PyResult<Box<Write>> {
        let is_one_value = values.is_instance_of::<PyString>()
            || values.is_instance_of::<PyBytes>()
            || values.is_instance_of::<PyDict>();
        if is_one_value {
            return Err(wrong_type("values", "a list or another iterable of values", values));
        }
        let (mut write, plain) = (SPARE.take().unwrap_or_default(), Options::default());
        write.in_parts = !atomic;
        let mut push = |value: Object<'_>| match value.cast_exact::<Item>().map(Bound::get) {
            Ok(item) => self.push(&mut write, item.value.bind(value.py()), &item.options),
            Err(_) => self.push(&mut write, &value, &plain),
        };
        match values.cast_exact::<PyList>() {
            Ok(list) => list.iter().try_for_each(push)?,
            Err(_) => values.try_iter()?.try_for_each(|value| push(value?))?,
        }
        Ok(write)
    }

    pub fn store_prepared<'py>(
        this: &Bound<'py, Self>,
        prepared: &Bound<'py, Prepared>,
        timeout: Option<Duration>,
    ) -> PyResult<Object<'py>> {
        if let Some(waits) = cooperative(this.py(), timeout)? {
            let seconds = timeout.map(|timeout| timeout.as_secs_f64());
            return waits.call_method1("store", (this, prepared, seconds));
        }
        let (queue, mut write) = (this.get(), prepared.get().take()?);
        let stored = call_within(this.py(), timeout, |it| queue.core.store(&mut write, it));
        prepared.get().put_back(write);
        listed(this.py(), &stored?)
    }

    /// Stores `write`, and gives `result` of its positions.
    pub fn store_once<T>(
        this: &Bound<'_, Self>,
        mut write: Box<Write>,
        timeout: Option<Duration>,
        result: impl FnOnce(&mut dyn Iterator<Item = u64>) -> T,
    ) -> PyResult<T> {
        let (py, queue) = (this.py(), this.get());
        if is_under_gevent(py)? {
            let prepared = Bound::new(py, Prepared::new(*write))?;
            let positions: Vec<u64> = Self::store_prepared(this, &prepared, timeout)?.extract()?;
            return Ok(result(&mut positions.into_iter()));
        }
        let stored = call_within(py, timeout, |wait| queue.core.store(&mut write, wait));
        write.clear();
        SPARE.set(Some(write));
        Ok(result(&mut stored?.iter()))
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments)] // They are Python's keywords.
impl Queue {
    #[new]
    fn new(
        path: PathBuf,
        values: Object<'_>,
        durability: &Object<'_>,
        create: bool,
        page_cache: usize,
        write_buffer: usize,
        replay_buffer: usize,
        groups: Vec<Object<'_>>,
        options: core::Options,
    ) -> PyResult<Self> {
        let durability = match text("durability", durability)? {
            "disk" => Durability::Disk,
            "process" => Durability::Process,
            _ => return Err(wrong_value("durability", "'disk' or 'process'", durability)),
        };
        let groups = groups.iter().map(|name| text("a name in groups", name).map(str::to_owned));
        let groups = groups.collect::<PyResult<_>>()?;
        let settings = Settings {
            durability,
            create,
            page_cache,
            write_buffer,
            replay_buffer,
            groups,
            options,
        };
        let core = call(values.py(), |wait| core::Queue::open(&path, settings, wait))?;
        Ok(Self { core: core.into(), values: Arc::new(Values::new(values)?) })
    }

    #[pyo3(signature = (value, *, key = None, headers = None, delay = None, dedup_id = None, priority = Optional::LEFT_OUT, tenant = None, expires = None, timeout = None))]
    #[pyo3(
        text_signature = "($self, value, *, key=None, headers=None, delay=None, dedup_id=None, priority=0, tenant=None, expires=None, timeout=None)"
    )]
    fn enqueue<'py>(
        this: &Bound<'py, Self>,
        value: &Object<'py>,
        key: Option<&Object<'py>>,
        headers: Option<&Object<'py>>,
        delay: Option<&Object<'py>>,
        dedup_id: Option<&Object<'py>>,
        priority: Optional<'py>,
        tenant: Option<&Object<'py>>,
        expires: Option<&Object<'py>>,
        timeout: Option<&Object<'py>>,
    ) -> PyResult<Option<u64>> {
        let write = this.get().write_one(
            value,
            [key, headers, delay, dedup_id, priority.0.as_ref(), tenant, expires],
        )?;
        Self::store_once(this, write, time::timeout(timeout)?, |positions| positions.next())
    }

    #[pyo3(signature = (values, *, atomic = true, timeout = None))]
    fn enqueue_many(
        this: &Bound<'_, Self>,
        values: &Object<'_>,
        atomic: bool,
        timeout: Option<&Object<'_>>,
    ) -> PyResult<Vec<u64>> {
        let timeout = time::timeout(timeout)?;
        let write = this.get().write_many(values, atomic)?;
        Self::store_once(this, write, timeout, |positions| positions.collect())
    }

    #[pyo3(signature = (value, *, key = None, headers = None, delay = None, dedup_id = None, priority = Optional::LEFT_OUT, tenant = None, expires = None, timeout = None))]
    #[pyo3(
        text_signature = "($self, value, *, key=None, headers=None, delay=None, dedup_id=None, priority=0, tenant=None, expires=None, timeout=None)"
    )]
    fn append<'py>(
        this: &Bound<'py, Self>,
        value: &Object<'py>,
        key: Option<&Object<'py>>,
        headers: Option<&Object<'py>>,
        delay: Option<&Object<'py>>,
        dedup_id: Option<&Object<'py>>,
        priority: Optional<'py>,
        tenant: Option<&Object<'py>>,
        expires: Option<&Object<'py>>,
        timeout: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let (options, timeout) = (
            Options::new([key, headers, delay, dedup_id, priority.0.as_ref(), tenant, expires])?,
            time::timeout(timeout)?,
        );
        let queue = this.get();
        queue.values.encode(value, |codec, body| {
            let (py, item) = (value.py(), options.item(codec, body, || queue.core.now()));
            if queue.core.try_append(&item).map_err(|error| raised(py, &error))? {
                return Ok(());
            }
            if cooperative(py, timeout)?.is_none() {
                return call_within(py, timeout, |wait| queue.core.append(&item, wait));
            }
            match attempt(py, Some(Duration::ZERO), |wait| queue.core.append(&item, wait))? {
                // Only a store can wait between greenlets' turns.
                Err(core::Error::Full(_) | core::Error::Stalled(_)) => {
                    let mut write = Box::<Write>::default();
                    write.push(&item).map_err(|error| raised(py, &error))?;
                    Self::store_once(this, write, timeout, |_| ())
                }
                appended => appended.map_err(|error| raised(py, &error)),
            }
        })
    }

    #[pyo3(signature = (*, timeout = None))]
    fn commit<'py>(this: &Bound<'py, Self>, timeout: Option<&Object<'_>>) -> PyResult<Object<'py>> {
        let prepared = Bound::new(this.py(), Prepared::new(Write::commit()))?;
        Self::store_prepared(this, &prepared, time::timeout(timeout)?)
    }

    fn complete(&self, py: Python<'_>) -> PyResult<()> {
        call(py, |wait| self.core.set_complete(true, wait))
    }

    fn reopen(&self, py: Python<'_>) -> PyResult<()> {
        call(py, |wait| self.core.set_complete(false, wait))
    }

    #[getter]
    fn completed(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, |wait| self.core.is_complete(wait))
    }

    #[pyo3(signature = (rate = None, concurrency = None, group = "default"))]
    fn limit_tenants(
        &self,
        py: Python<'_>,
        rate: Option<&Object<'_>>,
        concurrency: Option<&Object<'_>>,
        group: &str,
    ) -> PyResult<()> {
        let rate = rate.map(|rate| {
            let parsed = py.import("stowq._units")?.call_method1("rate", ("rate", rate))?;
            let (count, period): (u32, Object<'_>) = parsed.extract()?;
            PyResult::Ok((count, time::duration("the period of rate", &period)?))
        });
        let concurrency = concurrency.map(|most| {
            // No reader could hold more.
            PyResult::Ok(at_least_one("concurrency", most)?.try_into().unwrap_or(u32::MAX))
        });
        let limits =
            TenantLimits { rate: rate.transpose()?, concurrency: concurrency.transpose()? };
        call(py, |wait| self.core.limit_tenants(group, limits, wait))
    }

    #[pyo3(signature = (group = "default"))]
    fn tenants<'py>(&self, py: Python<'py>, group: &str) -> PyResult<Bound<'py, PyDict>> {
        reports::tenants(py, call(py, |wait| self.core.tenants(group, wait))?)
    }

    #[pyo3(signature = (*, timeout = None))]
    fn sync(&self, py: Python<'_>, timeout: Option<&Object<'_>>) -> PyResult<()> {
        call_within(py, time::timeout(timeout)?, |wait| self.core.sync(wait))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        call(py, |wait| self.core.close(wait))
    }

    #[pyo3(signature = (group = "default"))]
    fn stats<'py>(&self, py: Python<'py>, group: &str) -> PyResult<Object<'py>> {
        reports::stats(py, call(py, |wait| self.core.stats(group, wait))?)
    }

    #[pyo3(signature = (positions = None, *, group = "default"))]
    fn retry_dead(
        &self,
        py: Python<'_>,
        positions: Option<&Object<'_>>,
        group: &str,
    ) -> PyResult<u64> {
        let positions = arguments::positions(positions)?;
        call(py, |wait| self.core.retry_dead(group, positions.as_deref(), wait))
    }

    #[pyo3(signature = (positions = None, *, group = "default"))]
    fn drop_dead(
        &self,
        py: Python<'_>,
        positions: Option<&Object<'_>>,
        group: &str,
    ) -> PyResult<u64> {
        let positions = arguments::positions(positions)?;
        call(py, |wait| self.core.drop_dead(group, positions.as_deref(), wait))
    }

    #[pyo3(signature = (position, value, *, group = "default"))]
    fn replace_dead(&self, position: &Object<'_>, value: &Object<'_>, group: &str) -> PyResult<()> {
        let position = whole_number("position", position)?;
        self.values.encode(value, |codec, body| {
            call(value.py(), |wait| self.core.replace_dead(group, position, (codec, body), wait))
        })
    }

    #[pyo3(signature = (position, *, group = "default"))]
    fn cancel(&self, position: &Object<'_>, group: &str) -> PyResult<bool> {
        let (py, position) = (position.py(), whole_number("position", position)?);
        call(py, |wait| self.core.cancel(group, position, wait))
    }

    #[pyo3(signature = (group = "default"))]
    fn pause(&self, py: Python<'_>, group: &str) -> PyResult<()> {
        call(py, |wait| self.core.set_paused(group, true, wait))
    }

    #[pyo3(signature = (group = "default"))]
    fn resume(&self, py: Python<'_>, group: &str) -> PyResult<()> {
        call(py, |wait| self.core.set_paused(group, false, wait))
    }

    #[pyo3(signature = (to, *, group = "default"))]
    fn seek(&self, to: &Object<'_>, group: &str) -> PyResult<()> {
        let (py, to) = (to.py(), arguments::start("to", to)?);
        call(py, |wait| self.core.seek(group, to, wait))
    }

    #[pyo3(signature = (name, *, start = Optional::LEFT_OUT))]
    #[pyo3(text_signature = "($self, name, *, start='earliest')")]
    fn add_group(&self, py: Python<'_>, name: &str, start: Optional<'_>) -> PyResult<()> {
        let start =
            start.0.map_or(Ok(Start::Earliest), |start| arguments::start("start", &start))?;
        call(py, |wait| self.core.add_group(name, start, false, wait))
    }

    fn remove_group(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        call(py, |wait| self.core.remove_group(name, wait))
    }

    #[getter]
    fn groups(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        call(py, |wait| self.core.groups(wait))
    }

    #[getter]
    fn path(&self) -> &OsStr {
        self.core.path().as_os_str()
    }

    #[getter]
    fn closed(&self) -> bool {
        self.core.is_closed()
    }
}
