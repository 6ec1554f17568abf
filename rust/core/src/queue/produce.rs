//! Storing: publish under the lock, then wait without it for the disk.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, PoisonError};

use super::handle::{Durability, Local, Queue};
use super::item::{Item, Write, check_size};
use super::put::{Positions, Tried};
use super::room::Shortage;
use super::state::State;
use super::tidy::Effort;
use crate::control::{Patience, Wait};
use crate::error::{Error, Result};
use crate::journal::options::Overflow;
use crate::journal::{ITEMS, Journals, Receipt, marks};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, lock_in_turn};

/// What a handle has taken, and has yet to put on disk. Locked after the main lock, if with it.
#[derive(Default)]
pub(crate) struct Outbox {
    buffer: Write,
    /// Once a failed sync has put it in doubt it stays for good, since the handle cannot tell which
    /// of its threads or tasks have yet to hear of that.
    unsynced: Option<Receipt>,
}

impl Outbox {
    fn owe(&mut self, journals: &Journals) {
        let earlier = self.unsynced.as_ref().filter(|earlier| !earlier.is_kept(&journals.control));
        self.unsynced = Some(journals.promise(ITEMS).and(earlier));
    }
}

/// How a write is to be published.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// Whether the caller will wait for the disk, for this and all the handle's earlier writes.
    pub syncs: bool,
    /// Whether it may prune and wait in order to get room.
    pub persists: bool,
}

impl Local {
    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        lock_in_turn(self.store.control.sys(), &self.outbox).unwrap_or_else(PoisonError::into_inner)
    }

    fn try_publish(
        &self,
        state: &mut State,
        write: &mut Write,
        syncs: bool,
        wait: &Wait<'_>,
    ) -> Result<Tried> {
        let gated = self.durability == Durability::Disk;
        let (outbox, control) = (&mut *self.outbox(), &self.store.control);
        // Under the outbox's mutex, so that a close either flushes this write or has refused it.
        wait.check_open()?;
        let confirms = syncs || write.is_empty();
        if confirms && outbox.unsynced.as_ref().is_some_and(|owed| owed.is_in_doubt(control)) {
            return Err(control.poisoned());
        }
        if !outbox.buffer.is_empty() {
            state.append(&mut outbox.buffer, gated)?;
            outbox.buffer.clear();
            outbox.owe(&state.journals);
            state.journals.control.ready().ring();
        }
        let positions = match state.put(write, gated)? {
            Tried::Stored(positions, _) => positions,
            other => return Ok(other),
        };
        let (end, earlier) = (positions.end(), outbox.unsynced.as_ref());
        let mut receipt = None;
        if syncs && let Some(end) = end.max(earlier.map(Receipt::end)) {
            receipt = Some(state.journals.receipt(ITEMS, end).and(earlier));
        } else if end.is_some() {
            outbox.owe(&state.journals);
        }
        Ok(Tried::Stored(positions, receipt))
    }

    /// Tries to make room. If there may be some now it returns nothing, or else how long to sleep.
    fn relieve(&self, shortage: &Shortage, wait: &Wait<'_>) -> Result<Option<Micros>> {
        let (store, sys) = (&self.store, self.store.control.sys());
        let mut effort = 0;
        if let Some(bytes) = shortage.bytes {
            let started = sys.monotonic();
            if store.tidy(Effort::RoomFor(bytes), wait)?.has_room
                || shortage.overflow == Overflow::DropOldest
                    && store.locked(wait, State::drop_oldest_section)?
            {
                return Ok(None);
            }
            effort = MILLISECOND + 4 * (sys.monotonic() - started);
        }
        if shortage.overflow != Overflow::Block {
            return Err(shortage.error());
        }
        if !self.has_said_why_it_blocks.swap(true, Relaxed) {
            notices::post(format!("{}. Writes wait for room", shortage.reason));
        }
        // Every ack rings, and few of them free a section.
        if effort.min(wait.left()) > 0 {
            wait.pause(effort.min(wait.left()))?;
        }
        Ok(Some(Micros::MAX))
    }

    pub(super) fn publish(
        &self,
        write: &mut Write,
        manner: Manner,
        wait: &Wait<'_>,
    ) -> Result<(Positions, Option<Receipt>)> {
        let store = &self.store;
        write.pack(store.compression());
        let (mut last_shortage, mut may_prune) = (None, manner.persists);
        let stored = wait.for_bell(store.control.room(), || {
            loop {
                let attempt =
                    |state: &mut State| self.try_publish(state, write, manner.syncs, wait);
                match store.locked(wait, attempt) {
                    Ok(Tried::Stored(positions, receipt)) => return Ok(Ok((positions, receipt))),
                    Ok(Tried::Again) => store.give_way(wait)?,
                    Ok(Tried::Short(shortage)) if !manner.persists => return Err(shortage.error()),
                    Ok(Tried::Short(shortage)) => {
                        if let Some(nap) = self.relieve(last_shortage.insert(shortage), wait)? {
                            return Ok(Err(nap));
                        }
                    }
                    Err(full @ Error::DiskFull(_)) if std::mem::take(&mut may_prune) => {
                        store.tidy(Effort::Thorough, wait).map_err(|error| match error {
                            Error::Interrupted => error,
                            _ => full,
                        })?;
                    }
                    Err(error) => return Err(error),
                }
            }
        })?;
        let stored = stored.ok_or_else(|| last_shortage.expect("only a shortage waits").error())?;
        // Otherwise the sync rings.
        if stored.1.is_none() || self.durability == Durability::Process {
            store.control.ready().ring();
        }
        Ok(stored)
    }

    /// Publishes a write that is too large for the limits. `write.stored` keeps the progress.
    fn publish_in_parts(&self, write: &mut Write, manner: Manner, wait: &Wait<'_>) -> Result<()> {
        let limits = self.store.locked(wait, |state| Ok(state.journals.limits))?;
        check_size(write.largest, limits.max_item_bytes)?;
        let (most_items, most_bytes) = (limits.max_items.unwrap_or(u64::MAX) / 2, limits.share(4));
        while (write.stored.len() as u64) < write.len() {
            let mut part = Write::default();
            for record in write.records_from(write.stored.len() as u64) {
                let bytes = part.records.byte_length() + record.len() as u64;
                if !part.is_empty() && (part.len() >= most_items || bytes > most_bytes) {
                    break;
                }
                part.push_record(record);
            }
            let (positions, _) =
                self.publish(&mut part, Manner { syncs: false, ..manner }, wait)?;
            write.stored.extend(positions.iter());
        }
        Ok(())
    }

    pub(super) fn publish_any(
        &self,
        write: &mut Write,
        manner: Manner,
        wait: &Wait<'_>,
    ) -> Result<(Positions, Option<Receipt>)> {
        if write.stored.is_empty() {
            match self.publish(write, manner, wait) {
                Err(Error::TooLarge(_)) if write.in_parts => {}
                whole => return whole,
            }
        }
        self.publish_in_parts(write, manner, wait).map_err(|error| {
            match (error, write.stored.len()) {
                (Error::Full(text), stored @ 1..) => {
                    Error::Full(text.replace("Nothing was", &format!("The first {stored} were")))
                }
                (error, _) => error,
            }
        })?;
        let (_, receipt) = self.publish(&mut Write::default(), manner, wait)?;
        Ok((Positions::Each(std::mem::take(&mut write.stored)), receipt))
    }

    pub(super) fn confirm(&self, receipt: Option<Receipt>, wait: &Wait<'_>) -> Result<()> {
        let Some(receipt) = receipt else { return Ok(()) };
        let end = receipt.end();
        // The write is published, so `Closed` would be a lie.
        let outcome = self.store.await_durable(receipt, &wait.regardless());
        match outcome {
            Ok(()) => _ = self.outbox().unsynced.take_if(|owed| owed.end() <= end),
            Err(Error::Stalled(text)) => {
                let warning = "The write may still be delivered, so repeat it with a dedup_id";
                return Err(Error::Stalled(format!("{text}. {warning}")));
            }
            Err(_) => {}
        }
        outcome
    }

    pub(super) fn manner(&self) -> Manner {
        Manner { syncs: self.durability == Durability::Disk, persists: true }
    }

    /// Puts on disk all that the handle has taken, whatever its durability.
    pub(super) fn flush(&self, wait: &Wait<'_>) -> Result<()> {
        let outbox = self.outbox();
        let is_kept = |owed: &Receipt| owed.is_kept(&self.store.control);
        if outbox.buffer.is_empty() && outbox.unsynced.as_ref().is_none_or(is_kept) {
            return Ok(());
        }
        drop(outbox);
        let manner = Manner { syncs: true, persists: true };
        self.confirm(self.publish(&mut Write::default(), manner, wait)?.1, wait)
    }
}

impl Queue {
    /// Stores what was appended, and then `write`, all of it or none.
    pub fn store(&self, write: &mut Write, patience: Patience<'_>) -> Result<Positions> {
        let (local, wait) = self.enter(patience)?;
        let (positions, receipt) = local.publish_any(write, local.manner(), &wait)?;
        local.confirm(receipt, &wait)?;
        Ok(positions)
    }

    pub fn enqueue(&self, item: &Item<'_>, patience: Patience<'_>) -> Result<u64> {
        let positions = self.store(&mut Write::of(item)?, patience)?;
        Ok(positions.iter().next().expect("an item has a position"))
    }

    /// Buffers `item` if that takes no waiting at all.
    pub fn try_append(&self, item: &Item<'_>) -> Result<bool> {
        let Some(local) = self.local() else { return Ok(false) };
        let Ok(mut outbox) = local.outbox.try_lock() else { return Ok(false) };
        let bytes = item.body.len() as u64;
        // Under the outbox's mutex, which a close takes after it has raised its flag.
        let fits = !self.is_closed()
            && item.dedup_id.is_none()
            && local.store.free_item_bytes().is_some_and(|free| bytes < free)
            && outbox.buffer.records.byte_length() + bytes < self.settings().write_buffer as u64;
        if fits {
            outbox.buffer.push(item)?;
        }
        Ok(fits)
    }

    /// Buffers `item`, or writes it out behind the buffer. Either way it waits for no sync.
    pub fn append(&self, item: &Item<'_>, patience: Patience<'_>) -> Result<()> {
        let (local, wait) = self.enter(patience)?;
        if local.store.free_item_bytes().is_none() {
            local.store.locked(&wait, |_| Ok(()))?;
        }
        if !self.try_append(item)? {
            local.publish(&mut Write::of(item)?, Manner { syncs: false, persists: true }, &wait)?;
        }
        Ok(())
    }

    pub fn commit(&self, patience: Patience<'_>) -> Result<()> {
        self.store(&mut Write::default(), patience).map(drop)
    }

    /// Puts on disk all that this handle has taken, whatever its durability.
    pub fn flush(&self, patience: Patience<'_>) -> Result<()> {
        match self.local() {
            Some(_) => self.enter(patience).and_then(|(local, wait)| local.flush(&wait)),
            None => Ok(()),
        }
    }

    /// Puts every process's messages and acks on disk, and prunes.
    pub fn sync(&self, patience: Patience<'_>) -> Result<()> {
        let (local, wait) = self.enter(patience)?;
        let store = &local.store;
        local.flush(&wait)?;
        for promise in store.locked(&wait, |state| Ok(state.journals.promises()))? {
            store.await_durable(promise, &wait)?;
        }
        match store.tidy(Effort::Thorough, &wait) {
            // It is the writes that were to be made safe.
            Ok(_) | Err(Error::DiskFull(_)) => {}
            Err(error) => return Err(error),
        }
        let marks = store.locked(&wait, |state| Ok(state.journals.new_marks()))?;
        let _ = marks::write(&store.control, &marks);
        Ok(())
    }
}
