//! `Replay`: reading what is stored, in order, and claiming nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::handle::{Local, Queue};
use super::inspect::Start;
use super::item::{Item, Record};
use super::lookup;
use super::reader::POLL_LIMIT;
use super::watch::{LazyWatch, Subject};
use crate::control::{Patience, Wait};
use crate::error::{Error, Result};
use crate::journal::{Found, ITEMS, Journals, Page, Place};
use crate::sys::{Micros, PerProcess, unpoisoned};

/// Records that are read and parsed, and not yet handed out. They bypass the page cache, so that a
/// replay does not push the readers' pages out of it.
#[derive(Default)]
struct Buffer {
    pages: VecDeque<(Arc<Page>, Range<usize>)>,
    /// The last page's section, and where the next frame in it starts.
    hint: Option<(u64, Place)>,
}

#[derive(Default)]
struct Own {
    buffer: Mutex<Buffer>,
    watch: LazyWatch,
}

pub struct Replay {
    queue: Queue,
    /// The position after the last record that was handed out.
    next: Arc<AtomicU64>,
    /// `u64::MAX` if it follows the writers.
    end: u64,
    closed: AtomicBool,
    own: PerProcess<Own>,
}

impl Queue {
    /// Unless it is to `follow`, it ends with what is committed now.
    pub fn replay(&self, start: Start, follow: bool, patience: Patience<'_>) -> Result<Replay> {
        let (local, wait) = self.enter(patience)?;
        let (next, committed) = local.store.locked(&wait, |state| {
            let next = match start {
                Start::Position(position) => position.max(state.journals.head()?),
                _ => state.journals.locate(start)?,
            };
            Ok((next, state.journals.committed()))
        })?;
        let (next, end) = (Arc::new(next.into()), if follow { u64::MAX } else { committed });
        Ok(Replay { queue: self.clone(), next, end, closed: false.into(), own: PerProcess::new() })
    }
}

impl Replay {
    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst) || self.queue.is_closed()
    }

    pub fn is_finished(&self) -> bool {
        self.next.load(SeqCst) >= self.end
    }

    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        if let (Some(own), Some(local)) = (self.own.get(), self.queue.local()) {
            own.watch.finish();
            *unpoisoned(&own.buffer) = Buffer::default();
            local.store.control.rouse();
        }
    }

    fn pop(&self, buffer: &mut Buffer) -> Option<Record> {
        let (page, indexes) = buffer.pages.front_mut()?;
        let record = Record { page: Arc::clone(page), index: indexes.next()? };
        if indexes.start == indexes.end {
            buffer.pages.pop_front();
        }
        self.next.store(record.view().position() + 1, SeqCst);
        Some(record)
    }

    /// The next record, if that takes no waiting at all.
    pub fn buffered(&self) -> Option<Record> {
        let own = self.own.get().filter(|_| !self.is_closed())?;
        self.pop(&mut *own.buffer.try_lock().ok()?)
    }

    /// Damage is raised once, after what came before it, and then passed over.
    fn fill(&self, buffer: &mut Buffer, journals: &mut Journals) -> Result<()> {
        let (mut from, end) = (self.next.load(SeqCst), self.end.min(journals.committed()));
        let mut bytes = 0;
        while from < end && bytes <= self.queue.settings().replay_buffer {
            let Some(section) = journals.sections_from(ITEMS, from).next() else { break };
            from = from.max(section.first);
            let hint = buffer.hint.filter(|hint| hint.0 == section.salt && hint.1.position <= from);
            let damage =
                match journals.read_past_cache(ITEMS, &section, from, hint.map(|hint| hint.1))? {
                    Found::Page(page) => {
                        let (first, last) = (page.index_of(from), page.index_of(end));
                        let bad =
                            (first..last).find(|&at| Item::parse(page.get(at).bytes).is_none());
                        (from, bytes) = (page.next.position, bytes + page.byte_length() + 1);
                        buffer.hint = Some((section.salt, page.next));
                        if first < bad.unwrap_or(last) {
                            buffer.pages.push_back((Arc::clone(&page), first..bad.unwrap_or(last)));
                        }
                        let Some(bad) = bad else { continue };
                        lookup::malformed(journals, page.get(bad).position)
                    }
                    Found::Damage(damage) if damage.positions.start < end => damage,
                    _ => break,
                };
            if buffer.pages.is_empty() {
                self.next.fetch_max(damage.positions.end, SeqCst);
                return Err(damage.into());
            }
            break;
        }
        if buffer.pages.is_empty() && self.end != u64::MAX {
            self.next.store(self.end, SeqCst);
        }
        Ok(())
    }

    fn read(&self, Local { store, .. }: &Local, wait: &Wait<'_>) -> Result<Option<Record>> {
        let own = self.own.get_or_default();
        store.locked(wait, |state| {
            let buffer = &mut *unpoisoned(&own.buffer);
            if buffer.pages.is_empty() {
                self.fill(buffer, &mut state.journals)?;
            }
            let record = self.pop(buffer);
            if let Some(watch) = own.watch.get().filter(|_| record.is_none()) {
                // A sync may end, and ring, before the watch is armed.
                let is_syncing = state.journals.tail(ITEMS).next > self.next.load(SeqCst);
                store.arm(watch, if is_syncing { 0 } else { Micros::MAX });
            }
            Ok(record)
        })
    }

    /// None at the end, or if the time is up.
    pub fn next(&self, patience: Patience<'_>) -> Result<Option<Record>> {
        let (local, wait) = self.queue.enter(patience)?;
        let wait = wait.unless(&self.closed);
        let found = wait.for_bell(local.store.control.ready(), || {
            let record = self.read(local, &wait)?;
            Ok(if record.is_some() || self.is_finished() { Ok(record) } else { Err(Micros::MAX) })
        })?;
        Ok(found.flatten())
    }

    /// For an event loop. After None, unless it `is_finished`, `descriptor` tells when to ask again.
    pub fn poll(&self) -> Result<Option<Record>> {
        let (local, wait) = self.queue.enter(Patience::NONE)?;
        match self.read(local, &wait.unless(&self.closed).strictly(POLL_LIMIT)) {
            Err(Error::Busy(_)) => Ok(None),
            read => read,
        }
    }

    pub fn descriptor(&self, patience: Patience<'_>) -> Result<RawFd> {
        let (local, wait) = self.queue.enter(patience)?;
        let subject = || Subject::Replay(Arc::clone(&self.next));
        self.own.get_or_default().watch.descriptor(local, subject, &wait.unless(&self.closed))
    }
}
