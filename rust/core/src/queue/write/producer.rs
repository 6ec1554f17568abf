//! `Producer`: the writes of one handle.
//!
//! A write has two steps. It is *published* under the main lock, which gives it its positions, and
//! it is *confirmed* without the lock, by waiting until it is on disk.
//!
//! - Buffered items are published before any later write, so a handle's writes keep their order.
//! - A confirmation covers all of the handle's earlier writes, in every thread.
//! - A failure before publishing has stored nothing. After it, the write may still be delivered.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::append::{Attempt, append, try_append};
use super::batch::{Positions, Write};
use super::capacity::{Shortage, drop_oldest_section};
use crate::control::Wait;
use crate::error::{Error, Result};
use crate::journal::options::Overflow;
use crate::journal::{ITEMS, Journals, Receipt};
use crate::notices;
use crate::queue::gc::{self, Effort};
use crate::queue::item::{Item, check_size};
use crate::queue::state::State;
use crate::queue::store::Store;
use crate::sys::{MILLISECOND, Micros, lock_in_turn};

/// The most that is copied so that separate writes can share a system call.
const MAX_MERGED_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// A write is on disk when it returns.
    Disk,
    /// A write outlives its process, and is on disk within about a second.
    Process,
}

/// What a handle has accepted, and has yet to put on disk. Locked after the main lock, if with it.
#[derive(Default)]
struct Outbox {
    buffer: Write,
    /// Covers what is published and not confirmed. Once a failed sync has put it in doubt it stays
    /// for good, since the handle cannot tell which of its threads or tasks have yet to be told.
    pending_sync: Option<Receipt>,
    /// The positions of what was appended and is published, until another kind of write comes.
    appended: Vec<Range<u64>>,
}

impl Outbox {
    fn note_appended(&mut self, positions: Range<u64>) {
        match self.appended.last_mut() {
            Some(last) if last.end == positions.start => last.end = positions.end,
            _ => self.appended.push(positions),
        }
    }

    /// Extends `pending_sync` to all that is published now.
    fn extend_pending_sync(&mut self, journals: &Journals) {
        let earlier =
            self.pending_sync.as_ref().filter(|earlier| !earlier.is_durable(journals.control()));
        self.pending_sync = Some(journals.sync_target(ITEMS).and(earlier));
    }
}

/// How a write is to be published.
#[derive(Clone, Copy)]
struct Mode {
    /// Whether the caller will wait for the disk, for this and all the handle's earlier writes.
    syncs: bool,
    /// Whether it may collect garbage, and wait, in order to get room.
    blocks: bool,
    /// Whether it comes from `append`, so that a commit is to give its position.
    is_appended: bool,
}

/// Each write's result, and one receipt for them all.
type Published = (Vec<Result<Positions>>, Option<Receipt>);

pub struct Producer {
    store: Arc<Store>,
    durability: Durability,
    outbox: Mutex<Outbox>,
    has_logged_blocking: AtomicBool,
}

impl Producer {
    pub fn new(store: Arc<Store>, durability: Durability) -> Self {
        Self { store, durability, outbox: Mutex::default(), has_logged_blocking: false.into() }
    }

    /// Stores the buffer and then `write`, and waits for the disk if the durability calls for it.
    pub fn store(&self, write: &mut Write, wait: &Wait<'_>) -> Result<Positions> {
        let (positions, receipt) = self.publish_any(write, self.mode(), wait)?;
        self.confirm(receipt, wait).inspect_err(|_| {
            if let Positions::Runs(runs) = &positions {
                // The caller may commit again, and then gets them.
                self.outbox().appended.splice(..0, runs.iter().cloned());
            }
        })?;
        Ok(positions)
    }

    /// Stores each write by itself, with one sync for all. If the sync stalls, each stored write
    /// keeps its positions and its receipt, so that submitting it again only waits again.
    pub fn store_each(
        &self,
        writes: &mut [Write],
        wait: &Wait<'_>,
    ) -> Result<Vec<Result<Positions>>> {
        let published = self.publish_merged(writes, wait);
        let (mut results, mut receipt) =
            published.unwrap_or_else(|| self.publish_each(writes, wait));
        for earlier in writes.iter().filter_map(|write| write.unconfirmed.as_ref()) {
            receipt = Some(receipt.unwrap_or_else(|| earlier.clone()).and(Some(earlier)));
        }
        match self.confirm(receipt.clone(), wait) {
            Err(stalled @ Error::Stalled(_)) => {
                for (write, result) in writes.iter_mut().zip(&mut results) {
                    if let Ok(positions) = result {
                        (write.stored, write.unconfirmed) =
                            (positions.iter().collect(), receipt.clone());
                        *result = Err(stalled.clone());
                    }
                }
            }
            confirmed => confirmed?,
        }
        Ok(results)
    }

    /// Buffers `item` if that takes no waiting, and the buffer stays below `capacity` bytes.
    pub fn try_buffer(&self, item: &Item<'_>, capacity: u64, closed: &AtomicBool) -> Result<bool> {
        let Ok(mut outbox) = self.outbox.try_lock() else { return Ok(false) };
        let bytes = item.body.len() as u64;
        // A close sets `closed` and then locks the outbox, so it flushes whatever is buffered here.
        let fits = !closed.load(SeqCst)
            && item.dedup_id.is_none()
            && self.store.free_item_bytes().is_some_and(|free| bytes < free)
            && outbox.buffer.records.byte_length() + bytes < capacity;
        if fits {
            outbox.buffer.push(item)?;
        }
        Ok(fits)
    }

    /// Publishes the buffer and then `item`, and leaves the sync to a later call.
    pub fn publish_unsynced(&self, item: &Item<'_>, wait: &Wait<'_>) -> Result<()> {
        let mode = Mode { syncs: false, blocks: true, is_appended: true };
        self.publish(&mut Write::of(item)?, mode, wait).map(drop)
    }

    /// Puts on disk all that the handle has accepted, whatever its durability.
    pub fn flush(&self, wait: &Wait<'_>) -> Result<()> {
        let outbox = self.outbox();
        let is_durable = |pending: &Receipt| pending.is_durable(self.store.control());
        if outbox.buffer.is_empty() && outbox.pending_sync.as_ref().is_none_or(is_durable) {
            return Ok(());
        }
        drop(outbox);
        let mode = Mode { syncs: true, blocks: true, is_appended: false };
        self.confirm(self.publish(&mut Write::default(), mode, wait)?.1, wait)
    }

    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        lock_in_turn(self.store.control().sys(), &self.outbox)
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn mode(&self) -> Mode {
        Mode { syncs: self.durability == Durability::Disk, blocks: true, is_appended: false }
    }

    /// Publishes `write` whole, or in parts if it allows that and could never fit at once.
    #[inline(always)] // Its result is large, and a single write is mostly moves of that.
    fn publish_any(
        &self,
        write: &mut Write,
        mode: Mode,
        wait: &Wait<'_>,
    ) -> Result<(Positions, Option<Receipt>)> {
        if write.stored.is_empty() {
            match self.publish(write, mode, wait) {
                Err(Error::TooLarge(_)) if write.in_parts => {}
                whole => return whole,
            }
        }
        self.publish_in_parts(write, mode, wait).map_err(|error| {
            match (error, write.stored.len()) {
                (Error::Full(text), stored @ 1..) => {
                    Error::Full(text.replace("Nothing was", &format!("The first {stored} were")))
                }
                (error, _) => error,
            }
        })?;
        let (_, receipt) = self.publish(&mut Write::default(), mode, wait)?;
        Ok((Positions::Each(std::mem::take(&mut write.stored)), receipt))
    }

    /// Publishes a write that is too large for the limits. `write.stored` keeps the progress.
    fn publish_in_parts(&self, write: &mut Write, mode: Mode, wait: &Wait<'_>) -> Result<()> {
        let limits = self.store.locked(wait, |state| Ok(*state.journals().limits()))?;
        check_size(write.largest, limits.max_item_bytes)?;
        let (most_items, most_bytes) = (limits.max_items.unwrap_or(u64::MAX) / 2, limits.share(4));
        while (write.stored.len() as u64) < write.len() {
            let mut part = Write::default();
            (part.partitions, part.source) = (write.partitions, write.source.clone());
            for record in write.records_from(write.stored.len() as u64) {
                let bytes = part.records.byte_length() + record.len() as u64;
                if !part.is_empty() && (part.len() >= most_items || bytes > most_bytes) {
                    break;
                }
                part.push_record(record);
            }
            let (positions, _) = self.publish(&mut part, Mode { syncs: false, ..mode }, wait)?;
            write.stored.extend(positions.iter());
        }
        Ok(())
    }

    /// Publishes `writes` as one batch, if none can be refused by itself. None if that was not
    /// done.
    fn publish_merged(&self, writes: &mut [Write], wait: &Wait<'_>) -> Option<Published> {
        let free = self.store.free_item_bytes().filter(|&free| free > 0)?;
        let bytes: u64 = writes.iter().map(|write| write.records.byte_length()).sum();
        let partitions = writes.first()?.partitions;
        let is_plain = |write: &Write| {
            !write.has_ids()
                && !write.is_commit
                && write.largest <= free
                && write.stored.is_empty()
                && write.partitions == partitions
        };
        (writes.len() > 1 && bytes <= MAX_MERGED_BYTES && writes.iter().all(is_plain))
            .then_some(())?;
        let mut merged = Write::default();
        merged.partitions = partitions;
        merged.records.reserve(bytes as usize);
        for write in writes.iter_mut() {
            write.records_from(0).for_each(|record| merged.push_record(record));
        }
        let mode = Mode { blocks: false, ..self.mode() };
        let (mut next, receipt) = match self.publish(&mut merged, mode, wait) {
            Ok((positions, receipt)) => (positions.iter().next().unwrap_or(0), receipt),
            Err(Error::Full(_) | Error::TooLarge(_) | Error::DiskFull(_)) => return None,
            Err(error) => return Some((vec![Err(error); writes.len()], None)),
        };
        let runs = writes.iter().map(|write| {
            next += write.len();
            Ok(Positions::Run(next - write.len()..next))
        });
        Some((runs.collect(), receipt))
    }

    /// Publishes `writes` one by one. After one has found the queue full, no other collects
    /// garbage.
    fn publish_each(&self, writes: &mut [Write], wait: &Wait<'_>) -> Published {
        let (mut mode, mut results, mut joint) = (self.mode(), Vec::new(), None::<Receipt>);
        for write in writes {
            if let Some(Err(stalled @ Error::Stalled(_))) = results.last() {
                results.push(Err(Error::clone(stalled)));
                continue;
            }
            let result = self.publish_any(write, mode, wait).map(|(positions, receipt)| {
                joint = receipt.map(|receipt| receipt.and(joint.as_ref())).or(joint.take());
                positions
            });
            mode.blocks &= !matches!(result, Err(Error::Full(_)));
            results.push(result);
        }
        (results, joint)
    }

    /// Publishes the buffer and then `write`, making or waiting for room as `mode` allows.
    fn publish(
        &self,
        write: &mut Write,
        mode: Mode,
        wait: &Wait<'_>,
    ) -> Result<(Positions, Option<Receipt>)> {
        let store = &self.store;
        write.pack(store.compression());
        let (mut last_shortage, mut may_collect) = (None, mode.blocks);
        let stored = wait.retry_on(store.control().room(), || {
            loop {
                let attempt = |state: &mut State| self.try_publish(state, write, mode, wait);
                match store.locked(wait, attempt) {
                    Ok(Attempt::Stored(positions, receipt)) => return Ok(Ok((positions, receipt))),
                    Ok(Attempt::Again) => store.give_way(wait)?,
                    Ok(Attempt::Short(shortage)) if !mode.blocks => return Err(shortage.error()),
                    Ok(Attempt::Short(shortage)) => {
                        if let Some(retry_in) =
                            self.reclaim_room(last_shortage.insert(shortage), wait)?
                        {
                            return Ok(Err(retry_in));
                        }
                    }
                    Err(full @ Error::DiskFull(_)) if std::mem::take(&mut may_collect) => {
                        gc::collect(store, Effort::Thorough, wait).map_err(
                            |error| match error {
                                Error::Interrupted => error,
                                _ => full,
                            },
                        )?;
                    }
                    Err(error) => return Err(error),
                }
            }
        })?;
        let stored = stored.ok_or_else(|| last_shortage.expect("only a shortage waits").error())?;
        // Otherwise readers cannot see the write yet, and the sync's leader notifies them.
        if stored.1.is_none() || self.durability == Durability::Process {
            store.control().ready().notify();
        }
        Ok(stored)
    }

    /// One attempt, under the main lock.
    fn try_publish(
        &self,
        state: &mut State,
        write: &mut Write,
        Mode { syncs, is_appended, .. }: Mode,
        wait: &Wait<'_>,
    ) -> Result<Attempt> {
        let gated = self.durability == Durability::Disk;
        let (outbox, control) = (&mut *self.outbox(), self.store.control());
        // Checked with the outbox locked, so that a close either flushes this write or refuses it.
        wait.check_open()?;
        // A call that would confirm the earlier writes fails before it adds to them, if they may be
        // lost.
        let confirms = syncs || write.is_empty();
        if confirms
            && outbox.pending_sync.as_ref().is_some_and(|pending| pending.is_in_doubt(control))
        {
            return Err(control.sync_failed());
        }
        if state.journals().limits().is_complete && !(write.is_empty() && outbox.buffer.is_empty())
        {
            return Err(Error::Complete(format!(
                "the queue {} is complete, so nothing was stored. Call reopen to write to it again",
                control.dir.shown()
            )));
        }
        state.journals().limits().check_partitions(write.partitions)?;
        if !outbox.buffer.is_empty() {
            let positions = append(state, &mut outbox.buffer, gated)?;
            outbox.note_appended(positions);
            outbox.buffer.clear();
            outbox.extend_pending_sync(state.journals());
            control.ready().notify();
        }
        let positions = match try_append(state, write, gated)? {
            Attempt::Stored(positions, _) => positions,
            other => return Ok(other),
        };
        let (end, earlier) = (positions.end(), outbox.pending_sync.as_ref());
        let mut receipt = None;
        if syncs && let Some(end) = end.max(earlier.map(Receipt::end)) {
            receipt = Some(state.journals_mut().receipt(ITEMS, end).and(earlier));
        } else if end.is_some() {
            outbox.extend_pending_sync(state.journals());
        }
        if is_appended {
            positions.iter().for_each(|position| outbox.note_appended(position..position + 1));
        } else if let appended = std::mem::take(&mut outbox.appended)
            && write.is_commit
        {
            return Ok(Attempt::Stored(Positions::Runs(appended), receipt));
        }
        Ok(Attempt::Stored(positions, receipt))
    }

    /// Tries to free room. None if there may be some now, or else how long to wait for a
    /// notification.
    fn reclaim_room(&self, shortage: &Shortage, wait: &Wait<'_>) -> Result<Option<Micros>> {
        let (store, sys) = (&self.store, self.store.control().sys());
        let mut backoff = 0;
        if let Some(bytes) = shortage.bytes {
            let started = sys.monotonic();
            if gc::collect(store, Effort::RoomFor(bytes), wait)?.has_room
                || shortage.overflow == Overflow::DropOldest
                    && store.locked(wait, drop_oldest_section)?
            {
                return Ok(None);
            }
            backoff = MILLISECOND + 4 * (sys.monotonic() - started);
        }
        if shortage.overflow != Overflow::Block {
            return Err(shortage.error());
        }
        if !self.has_logged_blocking.swap(true, Relaxed) {
            notices::post(format!("{}. Writes wait for room", shortage.reason));
        }
        // Every ack notifies producers, and few acks free a section. So the next collection is put
        // off by a few times what this one took.
        if backoff.min(wait.left()) > 0 {
            wait.pause(backoff.min(wait.left()))?;
        }
        Ok(Some(Micros::MAX))
    }

    /// Waits until the writes that `receipt` covers are on disk.
    fn confirm(&self, receipt: Option<Receipt>, wait: &Wait<'_>) -> Result<()> {
        let Some(receipt) = receipt else { return Ok(()) };
        let end = receipt.end();
        // The write is published, so the wait goes on through a close: `Closed` means "not stored".
        let outcome = self.store.await_durable(receipt, &wait.ignoring_close());
        match outcome {
            Ok(()) => _ = self.outbox().pending_sync.take_if(|pending| pending.end() <= end),
            Err(Error::Stalled(text)) => {
                let warning = "The write may still be delivered, so repeat it with a dedup_id";
                return Err(Error::Stalled(format!("{text}. {warning}")));
            }
            Err(_) => {}
        }
        outcome
    }
}
