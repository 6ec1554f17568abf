//! Questions about a queue and its groups. None of them claims a message or makes a group.

use std::ops::Range;

use super::handle::Queue;
use super::item::Record;
use super::lookup;
use super::reports::{DeadLetter, Holding, Progress, Stage, Stats};
use super::state::{DEFAULT_GROUP, State};
use super::view::View;
use crate::control::Patience;
use crate::error::Result;
use crate::journal::{ITEMS, Journals, Role};
use crate::ledger::Ledger;
use crate::sys::Micros;

/// A place in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    Position(u64),
    Time(Micros),
}

impl Journals {
    /// The first stored position from `start` on, or the next to be issued.
    pub(super) fn locate(&mut self, start: Start) -> Result<u64> {
        let from = match start {
            Start::Earliest => Some(0),
            Start::Latest => None,
            Start::Position(position) => Some(position),
            Start::Time(time) => self.locate_time(ITEMS, time)?,
        };
        let head = self.head()?;
        from.map_or(Ok(self.tail(ITEMS).resume), |from| self.first_stored(from.max(head)))
    }

    fn first_stored(&mut self, from: u64) -> Result<u64> {
        let found = self.run_from(ITEMS, from)?.map(|run| run.start);
        Ok(found.unwrap_or(self.tail(ITEMS).resume))
    }
}

impl Queue {
    fn inspect<T>(
        &self,
        patience: Patience<'_>,
        look: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let (local, wait) = self.enter(patience)?;
        local.store.locked(&wait, look)
    }

    /// Runs `look` on the group until it has a result.
    fn view<T>(
        &self,
        name: &str,
        patience: Patience<'_>,
        mut look: impl FnMut(&mut View<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        let ((local, wait), unmade) = (self.enter(patience)?, Ledger::default());
        local.store.in_steps(&wait, |state| {
            let id = match state.journals.manifest.group(name) {
                None if name != DEFAULT_GROUP => return Err(state.no_such_group(name)),
                None => {
                    state.ledger_ids().map(|_| state.journals.manifest.with_role(&Role::Standby))?
                }
                id => id,
            };
            if let Some(id) = id
                && !state.bring_up_to_date(id)?
            {
                return Ok(None);
            }
            let State { journals, groups, dues, now, .. } = state;
            let ledger = id.map_or(&unmade, |id| &groups[&id].ledger);
            look(&mut View { ledger, id: id.unwrap_or(ITEMS), journals, dues, now: *now })
        })
    }

    pub fn stats(&self, group: &str, patience: Patience<'_>) -> Result<Stats> {
        self.view(group, patience, |view| view.learn_dues()?.then(|| view.stats()).transpose())
    }

    /// Up to `limit` of them, from position `start` on.
    pub fn dead_letters(
        &self,
        group: &str,
        start: u64,
        limit: usize,
        patience: Patience<'_>,
    ) -> Result<Vec<DeadLetter>> {
        self.view(group, patience, |view| view.dead_letters(start, limit).map(Some))
    }

    /// Up to `limit` messages that are `Ready`, or else `Delayed`, from position `start` on. Only an empty
    /// page is the last.
    pub fn pending(
        &self,
        group: &str,
        stage: Stage,
        mut start: u64,
        limit: usize,
        patience: Patience<'_>,
    ) -> Result<Vec<Record>> {
        self.view(group, patience, |view| {
            if view.learn_dues()? { view.pending(stage, &mut start, limit) } else { Ok(None) }
        })
    }

    /// None for a position that was never issued.
    pub fn progress(
        &self,
        group: &str,
        position: u64,
        patience: Patience<'_>,
    ) -> Result<Option<Progress>> {
        self.view(group, patience, |view| {
            let is_issued = position < view.journals.tail(ITEMS).next;
            is_issued.then(|| view.progress(position)).transpose().map(Some)
        })
    }

    pub fn holdings(
        &self,
        group: &str,
        limit: usize,
        patience: Patience<'_>,
    ) -> Result<Vec<Holding>> {
        self.view(group, patience, |View { ledger, .. }| {
            let held = ledger.held_where(|_| true).into_iter().filter_map(|(positions, token)| {
                let (hold, attempt) =
                    (ledger.hold(token)?, ledger.entry(positions.start)?.attempts);
                Some(Holding { positions, attempt, seat: hold.seat, since: hold.since })
            });
            Ok(Some(held.take(limit).collect()))
        })
    }

    /// The group's lowest unsettled position, or the next to be issued, and how many are unsettled.
    pub fn backlog(&self, group: &str, patience: Patience<'_>) -> Result<(u64, u64)> {
        self.view(group, patience, |View { ledger, journals, .. }| {
            Ok(Some((journals.first_stored(ledger.floor())?, journals.backlog(ledger)?)))
        })
    }

    /// The message as it was enqueued, if it is stored and committed.
    pub fn record(&self, position: u64, patience: Patience<'_>) -> Result<Option<Record>> {
        self.inspect(patience, |State { journals, .. }| {
            let is_committed = position < journals.committed();
            if is_committed { lookup::item(journals, position)?.into_result() } else { Ok(None) }
        })
    }

    /// The same, but as the group gets it: with the value that `replace_dead` has given it.
    pub fn record_in(
        &self,
        group: &str,
        position: u64,
        patience: Patience<'_>,
    ) -> Result<Option<Record>> {
        self.view(group, patience, |view| {
            let is_committed = position < view.journals.committed();
            if is_committed { view.message(position)?.into_result() } else { Ok(None) }.map(Some)
        })
    }

    /// The first stored position from `start` on, or the next to be issued.
    pub fn locate(&self, start: Start, patience: Patience<'_>) -> Result<u64> {
        self.inspect(patience, |state| state.journals.locate(start))
    }

    /// Where the newest `count` stored messages start.
    pub fn locate_last(&self, count: u64, patience: Patience<'_>) -> Result<u64> {
        self.inspect(patience, |state| state.journals.locate_last(count))
    }

    /// How many messages are stored at `positions`.
    pub fn count(&self, positions: Range<u64>, patience: Patience<'_>) -> Result<u64> {
        self.inspect(patience, |state| state.journals.count(ITEMS, positions.clone()))
    }
}
