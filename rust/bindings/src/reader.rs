//! `Reader` and `Replay`.

use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyStopAsyncIteration;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stowq_core::sys::{Micros, Pollable, SECOND};
use stowq_core::{self as core, Answer, BatchLimit, Error, Kinds, Policy, Start};

use crate::arguments::{
    self, Object, Optional, at_least_one, text, whole_number, wrong_type, wrong_value,
};
use crate::calls::{attempt, call, call_within, cooperative, raised};
use crate::detached::Detached;
use crate::message::{Batch, Message};
use crate::queue::Queue;
use crate::record::{Offer, Record};
use crate::retry::Retry;
use crate::time;
use crate::values::Values;

fn batch_limit(max_items: &Object<'_>, max_bytes: Option<&Object<'_>>) -> PyResult<BatchLimit> {
    let bytes = max_bytes.map(|size| {
        let units = size.py().import("stowq._units")?;
        at_least_one("max_bytes", &units.call_method1("size_in_bytes", ("max_bytes", size))?)
    });
    Ok(BatchLimit {
        items: at_least_one("max_items", max_items)?,
        bytes: bytes.unwrap_or(Ok(u64::MAX))?,
    })
}

/// A policy with what decides the fate of a message that fails.
pub fn failure_policy(retry: &Object<'_>, on_dead: &Object<'_>) -> PyResult<Policy> {
    let holds_key = match text("on_dead", on_dead)? {
        "continue" => false,
        "hold_key" => true,
        _ => return Err(wrong_value("on_dead", "'continue' or 'hold_key'", on_dead)),
    };
    let retry = retry.cast::<Retry>().map_err(|_| wrong_type("retry", "a stowq.Retry", retry))?;
    Ok(Policy { retry: retry.get().0.clone(), holds_key, ..Policy::default() })
}

/// From a tuple of a kind, and perhaps a tenant or None.
struct GivenKinds(String, Option<Option<String>>);

impl GivenKinds {
    fn new(tuple: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let tenant = (tuple.len() > 1).then(|| tuple.get_item(1)?.extract());
        Ok(Self(tuple.get_item(0)?.extract()?, tenant.transpose()?))
    }

    fn kinds(&self) -> Kinds<'_> {
        Kinds { kind: &self.0, tenant: self.1.as_ref().map(Option::as_deref) }
    }
}

/// For iteration, which a close or the end of a complete queue ends quietly.
fn unless_closed<T>(py: Python<'_>, result: core::Result<Option<T>>) -> PyResult<Option<T>> {
    match result {
        Err(Error::Closed | Error::Complete(_)) => Ok(None),
        other => other.map_err(|error| raised(py, &error)),
    }
}

#[pyclass(module = "stowq._native", frozen, generic, subclass)]
pub struct Reader {
    core: Detached<core::Reader>,
    values: Arc<Values>,
}

impl Reader {
    fn receive<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Duration>,
    ) -> PyResult<Option<Bound<'py, Message>>> {
        let claim = call_within(py, timeout, |wait| self.core.receive(BatchLimit::ONE, 0, wait))?;
        self.message(py, claim)
    }

    fn message<'py>(
        &self,
        py: Python<'py>,
        claim: Option<Arc<core::Claim>>,
    ) -> PyResult<Option<Bound<'py, Message>>> {
        claim.map(|claim| Message::new(py, claim, 0, &self.values)).transpose()
    }
}

#[pymethods]
impl Reader {
    #[new]
    #[pyo3(signature = (queue, group, lease, retry, on_dead, by_key, quarantines = true, asks = false, lends = false))]
    #[allow(clippy::too_many_arguments)] // Only `Queue.reader` and its inner form call it.
    fn new(
        queue: &Bound<'_, Queue>,
        group: &Object<'_>,
        lease: Option<&Object<'_>>,
        retry: &Object<'_>,
        on_dead: &Object<'_>,
        by_key: bool,
        quarantines: bool,
        asks: bool,
        lends: bool,
    ) -> PyResult<Self> {
        let (failing, lease) =
            (failure_policy(retry, on_dead)?, lease.map(time::lease).transpose()?);
        let policy = Policy { lease, by_key, quarantines, asks, lends, ..failing };
        let group = text("group", group)?;
        let Queue { core, values } = queue.get();
        let core = call(queue.py(), |wait| core.reader(group, policy, wait))?;
        Ok(Self { core: core.into(), values: Arc::clone(values) })
    }

    #[pyo3(signature = (timeout = None))]
    fn recv<'py>(
        this: &Bound<'py, Self>,
        timeout: Option<&Object<'py>>,
    ) -> PyResult<Option<Bound<'py, Message>>> {
        let limit = time::timeout(timeout)?;
        match cooperative(this.py(), limit)? {
            Some(waits) => Ok(waits.call_method1("receive_one", (this, timeout))?.extract()?),
            None => this.get().receive(this.py(), limit),
        }
    }

    fn try_recv<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, Message>>> {
        self.receive(py, Some(Duration::ZERO))
    }

    #[pyo3(signature = (max_items, *, max_bytes = None, linger = Optional::LEFT_OUT, timeout = None))]
    #[pyo3(text_signature = "($self, max_items, *, max_bytes=None, linger=0, timeout=None)")]
    fn recv_many<'py>(
        this: &Bound<'py, Self>,
        max_items: &Object<'py>,
        max_bytes: Option<&Object<'py>>,
        linger: Optional<'py>,
        timeout: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, Batch>> {
        let (py, reader) = (this.py(), this.get());
        let (batch, limit) = (batch_limit(max_items, max_bytes)?, time::timeout(timeout)?);
        let linger = linger.0.filter(|linger| !linger.is_none());
        let linger = linger.map_or(Ok(0), |linger| time::duration("linger", &linger))?;
        if let Some(waits) = cooperative(py, limit)? {
            let arguments = (this, max_items, max_bytes, time::in_seconds(linger), timeout);
            return Ok(waits.call_method1("receive", arguments)?.extract()?);
        }
        let claim = call_within(py, limit, |wait| reader.core.receive(batch, linger, wait))?;
        Bound::new(py, Batch::new(claim, &reader.values))
    }

    fn ack(&self, position: &Object<'_>) -> PyResult<()> {
        let (py, position) = (position.py(), whole_number("position", position)?);
        call(py, |wait| self.core.ack(position, wait))
    }

    fn ack_up_to(&self, position: &Object<'_>) -> PyResult<()> {
        let (py, position) = (position.py(), whole_number("position", position)?);
        call(py, |wait| self.core.ack_up_to(position, wait))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<Pollable> {
        call(py, |wait| self.core.pollable(wait))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        call(py, |wait| {
            self.core.close(wait);
            Ok(())
        })
    }

    #[getter]
    fn group(&self) -> &str {
        self.core.group()
    }

    #[getter]
    fn closed(&self) -> bool {
        self.core.is_closed()
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(this: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, Message>>> {
        let (py, reader) = (this.py(), this.get());
        if let Some(waits) = cooperative(py, None)? {
            return Ok(waits.call_method1("next_message", (this,))?.extract()?);
        }
        let claim = attempt(py, None, |wait| reader.core.receive(BatchLimit::ONE, 0, wait))?;
        reader.message(py, unless_closed(py, claim)?)
    }

    #[pyo3(signature = (max_items, max_bytes = None, decisive = false))]
    fn _poll(
        &self,
        max_items: &Object<'_>,
        max_bytes: Option<&Object<'_>>,
        decisive: bool,
    ) -> PyResult<Batch> {
        let batch = batch_limit(max_items, max_bytes)?;
        let claim = call(max_items.py(), |_| match self.core.poll(batch) {
            Err(Error::Busy(_)) if !decisive => Ok(None),
            polled => polled,
        })?;
        Ok(Batch::new(claim, &self.values))
    }

    #[pyo3(signature = (max_items, max_bytes = None))]
    fn _peek(
        &self,
        max_items: &Object<'_>,
        max_bytes: Option<&Object<'_>>,
    ) -> PyResult<Option<bool>> {
        let batch = batch_limit(max_items, max_bytes)?;
        call(max_items.py(), |_| self.core.peek(batch))
    }

    fn _bound(&self, py: Python<'_>, partitions: u64, end: Option<u64>) -> PyResult<()> {
        call(py, |_| self.core.bound(partitions, end))
    }

    #[pyo3(signature = (permit = None))]
    fn _take<'py>(
        &self,
        py: Python<'py>,
        permit: Option<&Bound<'py, PyTuple>>,
    ) -> PyResult<Option<Object<'py>>> {
        let permit = permit.map(GivenKinds::new).transpose()?;
        let permit = permit.as_ref().map(GivenKinds::kinds);
        Ok(match call_within(py, Some(Duration::ZERO), |wait| self.core.take(permit, wait))? {
            Answer::Claim(claim) => Some(Message::new(py, claim, 0, &self.values)?.into_any()),
            Answer::Offer(offer) => Some(Offer::new(py, *offer, &self.values)?.into_any()),
            Answer::Nothing => None,
        })
    }

    fn _allow(&self, py: Python<'_>, kind: &str) -> PyResult<()> {
        call(py, |_| self.core.allow(kind))
    }

    fn _pass_over(&self, kinds: &Bound<'_, PyTuple>, until: Option<f64>) -> PyResult<()> {
        let given = GivenKinds::new(kinds)?;
        let until = until.map_or(Micros::MAX, |until| (until * SECOND as f64).round() as Micros);
        call(kinds.py(), |_| self.core.pass_over(given.kinds(), until))
    }

    fn _adopt<'py>(
        &self,
        py: Python<'py>,
        seat: u64,
        position: u64,
    ) -> PyResult<Option<Bound<'py, Message>>> {
        self.message(py, call(py, |wait| self.core.adopt(core::Seat(seat), position, wait))?)
    }
}

#[pyclass(module = "stowq._native", frozen, generic, subclass)]
pub struct Replay {
    core: Detached<core::Replay>,
    values: Arc<Values>,
}

impl Replay {
    fn next(
        &self,
        py: Python<'_>,
        read: impl FnOnce(core::WaitOptions<'_>) -> core::Result<Option<core::Record>> + Send,
    ) -> PyResult<Option<Record>> {
        let record = match self.core.buffered() {
            None => unless_closed(py, attempt(py, None, read)?)?,
            buffered => buffered,
        };
        Ok(record.map(|record| Record::new(record, &self.values)))
    }
}

#[pymethods]
impl Replay {
    #[new]
    fn new(queue: &Bound<'_, Queue>, start: Option<&Object<'_>>, follow: bool) -> PyResult<Self> {
        let start = start.map_or(Ok(Start::Earliest), |start| arguments::start("start", start))?;
        let Queue { core, values } = queue.get();
        let core = call(queue.py(), |wait| core.replay(start, follow, wait))?;
        Ok(Self { core: core.into(), values: Arc::clone(values) })
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(this: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, Record>>> {
        let (py, replay) = (this.py(), this.get());
        if let Some(waits) = cooperative(py, None)? {
            return Ok(waits.call_method1("next_record", (this,))?.extract()?);
        }
        let record = replay.next(py, |wait| replay.core.next(wait))?;
        record.map(|record| Bound::new(py, record)).transpose()
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<Pollable> {
        call(py, |wait| self.core.pollable(wait))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.core.close());
    }

    #[getter]
    fn closed(&self) -> bool {
        self.core.is_closed()
    }

    fn _poll(&self, py: Python<'_>) -> PyResult<Option<Record>> {
        match self.next(py, |_| self.core.poll())? {
            None if self.core.is_finished() || self.closed() => {
                Err(PyStopAsyncIteration::new_err(()))
            }
            record => Ok(record),
        }
    }
}
