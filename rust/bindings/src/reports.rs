//! The core's reports as the dataclasses of `stowq._reports`.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use stowq_core::{Failure, Holding, Progress, Stage, Stats, TenantStats};

use crate::arguments::Object;
use crate::calls::load;
use crate::time::{datetime, in_seconds};

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
    load(py, "stowq._reports")?.getattr(name)
}

pub fn stats(py: Python<'_>, stats: Stats) -> PyResult<Object<'_>> {
    let fields = [
        ("ready", stats.ready),
        ("delayed", stats.delayed),
        ("in_flight", stats.in_flight),
        ("dead", stats.dead),
        ("dropped", stats.dropped),
        ("disk_bytes", stats.disk_bytes),
        ("enqueued", stats.enqueued),
        ("acked", stats.acked),
        ("dead_lettered", stats.dead_lettered),
        ("torn_tails", stats.torn_tails),
        ("expired", stats.expired),
        ("floor", stats.floor),
        ("next", stats.next),
        ("tip", stats.tip),
    ];
    let fields = fields.into_py_dict(py)?;
    fields.set_item("oldest_age", stats.oldest_age.map(in_seconds))?;
    fields.set_item("paused", stats.paused)?;
    class(py, "Stats")?.call((), Some(&fields))
}

/// By name, with None first.
pub fn tenants(
    py: Python<'_>,
    tenants: impl IntoIterator<Item = (Box<str>, TenantStats)>,
) -> PyResult<Bound<'_, PyDict>> {
    let (class, all) = (class(py, "TenantStats")?, PyDict::new(py));
    let mut tenants = Vec::from_iter(tenants);
    tenants.sort_unstable_by(|one, other| one.0.cmp(&other.0));
    for (name, TenantStats { ready, delayed, in_flight, oldest_age }) in tenants {
        let stats = class.call1((ready, delayed, in_flight, oldest_age.map(in_seconds)))?;
        all.set_item(Some(&*name).filter(|name| !name.is_empty()), stats)?;
    }
    Ok(all)
}

pub fn failures<'py>(py: Python<'py>, failures: &[Failure]) -> PyResult<Vec<Object<'py>>> {
    let class = class(py, "Failure")?;
    let each = failures.iter().map(|Failure { time, error, traceback }| {
        class.call1((datetime(py, *time)?, error, traceback))
    });
    each.collect()
}

pub fn progress(py: Python<'_>, progress: Progress) -> PyResult<Object<'_>> {
    let state = match progress.stage {
        Stage::Ready => "ready",
        Stage::Delayed => "delayed",
        Stage::Held => "held",
        Stage::Dead => "dead",
        Stage::Settled => "settled",
    };
    let due = progress.due.map(|due| datetime(py, due)).transpose()?;
    class(py, "Progress")?.call1((state, progress.attempts, due, failures(py, &progress.failures)?))
}

pub fn holdings(py: Python<'_>, holdings: Vec<Holding>) -> PyResult<Vec<Object<'_>>> {
    let class = class(py, "Holding")?;
    let each = holdings.into_iter().map(|Holding { positions, attempt, seat, since }| {
        let count = positions.end - positions.start;
        class.call1((positions.start, count, attempt, seat.0, seat.pid(), datetime(py, since)?))
    });
    each.collect()
}
