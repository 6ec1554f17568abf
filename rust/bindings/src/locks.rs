//! `Mutex`, between threads, and `NamedLock`, between processes.
//!
//! They are native so that taking a lock and noting its owner is one step to Python: no signal
//! handler or `KeyboardInterrupt` can come between the two.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{self, Condvar, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use stowq_core as core;
use stowq_core::sys::{PerProcess, fork_count, unpoisoned};

use crate::arguments::Object;
use crate::calls::{is_overdue, is_under_gevent, log_notices, raised};
use crate::time;

/// A signal that comes just before a sleep is handled only after it.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A greenlet cannot sleep in the kernel, so it looks this often.
const GREENLET_PAUSE: Duration = Duration::from_millis(1);
/// Addresses fit, and the bits above them hold the fork count.
const CALLER_BITS: u32 = 48;

/// A thread or greenlet of this process. It is never zero.
type Caller = u64;
/// A lock file's device and inode, or zero and a mutex's address.
type LockId = (u64, u64);

thread_local! {
    /// What this thread and its greenlets hold.
    static HELD: RefCell<Vec<(Caller, LockId)>> = const { RefCell::new(Vec::new()) };
}

fn caller(py: Python<'_>) -> PyResult<Caller> {
    let address = match is_under_gevent(py)? {
        true => py.import("greenlet")?.call_method0("getcurrent")?.as_ptr() as u64,
        false => HELD.with(|held| std::ptr::from_ref(held) as u64),
    };
    Ok(fork_count() << CALLER_BITS | (address % (1 << CALLER_BITS)))
}

fn is_of_this_process(caller: Caller) -> bool {
    caller != 0 && caller >> CALLER_BITS == fork_count() % (1 << (64 - CALLER_BITS))
}

fn forget(lock: LockId) {
    HELD.with_borrow_mut(|held| held.retain(|&(_, each)| each != lock));
}

fn reentered() -> PyErr {
    PyRuntimeError::new_err(
        "this call has interrupted another stowq call that holds the lock which it needs, as one \
         in a signal handler can. Set a flag there, and make the call after the handler",
    )
}

/// Through Python, which answers signals, and under gevent runs the other greenlets.
fn sleep(py: Python<'_>, duration: Duration) -> PyResult<()> {
    py.import("time")?.call_method1("sleep", (duration.as_secs_f64(),)).map(drop)
}

#[pyfunction]
pub fn holds_a_lock(py: Python<'_>) -> PyResult<bool> {
    let me = caller(py)?;
    Ok(HELD.with_borrow(|held| held.iter().any(|&(holder, _)| holder == me)))
}

#[pyclass(module = "stowq._native", frozen, weakref)]
#[derive(Default)]
pub struct Mutex {
    /// Zero if it is free. An owner from before a fork counts as none.
    owner: AtomicU64,
    waiters: AtomicUsize,
    released: PerProcess<(sync::Mutex<()>, Condvar)>,
}

impl Mutex {
    fn id(&self) -> LockId {
        (0, std::ptr::from_ref(self) as u64)
    }

    fn try_take(&self, me: Caller) -> bool {
        let if_free = |owner| (!is_of_this_process(owner)).then_some(me);
        self.owner.fetch_update(SeqCst, SeqCst, if_free).is_ok()
    }

    /// Runs without the GIL.
    fn take_within(&self, me: Caller, limit: Duration) -> bool {
        let (guard, released) = self.released.get_or_default();
        // Pairs with `release`: either it sees the waiter, or the waiter sees the mutex free.
        self.waiters.fetch_add(1, SeqCst);
        let waited = released.wait_timeout_while(unpoisoned(guard), limit, |()| !self.try_take(me));
        let is_taken = !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out();
        self.waiters.fetch_sub(1, SeqCst);
        is_taken
    }

    fn wait_for(&self, py: Python<'_>, me: Caller, timeout: Option<Duration>) -> PyResult<bool> {
        let started = Instant::now();
        loop {
            let left = timeout.map_or(Duration::MAX, |it| it.saturating_sub(started.elapsed()));
            if left.is_zero() {
                return Ok(false);
            }
            if self.owner.load(SeqCst) == me {
                return Err(reentered());
            }
            let is_taken = match is_under_gevent(py)? {
                true => sleep(py, left.min(GREENLET_PAUSE)).map(|()| self.try_take(me))?,
                false => py.detach(|| self.take_within(me, left.min(LONGEST_SLEEP))),
            };
            if is_taken {
                return Ok(true);
            }
            py.check_signals()?;
        }
    }
}

#[pymethods]
impl Mutex {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[pyo3(signature = (timeout = None))]
    fn acquire(&self, py: Python<'_>, timeout: Option<&Object<'_>>) -> PyResult<bool> {
        let me = caller(py)?;
        let is_taken = self.try_take(me) || self.wait_for(py, me, time::timeout(timeout)?)?;
        if is_taken {
            HELD.with_borrow_mut(|held| held.push((me, self.id())));
        }
        Ok(is_taken)
    }

    fn release(&self) {
        forget(self.id());
        self.owner.store(0, SeqCst);
        if self.waiters.load(SeqCst) > 0 {
            let (guard, released) = self.released.get_or_default();
            drop(unpoisoned(guard));
            released.notify_one();
        }
    }

    #[getter]
    fn is_mine(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.owner.load(SeqCst) == caller(py)?)
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        self.acquire(py, None).map(drop)
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(&self, _kind: &Object<'_>, _error: &Object<'_>, _traceback: &Object<'_>) {
        // In a child that was forked inside the block, another thread may hold it by now.
        let is_inherited = HELD.with_borrow(|held| {
            let mut holders = held.iter().filter(|&&(_, lock)| lock == self.id());
            holders.next_back().is_some_and(|&(holder, _)| !is_of_this_process(holder))
        });
        if is_inherited { forget(self.id()) } else { self.release() }
    }
}

#[pyclass(module = "stowq._native", frozen)]
pub struct NamedLock {
    path: PathBuf,
    /// A forked child finds it empty, so it holds nothing and releases nothing.
    state: PerProcess<sync::Mutex<LockState>>,
}

#[derive(Default)]
struct LockState {
    open: Option<core::NamedLock>,
    /// Set inside `with`.
    noted_as: Option<LockId>,
}

impl NamedLock {
    fn state(&self) -> MutexGuard<'_, LockState> {
        unpoisoned(self.state.get_or_default())
    }

    /// Takes the open file out of the state, so that no Python code runs under its mutex.
    fn take_or_open(&self, py: Python<'_>) -> PyResult<core::NamedLock> {
        let open = self.state().open.take();
        let lock = open.map_or_else(|| py.detach(|| core::NamedLock::open(&self.path)), Ok);
        lock.map_err(|error| raised(py, &error))
    }
}

#[pymethods]
impl NamedLock {
    #[new]
    fn new(path: PathBuf) -> Self {
        Self { path, state: PerProcess::new() }
    }

    #[pyo3(signature = (*, shared = false))]
    fn try_acquire(&self, py: Python<'_>, shared: bool) -> PyResult<bool> {
        let lock = self.take_or_open(py)?;
        let is_held = lock.try_acquire(shared).map_err(|error| raised(py, &error))?;
        if is_held {
            self.state().open = Some(lock);
        }
        Ok(is_held)
    }

    fn release(&self) {
        if let Some(lock) = std::mem::take(&mut *self.state()).noted_as {
            forget(lock);
        }
    }

    fn holder(&self, py: Python<'_>) -> PyResult<Option<u32>> {
        core::NamedLock::holder(&self.path).map_err(|error| raised(py, &error))
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        let lock = py.detach(|| core::NamedLock::open(&self.path)).map_err(|e| raised(py, &e))?;
        let note = (caller(py)?, lock.identity().map_err(|error| raised(py, &error))?);
        if HELD.with_borrow(|held| held.contains(&note)) {
            return Err(reentered());
        }
        let pause = |duration| {
            log_notices(py)?;
            sleep(py, duration)
        };
        let taken = lock.acquire(pause, || is_overdue(py));
        if !matches!(taken, Ok(Ok(()))) {
            log_notices(py)?;
        }
        taken?.map_err(|error| raised(py, &error))?;
        HELD.with_borrow_mut(|held| held.push(note));
        *self.state() = LockState { open: Some(lock), noted_as: Some(note.1) };
        Ok(())
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(&self, _kind: &Object<'_>, _error: &Object<'_>, _traceback: &Object<'_>) {
        self.release();
    }
}
