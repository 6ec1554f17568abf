//! One garbage collection, as passes that each carry out one plan. A pass:
//!
//! 1. plans, under the main lock;
//! 2. syncs the ledgers, so that no power cut brings back a claim on a deleted message;
//! 3. copies the live records of the sections to compact;
//! 4. checks, under the lock again, that no seek or new group needs a settled message;
//! 5. replaces the manifest, and only then deletes the files.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;

use super::by_key::{advance_survey, begin, seal};
use super::compact::{copy_live, nested};
use super::leftovers::lock_and_sweep;
use super::plan::{Effort, Plan, plan};
use crate::control::{Wait, Word};
use crate::error::{Error, Result};
use crate::journal::{ITEMS, Journals, Manifest, Receipt, Role, SectionWriter};
use crate::queue::state::State;
use crate::queue::store::Store;
use crate::sys::{Access, DirFile, Micros, RESERVE_PIECE};

/// Freeing a large file is slow, and happens at its last close. So up to this many are held open
/// until the main lock is given up.
const MAX_PINNED: usize = 32;

/// What a collection found.
#[derive(Default)]
pub struct Collected {
    /// The write of `Effort::RoomFor` fits now.
    pub has_room: bool,
    /// More will go as time passes, even if nothing else happens.
    pub waits_for_the_clock: bool,
    /// The longest that a plan held the main lock.
    pub planning: Micros,
    /// A collection begins one survey at most, or a busy writer could keep it going for ever.
    has_surveyed: bool,
}

/// A plan, and what it was decided on.
struct Decision {
    plan: Plan,
    manifest: Manifest,
    /// For the ledgers, and the journal of causes.
    ledgers: Vec<Receipt>,
    /// `Word::Rewinds` when the plan was made.
    rewinds: u64,
    ids_since: Micros,
}

enum Next {
    Act(Box<Decision>),
    /// There is more catching up to do.
    CatchUp,
    Survey(Box<Manifest>),
    Done,
}

impl Decision {
    /// The sections that are to go, by salt.
    fn removed(&self) -> HashSet<u64> {
        let sources = self.plan.compaction.iter().flat_map(|compaction| &compaction.sources);
        self.plan.deletions.iter().copied().chain(sources.map(|source| source.salt)).collect()
    }
}

/// Collects garbage until there is none, or until `effort` has its room.
pub fn collect(store: &Store, effort: Effort, wait: &Wait<'_>) -> Result<Collected> {
    let mut collected = Collected::default();
    // The lock is given up between passes, so that a long job answers signals and `close`.
    while store.retry_while_busy(wait, || pass(store, effort, &mut collected, wait))? {
        wait.check(false)?;
        // Background maintenance also has syncs to do, and goes on at its next tick.
        if wait.is_strict() && wait.is_over() {
            return Err(Error::Busy(store.control().seat.pid()));
        }
    }
    Ok(collected)
}

/// In a compacted queue: collects garbage, and takes the messages at `positions` for replaced.
pub fn discard(store: &Store, positions: &[u64], wait: &Wait<'_>) -> Result<()> {
    store.locked(wait, |state| {
        let newest = state.journals().newest(ITEMS);
        if positions.iter().any(|&position| position >= newest.first) {
            seal(state)?;
        }
        let mut survey = begin(state, positions.iter().copied().collect())?;
        // Another thread may be discarding too.
        state.survey().as_ref().inspect(|other| survey.discarded.insert_all(&other.discarded));
        *state.survey() = Some(survey);
        Ok(())
    })?;
    collect(store, Effort::Routine, wait).map(drop)
}

/// One pass. False if there was nothing to do.
fn pass(store: &Store, effort: Effort, collected: &mut Collected, wait: &Wait<'_>) -> Result<bool> {
    let _held = lock_and_sweep(store, wait)?;
    let decision = match store.locked(&nested(wait), |state| decide(state, effort, collected))? {
        Next::Act(decision) => decision,
        Next::Done => return Ok(false),
        Next::Survey(manifest) => return advance_survey(store, &manifest).map(|()| true),
        Next::CatchUp => return store.give_way(&nested(wait)).map(|()| true),
    };
    let mut outcome = act_on(store, &decision, wait);
    if matches!(outcome, Err(Error::DiskFull(_)))
        && store.locked(&nested(wait), |state| Ok(state.journals().space().spend_the_spare()))?
    {
        outcome = act_on(store, &decision, wait);
    }
    store.control().note_leftovers();
    store.control().word(Word::Copying).store(0, SeqCst);
    store.locked(&nested(wait), |state| {
        state.journals().space().refit_reserve();
        Ok(())
    })?;
    outcome.map(|()| true)
}

fn decide(state: &mut State, effort: Effort, collected: &mut Collected) -> Result<Next> {
    let started = state.journals().control().sys().monotonic();
    state.journals().control().word(Word::Copying).store(0, SeqCst);
    collected.has_room = effort.lacking(state.journals()) == 0;
    if collected.has_room && matches!(effort, Effort::RoomFor(_)) {
        return Ok(Next::Done);
    }
    let generation = state.journals().generation();
    let Some(plan) = plan(state, effort, !collected.has_surveyed)? else {
        return Ok(Next::CatchUp);
    };
    let (journals, control) = (state.journals(), state.journals().control());
    // A plan that changed the manifest spent its time on syncs, which says nothing of the next one.
    if generation == journals.generation() {
        collected.planning = collected.planning.max(control.sys().monotonic() - started);
    }
    collected.has_room = effort.lacking(journals) == 0;
    collected.waits_for_the_clock = plan.waits_for_the_clock;
    if plan.compaction.is_none() && !plan.changes_the_manifest() {
        if plan.surveys {
            let manifest = Box::new(journals.manifest().clone());
            collected.has_surveyed |= state.survey().as_ref().is_some_and(|it| !it.has_begun);
            return Ok(Next::Survey(manifest));
        }
        if effort == Effort::Thorough {
            journals.space().refit_reserve();
        }
        return Ok(Next::Done);
    }
    if let Some((compaction, cap)) = plan.compaction.as_ref().zip(journals.limits().max_bytes) {
        // Over the cap, only the disk bounds the allowance.
        control.word(Word::Copying).store(compaction.allowance.min(cap), SeqCst);
    }
    Ok(Next::Act(Box::new(Decision {
        plan,
        manifest: journals.manifest().clone(),
        ledgers: (journals.manifest().journals.iter())
            .filter(|journal| journal.is_ledger() || journal.role == Role::Causes)
            .map(|journal| journals.sync_target(journal.id))
            .collect(),
        rewinds: control.word(Word::Rewinds).load(SeqCst),
        ids_since: state.now() - journals.limits().dedup_window,
    })))
}

fn act_on(store: &Store, decision: &Decision, wait: &Wait<'_>) -> Result<()> {
    // Otherwise a power cut could bring back a claim on a message that is deleted.
    for ledger in &decision.ledgers {
        store.await_durable(ledger.clone(), &nested(wait))?;
    }
    let mut copy = None;
    if let Some(compaction) = &decision.plan.compaction {
        match copy_live(store, &decision.manifest, compaction, decision.ids_since, wait)? {
            Ok(written) => copy = written,
            Err(salt) => {
                store.private_state().mark_uncopyable(salt, compaction.room);
                return Ok(());
            }
        }
    }
    let pinned = pin(store, decision);
    store
        .locked(&nested(wait), |state| carry_out(state.journals_mut(), decision, copy.as_mut()))?;
    drop(pinned);
    Ok(())
}

/// Opens the large files that are about to be deleted.
fn pin(store: &Store, decision: &Decision) -> Vec<DirFile> {
    let (removed, items) = (decision.removed(), decision.manifest.journal(ITEMS));
    let large = items.sealed().iter().filter(|s| s.length > 1 << 20 && removed.contains(&s.salt));
    let open = |section| store.control().dir.create(&items.file_name(section), Access::Read).ok();
    large.take(MAX_PINNED).filter_map(open).collect()
}

/// Replaces the manifest, which deletes the sections. It does nothing if the decision is out of
/// date.
fn carry_out(
    journals: &mut Journals,
    decision: &Decision,
    mut copy: Option<&mut SectionWriter>,
) -> Result<()> {
    let Decision { plan, rewinds, .. } = decision;
    let target = plan.compaction.as_ref().map(|compaction| compaction.id);
    if journals.control().word(Word::Rewinds).load(SeqCst) != *rewinds
        || target.is_some_and(|id| journals.manifest().find(id).is_none())
    {
        return Ok(());
    }
    let (removed, stamps) =
        (decision.removed(), plan.stamps.iter().copied().collect::<HashMap<_, _>>());
    let mut manifest = journals.manifest().clone();
    let stored =
        |manifest: &Manifest| manifest.journal(ITEMS).sealed().iter().map(|s| s.count).sum::<u64>();
    let stored_before = stored(&manifest);
    manifest.journals.retain(|journal| !plan.spent_journals.contains(&journal.id));
    for journal in &mut manifest.journals {
        journal.sections.retain(|section| !removed.contains(&section.salt));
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
                let index = journal.sealed().partition_point(|other| other.first < section.first);
                journal.sections.insert(index, section);
            }
            manifest.pruned += stored_before - stored(manifest);
            Ok(())
        })
    };
    if !has_copy {
        return journals.with_reserve(change);
    }
    // A failed change deletes the copy, so there is no second try: the reserve is spent beforehand.
    if journals.space().is_reserve_short() {
        journals.space().spend_reserve(RESERVE_PIECE);
    }
    change(journals)
}
