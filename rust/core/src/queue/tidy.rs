//! Giving disk space back: decide, sync the ledgers, copy what is live, check again, record it in
//! the manifest, and only then unlink. One process at a time does it, mostly outside the main lock.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;

use super::plan::Plan;
use super::state::State;
use super::store::Store;
use crate::control::{Wait, Word};
use crate::error::{Error, Result};
use crate::journal::{ITEMS, Journals, Manifest, Receipt, SectionWriter};
use crate::sys::{Access, DirFile, Micros, RESERVE_PIECE, SECOND};

/// The longest wait for another lock while the chores' is held.
const NESTED_WAIT: Micros = SECOND;
/// Freeing a large file is slow, so this many are held open until the main lock is given up.
const MAX_PINNED: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Routine,
    /// For a queue at rest: the newest sections go too.
    Thorough,
    /// Until `max_bytes` has room for a write of this size. `keep` gives way to that.
    RoomFor(u64),
}

impl Effort {
    pub fn lacking(self, journals: &Journals) -> u64 {
        match self {
            Self::RoomFor(bytes) => journals.lacking_bytes(bytes),
            _ => 0,
        }
    }
}

#[derive(Default)]
pub struct Tidied {
    pub has_room: bool,
    /// More will go as time passes, even if nothing else happens.
    pub waits_for_the_clock: bool,
    /// The longest that a plan held the main lock.
    pub planning: Micros,
}

/// A plan, and what it was decided on.
struct Decision {
    plan: Plan,
    manifest: Manifest,
    ledgers: Vec<Receipt>,
    rewinds: u64,
    ids_since: Micros,
}

enum Next {
    Act(Box<Decision>),
    /// The ledgers have more catching up to do.
    CatchUp,
    Rest,
}

impl Decision {
    /// The sections that are to go, by salt.
    fn doomed(&self) -> HashSet<u64> {
        let sources = self.plan.rewrite.iter().flat_map(|rewrite| &rewrite.sources);
        self.plan.deletions.iter().copied().chain(sources.map(|source| source.salt)).collect()
    }
}

impl State {
    fn decide(&mut self, effort: Effort, tidied: &mut Tidied) -> Result<Next> {
        let started = self.journals.control.sys().monotonic();
        self.journals.control.word(Word::Copying).store(0, SeqCst);
        tidied.has_room = effort.lacking(&self.journals) == 0;
        if tidied.has_room && matches!(effort, Effort::RoomFor(_)) {
            return Ok(Next::Rest);
        }
        let generation = self.journals.generation();
        let Some(plan) = self.plan(effort)? else { return Ok(Next::CatchUp) };
        let (journals, control) = (&self.journals, &self.journals.control);
        if generation == journals.generation() {
            tidied.planning = tidied.planning.max(control.sys().monotonic() - started);
        }
        tidied.has_room = effort.lacking(journals) == 0;
        tidied.waits_for_the_clock = plan.waits_for_the_clock;
        if plan.rewrite.is_none() && !plan.changes_the_manifest() {
            if effort == Effort::Thorough {
                journals.refit_reserve();
            }
            return Ok(Next::Rest);
        }
        if let Some((rewrite, cap)) = plan.rewrite.as_ref().zip(journals.limits.max_bytes) {
            // Over the cap, only the disk bounds the allowance.
            control.word(Word::Copying).store(rewrite.allowance.min(cap), SeqCst);
        }
        Ok(Next::Act(Box::new(Decision {
            plan,
            manifest: journals.manifest.clone(),
            ledgers: journals
                .manifest
                .ledgers()
                .map(|ledger| journals.promise(ledger.id))
                .collect(),
            rewinds: control.word(Word::Rewinds).load(SeqCst),
            ids_since: self.now - journals.limits.dedup_window,
        })))
    }

    /// Does nothing if the decision is out of date.
    fn carry_out(
        &mut self,
        decision: &Decision,
        mut copy: Option<&mut SectionWriter>,
    ) -> Result<()> {
        let Decision { plan, rewinds, .. } = decision;
        let target = plan.rewrite.as_ref().map(|rewrite| rewrite.id);
        if self.journals.control.word(Word::Rewinds).load(SeqCst) != *rewinds
            || target.is_some_and(|id| self.journals.manifest.find(id).is_none())
        {
            return Ok(());
        }
        let (doomed, stamps) =
            (decision.doomed(), plan.stamps.iter().copied().collect::<HashMap<_, _>>());
        let mut manifest = self.journals.manifest.clone();
        let stored = |manifest: &Manifest| {
            manifest.journal(ITEMS).sealed().iter().map(|s| s.count).sum::<u64>()
        };
        let stored_before = stored(&manifest);
        manifest.journals.retain(|journal| Some(journal.id) != plan.spent_journal);
        for journal in &mut manifest.journals {
            journal.sections.retain(|section| !doomed.contains(&section.salt));
            for section in &mut journal.sections {
                section.unsettled_since =
                    stamps.get(&section.salt).copied().or(section.unsettled_since);
            }
        }
        let has_copy = copy.is_some();
        let mut change = |journals: &mut Journals| {
            journals.change(manifest.clone(), |manifest| {
                if let (Some(id), Some(copy)) = (target, copy.as_mut()) {
                    let journal = manifest.journal_mut(id);
                    let section = copy.install(&journal.prefix())?;
                    let index =
                        journal.sealed().partition_point(|other| other.first < section.first);
                    journal.sections.insert(index, section);
                }
                manifest.pruned += stored_before - stored(manifest);
                Ok(())
            })
        };
        if !has_copy {
            return self.journals.with_reserve(change);
        }
        // A failed change takes the copy with it, so there is no second try.
        if self.journals.is_reserve_short() {
            self.journals.spend_reserve(RESERVE_PIECE);
        }
        change(&mut self.journals)
    }
}

impl Store {
    /// No foreign code runs while the chores' lock is held, so these waits are short and strict.
    pub(super) fn nested<'a>(&'a self, wait: &Wait<'a>) -> Wait<'a> {
        wait.strictly(NESTED_WAIT)
    }

    pub fn tidy(&self, effort: Effort, wait: &Wait<'_>) -> Result<Tidied> {
        let mut tidied = Tidied::default();
        // The lock is given up between rounds, so that a long job answers signals and `close`.
        while self.patiently(wait, || self.tidy_once(effort, &mut tidied, wait))? {
            wait.check(false)?;
            // The janitor also has syncs to do, and goes on at its next tick.
            if wait.is_strict() && wait.is_over() {
                return Err(Error::Busy(self.control.seat.pid()));
            }
        }
        Ok(tidied)
    }

    /// False when there was nothing to do.
    fn tidy_once(&self, effort: Effort, tidied: &mut Tidied, wait: &Wait<'_>) -> Result<bool> {
        let held = self.control.chores_lock().acquire(wait)?;
        if held.inherited {
            self.locked(&self.nested(wait), |state| state.journals.sweep())?;
        }
        let decision =
            match self.locked(&self.nested(wait), |state| state.decide(effort, tidied))? {
                Next::Act(decision) => decision,
                Next::Rest => return Ok(false),
                Next::CatchUp => return self.give_way(&self.nested(wait)).map(|()| true),
            };
        let mut outcome = self.act_on(&decision, wait);
        if matches!(outcome, Err(Error::DiskFull(_)))
            && self.locked(&self.nested(wait), |state| Ok(state.journals.spend_the_spare()))?
        {
            outcome = self.act_on(&decision, wait);
        }
        self.control.word(Word::Copying).store(0, SeqCst);
        self.locked(&self.nested(wait), |state| {
            state.journals.refit_reserve();
            Ok(())
        })?;
        outcome.map(|()| true)
    }

    fn act_on(&self, decision: &Decision, wait: &Wait<'_>) -> Result<()> {
        // Or a power cut could bring back a claim on a message that is gone.
        for ledger in &decision.ledgers {
            self.await_durable(ledger.clone(), &self.nested(wait))?;
        }
        let mut copy = None;
        if let Some(rewrite) = &decision.plan.rewrite {
            match self.copy_live(&decision.manifest, rewrite, decision.ids_since, wait)? {
                Ok(written) => copy = written,
                Err(salt) => {
                    self.private_state().left_alone.insert(salt, rewrite.room);
                    return Ok(());
                }
            }
        }
        let pinned = self.pin(decision);
        self.locked(&self.nested(wait), |state| state.carry_out(decision, copy.as_mut()))?;
        drop(pinned);
        Ok(())
    }

    fn pin(&self, decision: &Decision) -> Vec<DirFile> {
        let (doomed, items) = (decision.doomed(), decision.manifest.journal(ITEMS));
        let large =
            items.sealed().iter().filter(|s| s.length > 1 << 20 && doomed.contains(&s.salt));
        let open = |section| self.control.dir.create(&items.file_name(section), Access::Read).ok();
        large.take(MAX_PINNED).filter_map(open).collect()
    }
}
