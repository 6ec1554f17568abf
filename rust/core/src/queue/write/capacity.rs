//! Whether a write fits `max_items` and `max_bytes`, and dropping the oldest messages so that it
//! does.
//!
//! `max_items` applies to each group's backlog, and is decided here under the main lock. Room under
//! `max_bytes` takes a garbage collection, so it is only reported, and the producer makes it.

use crate::error::{Error, Result};
use crate::journal::options::Overflow;
use crate::journal::{ITEMS, JournalId, Journals};
use crate::ledger::Ledger;
use crate::queue::state::{State, expiry, lookup};

/// Why a write does not fit now.
#[derive(Clone, Debug)]
pub struct Shortage {
    pub overflow: Overflow,
    /// The write's size, if it is `max_bytes` that it does not fit.
    pub bytes: Option<u64>,
    pub reason: String,
}

impl Shortage {
    pub fn error(&self) -> Error {
        Error::Full(format!(
            "{}. Nothing was stored; let readers settle messages, or raise the limit with configure",
            self.reason
        ))
    }
}

/// None if `count` messages of `bytes` in all fit, if need be after dropping others.
pub fn make_room(state: &mut State, count: u64, bytes: u64) -> Result<Option<Shortage>> {
    refuse_what_never_fits(state.journals(), count, bytes)?;
    // The bytes are checked first, so that nothing is dropped for a write that is then refused.
    if let Some(cap) = state.journals().limits().max_bytes
        && state.journals().space().lacking_bytes(bytes) > 0
    {
        let kept =
            if state.journals().limits().is_compacted { "each key's newest message, " } else { "" };
        let reason = format!(
            "{kept}unsettled messages, dead letters and their records fill max_bytes, which is {cap}"
        );
        return Ok(shortage(state, Some(bytes), &reason));
    }
    match state.journals().limits().max_items {
        Some(most) => make_room_for_items(state, most - count, most),
        None => Ok(None),
    }
}

/// None if every group has at most `allowed` messages to settle, if need be after drops.
fn make_room_for_items(state: &mut State, allowed: u64, most: u64) -> Result<Option<Shortage>> {
    let mut overloaded = overloaded_ledgers(state, allowed)?;
    if !overloaded.is_empty() {
        // Expired messages, or the group of a dead process, may be all that is in the way.
        overloaded.iter().try_for_each(|&id| state.bring_up_to_date(id).map(drop))?;
        state.remove_ownerless_groups(None)?;
        overloaded = overloaded_ledgers(state, allowed)?;
    }
    let no_reader = format!("it has no group yet, and holds max_items, which is {most}");
    if state.journals().manifest().ledgers().next().is_none() {
        let is_full = state.journals_mut().count(ITEMS, 0..u64::MAX)? > allowed;
        return Ok(if is_full { shortage(state, None, &no_reader) } else { None });
    }
    let drops = state.journals().limits().overflow == Overflow::DropOldest;
    // Every group is checked before any drops, so that nothing is dropped for a write that is
    // refused.
    for &id in &overloaded {
        let counts_held = !state.journals().limits().excludes_held;
        let held = state.with_group(id, |group, _| Ok(group.ledger().in_flight()))?;
        if !drops || counts_held && held > allowed {
            let verb = if drops { "holds" } else { "has yet to settle" };
            let name = state.journals().manifest().journal(id).group_name();
            let reason = name.map_or(no_reader, |name| {
                format!("what the group {name:?} {verb} fills max_items, which is {most}")
            });
            return Ok(shortage(state, None, &reason));
        }
    }
    for id in overloaded {
        state.with_group(id, |group, journals| {
            // Dropping a message that waits for a retry may not lower the load.
            while let excess @ 1.. = load(journals, group.ledger())?.saturating_sub(allowed) {
                if expiry::drop_oldest(group, journals, excess)? == 0 {
                    break;
                }
            }
            Ok(())
        })?;
    }
    Ok(None)
}

/// The ledgers that have more than `allowed` messages to settle.
fn overloaded_ledgers(state: &mut State, allowed: u64) -> Result<Vec<JournalId>> {
    let mut overloaded = Vec::new();
    for id in state.ledger_ids()? {
        if state.with_group(id, |group, journals| load(journals, group.ledger()))? > allowed {
            overloaded.push(id);
        }
    }
    Ok(overloaded)
}

fn shortage(state: &State, bytes: Option<u64>, reason: &str) -> Option<Shortage> {
    let reason = format!("the queue {} is full: {reason}", state.journals().control().dir.shown());
    Some(Shortage { overflow: state.journals().limits().overflow, bytes, reason })
}

/// Drops the waiting messages of the oldest section that has any. False if none has.
pub fn drop_oldest_section(state: &mut State) -> Result<bool> {
    let (ids, mut oldest) = (state.ledger_ids()?, u64::MAX);
    for &id in &ids {
        oldest = oldest.min(state.with_group(id, |group, _| {
            Ok(group.ledger().waiting().next().unwrap_or(group.ledger().cursor()))
        })?);
    }
    let Some(section) = state.journals().sections_from(ITEMS, oldest).next() else {
        return Ok(false);
    };
    for id in ids {
        state
            .with_group(id, |group, journals| expiry::drop_before(group, journals, section.end))?;
    }
    Ok(true)
}

/// How many of a group's messages count towards `max_items`.
fn load(journals: &mut Journals, ledger: &Ledger) -> Result<u64> {
    let held = if journals.limits().excludes_held { ledger.in_flight() } else { 0 };
    Ok(lookup::backlog(journals, ledger)?
        - ledger.retry_count().min(journals.limits().retry_room)
        - held)
}

fn refuse_what_never_fits(journals: &Journals, count: u64, bytes: u64) -> Result<()> {
    let way_out = "Store less at a time, pass atomic=False, or raise the limit with configure";
    if let Some(most) = journals.limits().max_items.filter(|&most| count > most) {
        return Err(Error::TooLarge(format!(
            "a batch of {count} messages can never fit max_items, which is {most}. {way_out}"
        )));
    }
    let Some(cap) = journals.limits().max_bytes else { return Ok(()) };
    match journals.space().can_never_hold(bytes) {
        true => Err(Error::TooLarge(format!(
            "a write of {bytes} bytes can never fit max_bytes, which is {cap} and also covers \
             the queue's own files. {way_out}"
        ))),
        false => Ok(()),
    }
}
