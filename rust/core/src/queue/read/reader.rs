//! `Reader`: receiving one group's messages.
//!
//! A waiting receive is a poll, repeated whenever the queue's `ready` event is notified or the
//! poll's local timer ends. An event loop polls, and waits on `pollable` in between. A receive that
//! is interrupted or times out has claimed nothing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::claim::{Claim, Holder, LocalHolder};
use super::delivery::{Delivery, Offer, Taken};
use super::poll::{POLL_LIMIT, Request, has_full_batch, poll};
use super::terms::{BatchLimit, Kinds, Policy, Terms};
use crate::control::{Seat, Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::journal::MAX_POSITION;
use crate::ledger::{Event, Ledger, Token};
use crate::queue::handle::Handle;
use crate::queue::state::lanes::Lanes;
use crate::queue::state::leases;
use crate::queue::store::Store;
use crate::queue::watch::Check;
use crate::sys::{Micros, Permit, Pollable};

/// What a reader that asks gets.
pub enum Answer {
    Claim(Arc<Claim>),
    Offer(Box<Offer>),
    Nothing,
}

/// Clones are the same reader. It closes when told to, or with its last clone or claim.
#[derive(Clone)]
pub struct Reader {
    holder: Arc<Holder>,
    group: Arc<str>,
}

impl Reader {
    pub(in crate::queue) fn open(
        handle: &Arc<Handle>,
        group: &str,
        policy: Policy,
        wait_options: WaitOptions<'_>,
    ) -> Result<Self> {
        policy.retry.check()?;
        if policy.lends && policy.lease.is_none() {
            return Err(Error::Invalid("a reader that lends needs a lease".into()));
        }
        let (local, wait) = handle.enter(wait_options)?;
        let id = local.store().locked(&wait, |state| {
            if policy.asks && !state.journals().limits().by_kind {
                return Err(Error::Invalid(
                    "a reader can ask only in a queue that has kinds".into(),
                ));
            }
            // A server whose settings are out of date must not bring a deleted group back.
            if policy.lends { state.group_id(group) } else { state.join_group(group) }
        })?;
        let number = local.store().control().sys().serial();
        let terms = Terms { id, number, policy, partitions: u64::MAX.into(), end: u64::MAX.into() };
        Ok(Self { holder: Arc::new(Holder::new(Arc::clone(handle), terms)), group: group.into() })
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    pub fn is_closed(&self) -> bool {
        self.holder.is_closed()
    }

    /// Releases what it holds. No attempt is counted.
    pub fn close(&self, wait_options: WaitOptions<'_>) {
        self.holder.close(wait_options);
    }

    /// Waits for a message, and then up to `linger` for enough to fill `limit`. None if the time is
    /// up.
    pub fn receive(
        &self,
        limit: BatchLimit,
        linger: Micros,
        wait_options: WaitOptions<'_>,
    ) -> Result<Option<Arc<Claim>>> {
        self.check_receive(limit)?;
        let (handle, local, wait) = self.holder.enter(wait_options)?;
        let store = handle.store();
        let (may_wait, mut permit) = (wait_options.timeout != Some(Duration::ZERO), None);
        let taken = wait.retry_on(store.control().ready(), || {
            if linger > 0 {
                // Nothing is claimed while it lingers, so an interrupt takes nothing.
                if let Err(retry_in) = poll(store, self.request(local, BatchLimit::PEEK), &wait)? {
                    return Ok(Err(retry_in));
                }
                let until = store.control().sys().monotonic() + linger.min(wait.left());
                wait.until(until).retry_on(store.control().ready(), || {
                    let is_full = store
                        .locked(&wait, |state| has_full_batch(state, self.terms().id, limit))?;
                    Ok(if is_full { Ok(()) } else { Err(Micros::MAX) })
                })?;
            }
            match poll(store, self.request(local, limit), &wait)? {
                // One that lingers passes over messages that the others would take.
                Err(retry_in) if may_wait && linger == 0 && permit.is_none() => {
                    let had_to_wait = self.stand_in_line(store, &mut permit, &wait)?;
                    Ok(Err(if had_to_wait { 0 } else { retry_in }))
                }
                polled => Ok(polled),
            }
        })?;
        Ok(taken.map(|taken| self.claim(store, local, taken)))
    }

    /// Keeps a message from waking every one of many waiting threads. A few have a permit and wait
    /// for messages, and each that leaves lets the next one poll. False if a permit was free.
    ///
    /// The others still poll at `Wait::BACKSTOP`, in case their terms let them take more.
    fn stand_in_line(
        &self,
        store: &Store,
        permit: &mut Option<Permit>,
        wait: &Wait<'_>,
    ) -> Result<bool> {
        let waiters = store.waiters(self.terms().id);
        *permit = waiters.acquire(0);
        if permit.is_some() {
            return Ok(false);
        }
        wait.check(false)?;
        *permit = waiters.acquire(wait.left().min(Wait::BACKSTOP));
        // A signal does not end that wait, so one may have come.
        wait.check(true).map(|()| true)
    }

    /// For a reader that asks: claims the next message if its kind is allowed or it is among
    /// `permit`, and otherwise offers it. It waits for no message.
    pub fn take(&self, permit: Option<Kinds<'_>>, wait_options: WaitOptions<'_>) -> Result<Answer> {
        let (handle, local, wait) = self.holder.enter(wait_options)?;
        let request = Request { permit, ..self.request(local, BatchLimit::ONE) };
        Ok(match poll(handle.store(), request, &wait)? {
            Ok(Taken { offer: Some(offer), .. }) => Answer::Offer(offer),
            Ok(taken) => Answer::Claim(self.claim(handle.store(), local, taken)),
            Err(_) => Answer::Nothing,
        })
    }

    /// Lets `take` claim messages of `kind` with no permit. The reader may forget that, as it may a
    /// `pass_over`, and then offers them again.
    pub fn allow(&self, kind: &str) -> Result<()> {
        self.with_lanes(|lanes| _ = lanes.allowed.insert(kind.into()))
    }

    /// Has `take` pass over these messages before the time `until`.
    pub fn pass_over(&self, kinds: Kinds<'_>, until: Micros) -> Result<()> {
        self.with_lanes(|lanes| {
            lanes.allowed.remove(kinds.kind);
            lanes.selection.block(kinds.scope(), until);
        })
    }

    /// For a topic's partition: has it claim nothing from `end` on, and fail with `Repartitioned`
    /// once the topic has more than `partitions`. A wait that is under way does not notice.
    pub fn bound(&self, partitions: u64, end: Option<u64>) -> Result<()> {
        let (handle, ..) = self.holder.enter(WaitOptions::NO_WAIT)?;
        let _no_poll = handle.store().private_state();
        self.terms().partitions.store(partitions, Relaxed);
        self.terms().end.store(end.unwrap_or(u64::MAX), Relaxed);
        Ok(())
    }

    fn with_lanes(&self, change: impl FnOnce(&mut Lanes)) -> Result<()> {
        let (handle, ..) = self.holder.enter(WaitOptions::NO_WAIT)?;
        handle.store().private_state().lanes_of(self.terms().id, self.terms().number).map(change);
        Ok(())
    }

    fn check_receive(&self, limit: BatchLimit) -> Result<()> {
        assert!(limit.items > 0);
        match self.terms().policy.asks {
            true => Err(Error::Invalid("a reader that asks receives only through take".into())),
            false => Ok(()),
        }
    }

    /// For an event loop: claims what it can at once. `Busy` means that there was no time to find
    /// out. After that, or None, `pollable` tells when to poll again.
    pub fn poll(&self, limit: BatchLimit) -> Result<Option<Arc<Claim>>> {
        self.check_receive(limit)?;
        Ok(self.poll_briefly(limit)?.map(|(store, local, taken)| self.claim(store, local, taken)))
    }

    /// Claims nothing. None if no message is ready, or else whether enough seem to be to fill
    /// `limit`.
    pub fn peek(&self, limit: BatchLimit) -> Result<Option<bool>> {
        let (store, ..) = match self.poll_briefly(BatchLimit::PEEK) {
            Ok(None) | Err(Error::Busy(_)) => return Ok(None),
            Ok(Some(found)) => found,
            Err(error) => return Err(error),
        };
        let wait = Wait::strict(store.control().sys(), POLL_LIMIT);
        match store.locked(&wait, |state| has_full_batch(state, self.terms().id, limit)) {
            Err(Error::Busy(_)) => Ok(Some(false)),
            is_full => is_full.map(Some),
        }
    }

    /// What an event loop waits on: it is readable while `poll` is worth calling, until the close.
    pub fn pollable(&self, wait_options: WaitOptions<'_>) -> Result<Pollable> {
        let (handle, local, wait) = self.holder.enter(wait_options)?;
        let check = || -> Check {
            let terms = Arc::clone(self.holder.terms());
            Box::new(move |store, wait, may_sync| {
                let (limit, permit, watch) = (BatchLimit::PEEK, None, None);
                let request = Request { terms: &terms, limit, permit, may_sync, watch };
                Ok(poll(store, request, wait)?.err())
            })
        };
        handle.pollable(local.watch(), check, &wait)
    }

    /// Takes over, at the same attempt, a message that the process in the seat `holder` holds.
    pub fn adopt(
        &self,
        holder: Seat,
        position: u64,
        wait_options: WaitOptions<'_>,
    ) -> Result<Option<Arc<Claim>>> {
        let (handle, local, wait) = self.holder.enter(wait_options)?;
        let store = handle.store();
        let taken = store.locked(&wait, |state| {
            let now = state.now();
            state.with_group(self.terms().id, |group, journals| {
                let mut delivery =
                    Delivery::new(group, journals, self.terms(), now, (BatchLimit::ONE, None));
                delivery.take_over(holder, position)?;
                Ok(delivery.finish())
            })
        })?;
        Ok((!taken.slices.is_empty()).then(|| self.claim(store, local, taken)))
    }

    /// Acks a message that this reader holds. One that is settled already is ignored.
    pub fn ack(&self, position: u64, wait_options: WaitOptions<'_>) -> Result<()> {
        self.ack_chosen(wait_options, |ledger, seat| {
            let entry = ledger.entry(position);
            let is_ours =
                |&token: &Token| ledger.hold(token).is_some_and(|h| self.terms().owns(h, seat));
            match entry.and_then(|entry| entry.token()).filter(is_ours) {
                Some(token) => Ok(vec![(position..position + 1, token)]),
                None if entry.is_none()
                    && !ledger.is_untouched(position)
                    && position < MAX_POSITION =>
                {
                    Ok(Vec::new())
                }
                None => Err(Error::LeaseLost(position)),
            }
        })
    }

    /// Acks all that this reader holds below `end`.
    pub fn ack_up_to(&self, end: u64, wait_options: WaitOptions<'_>) -> Result<()> {
        self.ack_chosen(wait_options, |ledger, seat| {
            Ok(ledger.held_below(end, |hold| self.terms().owns(hold, seat)))
        })
    }

    /// Acks the runs of positions that `choose` picks from the ledger, each with the claim that
    /// holds it.
    fn ack_chosen(
        &self,
        wait_options: WaitOptions<'_>,
        choose: impl Fn(&Ledger, Seat) -> Result<Vec<(Range<u64>, Token)>>,
    ) -> Result<()> {
        let (handle, local, wait) = self.holder.enter(wait_options)?;
        handle.store().locked(&wait, |state| {
            let now = state.now();
            let chosen = state.with_group(self.terms().id, |group, journals| {
                leases::expire(group, journals, now);
                Ok(choose(group.ledger(), journals.control().seat).inspect(|chosen| {
                    for (run, _) in chosen {
                        group.record(Event::Ack { first: run.start, count: run.end - run.start });
                    }
                }))
            })??;
            local.mark_acked(chosen);
            Ok(())
        })
    }

    /// Polls once, and waits neither for the disk nor for long on the lock.
    fn poll_briefly(&self, limit: BatchLimit) -> Result<Option<(&Store, &LocalHolder, Taken)>> {
        let (handle, local, wait) = self.holder.enter(WaitOptions::NO_WAIT)?;
        let store = handle.store();
        let request = Request { may_sync: false, ..self.request(local, limit) };
        match poll(store, request, &wait.strictly(POLL_LIMIT)) {
            Err(busy @ Error::Busy(_)) => {
                request.watch.inspect(|watch| watch.arm(0));
                Err(busy)
            }
            polled => Ok(polled?.ok().map(|taken| (store, local, taken))),
        }
    }

    fn terms(&self) -> &Terms {
        self.holder.terms()
    }

    fn request<'a>(&'a self, local: &'a LocalHolder, limit: BatchLimit) -> Request<'a> {
        Request {
            terms: self.terms(),
            limit,
            permit: None,
            may_sync: true,
            watch: local.watch().get().map(Arc::as_ref),
        }
    }

    fn claim(&self, store: &Store, local: &LocalHolder, taken: Taken) -> Arc<Claim> {
        local.add_claim(&self.holder, store.control().seat, taken)
    }
}
