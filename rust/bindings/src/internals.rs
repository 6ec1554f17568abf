//! `Internals`: what stowq's own upper layers need of a queue, beyond its public calls.

use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use stowq_core::sys::{Micros, SECOND};
use stowq_core::{self as core, Codec, Delay, Effects, Loan, Reason, Seat, Stage, Verdict, Write};

use crate::arguments::{self, Object, Optional, whole_number, wrong_value};
use crate::calls::{call, call_within, raised};
use crate::item::{Item, Prepared};
use crate::queue::{Queue, listed};
use crate::reader::failure_policy;
use crate::record::{DeadLetter, Record};
use crate::{reports, time};

/// So many in so many seconds.
type Rate = (u32, f64);
/// A source, its name, and its offsets that have effects.
type Source = (u64, Option<String>, Vec<u64>);
/// Each effect's number and position, and the source's highest offset that has one.
type Found = (Vec<(u64, u64)>, Option<u64>);

#[pyclass(module = "stowq._native", frozen, generic, subclass)]
pub struct Internals(Py<Queue>);

impl Internals {
    fn queue(&self) -> &Queue {
        self.0.get()
    }
}

#[pymethods]
impl Internals {
    #[new]
    fn new(queue: Py<Queue>) -> Self {
        Self(queue)
    }

    #[getter]
    fn handle(&self) -> &Py<Queue> {
        &self.0
    }

    fn flush_at_exit(&self, py: Python<'_>) -> PyResult<()> {
        call_within(py, Some(Duration::ZERO), |wait| self.queue().core.flush(wait))
    }

    fn configure(&self, py: Python<'_>, options: core::Options) -> PyResult<()> {
        call(py, |wait| self.queue().core.configure(&options, wait))
    }

    fn options(&self, py: Python<'_>) -> PyResult<core::Options> {
        call(py, |wait| self.queue().core.options(wait))
    }

    #[pyo3(signature = (value, key, headers, delay, dedup_id, priority = Optional::LEFT_OUT, tenant = None, expires = None))]
    #[pyo3(
        text_signature = "($self, value, key, headers, delay, dedup_id, priority=0, tenant=None, expires=None)"
    )]
    #[allow(clippy::too_many_arguments)] // They are those of `enqueue`.
    fn prepare<'py>(
        &self,
        value: &Object<'py>,
        key: Option<&Object<'py>>,
        headers: Option<&Object<'py>>,
        delay: Option<&Object<'py>>,
        dedup_id: Option<&Object<'py>>,
        priority: Optional<'py>,
        tenant: Option<&Object<'py>>,
        expires: Option<&Object<'py>>,
    ) -> PyResult<Prepared> {
        self.queue()
            .write_one(value, [key, headers, delay, dedup_id, priority.0.as_ref(), tenant, expires])
            .map(|write| Prepared::new(*write))
    }

    fn publish<'py>(
        &self,
        value: &Object<'py>,
        key: Option<&Object<'py>>,
        headers: Option<&Object<'py>>,
        timeout: Option<&Object<'py>>,
        partitions: u64,
    ) -> PyResult<Option<u64>> {
        let mut write =
            self.queue().write_one(value, [key, headers, None, None, None, None, None])?;
        write.partitions = Some(partitions);
        Queue::store_once(self.0.bind(value.py()), write, time::timeout(timeout)?, |it| it.next())
    }

    fn prepare_many(&self, values: &Object<'_>, atomic: bool) -> PyResult<Prepared> {
        self.queue().write_many(values, atomic).map(|write| Prepared::new(*write))
    }

    fn prepare_commit(&self) -> Prepared {
        Prepared::new(Write::commit())
    }

    fn prepare_raw(&self, items: &Object<'_>) -> PyResult<Prepared> {
        let (py, mut write) = (items.py(), Write::default());
        for pair in items.try_iter()? {
            let (codec, item): (Bound<'_, PyString>, Bound<'_, Item>) = pair?.extract()?;
            let (codec, Item { value, options, .. }) =
                (Codec::from_name(codec.to_str()?), item.get());
            let item = options.item(codec, value.bind(py).cast::<PyBytes>()?.as_bytes(), || {
                self.queue().core.now()
            });
            write.push(&item).map_err(|error| raised(py, &error))?;
        }
        Ok(Prepared::new(write))
    }

    fn store<'py>(
        &self,
        prepared: &Bound<'py, Prepared>,
        timeout: Option<&Object<'_>>,
    ) -> PyResult<Object<'py>> {
        Queue::store_prepared(self.0.bind(prepared.py()), prepared, time::timeout(timeout)?)
    }

    fn store_each<'py>(
        &self,
        py: Python<'py>,
        writes: Vec<Bound<'py, Prepared>>,
    ) -> PyResult<Vec<Object<'py>>> {
        let mut taken =
            writes.iter().map(|write| write.get().take()).collect::<PyResult<Vec<_>>>()?;
        let results = call(py, |_| self.queue().core.store_each(&mut taken));
        writes.iter().zip(taken).for_each(|(prepared, write)| prepared.get().put_back(write));
        let each = results?.into_iter().map(|result| match result {
            Ok(positions) => listed(py, &positions),
            Err(error) => raised(py, &error).into_bound_py_any(py),
        });
        each.collect()
    }

    fn dead_letters<'py>(
        &self,
        py: Python<'py>,
        group: &str,
        start: u64,
        limit: usize,
    ) -> PyResult<Vec<Bound<'py, DeadLetter>>> {
        let letters = call(py, |wait| self.queue().core.dead_letters(group, start, limit, wait))?;
        letters
            .into_iter()
            .map(|it| DeadLetter::new(py, it, &self.queue().values, (&*self.queue().core, group)))
            .collect()
    }

    #[pyo3(signature = (position, group = None))]
    fn record(&self, position: &Object<'_>, group: Option<&str>) -> PyResult<Option<Record>> {
        let (py, position) = (position.py(), whole_number("position", position)?);
        let record = call(py, |wait| match group {
            Some(group) => self.queue().core.record_in(group, position, wait),
            None => self.queue().core.record(position, wait),
        })?;
        Ok(record.map(|record| Record::new(record, &self.queue().values)))
    }

    #[pyo3(signature = (position, group = "default"))]
    fn progress<'py>(&self, position: &Object<'py>, group: &str) -> PyResult<Option<Object<'py>>> {
        let (py, position) = (position.py(), whole_number("position", position)?);
        let progress = call(py, |wait| self.queue().core.progress(group, position, wait))?;
        progress.map(|progress| reports::progress(py, progress)).transpose()
    }

    #[pyo3(signature = (state, start, limit, group = "default"))]
    fn pending(
        &self,
        py: Python<'_>,
        state: &str,
        start: u64,
        limit: usize,
        group: &str,
    ) -> PyResult<Vec<Record>> {
        let stage = if state == "ready" { Stage::Ready } else { Stage::Delayed };
        let records = call(py, |wait| self.queue().core.pending(group, stage, start, limit, wait))?;
        Ok(records.into_iter().map(|record| Record::new(record, &self.queue().values)).collect())
    }

    #[pyo3(signature = (limit, group = "default"))]
    fn holdings<'py>(
        &self,
        py: Python<'py>,
        limit: usize,
        group: &str,
    ) -> PyResult<Vec<Object<'py>>> {
        reports::holdings(py, call(py, |wait| self.queue().core.holdings(group, limit, wait))?)
    }

    #[pyo3(signature = (group = "default"))]
    fn backlog(&self, py: Python<'_>, group: &str) -> PyResult<(u64, u64)> {
        call(py, |wait| self.queue().core.backlog(group, wait))
    }

    #[pyo3(signature = (limit, group = "default"))]
    fn expired(&self, py: Python<'_>, limit: usize, group: &str) -> PyResult<Vec<Record>> {
        let records = call(py, |wait| self.queue().core.expired(group, limit, wait))?;
        Ok(records.into_iter().map(|record| Record::new(record, &self.queue().values)).collect())
    }

    #[pyo3(signature = (positions, group = "default"))]
    fn expire(&self, positions: &Object<'_>, group: &str) -> PyResult<u64> {
        let (py, positions) = (positions.py(), arguments::positions(Some(positions))?);
        call(py, |wait| self.queue().core.expire(group, &positions.unwrap_or_default(), wait))
    }

    #[pyo3(signature = (group = "default"))]
    fn tenant_limits(&self, py: Python<'_>, group: &str) -> PyResult<(Option<Rate>, Option<u32>)> {
        let limits = call(py, |wait| self.queue().core.tenant_limits(group, wait))?;
        let rate = limits.rate.map(|(count, period)| (count, time::in_seconds(period)));
        Ok((rate, limits.concurrency))
    }

    fn locate(&self, to: &Object<'_>) -> PyResult<u64> {
        let (py, to) = (to.py(), arguments::start("to", to)?);
        call(py, |wait| self.queue().core.locate(to, wait))
    }

    fn locate_last(&self, py: Python<'_>, count: u64) -> PyResult<u64> {
        call(py, |wait| self.queue().core.locate_last(count, wait))
    }

    fn count(&self, py: Python<'_>, start: u64, end: u64) -> PyResult<u64> {
        call(py, |wait| self.queue().core.count(start..end, wait))
    }

    #[pyo3(signature = (position, group = "default"))]
    fn drop_before(&self, py: Python<'_>, position: u64, group: &str) -> PyResult<u64> {
        call(py, |wait| self.queue().core.drop_before(group, position, wait))
    }

    #[pyo3(signature = (group, loans, verdict, retry, on_dead, error = "", seconds = None))]
    #[allow(clippy::too_many_arguments)] // They are Python's keywords.
    fn settle_loans(
        &self,
        group: &str,
        loans: Vec<(u64, u64, u64)>,
        verdict: &Object<'_>,
        retry: &Object<'_>,
        on_dead: &Object<'_>,
        error: &str,
        seconds: Option<&Object<'_>>,
    ) -> PyResult<Vec<usize>> {
        let (py, policy) = (verdict.py(), failure_policy(retry, on_dead)?);
        let delay = || seconds.map(|seconds| time::delay("seconds", seconds)).transpose();
        let reason = Reason { error, traceback: None };
        let verdict = match (arguments::text("verdict", verdict)?, seconds) {
            ("ack", _) => Verdict::Ack,
            ("nack", _) => Verdict::Nack(reason, delay()?),
            ("reject", _) => Verdict::Reject(reason),
            ("release", _) => Verdict::Release(delay()?.unwrap_or(Delay::For(0))),
            ("extend", Some(lease)) => Verdict::Extend(time::lease(lease)?),
            _ => {
                return Err(wrong_value(
                    "verdict",
                    "one that settles, or 'extend' with seconds",
                    verdict,
                ));
            }
        };
        let loans: Vec<_> = loans
            .into_iter()
            .map(|(position, token, stamp)| Loan { position, token, stamp })
            .collect();
        call(py, |wait| self.queue().core.settle_loans(group, (&loans, &policy), verdict, wait))
    }

    fn epoch(&self, py: Python<'_>, group: &str, known: u64) -> PyResult<u64> {
        call(py, |wait| self.queue().core.epoch(group, known, wait))
    }

    fn settled(
        &self,
        py: Python<'_>,
        group: &str,
        epoch: u64,
        positions: Vec<u64>,
    ) -> PyResult<Vec<u64>> {
        call(py, |wait| self.queue().core.settled((group, epoch), &positions, wait))
    }

    fn effects(&self, py: Python<'_>, source: u64, offset: u64) -> PyResult<Found> {
        let Effects { stored, last_offset } =
            call(py, |wait| self.queue().core.effects(source, offset, wait))?;
        Ok((stored, last_offset))
    }

    fn sources(&self, py: Python<'_>) -> PyResult<Vec<Source>> {
        let sources = call(py, |wait| self.queue().core.sources(wait))?;
        Ok(sources.into_iter().map(|it| (it.source, it.name, it.offsets)).collect())
    }

    fn forget_causes(&self, py: Python<'_>, causes: Vec<(u64, u64)>) -> PyResult<()> {
        call(py, |wait| self.queue().core.forget_causes(&causes, wait))
    }

    fn original(&self, py: Python<'_>, dedup_id: &str) -> PyResult<Option<u64>> {
        call(py, |wait| self.queue().core.original(dedup_id, wait))
    }

    fn sync_group(&self, py: Python<'_>, group: &str) -> PyResult<()> {
        call(py, |wait| self.queue().core.sync_group(group, wait))
    }

    fn fence(&self, py: Python<'_>, partitions: u64) -> PyResult<Option<u64>> {
        call(py, |wait| self.queue().core.fence(partitions, wait))
    }

    fn discard(&self, py: Python<'_>, positions: Vec<u64>) -> PyResult<()> {
        call(py, |wait| self.queue().core.discard(&positions, wait))
    }

    fn add_private_group(&self, name: &str, start: &Object<'_>) -> PyResult<()> {
        let (py, start) = (start.py(), arguments::start("start", start)?);
        call(py, |wait| self.queue().core.add_group(name, start, true, wait))
    }

    #[getter]
    fn seat(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(call(py, |wait| self.queue().core.seat(wait))?.0)
    }

    fn is_locked(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, |_| self.queue().core.is_locked())
    }

    fn await_sync(&self, py: Python<'_>) -> PyResult<()> {
        call(py, |wait| self.queue().core.await_sync(wait))
    }

    #[pyo3(signature = (seat, group = "default"))]
    fn forgive(&self, py: Python<'_>, seat: u64, group: &str) -> PyResult<()> {
        call(py, |wait| self.queue().core.forgive(group, Seat(seat), wait))
    }

    fn set_clock(&self, py: Python<'_>, now: f64) -> PyResult<()> {
        call(py, |wait| self.queue().core.fix_clock((now * SECOND as f64).round() as Micros, wait))
    }
}
