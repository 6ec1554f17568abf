//! How long a call may wait, and what ends the wait early.
//!
//! A caller gives `WaitOptions`, and the core makes a `Wait` of them, which has the deadline. An
//! ordinary wait applies its deadline to a lock only once that is stalled. A strict wait, for a
//! caller that holds another lock or runs an event loop, always does, and fails with `Busy`.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::event_count::{EventCount, WaitKey};
use crate::error::{Error, Result};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, SECOND, Slept, Sys};

/// How often a wait asks its caller whether to go on.
const ASK_EVERY: Micros = 50 * MILLISECOND;

/// What the caller of a waiting call allows.
#[derive(Clone, Copy)]
pub struct WaitOptions<'a> {
    /// None waits for ever.
    pub timeout: Option<Duration>,
    /// Asked after a signal and now and then, with no lock held. False ends the wait.
    pub proceed: &'a dyn Fn() -> bool,
    /// Asked while a lock is stalled. True says that a timeout of the caller's own has passed.
    pub is_overdue: &'a dyn Fn() -> bool,
}

impl WaitOptions<'static> {
    pub const FOREVER: Self = Self { timeout: None, proceed: &|| true, is_overdue: &|| false };
    pub const NO_WAIT: Self = Self::up_to(Duration::ZERO);

    pub const fn up_to(timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..Self::FOREVER }
    }
}

#[derive(Clone)]
pub struct Wait<'a> {
    sys: &'a dyn Sys,
    deadline: Micros,
    /// Whether the deadline applies to every wait for a lock, and not only to a stalled one.
    strict: bool,
    proceed: &'a dyn Fn() -> bool,
    is_overdue: &'a dyn Fn() -> bool,
    /// The flags of the queue's handle, and of a reader or replay.
    closed: [Option<&'a AtomicBool>; 2],
    asked_at: Cell<Option<Micros>>,
}

impl<'a> Wait<'a> {
    /// A lock that has not moved for this long is stalled. Up to then a timeout does not apply to
    /// it, so that `timeout=0` means "if it can be done now" even when a slow sync is in the way.
    pub const STALL: Micros = 3 * SECOND;
    /// The longest sleep, since a writer can die between publishing and notifying.
    pub const BACKSTOP: Micros = 200 * MILLISECOND;

    pub fn new(sys: &'a dyn Sys, wait_options: WaitOptions<'a>) -> Self {
        let deadline = wait_options.timeout.map_or(Micros::MAX, |timeout| {
            let micros = timeout.as_nanos().div_ceil(1000).try_into().unwrap_or(Micros::MAX);
            sys.monotonic().saturating_add(micros)
        });
        let WaitOptions { proceed, is_overdue, .. } = wait_options;
        Self {
            sys,
            deadline,
            strict: false,
            proceed,
            is_overdue,
            closed: [None; 2],
            asked_at: None.into(),
        }
    }

    /// A strict wait of `limit`, which never calls the program's code.
    pub fn strict(sys: &'a dyn Sys, limit: Micros) -> Self {
        Self {
            deadline: sys.monotonic() + limit,
            strict: true,
            ..Self::new(sys, WaitOptions::FOREVER)
        }
    }

    /// A strict wait that a close still ends.
    pub fn strictly(&self, limit: Micros) -> Self {
        Self { closed: self.closed, ..Self::strict(self.sys, limit) }
    }

    /// Also ends, with `Closed`, when `flag` is raised.
    pub fn unless_closed(mut self, flag: &'a AtomicBool) -> Self {
        self.closed = [Some(flag), self.closed[0]];
        self
    }

    /// The same wait, for work that must be finished even if the handle is closed meanwhile.
    pub fn ignoring_close(&self) -> Self {
        Self { closed: [None; 2], ..self.clone() }
    }

    pub fn until(&self, deadline: Micros) -> Self {
        Self { deadline, ..self.clone() }
    }

    pub fn is_strict(&self) -> bool {
        self.strict
    }

    pub fn left(&self) -> Micros {
        match self.deadline {
            Micros::MAX => Micros::MAX,
            deadline => deadline - self.sys.monotonic(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.left() <= 0
    }

    pub fn check_open(&self) -> Result<()> {
        match self.closed.iter().flatten().any(|flag| flag.load(SeqCst)) {
            true => Err(Error::Closed),
            false => Ok(()),
        }
    }

    /// Gives the caller its chance to end the wait. No lock may be held.
    pub fn check(&self, signalled: bool) -> Result<()> {
        let now = self.sys.monotonic();
        let asked_at = self.asked_at.get().unwrap_or(now);
        let ask = signalled || now - asked_at >= ASK_EVERY || notices::any();
        self.asked_at.set(Some(if ask { now } else { asked_at }));
        if ask && !(self.proceed)() {
            return Err(Error::Interrupted);
        }
        self.check_open()
    }

    pub fn sleep(&self, event: EventCount<'_>, key: WaitKey, at_most: Micros) -> Result<Slept> {
        self.check(false)?;
        let slept = event.wait(key, at_most.min(Self::BACKSTOP));
        self.check(slept == Slept::Signalled)?;
        Ok(slept)
    }

    /// Sleeps for `duration`, or until a signal.
    pub fn pause(&self, duration: Micros) -> Result<()> {
        self.check(self.sys.wait(&0.into(), 0, duration) == Slept::Signalled)
    }

    /// Calls `attempt` until it succeeds, and waits on `event` in between. A failed attempt returns
    /// the longest time to wait before the next. None means that the deadline has passed.
    pub fn retry_on<T>(
        &self,
        event: EventCount<'_>,
        mut attempt: impl FnMut() -> Result<std::result::Result<T, Micros>>,
    ) -> Result<Option<T>> {
        // The first attempt, and the first after a wake-up, is made without registering as a
        // waiter. It usually succeeds, and notifiers are then spared a system call.
        let mut key = None;
        loop {
            let retry_in = match attempt()? {
                Ok(done) => return Ok(Some(done)),
                Err(retry_in) => retry_in,
            };
            let left = self.left();
            if left <= 0 {
                return Ok(None);
            }
            key = match key {
                Some(key) if self.sleep(event, key, retry_in.min(left))? == Slept::Woken => None,
                _ => Some(event.prepare_wait()),
            };
        }
    }

    /// For a wait on a lock that `pid` has held for `STALL` or more: logs that, unless the wait
    /// `has_logged`, and fails if the caller's time is up.
    pub fn report_stall(&self, pid: u32, has_logged: &mut bool) -> Result<()> {
        if !std::mem::replace(has_logged, true) {
            notices::post(describe_stall(self.sys, pid));
        }
        self.end_if_overdue(pid)
    }

    pub(super) fn end_if_overdue(&self, pid: u32) -> Result<()> {
        match self.is_over() || (self.is_overdue)() {
            true => Err(Error::Stalled(format!("timed out: {}", describe_stall(self.sys, pid)))),
            false => Ok(()),
        }
    }
}

pub(super) fn describe_stall(sys: &dyn Sys, pid: u32) -> String {
    format!(
        "process {pid} holds a lock of the queue {} and is not letting go. If it is stopped, \
         continue it or kill it",
        sys.path().display()
    )
}
