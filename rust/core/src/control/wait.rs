//! How long a call may wait, and what ends the wait early.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::bell::{Bell, Ticket};
use crate::error::{Error, Result};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, SECOND, Slept, Sys};

/// How often a busy wait asks its caller whether to go on.
const ASK_EVERY: Micros = 50 * MILLISECOND;

/// What the caller of a waiting call allows.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    /// None waits for ever.
    pub timeout: Option<Duration>,
    /// Asked after a signal and now and then, with no lock held. False ends the wait.
    pub proceed: &'a dyn Fn() -> bool,
    /// Asked while a lock is stalled. True says that a timeout of the caller's own has passed.
    pub is_overdue: &'a dyn Fn() -> bool,
}

impl Patience<'static> {
    pub const FOR_EVER: Self = Self { timeout: None, proceed: &|| true, is_overdue: &|| false };
    pub const NONE: Self = Self::up_to(Duration::ZERO);

    pub const fn up_to(timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..Self::FOR_EVER }
    }
}

#[derive(Clone)]
pub struct Wait<'a> {
    sys: &'a dyn Sys,
    deadline: Micros,
    /// Whether the deadline also binds the short waits for a lock, which then end in `Busy`.
    strict: bool,
    proceed: &'a dyn Fn() -> bool,
    is_overdue: &'a dyn Fn() -> bool,
    closed: [Option<&'a AtomicBool>; 2],
    asked_at: Cell<Option<Micros>>,
}

impl<'a> Wait<'a> {
    /// A lock that has not moved for this long is stalled. Up to then a timeout does not apply to
    /// it, so that `timeout=0` means "if it can be done now" even when a slow sync is in the way.
    pub const STALL: Micros = 3 * SECOND;
    /// The longest sleep, since a writer can die between publishing and ringing.
    pub const BACKSTOP: Micros = 200 * MILLISECOND;

    pub fn new(sys: &'a dyn Sys, patience: Patience<'a>) -> Self {
        let deadline = patience.timeout.map_or(Micros::MAX, |timeout| {
            let micros = timeout.as_nanos().div_ceil(1000).try_into().unwrap_or(Micros::MAX);
            sys.monotonic().saturating_add(micros)
        });
        let Patience { proceed, is_overdue, .. } = patience;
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

    /// For a caller that holds a lock or an event loop: short, and runs no foreign code.
    pub fn strict(sys: &'a dyn Sys, limit: Micros) -> Self {
        Self {
            deadline: sys.monotonic() + limit,
            strict: true,
            ..Self::new(sys, Patience::FOR_EVER)
        }
    }

    /// A strict wait that a close still ends.
    pub fn strictly(&self, limit: Micros) -> Self {
        Self { closed: self.closed, ..Self::strict(self.sys, limit) }
    }

    /// Also ends, with `Closed`, when `flag` is raised.
    pub fn unless(mut self, flag: &'a AtomicBool) -> Self {
        self.closed = [Some(flag), self.closed[0]];
        self
    }

    /// For what must be finished even if the handle is closed meanwhile.
    pub fn regardless(&self) -> Self {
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

    pub fn sleep(&self, bell: Bell<'_>, ticket: Ticket, at_most: Micros) -> Result<Slept> {
        self.check(false)?;
        let slept = bell.sleep(ticket, at_most.min(Self::BACKSTOP));
        self.check(slept == Slept::Signalled)?;
        Ok(slept)
    }

    /// A sleep that nothing rings for.
    pub fn pause(&self, duration: Micros) -> Result<()> {
        self.check(self.sys.sleep(&0.into(), 0, duration) == Slept::Signalled)
    }

    /// Calls `attempt` until it succeeds, sleeping on `bell` in between for no longer than each
    /// failure says. None means that the time is up.
    pub fn for_bell<T>(
        &self,
        bell: Bell<'_>,
        mut attempt: impl FnMut() -> Result<std::result::Result<T, Micros>>,
    ) -> Result<Option<T>> {
        // The first try takes no ticket, so that a busy queue never has a sleeper to wake.
        let mut ticket = None;
        loop {
            let retry_in = match attempt()? {
                Ok(done) => return Ok(Some(done)),
                Err(retry_in) => retry_in,
            };
            let left = self.left();
            if left <= 0 {
                return Ok(None);
            }
            ticket = match ticket {
                Some(ticket) if self.sleep(bell, ticket, retry_in.min(left))? == Slept::Woken => {
                    None
                }
                _ => Some(bell.ticket()),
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
