//! Compaction by key: in a compacted queue, a settled record goes once a later one has its key.
//!
//! Finding those records takes a `Survey` of all that is sealed. So one is begun only when a third
//! of the queue has not been surveyed, or a tombstone's time is up, which keeps the cost for each
//! message flat. A section's `unsettled_since` records that it was: how many of its records the
//! groups still needed, and when it is worth another look.

use super::plan::{Candidate, Effort, Plan, WORTH_A_ROLL, needed, plan_journal};
use crate::error::Result;
use crate::journal::frame::HAS_TOMBSTONE;
use crate::journal::{
    Found, ITEMS, JournalId, Limits, Manifest, Role, Section, SectionReader, roll,
};
use crate::position_set::PositionSet;
use crate::queue::state::State;
use crate::queue::state::survey::Survey;
use crate::queue::store::Store;
use crate::sys::{Access, MILLISECOND, Micros, SECOND};

/// One step of a survey reads about this much, so that maintenance can do its syncs in between.
const STEP_BYTES: u64 = 4 << 20;
/// Surveys for tombstones alone are at least this far apart, and take one part in this many of the
/// time at most.
const SHORTEST_PAUSE: Micros = 200 * MILLISECOND;
const SURVEY_SHARE: Micros = 20;
/// When to look again at a section that there was no room to compact.
const TRY_AGAIN: Micros = 60 * SECOND;

/// Plans for the items of a compacted queue. Unless it `may_survey`, it begins no new survey.
pub fn plan_by_key(
    state: &mut State,
    plan: &mut Plan,
    (effort, may_survey): (Effort, bool),
    ledgers: &[JournalId],
) -> Result<()> {
    // While there is no group, nobody needs a replaced record.
    let is_group = |id: &JournalId| state.journals().manifest().journal(*id).role != Role::Standby;
    let groups: Vec<_> = ledgers.iter().copied().filter(is_group).collect();
    let (live, reached) = needed(state, &groups, u64::MAX);
    let keep = state.journals().limits().keeps_tombstones();
    match state.survey().take().filter(|survey| survey.keep == keep) {
        Some(survey) if survey.is_done() => {
            if !use_survey(state, plan, effort, (&survey, live), reached) {
                *state.survey() = Some(survey);
            }
        }
        begun => {
            let is_asked_for = begun.as_ref().is_some_and(|survey| !survey.discarded.is_empty());
            // Another process may have finished its own meanwhile.
            if is_asked_for || is_due(state, plan, (effort, may_survey), &live, reached)? {
                if begun.is_some() || may_survey {
                    *state.survey() =
                        Some(begun.map_or_else(|| begin(state, PositionSet::default()), Ok)?);
                    plan.surveys = true;
                } else {
                    plan.waits_for_the_clock = true;
                }
            }
        }
    }
    Ok(())
}

/// A survey of all that is sealed, which takes `discarded` for replaced.
pub fn begin(state: &mut State, discarded: PositionSet) -> Result<Survey> {
    let (head, journals) = (state.journals_mut().head()?, state.journals());
    Ok(Survey::new(head..journals.newest(ITEMS).first, journals.limits(), discarded))
}

/// Seals the newest section, so that a survey can read it.
pub fn seal(state: &mut State) -> Result<()> {
    match state.journals().newest(ITEMS).count > 0 && !state.journals().has_failed_sync(ITEMS) {
        true => state.journals_mut().with_reserve(|journals| roll::roll(journals, ITEMS, None)),
        false => Ok(()),
    }
}

/// Whether a survey is worth it. If it `may_seal`, the newest section is sealed for one.
fn is_due(
    state: &mut State,
    plan: &mut Plan,
    (effort, may_seal): (Effort, bool),
    live: &PositionSet,
    reached: u64,
) -> Result<bool> {
    let (now, keep) = (state.now(), state.journals().limits().keeps_tombstones());
    let (newest, lacks_room) =
        (state.journals().newest(ITEMS), effort.lacking(state.journals()) > 0);
    let (mut all, mut unsurveyed, mut is_time, mut needs_newest) = (0, 0, false, false);
    for section in state.journals().sections_from(ITEMS, 0).filter(|it| it.count > 0) {
        let (is_newest, stamp) = (section.salt == newest.salt, section.unsettled_since);
        all += section.length;
        if section.end > reached {
            continue;
        }
        let tombstone = keep.filter(|_| section.tags & HAS_TOMBSTONE != 0).map(|keep| {
            section.created.min(section.newest).saturating_add(keep.max(SHORTEST_PAUSE))
        });
        let look_at = stamp.map(|stamp| stamp.1).or(tombstone).unwrap_or(Micros::MAX);
        plan.waits_for_the_clock |= look_at < Micros::MAX;
        let has_settled = |(needed, _): (u64, Micros)| {
            needed > 0 && 2 * live.count_in(section.first..section.end) <= needed
        };
        let counts = stamp.is_none_or(has_settled)
            && (!is_newest || lacks_room || effort == Effort::Thorough);
        unsurveyed += if counts { section.length } else { 0 };
        is_time |= look_at <= now;
        needs_newest |= is_newest && (counts || look_at <= now);
    }
    let is_due = is_time
        || lacks_room && unsurveyed > 0
        || unsurveyed >= WORTH_A_ROLL.min(state.journals().limits().section_bytes).max(all / 3);
    if is_due && needs_newest && may_seal {
        seal(state)?;
    }
    Ok(is_due)
}

/// Plans the next deletions or compaction that `survey` allows. With none left it stamps the
/// sections, and returns true.
fn use_survey(
    state: &mut State,
    plan: &mut Plan,
    effort: Effort,
    (survey, needed): (&Survey, PositionSet),
    reached: u64,
) -> bool {
    let mut live = needed.clone();
    live.insert_all(&survey.kept);
    let lacks_room = effort.lacking(state.journals()) > 0;
    let end = reached.min(survey.positions.end).min(state.prunable_end());
    let sealed = state.journals().manifest().journal(ITEMS).sealed().iter();
    let candidate = |&section: &Section| {
        let mut candidate = Candidate::new(section, &live, u64::MAX);
        candidate.is_sparse |= candidate.live < section.count
            && (section.first < survey.urgent_below
                || lacks_room && candidate.is_worth_squeezing());
        candidate
    };
    let candidates: Vec<_> = sealed.take_while(|it| it.end <= end).map(candidate).collect();
    plan_journal(state, plan, ITEMS, &candidates, &live);
    if plan.compaction.is_some() || plan.changes_the_manifest() {
        return false;
    }
    let pause =
        SHORTEST_PAUSE.max(survey.keep.unwrap_or(0) / 8).max(SURVEY_SHARE * survey.duration);
    for Candidate { section, is_sparse, .. } in candidates {
        let below = |end| survey.tombstones.partition_point(|tombstone| tombstone.0 < end);
        let tombstones = &survey.tombstones[below(section.first)..below(section.end)];
        let needed = needed.count_in(section.first..section.end);
        // A tombstone that is not listed has had its time, and waits for a group.
        let is_held_up = survey.keep.is_some() && section.tags & HAS_TOMBSTONE != 0 && needed > 0;
        let due = tombstones.iter().map(|it| it.1).chain(is_held_up.then_some(Micros::MIN)).min();
        let look_at = due.map(|due| due.max(state.now().saturating_add(pause))).into_iter();
        let look_at = look_at.chain(is_sparse.then(|| state.now() + TRY_AGAIN)).min();
        let stamp = (needed, look_at.unwrap_or(Micros::MAX));
        plan.waits_for_the_clock |= look_at.is_some();
        if section.unsettled_since != Some(stamp) {
            plan.stamps.push((section.salt, stamp));
        }
    }
    true
}

/// Reads some more for the survey that is under way. Sealed sections never change, so it takes no
/// lock but that of garbage collection.
pub fn advance_survey(store: &Store, manifest: &Manifest) -> Result<()> {
    let Some(mut survey) = store.private_state().survey().take() else { return Ok(()) };
    let (control, items) = (store.control(), manifest.journal(ITEMS));
    let (started, mut bytes) = (control.sys().monotonic(), 0);
    let budget = STEP_BYTES.min(4 * Limits::new(&manifest.options).section_bytes);
    for section in items.sealed() {
        let end = section.end.min(survey.positions.end);
        let (mut from, mut hint) = (section.first.max(survey.positions.start), None);
        if from >= end {
            continue;
        }
        let file = control.dir.open(&items.file_name(section), Access::Read)?;
        let mut file = file.map(|file| SectionReader::new(file, manifest.max_body()));
        while from < end && bytes < budget {
            from = match file.as_mut().map(|file| file.read(section, from, hint)).transpose()? {
                Some(Found::Page(page)) => {
                    let records = page.iter_from(from).take_while(|record| record.position < end);
                    records.for_each(|record| survey.add(record));
                    bytes += page.byte_length() as u64;
                    hint.insert(page.next).position
                }
                Some(Found::Nothing) => end,
                // What cannot be read may be any key's newest, and stays for a reader to report.
                lost => {
                    let next = match lost {
                        Some(Found::Damage(damage)) => damage.positions.end.max(from + 1),
                        _ => end,
                    };
                    survey.kept.insert_range(from..next.min(end));
                    next
                }
            };
        }
        survey.positions.start = from.min(end);
        if bytes >= budget {
            break;
        }
    }
    if bytes < budget {
        survey.finish(store.now());
    }
    survey.duration += control.sys().monotonic() - started;
    // A survey that a caller has asked for meanwhile goes first.
    store.private_state().survey().get_or_insert(survey);
    Ok(())
}
