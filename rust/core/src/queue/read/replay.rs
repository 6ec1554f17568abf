//! `Replay`: reading the stored messages in order. It claims nothing, and belongs to no group.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use super::poll::POLL_LIMIT;
use crate::control::{Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::journal::{Found, ITEMS, Journals, Page, Place};
use crate::queue::handle::Handle;
use crate::queue::item::{Item, Record};
use crate::queue::state::lookup::{self, Start};
use crate::queue::store::Store;
use crate::queue::watch::{Check, Watch};
use crate::sys::{Micros, PerProcess, Pollable, unpoisoned};

/// Records that are read and parsed, and not yet handed out. They bypass the page cache, so that a
/// replay does not push the readers' pages out of it.
#[derive(Default)]
struct Buffer {
    pages: VecDeque<(Arc<Page>, Range<usize>)>,
    /// The last page's section, and where the next frame in it starts.
    hint: Option<(u64, Place)>,
}

/// The part of a replay that belongs to one process.
#[derive(Default)]
struct LocalReplay {
    buffer: Mutex<Buffer>,
    watch: OnceLock<Arc<Watch>>,
}

pub struct Replay {
    handle: Arc<Handle>,
    /// The position after the last record that was handed out.
    next: Arc<AtomicU64>,
    /// `u64::MAX` if it follows the writers.
    end: u64,
    closed: AtomicBool,
    own: PerProcess<LocalReplay>,
}

/// Whether the queue is complete, and all that it will ever have can be read.
fn has_ended(journals: &Journals) -> bool {
    journals.limits().is_complete && journals.committed() >= journals.tail(ITEMS).next
}

impl Replay {
    pub(in crate::queue) fn open(
        handle: &Arc<Handle>,
        start: Start,
        follow: bool,
        wait_options: WaitOptions<'_>,
    ) -> Result<Self> {
        let (local, wait) = handle.enter(wait_options)?;
        let (next, committed) = local.store().locked(&wait, |state| {
            let journals = state.journals_mut();
            let next = match start {
                Start::Position(position) => position.max(journals.head()?),
                _ => lookup::locate(journals, start)?,
            };
            Ok((next, journals.committed()))
        })?;
        let (next, end) = (Arc::new(next.into()), if follow { u64::MAX } else { committed });
        let (handle, closed) = (Arc::clone(handle), false.into());
        Ok(Self { handle, next, end, closed, own: PerProcess::new() })
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst) || self.handle.is_closed()
    }

    pub fn is_finished(&self) -> bool {
        self.next.load(SeqCst) >= self.end
    }

    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        if let (Some(own), Some(local)) = (self.own.get(), self.handle.local()) {
            own.watch.get().inspect(|watch| watch.close());
            *unpoisoned(&own.buffer) = Buffer::default();
            local.store().control().notify_waiters();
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

    /// Reads ahead into `buffer`. Damage is reported once, after the records before it, and then
    /// skipped.
    fn fill(&self, buffer: &mut Buffer, journals: &mut Journals) -> Result<()> {
        let (mut from, end) = (self.next.load(SeqCst), self.end.min(journals.committed()));
        let mut bytes = 0;
        while from < end && bytes <= self.handle.settings().replay_buffer {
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

    fn read(&self, store: &Store, wait: &Wait<'_>) -> Result<Option<Record>> {
        let own = self.own.get_or_default();
        store.locked(wait, |state| {
            let buffer = &mut *unpoisoned(&own.buffer);
            // Before the read, since a sync can end at any moment.
            let has_ended = self.end == u64::MAX && has_ended(state.journals());
            if buffer.pages.is_empty() {
                self.fill(buffer, state.journals_mut())?;
            }
            let record = self.pop(buffer);
            if record.is_none() && has_ended {
                self.closed.store(true, SeqCst);
                return Err(Error::Closed);
            }
            if let Some(watch) = own.watch.get().filter(|_| record.is_none()) {
                // A sync does not take the main lock, so it may end and notify before the watch is
                // armed.
                let is_syncing = state.journals().tail(ITEMS).next > self.next.load(SeqCst);
                watch.arm(if is_syncing { 0 } else { Micros::MAX });
            }
            Ok(record)
        })
    }

    /// None at the end, or if the time is up.
    pub fn next(&self, wait_options: WaitOptions<'_>) -> Result<Option<Record>> {
        let (local, wait) = self.handle.enter(wait_options)?;
        let wait = wait.unless_closed(&self.closed);
        let found = wait.retry_on(local.store().control().ready(), || {
            let record = self.read(local.store(), &wait)?;
            Ok(if record.is_some() || self.is_finished() { Ok(record) } else { Err(Micros::MAX) })
        })?;
        Ok(found.flatten())
    }

    /// For an event loop. After None, unless it `is_finished`, `pollable` tells when to poll again.
    pub fn poll(&self) -> Result<Option<Record>> {
        let (local, wait) = self.handle.enter(WaitOptions::NO_WAIT)?;
        match self.read(local.store(), &wait.unless_closed(&self.closed).strictly(POLL_LIMIT)) {
            Err(Error::Busy(_)) => Ok(None),
            read => read,
        }
    }

    /// What an event loop waits on: it is readable while `poll` is worth calling, until the close.
    pub fn pollable(&self, wait_options: WaitOptions<'_>) -> Result<Pollable> {
        let (local, wait) = self.handle.enter(wait_options)?;
        let check = || -> Check {
            let next = Arc::clone(&self.next);
            Box::new(move |store, wait, _| {
                store.locked(wait, |state| {
                    if has_ended(state.journals()) {
                        return Ok(None);
                    }
                    let committed = state.journals().committed();
                    let run = state.journals_mut().run_from(ITEMS, next.load(SeqCst))?;
                    Ok(run.is_none_or(|run| run.start >= committed).then_some(Micros::MAX))
                })
            })
        };
        local.pollable(&self.own.get_or_default().watch, check, &wait.unless_closed(&self.closed))
    }
}
