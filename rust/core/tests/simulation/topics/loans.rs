//! Messages that one process lends and any other settles.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use stowq_core::sys::{MILLISECOND, Micros, SECOND};
use stowq_core::{Delay, Error, Item, Loan, Policy, Queue, Reason, Result, Verdict, Write};

use super::{
    GROUP, Subject, alone, create, drain, options, policy, receive, replay, run_phases, store,
};
use crate::model::is_cache_lost;
use crate::require;
use crate::setup::{BRIEFLY, LONG};
use crate::worker::outcome;
use crate::world::{below, count, now, one_in, pause, pick, world};

/// No loan is extended for longer, since no phase lasts so long.
const LONGEST_LOAN: Micros = LONG / 100;

struct Lent {
    loan: Loan,
    boot: u32,
    lender: usize,
    /// It is good until then at least. Zero once a verdict may have ended it.
    good_until: Micros,
    /// How many verdicts that could end it have been given.
    verdicts: u32,
}

#[derive(Default)]
struct Model {
    lease: Micros,
    boot: Cell<u32>,
    lent: RefCell<Vec<Lent>>,
    /// By position, the stamp of the latest loan since the machine started.
    latest: RefCell<BTreeMap<u64, u64>>,
    confirmed: RefCell<BTreeSet<u64>>,
    acked: RefCell<BTreeSet<u64>>,
}

impl Model {
    fn lending(&self) -> Policy {
        Policy { lease: Some(self.lease), lends: true, ..policy() }
    }

    fn lend(&self, queue: &Queue) -> Result<()> {
        let reader = outcome("reader", queue.reader(GROUP, self.lending(), BRIEFLY))?;
        let Some(claim) = receive(&reader)? else { return Ok(()) };
        let (boot, lender) = (self.boot.get(), world(|world| world.running));
        for loan in (0..claim.len()).map(|index| claim.loan(index)) {
            let (lent, stamp) = (&mut *self.lent.borrow_mut(), loan.stamp as Micros);
            let has_another_holder = lent.iter().any(|other| {
                (other.boot, other.loan.position) == (boot, loan.position)
                    && (other.loan.stamp as Micros..other.good_until).contains(&stamp)
            });
            require!(!has_another_holder || is_cache_lost(), "promise 3: {loan:?} is lent twice");
            lent.push(Lent { loan, boot, lender, good_until: stamp + self.lease, verdicts: 0 });
            let latest = &mut *self.latest.borrow_mut();
            latest.insert(loan.position, loan.stamp.max(*latest.get(&loan.position).unwrap_or(&0)));
        }
        Ok(())
    }

    fn settle(&self, queue: &Queue) -> Result<()> {
        let all = self.lent.borrow().len();
        if all == 0 {
            return Ok(());
        }
        let index = all - 1 - below(all.min(pick(&[4, 100])));
        let reason = Reason { error: "bad", traceback: None };
        let verdict = pick(&[
            Verdict::Ack,
            Verdict::Nack(reason, None),
            Verdict::Release(Delay::For(0)),
            Verdict::Extend(self.lease),
        ]);
        let (extends, began) = (matches!(verdict, Verdict::Extend(_)), now());
        let Lent { loan, boot, lender, good_until, verdicts } = self.lent.borrow()[index];
        let is_old = boot != self.boot.get();
        let latest = self.latest.borrow().get(&loan.position).copied();
        let is_stale = latest.is_some_and(|latest| is_old || latest > loan.stamp);
        if !extends {
            let lent = &mut self.lent.borrow_mut()[index];
            (lent.good_until, lent.verdicts) = (0, verdicts + 1);
        }
        if matches!(verdict, Verdict::Ack) && (!is_stale || is_cache_lost()) {
            self.acked.borrow_mut().insert(loan.position);
        }
        let lost = queue.settle_loans(GROUP, (&[loan], &policy()), verdict, BRIEFLY);
        let is_good = outcome((loan, verdict), lost)?.is_empty();
        let lent = &mut self.lent.borrow_mut()[index];
        if is_cache_lost() {
            self.acked.borrow_mut().insert(loan.position);
        } else if is_stale {
            require!(!is_good, "promise 3: the stale {loan:?} is settled");
            count("stale loans");
        } else if !is_good {
            let may_have_ended =
                is_old || now() >= good_until || lent.verdicts > u32::from(!extends);
            require!(may_have_ended, "{loan:?} ends before its lease");
        } else if extends && lent.verdicts == 0 {
            lent.good_until = lent.good_until.max(began + self.lease);
        } else if world(|world| !world.processes[lender].is_alive) {
            count("loans of the dead");
        }
        Ok(())
    }

    /// Whatever is still lent comes back, also from before the machine last started.
    fn finish(&self, queue: &Queue) -> Result<()> {
        let missing = queue.reader("missing", self.lending(), BRIEFLY);
        require!(matches!(missing, Err(Error::NotFound(_))), "a reader that lends makes a group");
        if self.lent.borrow().iter().any(|it| it.boot < self.boot.get() && it.good_until > LONG) {
            count("loans of an earlier boot");
        }
        let reader = super::reader(queue, GROUP)?;
        pause(self.lease + LONGEST_LOAN);
        let acked = drain(&reader)?;
        self.acked.borrow_mut().extend(acked);
        let left = self.confirmed.borrow().difference(&self.acked.borrow()).next().copied();
        require!(left.is_none(), "promise 2: {left:?} never comes back");
        Ok(())
    }
}

impl Subject for Model {
    fn work(&self, queue: &Queue) -> Result<()> {
        match below(10) {
            ..2 => {
                let positions = store(queue, &mut Write::of(&Item::of(&[1; 200]))?)?;
                self.confirmed.borrow_mut().extend(positions);
                Ok(())
            }
            2..6 => self.lend(queue),
            _ => self.settle(queue),
        }
    }

    fn audit(&self, queue: &Queue) -> Result<()> {
        let stored = replay(queue)?.iter().map(|record| record.view().position()).collect();
        let (confirmed, acked) = (self.confirmed.borrow(), self.acked.borrow());
        let lost = confirmed.difference(&stored).find(|position| !acked.contains(position));
        require!(lost.is_none(), "promise 1: {lost:?} is gone, and no good loan has acked it");
        Ok(())
    }

    fn note_power_cut(&self) {
        self.boot.set(self.boot.get() + 1);
        self.latest.take();
    }
}

pub fn simulate() {
    if !one_in(4) {
        // The machine has been up for far longer than it will be after a power cut.
        world(|world| world.now += LONG);
    }
    create(options(&[("section_bytes", pick(&[1024, 8192]))]), true);
    let lease = pick(&[2 * MILLISECOND, 100 * MILLISECOND, 5 * SECOND]);
    let model = Rc::new(Model { lease, ..Model::default() });
    run_phases(&model);
    alone(move |queue| model.finish(queue));
}
