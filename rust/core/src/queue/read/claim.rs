//! `Claim`: the messages of one receive. `Holder`: the reader that holds them.
//!
//! The ledger alone says who holds a message, and every settling checks the claim's token against
//! it. So a claim whose lease has ended settles nothing. The states kept here only remember what
//! this process has done. A claim keeps its holder open, and so the queue.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::delivery::{Slice, Slices, Taken};
use super::loans::Loan;
use super::poll::POLL_LIMIT;
use super::settle::{Verdict, record_verdict};
use super::terms::Terms;
use crate::control::{Seat, Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::ledger::{Ledger, Token};
use crate::queue::handle::{Handle, LocalHandle};
use crate::queue::item::{Record, RecordView};
use crate::queue::state::leases;
use crate::queue::watch::Watch;
use crate::sys::{Micros, PerProcess, unpoisoned};

// What became of a message. It changes only under the main lock, so `Relaxed` is enough.
const HELD: u8 = 0;
const ACKED: u8 = 1;
/// Nacked, released or rejected.
const GIVEN_UP: u8 = 2;
/// It went back because an earlier message of its key did.
const RETURNED: u8 = 3;

/// What the clones of one `Reader`, and its claims, share. It closes with the last of them.
pub(super) struct Holder {
    handle: Arc<Handle>,
    terms: Arc<Terms>,
    closed: AtomicBool,
    local: PerProcess<LocalHolder>,
}

/// The part of a holder that belongs to one process.
#[derive(Default)]
pub(super) struct LocalHolder {
    claims: Mutex<Claims>,
    watch: OnceLock<Arc<Watch>>,
}

/// The claims that the program can still reach, so that an ack by position shows in them.
#[derive(Default)]
struct Claims {
    by_token: FxHashMap<Token, Weak<Claim>>,
    /// The size at which dropped claims are next removed.
    purge_at: usize,
}

impl Holder {
    pub fn new(handle: Arc<Handle>, terms: Terms) -> Self {
        Self { handle, terms: Arc::new(terms), closed: false.into(), local: PerProcess::new() }
    }

    pub fn terms(&self) -> &Arc<Terms> {
        &self.terms
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst) || self.handle.is_closed()
    }

    /// As `Handle::enter`, with a wait that this holder's close ends too.
    pub fn enter<'a>(
        &'a self,
        wait_options: WaitOptions<'a>,
    ) -> Result<(&'a LocalHandle, &'a LocalHolder, Wait<'a>)> {
        let (handle, wait) = self.handle.enter(wait_options)?;
        let wait = wait.unless_closed(&self.closed);
        wait.check_open()?;
        let local = self.local.get_or_try(|| {
            handle.add_reader(self.terms.number, self.terms.id);
            Ok::<_, Error>(LocalHolder::default())
        })?;
        Ok((handle, local, wait))
    }

    pub fn close(&self, wait_options: WaitOptions<'_>) {
        self.closed.store(true, SeqCst);
        let (Some(local), Some(handle)) = (self.local.get(), self.handle.local()) else { return };
        local.watch.get().inspect(|watch| watch.close());
        handle.close_reader(self.terms.number, wait_options);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.close(WaitOptions::NO_WAIT);
    }
}

impl LocalHolder {
    /// The reader's watch, once an event loop has asked for it.
    pub fn watch(&self) -> &OnceLock<Arc<Watch>> {
        &self.watch
    }

    /// Makes a claim of what `holder` has `taken` in `seat`.
    pub fn add_claim(&self, holder: &Arc<Holder>, seat: Seat, taken: Taken) -> Arc<Claim> {
        let claim = Arc::new(Claim::new(Arc::clone(holder), seat, taken));
        let claims = &mut *unpoisoned(&self.claims);
        if claims.by_token.len() >= claims.purge_at {
            claims.by_token.retain(|_, claim| claim.strong_count() > 0);
            claims.purge_at = 2 * claims.by_token.len() + 8;
        }
        claims.by_token.insert(claim.token, Arc::downgrade(&claim));
        claim
    }

    /// Shows in their claims that these runs of positions were acked through the reader.
    pub fn mark_acked(&self, acked: Vec<(Range<u64>, Token)>) {
        let claims = unpoisoned(&self.claims);
        for (run, token) in acked {
            let claim = claims.by_token.get(&token).and_then(Weak::upgrade);
            claim.inspect(|claim| claim.mark_acked(&run));
        }
    }
}

/// The messages of a claim that a verdict is for.
#[derive(Clone, Copy, Debug)]
pub enum Which {
    /// By index.
    One(usize),
    /// All that is not settled, and has not gone back.
    Rest,
}

/// The messages of one receive, in order.
pub struct Claim {
    holder: Arc<Holder>,
    /// The seat that made the claim. A forked child has another, and cannot settle it.
    seat: Seat,
    token: Token,
    stamp: u64,
    slices: Slices,
    states: SmallVec<[AtomicU8; 8]>,
}

impl Claim {
    fn new(holder: Arc<Holder>, seat: Seat, Taken { token, stamp, slices, .. }: Taken) -> Self {
        let count = slices.last().map_or(0, |last| last.before + last.len());
        Self {
            holder,
            seat,
            token,
            stamp,
            slices,
            states: (0..count).map(|_| HELD.into()).collect(),
        }
    }

    #[allow(clippy::len_without_is_empty)] // It never is.
    pub fn len(&self) -> usize {
        self.states.len()
    }

    /// Whether nothing else keeps its reader open.
    pub fn is_last_of_its_reader(&self) -> bool {
        Arc::strong_count(&self.holder) == 1
    }

    fn slice(&self, index: usize) -> (&Slice, usize) {
        let slice = &self.slices[self.slices.partition_point(|slice| slice.before <= index) - 1];
        (slice, index - slice.before)
    }

    pub fn record(&self, index: usize) -> Record {
        let (slice, within) = self.slice(index);
        Record { page: Arc::clone(&slice.page), index: slice.index + within }
    }

    pub fn views(&self) -> impl Iterator<Item = RecordView<'_>> {
        self.slices.iter().flat_map(|slice| {
            (slice.index..slice.index + slice.len()).map(|index| RecordView(slice.page.get(index)))
        })
    }

    pub fn position(&self, index: usize) -> u64 {
        let (slice, within) = self.slice(index);
        slice.positions.start + within as u64
    }

    /// What settles the message, if its reader lends.
    pub fn loan(&self, index: usize) -> Loan {
        Loan { position: self.position(index), token: self.token.0, stamp: self.stamp }
    }

    /// Which attempt this delivery is. The first is 1.
    pub fn attempt(&self, index: usize) -> u32 {
        self.slice(index).0.attempt
    }

    /// Whether the program has acked, nacked, released or rejected the message.
    pub fn is_settled(&self, index: usize) -> bool {
        matches!(self.states[index].load(Relaxed), ACKED | GIVEN_UP)
    }

    /// Whether, as far as this process knows, it is still this claim's.
    pub fn is_held(&self, index: usize) -> bool {
        self.states[index].load(Relaxed) == HELD
    }

    /// Applies `verdict` to all of `which`, or on `LeaseLost` to none.
    pub fn settle(
        &self,
        which: Which,
        verdict: Verdict<'_>,
        wait_options: WaitOptions<'_>,
    ) -> Result<()> {
        self.settle_within(which, verdict, wait_options, None)
    }

    /// `settle` for an event loop. It fails with `Busy`, and changes nothing, rather than wait.
    pub fn try_settle(&self, which: Which, verdict: Verdict<'_>) -> Result<()> {
        self.settle_within(which, verdict, WaitOptions::NO_WAIT, Some(POLL_LIMIT))
    }

    /// With a `limit`, the wait for the lock is strict.
    fn settle_within(
        &self,
        which: Which,
        verdict: Verdict<'_>,
        wait_options: WaitOptions<'_>,
        limit: Option<Micros>,
    ) -> Result<()> {
        if self.unsettled(which, &verdict)?.is_empty() {
            return Ok(());
        }
        let (handle, _, mut wait) = self.holder.enter(wait_options)?;
        if let Some(limit) = limit {
            wait = wait.strictly(limit);
        }
        let (terms, seat) = (self.holder.terms(), handle.store().control().seat);
        handle.store().locked(&wait, |state| {
            // Asked again under the lock, since another thread may have settled them meanwhile.
            let (indexes, now) = (self.unsettled(which, &verdict)?, state.now());
            let runs = self.runs(indexes.clone());
            let outcome = state.with_group(terms.id, |group, journals| {
                leases::expire(group, journals, now);
                let lost =
                    runs.iter().find_map(|run| self.first_lost(group.ledger(), seat, run.clone()));
                // `LeaseLost` is an inner error, so that the leases that just expired are still
                // appended.
                Ok(match lost {
                    Some(position) => Err(Error::LeaseLost(position)),
                    None => Ok(record_verdict(
                        (group, journals, now),
                        (&terms.policy, self.token),
                        &runs,
                        verdict,
                    )),
                })
            })?;
            let mut returned = outcome?;
            let settled = match verdict {
                Verdict::Extend(_) => return Ok(()),
                Verdict::Ack => ACKED,
                _ => GIVEN_UP,
            };
            let held = indexes.filter(|&index| self.is_held(index));
            held.for_each(|index| self.states[index].store(settled, Relaxed));
            if !returned.is_empty() {
                returned.sort_unstable();
                self.mark(RETURNED, |position| returned.binary_search(&position).is_ok());
            }
            Ok(())
        })
    }

    pub fn has_reader_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.holder, &other.holder)
    }

    /// Acks messages of one reader's claims, each given by its index, with one write. One that is
    /// no longer held is left out, and `is_settled` tells afterwards.
    pub fn ack_held(messages: &[(&Self, usize)], wait_options: WaitOptions<'_>) -> Result<()> {
        let Some((first, _)) = messages.first() else { return Ok(()) };
        assert!(messages.iter().all(|(claim, _)| claim.has_reader_of(first)));
        let (handle, _, wait) = first.holder.enter(wait_options)?;
        let (terms, seat) = (first.holder.terms(), handle.store().control().seat);
        handle.store().locked(&wait, |state| {
            let (now, mut acked) = (state.now(), Vec::with_capacity(messages.len()));
            state.with_group(terms.id, |group, journals| {
                leases::expire(group, journals, now);
                for &(claim, index) in messages.iter().filter(|it| it.0.is_held(it.1)) {
                    let run = claim.position(index)..claim.position(index) + 1;
                    if claim.first_lost(group.ledger(), seat, run.clone()).is_none() {
                        let by = (&terms.policy, claim.token);
                        record_verdict((group, journals, now), by, &[run], Verdict::Ack);
                        acked.push(&claim.states[index]);
                    }
                }
                Ok(())
            })?;
            acked.iter().for_each(|known| known.store(ACKED, Relaxed));
            Ok(())
        })
    }

    /// The first position of `run` that `ledger` does not have as this claim's, in `seat`.
    fn first_lost(&self, ledger: &Ledger, seat: Seat, run: Range<u64>) -> Option<u64> {
        let is_ours = |hold| seat == self.seat && self.holder.terms().owns(hold, seat);
        match ledger.hold(self.token).is_some_and(is_ours) {
            true => ledger.first_not_held(run, self.token),
            false => Some(run.start),
        }
    }

    /// The indexes that `which` leaves to be settled. An ack may be repeated.
    fn unsettled(&self, which: Which, verdict: &Verdict<'_>) -> Result<Range<usize>> {
        let Which::One(index) = which else {
            let first = (0..self.len()).find(|&index| self.is_held(index));
            return Ok(first.map_or(0..0, |first| first..self.len()));
        };
        match (self.states[index].load(Relaxed), verdict) {
            (HELD, _) => Ok(index..index + 1),
            (ACKED, Verdict::Ack) => Ok(0..0),
            _ => Err(Error::LeaseLost(self.position(index))),
        }
    }

    /// The positions of those among `indexes` that are held, as runs.
    fn runs(&self, indexes: Range<usize>) -> SmallVec<[Range<u64>; 1]> {
        let mut runs: SmallVec<[Range<u64>; 1]> = SmallVec::new();
        let first =
            self.slices.partition_point(|slice| slice.before + slice.len() <= indexes.start);
        for slice in self.slices[first..].iter().take_while(|slice| slice.before < indexes.end) {
            let within =
                indexes.start.max(slice.before)..indexes.end.min(slice.before + slice.len());
            for index in within.filter(|&index| self.is_held(index)) {
                let position = slice.positions.start + (index - slice.before) as u64;
                match runs.last_mut() {
                    Some(run) if run.end == position => run.end += 1,
                    _ => runs.push(position..position + 1),
                }
            }
        }
        runs
    }

    fn mark(&self, state: u8, applies: impl Fn(u64) -> bool) {
        let positions = self.slices.iter().flat_map(|slice| slice.positions.clone());
        for (position, known) in positions.zip(&self.states) {
            if known.load(Relaxed) == HELD && applies(position) {
                known.store(state, Relaxed);
            }
        }
    }

    fn mark_acked(&self, acked: &Range<u64>) {
        for slice in &self.slices {
            let Range { start, end } = slice.positions;
            for position in start.max(acked.start)..end.min(acked.end) {
                self.states[slice.before + (position - start) as usize].store(ACKED, Relaxed);
            }
        }
    }
}
