//! `Queue`, and all its public calls. Each enters the handle, and hands over to the module for its
//! job.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::admin::causes::{self, Effects};
use super::admin::inspect::{self, TenantCount, View};
use super::admin::reports::{DeadLetter, Holding, Progress, Stage, Stats, TenantStats};
use super::admin::{configure, control};
use super::gc::{self, Effort};
use super::handle::{Handle, Settings};
use super::item::{Codec, Item, Record};
use super::read::{Loan, POLL_LIMIT, Policy, Reader, Replay, Verdict, settle_loans};
use super::state::causes::Source;
use super::state::group::Group;
use super::state::lookup::{self, Start};
use super::state::{State, expiry};
use super::store::Store;
use super::write::{Positions, Write};
use crate::control::{Seat, Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::journal::options::{self, Options};
use crate::journal::{ITEMS, Journals, marks};
use crate::ledger::{Event, TenantLimits};
use crate::sys::{self, Micros, Sys};

/// An open queue. Clones are the same handle, which closes when told to, or with its last clone,
/// reader or claim.
#[derive(Clone)]
pub struct Queue(Arc<Handle>);

impl Queue {
    // Opening and closing.

    pub fn open(path: &Path, settings: Settings, wait_options: WaitOptions<'_>) -> Result<Self> {
        Ok(Self(Arc::new(Handle::open(path, settings, wait_options)?)))
    }

    /// Opens it on any `Sys`, as a process of its own that starts no thread. See `maintain`.
    pub fn open_on(
        sys: Arc<dyn Sys>,
        settings: Settings,
        wait_options: WaitOptions<'_>,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Handle::open_on(sys, settings, wait_options)?)))
    }

    /// Commits, and releases what its readers hold. It is closed even if that fails.
    pub fn close(&self, wait_options: WaitOptions<'_>) -> Result<()> {
        self.0.close(wait_options)
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The wall clock, by which delays run.
    pub fn now(&self) -> Micros {
        self.0.local().map_or_else(sys::wall_clock, |local| local.store().now())
    }

    /// For tests: stops the wall clock at `now`, for this process's handles on the queue.
    pub fn fix_clock(&self, now: Micros, wait_options: WaitOptions<'_>) -> Result<()> {
        self.enter(wait_options).map(|(store, _)| store.fix_clock(now))
    }

    /// This process's seat.
    pub fn seat(&self, wait_options: WaitOptions<'_>) -> Result<Seat> {
        Ok(self.enter(wait_options)?.0.control().seat)
    }

    /// Whether the main lock cannot be had in the time that an event loop may wait for it.
    pub fn is_locked(&self) -> Result<bool> {
        let (store, wait) = self.enter(WaitOptions::NO_WAIT)?;
        match store.locked(&wait.strictly(POLL_LIMIT), |_| Ok(())) {
            Err(Error::Busy(_)) => Ok(true),
            result => result.map(|()| false),
        }
    }

    /// Waits for the sync of messages that is under way, if any. A process that is stopped in one
    /// holds up every writer, but not the main lock, so no report would show it.
    pub fn await_sync(&self, wait_options: WaitOptions<'_>) -> Result<()> {
        let (store, wait) = self.enter(wait_options)?;
        store.control().slot(0).sync_lock().await_release(&wait)
    }

    /// Runs the background maintenance once. A thread does that, unless the queue is from
    /// `open_on`.
    pub fn maintain(&self) -> Result<()> {
        self.0.enter(WaitOptions::NO_WAIT)?.0.maintain()
    }

    // Writing.

    /// Stores one item, and returns its position.
    pub fn enqueue(&self, item: &Item<'_>, wait_options: WaitOptions<'_>) -> Result<u64> {
        let positions = self.store(&mut Write::of(item)?, wait_options)?;
        Ok(positions.iter().next().expect("an item has a position"))
    }

    /// Stores what was appended, and then `write`, all of it or none.
    #[inline]
    pub fn store(&self, write: &mut Write, wait_options: WaitOptions<'_>) -> Result<Positions> {
        let (local, wait) = self.0.enter(wait_options)?;
        local.producer().store(write, &wait)
    }

    /// Stores each write by itself, with one sync for all. None of them waits for room, and one
    /// that is refused or stalled can be submitted again. A failed sync is an error for all.
    pub fn store_each(&self, writes: &mut [Write]) -> Result<Vec<Result<Positions>>> {
        let (local, wait) = self.0.enter(WaitOptions::NO_WAIT)?;
        local.producer().store_each(writes, &wait)
    }

    /// Buffers `item` if that takes no waiting at all.
    pub fn try_append(&self, item: &Item<'_>) -> Result<bool> {
        self.0.try_buffer(item)
    }

    /// Buffers `item`, or writes it out behind the buffer. Either way it waits for no sync.
    pub fn append(&self, item: &Item<'_>, wait_options: WaitOptions<'_>) -> Result<()> {
        let (local, wait) = self.0.enter(wait_options)?;
        if local.store().free_item_bytes().is_none() {
            // Taking the lock brings that hint up to date.
            local.store().locked(&wait, |_| Ok(()))?;
        }
        if self.try_append(item)? { Ok(()) } else { local.producer().publish_unsynced(item, &wait) }
    }

    /// Stores what was appended. Returns the positions of all that was appended since this handle's
    /// last write of another kind.
    pub fn commit(&self, wait_options: WaitOptions<'_>) -> Result<Positions> {
        self.store(&mut Write::commit(), wait_options)
    }

    /// Ends the stream, for every process, or lets it go on. Before the end, all that this handle
    /// has accepted is stored.
    pub fn set_complete(&self, is_complete: bool, wait_options: WaitOptions<'_>) -> Result<()> {
        if is_complete {
            self.flush(wait_options)?;
        }
        let change = [(options::COMPLETE.into(), is_complete.then_some(1))].into();
        self.configure(&change, wait_options)
    }

    pub fn is_complete(&self, wait_options: WaitOptions<'_>) -> Result<bool> {
        self.locked(wait_options, |state| Ok(state.journals().limits().is_complete))
    }

    /// Puts on disk all that this handle has accepted, whatever its durability.
    pub fn flush(&self, wait_options: WaitOptions<'_>) -> Result<()> {
        match self.0.local() {
            Some(_) => {
                self.0.enter(wait_options).and_then(|(local, wait)| local.producer().flush(&wait))
            }
            None => Ok(()),
        }
    }

    /// Puts every process's messages and acks on disk, and collects garbage.
    pub fn sync(&self, wait_options: WaitOptions<'_>) -> Result<()> {
        let (local, wait) = self.0.enter(wait_options)?;
        let store = local.store();
        local.producer().flush(&wait)?;
        for target in store.locked(&wait, |state| Ok(state.journals().sync_targets()))? {
            store.await_durable(target, &wait)?;
        }
        match gc::collect(store, Effort::Thorough, &wait) {
            // The writes are safe, so a disk too full for a collection does not fail the call.
            Ok(_) | Err(Error::DiskFull(_)) => {}
            Err(error) => return Err(error),
        }
        let marks = store.locked(&wait, |state| Ok(state.journals().unrecorded_marks()))?;
        let _ = marks::write(store.control(), &marks);
        Ok(())
    }

    // Reading.

    /// A reader of `group`. A missing group is made, unless it could have missed a settled message,
    /// or the reader lends.
    pub fn reader(
        &self,
        group: &str,
        policy: Policy,
        wait_options: WaitOptions<'_>,
    ) -> Result<Reader> {
        Reader::open(&self.0, group, policy, wait_options)
    }

    /// Reads the stored messages from `start`. Unless it is to `follow`, it ends with what is
    /// committed now.
    pub fn replay(
        &self,
        start: Start,
        follow: bool,
        wait_options: WaitOptions<'_>,
    ) -> Result<Replay> {
        Replay::open(&self.0, start, follow, wait_options)
    }

    /// Applies `verdict` to each of `loans` that is still good, whichever process made it. Returns
    /// the indexes of the others.
    pub fn settle_loans(
        &self,
        group: &str,
        loans: (&[Loan], &Policy),
        verdict: Verdict<'_>,
        wait_options: WaitOptions<'_>,
    ) -> Result<Vec<usize>> {
        self.locked(wait_options, |state| {
            settle_loans(state, state.group_id(group)?, loans, verdict)
        })
    }

    // Causes.

    /// A random number, not zero, that names the group's pass over the queue until its next seek.
    /// It is on disk, which costs a sync unless it is the one that is `known`.
    pub fn epoch(&self, group: &str, known: u64, wait_options: WaitOptions<'_>) -> Result<u64> {
        let (store, wait) = self.enter(wait_options)?;
        causes::epoch(store, group, known, &wait)
    }

    /// Those of `positions` that the group can never get again in `epoch`, even after a power cut.
    pub fn settled(
        &self,
        (group, epoch): (&str, u64),
        positions: &[u64],
        wait_options: WaitOptions<'_>,
    ) -> Result<Vec<u64>> {
        let (store, wait) = self.enter(wait_options)?;
        causes::settled(store, (group, epoch), positions, &wait)
    }

    /// What was stored for the event at `offset` of `source`. All of it is on disk.
    pub fn effects(
        &self,
        source: u64,
        offset: u64,
        wait_options: WaitOptions<'_>,
    ) -> Result<Effects> {
        let (store, wait) = self.enter(wait_options)?;
        causes::effects(store, (source, offset), &wait)
    }

    /// The sources that have causes which are remembered.
    pub fn sources(&self, wait_options: WaitOptions<'_>) -> Result<Vec<Source>> {
        let (store, wait) = self.enter(wait_options)?;
        causes::caught_up(store, &wait, |_, causes, _| Ok(causes.sources()))
    }

    /// Forgets the causes with these sources and offsets, but for effects that are not yet on disk.
    pub fn forget_causes(
        &self,
        causes: &[(u64, u64)],
        wait_options: WaitOptions<'_>,
    ) -> Result<()> {
        let ((store, wait), forgotten) =
            (self.enter(wait_options)?, causes.iter().copied().collect());
        causes::caught_up(store, &wait, |journals, causes, now| {
            causes.cover(journals, &forgotten, now)
        })
    }

    // A topic's partitions.

    /// The position of the message that was stored with `dedup_id` within the window. It is on disk.
    pub fn original(&self, dedup_id: &str, wait_options: WaitOptions<'_>) -> Result<Option<u64>> {
        let (store, wait) = self.enter(wait_options)?;
        let found = store.in_steps(&wait, |state| {
            let position = state.catch_up_on_ids()?.then(|| state.original_of(dedup_id));
            Ok(position.map(|it| it.map(|it| (it, state.journals_mut().receipt(ITEMS, it + 1)))))
        })?;
        let Some((position, receipt)) = found else { return Ok(None) };
        store.await_durable(receipt, &wait).map(|()| Some(position))
    }

    /// Puts the group's acks on disk, whichever process made them.
    pub fn sync_group(&self, group: &str, wait_options: WaitOptions<'_>) -> Result<()> {
        let (store, wait) = self.enter(wait_options)?;
        let target = |state: &mut State| Ok(state.journals().sync_target(state.group_id(group)?));
        store.await_durable(store.locked(&wait, target)?, &wait)
    }

    /// Refuses from now on the writers and readers that know of fewer than `partitions`. Returns
    /// the position from which that holds, or None if the topic has grown again since.
    pub fn fence(&self, partitions: u64, wait_options: WaitOptions<'_>) -> Result<Option<u64>> {
        self.locked(wait_options, |state| configure::fence(state, partitions))
    }

    /// In a compacted queue: deletes the messages at `positions`, which another partition has
    /// replaced. One that a group needs stays, and so may any other if the disk is full.
    pub fn discard(&self, positions: &[u64], wait_options: WaitOptions<'_>) -> Result<()> {
        let (store, wait) = self.enter(wait_options)?;
        gc::discard(store, positions, &wait)
    }

    // Groups and options.

    /// Makes a group unless it exists. An `ephemeral` one ends with this process's seat.
    pub fn add_group(
        &self,
        name: &str,
        start: Start,
        ephemeral: bool,
        wait_options: WaitOptions<'_>,
    ) -> Result<()> {
        self.locked(wait_options, |state| {
            let owner = ephemeral.then_some(state.journals().control().seat);
            let start = (start != Start::Earliest)
                .then(|| lookup::locate(state.journals_mut(), start))
                .transpose()?;
            state.add_group(name, start, owner).map(drop)
        })
    }

    pub fn remove_group(&self, name: &str, wait_options: WaitOptions<'_>) -> Result<()> {
        self.locked(wait_options, |state| {
            state.expect_garbage();
            state.remove_group(state.group_id(name)?)
        })
    }

    /// The groups' names, sorted.
    pub fn groups(&self, wait_options: WaitOptions<'_>) -> Result<Vec<String>> {
        self.locked(wait_options, |state| {
            state.remove_ownerless_groups(None)?;
            Ok(state.group_names())
        })
    }

    /// Every stored option, with the defaults filled in.
    pub fn options(&self, wait_options: WaitOptions<'_>) -> Result<Options> {
        self.locked(wait_options, |state| {
            Ok(options::in_effect(&state.journals().manifest().options))
        })
    }

    /// Changes stored options, for every process.
    pub fn configure(&self, changes: &Options, wait_options: WaitOptions<'_>) -> Result<()> {
        options::check(changes)?;
        self.locked(wait_options, |state| configure::configure(state, changes))
    }

    // Changing one group. Each change is on disk when it returns.

    /// Settles a message that waits. False if it is held, dead, settled or unknown.
    pub fn cancel(
        &self,
        group: &str,
        position: u64,
        wait_options: WaitOptions<'_>,
    ) -> Result<bool> {
        self.change_group(group, wait_options, |group, journals, _| {
            control::settle_waiting(group, journals, position, Event::Cancel { position })
        })
    }

    /// Settles those of `positions` that wait, and counts them as expired. Returns how many.
    pub fn expire(
        &self,
        group: &str,
        positions: &[u64],
        wait_options: WaitOptions<'_>,
    ) -> Result<u64> {
        self.change_group(group, wait_options, |group, journals, _| {
            let each = positions.iter().map(|&position| {
                control::settle_waiting(group, journals, position, Event::Expire { position })
            });
            each.map(|was_waiting| was_waiting.map(u64::from)).sum()
        })
    }

    /// Sets the limits that apply to each of the group's tenants.
    pub fn limit_tenants(
        &self,
        group: &str,
        limits: TenantLimits,
        wait_options: WaitOptions<'_>,
    ) -> Result<()> {
        self.change_group(group, wait_options, |group, journals, _| {
            control::limit_tenants(group, journals, limits)
        })
    }

    /// A paused group delivers nothing.
    pub fn set_paused(
        &self,
        group: &str,
        paused: bool,
        wait_options: WaitOptions<'_>,
    ) -> Result<()> {
        self.change_group(group, wait_options, |group, _, _| {
            if group.ledger().totals().paused != paused {
                group.record(Event::Pause { paused });
            }
            Ok(())
        })
    }

    /// Moves the group's cursor, forwards or back. Held messages stay held.
    pub fn seek(&self, group: &str, to: Start, wait_options: WaitOptions<'_>) -> Result<()> {
        self.change_group(group, wait_options, |group, journals, _| {
            control::seek(group, journals, to)
        })
    }

    /// Has what `seat` holds at its death released, with no attempt counted.
    pub fn forgive(&self, group: &str, seat: Seat, wait_options: WaitOptions<'_>) -> Result<()> {
        self.change_group(group, wait_options, |group, _, _| {
            group.record(Event::Forgive { seat });
            Ok(())
        })
    }

    /// Drops, and counts, the waiting messages below `end`.
    pub fn drop_before(&self, group: &str, end: u64, wait_options: WaitOptions<'_>) -> Result<u64> {
        self.change_group(group, wait_options, |group, journals, _| {
            expiry::drop_before(group, journals, end)
        })
    }

    /// Queues the dead letters at `positions` again, or all of them. Returns how many.
    pub fn retry_dead(
        &self,
        group: &str,
        positions: Option<&[u64]>,
        wait_options: WaitOptions<'_>,
    ) -> Result<u64> {
        self.each_dead(group, positions, wait_options, |position, time| Event::Revive {
            position,
            time,
        })
    }

    /// Settles the dead letters at `positions`, or all of them. Returns how many.
    pub fn drop_dead(
        &self,
        group: &str,
        positions: Option<&[u64]>,
        wait_options: WaitOptions<'_>,
    ) -> Result<u64> {
        self.each_dead(group, positions, wait_options, |position, _| Event::Cancel { position })
    }

    /// Gives a dead letter another body, and delivers it again. Its key and headers stay.
    pub fn replace_dead(
        &self,
        group: &str,
        position: u64,
        value: (Codec<'_>, &[u8]),
        wait_options: WaitOptions<'_>,
    ) -> Result<()> {
        self.change_group(group, wait_options, |group, journals, now| {
            control::replace_dead(group, journals, position, value, now)
        })
    }

    // Reports. None of them claims a message or makes a group.

    pub fn stats(&self, group: &str, wait_options: WaitOptions<'_>) -> Result<Stats> {
        self.view(group, wait_options, |view| view.stats())
    }

    /// The counts of each tenant that has a message. Those with no tenant are under the empty name.
    /// It reads the backlog, in steps between which that can change.
    pub fn tenants(
        &self,
        group: &str,
        wait_options: WaitOptions<'_>,
    ) -> Result<HashMap<Box<str>, TenantStats>> {
        let mut count = TenantCount::default();
        self.view(group, wait_options, |view| view.count_tenants(&mut count))?;
        Ok(count.tenants)
    }

    pub fn tenant_limits(
        &self,
        group: &str,
        wait_options: WaitOptions<'_>,
    ) -> Result<TenantLimits> {
        self.view(group, wait_options, |view| Ok(Some(view.tenant_limits())))
    }

    /// In a queue that has kinds: up to `limit` waiting messages whose expiry has passed.
    pub fn expired(
        &self,
        group: &str,
        limit: usize,
        wait_options: WaitOptions<'_>,
    ) -> Result<Vec<Record>> {
        let (store, wait) = self.enter(wait_options)?;
        store.in_steps(&wait, |state| {
            let (id, now) = (state.group_id(group)?, state.now());
            let (records, is_all) = state
                .with_group(id, |group, journals| expiry::expired(group, journals, now, limit))?;
            Ok((is_all || records.len() == limit || !records.is_empty()).then_some(records))
        })
    }

    /// Up to `limit` dead letters, from position `start` on.
    pub fn dead_letters(
        &self,
        group: &str,
        start: u64,
        limit: usize,
        wait_options: WaitOptions<'_>,
    ) -> Result<Vec<DeadLetter>> {
        self.view(group, wait_options, |view| view.dead_letters(start, limit).map(Some))
    }

    /// Up to `limit` messages that are `Ready`, or else `Delayed`, from position `start` on. Only
    /// an empty page is the last.
    pub fn pending(
        &self,
        group: &str,
        stage: Stage,
        mut start: u64,
        limit: usize,
        wait_options: WaitOptions<'_>,
    ) -> Result<Vec<Record>> {
        self.view(group, wait_options, |view| view.pending(stage, &mut start, limit))
    }

    /// What has become of one message. None for a position that was never issued.
    pub fn progress(
        &self,
        group: &str,
        position: u64,
        wait_options: WaitOptions<'_>,
    ) -> Result<Option<Progress>> {
        self.view(group, wait_options, |view| view.progress(position).map(Some))
    }

    /// Up to `limit` runs of held messages, by position.
    pub fn holdings(
        &self,
        group: &str,
        limit: usize,
        wait_options: WaitOptions<'_>,
    ) -> Result<Vec<Holding>> {
        self.view(group, wait_options, |view| Ok(Some(view.holdings(limit))))
    }

    /// The group's lowest unsettled position, or the next to be issued, and how many are unsettled.
    pub fn backlog(&self, group: &str, wait_options: WaitOptions<'_>) -> Result<(u64, u64)> {
        self.view(group, wait_options, |view| view.backlog().map(Some))
    }

    /// The message as it was enqueued, if it is stored and committed.
    pub fn record(&self, position: u64, wait_options: WaitOptions<'_>) -> Result<Option<Record>> {
        self.locked(wait_options, |state| {
            let journals = state.journals_mut();
            let is_committed = position < journals.committed();
            if is_committed { lookup::item(journals, position)?.into_result() } else { Ok(None) }
        })
    }

    /// The same, but as the group gets it: with the value that `replace_dead` has given it.
    pub fn record_in(
        &self,
        group: &str,
        position: u64,
        wait_options: WaitOptions<'_>,
    ) -> Result<Option<Record>> {
        self.view(group, wait_options, |view| view.record(position).map(Some))
    }

    /// The first stored position from `start` on, or the next to be issued.
    pub fn locate(&self, start: Start, wait_options: WaitOptions<'_>) -> Result<u64> {
        self.locked(wait_options, |state| lookup::locate(state.journals_mut(), start))
    }

    /// Where the newest `count` stored messages start.
    pub fn locate_last(&self, count: u64, wait_options: WaitOptions<'_>) -> Result<u64> {
        self.locked(wait_options, |state| state.journals_mut().locate_last(count))
    }

    /// How many messages are stored at `positions`.
    pub fn count(&self, positions: Range<u64>, wait_options: WaitOptions<'_>) -> Result<u64> {
        self.locked(wait_options, |state| state.journals_mut().count(ITEMS, positions.clone()))
    }

    // The ways in.

    pub(crate) fn enter<'a>(
        &'a self,
        wait_options: WaitOptions<'a>,
    ) -> Result<(&'a Store, Wait<'a>)> {
        self.0.enter(wait_options).map(|(local, wait)| (local.store(), wait))
    }

    fn locked<T>(
        &self,
        wait_options: WaitOptions<'_>,
        step: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let (store, wait) = self.enter(wait_options)?;
        store.locked(&wait, step)
    }

    fn view<T>(
        &self,
        group: &str,
        wait_options: WaitOptions<'_>,
        look: impl FnMut(&mut View<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        let (store, wait) = self.enter(wait_options)?;
        inspect::view(store, group, &wait, look)
    }

    fn change_group<T>(
        &self,
        group: &str,
        wait_options: WaitOptions<'_>,
        step: impl Fn(&mut Group, &mut Journals, Micros) -> Result<T>,
    ) -> Result<T> {
        let (store, wait) = self.enter(wait_options)?;
        control::change_group(store, group, &wait, step)
    }

    /// Records an event for each dead letter among `positions`, or for all, in steps between which
    /// the caller can interrupt. Returns how many.
    fn each_dead(
        &self,
        group: &str,
        positions: Option<&[u64]>,
        wait_options: WaitOptions<'_>,
        event: impl Fn(u64, Micros) -> Event<'static>,
    ) -> Result<u64> {
        let mut wanted = positions.map(<[u64]>::to_vec);
        wanted.iter_mut().for_each(|wanted| wanted.sort_unstable());
        let (mut from, mut total) = (0, 0);
        loop {
            let (count, next) = self.change_group(group, wait_options, |group, _, now| {
                Ok(control::each_dead(group, wanted.as_deref(), (from, now), &event))
            })?;
            total += count;
            match next {
                None => return Ok(total),
                Some(_) if !(wait_options.proceed)() => return Err(Error::Interrupted),
                Some(next) => from = next,
            }
        }
    }
}
