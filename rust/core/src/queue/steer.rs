//! Changes to a group that no reader makes. Each is on disk when it returns.

use super::group::Group;
use super::handle::Queue;
use super::inspect::Start;
use super::item::{Codec, Item, check_size};
use super::lookup::{self, Lookup};
use super::upkeep::{Probe, STEP};
use crate::control::{Patience, Seat};
use crate::error::{Error, Result};
use crate::journal::{BLOCK, ITEMS, Journals};
use crate::ledger::{Entry, Event, Standing};
use crate::sys::Micros;

fn is_dead(entry: Entry) -> bool {
    matches!(entry.standing, Standing::Dead { .. })
}

impl Queue {
    /// Runs `step` on the group. It is run again if its events could not be appended for a busy
    /// process, so it must change nothing else.
    fn steer<T>(
        &self,
        name: &str,
        patience: Patience<'_>,
        step: impl Fn(&mut Group, &mut Journals, Micros) -> Result<T>,
    ) -> Result<T> {
        let (local, wait) = self.enter(patience)?;
        let (result, receipt) = local.store.locked(&wait, |state| {
            let (id, now) = (state.steered_group(name)?, state.now);
            let result = state.with_group(id, |group, journals| {
                group.upkeep(journals, now, Probe::Now)?;
                step(group, journals, now)
            })?;
            Ok((result, state.journals.receipt(id, u64::MAX)))
        })?;
        local.store.await_durable(receipt, &wait.regardless())?;
        Ok(result)
    }

    /// Settles a message that waits. False if it is held, dead, settled or unknown.
    pub fn cancel(&self, group: &str, position: u64, patience: Patience<'_>) -> Result<bool> {
        self.steer(group, patience, |group, journals, _| {
            // A cancel that outlived its message would be taken off the counts of the others.
            let is_unsynced =
                (journals.control.slot(0).durable()..journals.tail(ITEMS).next).contains(&position);
            if is_unsynced && group.ledger.is_untouched(position) {
                journals.sync(ITEMS)?;
            }
            let waits = match group.ledger.entry(position) {
                Some(entry) => entry.token().is_none() && !is_dead(entry),
                None => {
                    group.ledger.is_untouched(position) && journals.is_stored(ITEMS, position)?
                }
            };
            if waits {
                group.record(Event::Cancel { position });
                group.skip_gaps(journals)?;
            }
            Ok(waits)
        })
    }

    pub fn set_paused(&self, group: &str, paused: bool, patience: Patience<'_>) -> Result<()> {
        self.steer(group, patience, |group, _, _| {
            if group.ledger.totals().paused != paused {
                group.record(Event::Pause { paused });
            }
            Ok(())
        })
    }

    pub fn seek(&self, group: &str, to: Start, patience: Patience<'_>) -> Result<()> {
        self.steer(group, patience, |group, journals, _| {
            // As for a cancel: what is held ahead of the cursor is taken off the counts.
            if group.ledger.in_flight() > 0 {
                journals.sync(ITEMS)?;
            }
            journals.rewind();
            group.record(Event::Seek { to: journals.locate(to)? });
            Ok(())
        })
    }

    /// What `seat` holds when it dies comes back at no cost in attempts.
    pub fn forgive(&self, group: &str, seat: Seat, patience: Patience<'_>) -> Result<()> {
        self.steer(group, patience, |group, _, _| {
            group.record(Event::Forgive { seat });
            Ok(())
        })
    }

    /// Drops, and counts, the waiting messages below `end`.
    pub fn drop_before(&self, group: &str, end: u64, patience: Patience<'_>) -> Result<u64> {
        self.steer(group, patience, |group, journals, _| group.drop_before(journals, end))
    }

    /// Records an event for each dead letter among `positions`, or for all. Returns how many.
    fn each_dead(
        &self,
        group: &str,
        positions: Option<&[u64]>,
        patience: Patience<'_>,
        event: impl Fn(u64, Micros) -> Event<'static>,
    ) -> Result<u64> {
        let mut wanted = positions.map(<[u64]>::to_vec);
        wanted.iter_mut().for_each(|wanted| wanted.sort_unstable());
        let (mut from, mut count) = (0, 0);
        loop {
            let (chosen, dead) = self.steer(group, patience, |group, _, now| {
                let chosen: Vec<u64> = match &wanted {
                    Some(wanted) => {
                        let rest = &wanted[wanted.partition_point(|&position| position < from)..];
                        rest.iter().copied().take(STEP as usize).collect()
                    }
                    None => group
                        .ledger
                        .dead_from(from)
                        .map(|dead| dead.0)
                        .take(STEP as usize)
                        .collect(),
                };
                let mut dead = 0;
                for &position in &chosen {
                    if group.ledger.entry(position).is_some_and(is_dead) {
                        group.record(event(position, now));
                        dead += 1;
                    }
                }
                Ok((chosen, dead))
            })?;
            count += dead;
            match chosen.get(STEP as usize - 1).and_then(|last| last.checked_add(1)) {
                None => return Ok(count),
                Some(_) if !(patience.proceed)() => return Err(Error::Interrupted),
                Some(next) => from = next,
            }
        }
    }

    pub fn retry_dead(
        &self,
        group: &str,
        positions: Option<&[u64]>,
        patience: Patience<'_>,
    ) -> Result<u64> {
        self.each_dead(group, positions, patience, |position, time| Event::Revive {
            position,
            time,
        })
    }

    pub fn drop_dead(
        &self,
        group: &str,
        positions: Option<&[u64]>,
        patience: Patience<'_>,
    ) -> Result<u64> {
        self.each_dead(group, positions, patience, |position, _| Event::Cancel { position })
    }

    /// Gives a dead letter another body, and delivers it again. Its key and headers stay.
    pub fn replace_dead(
        &self,
        name: &str,
        position: u64,
        (codec, body): (Codec<'_>, &[u8]),
        patience: Patience<'_>,
    ) -> Result<()> {
        self.steer(name, patience, |group, journals, time| {
            check_size(body.len() as u64, journals.limits.max_item_bytes)?;
            if body.len() as u64 > BLOCK.max(journals.spare_space()) {
                return Err(Error::DiskFull(format!(
                    "the disk of the queue {} has no room for the new value: free some space",
                    journals.control.dir.shown()
                )));
            }
            if !group.ledger.entry(position).is_some_and(is_dead) {
                return Err(Error::NotFound(format!(
                    "the group {name:?} of the queue {} has no dead letter at position {position}",
                    journals.control.dir.shown()
                )));
            }
            let original = lookup::item(journals, position)?;
            let original = match &original {
                Lookup::Found(record) => record.view().item(),
                _ => Item::default(),
            };
            let (item, mut record) = (Item { codec, body, due: None, ..original }, Vec::new());
            item.check()?;
            item.put_head(&mut record);
            record.extend_from_slice(body);
            group.record(Event::Replace { position, record: &record });
            group.record(Event::Revive { position, time });
            Ok(())
        })
    }

    /// Makes a group unless it exists. An `ephemeral` one ends with this process's seat.
    pub fn add_group(
        &self,
        name: &str,
        start: Start,
        ephemeral: bool,
        patience: Patience<'_>,
    ) -> Result<()> {
        let (local, wait) = self.enter(patience)?;
        let owner = ephemeral.then_some(local.store.control.seat);
        local.store.locked(&wait, |state| {
            let start =
                (start != Start::Earliest).then(|| state.journals.locate(start)).transpose()?;
            state.add_group(name, start, owner).map(drop)
        })
    }

    pub fn remove_group(&self, name: &str, patience: Patience<'_>) -> Result<()> {
        let (local, wait) = self.enter(patience)?;
        local.store.locked(&wait, |state| {
            state.has_settled = true;
            state.remove_group(state.group_id(name)?)
        })
    }

    /// Their names, sorted.
    pub fn groups(&self, patience: Patience<'_>) -> Result<Vec<String>> {
        let (local, wait) = self.enter(patience)?;
        local.store.locked(&wait, |state| {
            state.remove_ownerless_groups(None)?;
            Ok(state.group_names())
        })
    }
}
