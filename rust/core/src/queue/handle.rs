//! `Handle`: what the clones of one `Queue`, its readers and its replays share.
//!
//! A handle outlives a fork, but nothing that it has open may be used in the child. So all of that
//! is in a `LocalHandle`, which each process makes for itself at its first call.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::admin::configure::adopt_options;
use super::attachment::Attachment;
use super::item::Item;
use super::state::check_group_name;
use super::store::Store;
use super::watch::{Check, Watch, add_weakly};
use super::write::{Durability, Producer};
use crate::control::{Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::journal::options::{self, Options};
use crate::journal::{JournalId, recovery};
use crate::notices;
use crate::sys::{Dir, MILLISECOND, PerProcess, Pollable, Real, Sys, unpoisoned};

/// How a queue is opened. Only `options` are stored with it.
#[derive(Clone, Debug)]
pub struct Settings {
    pub durability: Durability,
    pub create: bool,
    /// The sizes of three buffers, in bytes.
    pub page_cache: usize,
    pub write_buffer: usize,
    pub replay_buffer: usize,
    /// Made at the open if they are missing.
    pub groups: Vec<String>,
    pub options: Options,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            durability: Durability::Disk,
            create: true,
            page_cache: 4 << 20,
            write_buffer: 256 << 10,
            replay_buffer: 256 << 10,
            groups: Vec::new(),
            options: Options::new(),
        }
    }
}

impl Settings {
    fn check(&self) -> Result<()> {
        options::check(&self.options)?;
        self.groups.iter().try_for_each(|name| check_group_name(name))
    }

    fn to_create(&self) -> Option<&Options> {
        self.create.then_some(&self.options)
    }
}

pub struct Handle {
    path: PathBuf,
    /// As a forked child opens it again: nothing is made or set.
    settings: Settings,
    closed: AtomicBool,
    local: PerProcess<LocalHandle>,
}

impl Handle {
    pub fn open(path: &Path, settings: Settings, wait_options: WaitOptions<'_>) -> Result<Self> {
        settings.check()?;
        let attachment = Attachment::join(
            Real::open(path, settings.create)?,
            settings.to_create(),
            wait_options,
        )?;
        Self::new(path, attachment, settings, wait_options)
    }

    /// Opens the queue on any `Sys`, with a seat of its own and no thread.
    pub fn open_on(
        sys: Arc<dyn Sys>,
        settings: Settings,
        wait_options: WaitOptions<'_>,
    ) -> Result<Self> {
        settings.check()?;
        let dir = Dir::new(sys);
        let attachment = Attachment::open(&dir, settings.to_create(), wait_options)?;
        Self::new(dir.sys.path(), attachment, settings, wait_options)
    }

    fn new(
        path: &Path,
        attachment: Arc<Attachment>,
        settings: Settings,
        wait_options: WaitOptions<'_>,
    ) -> Result<Self> {
        let local = PerProcess::new();
        local.get_or_try(|| LocalHandle::new(attachment, &settings, wait_options))?;
        let settings =
            Settings { create: false, groups: Vec::new(), options: Options::new(), ..settings };
        Ok(Self { path: path.to_owned(), settings, closed: false.into(), local })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// None in a forked child that has not used the handle.
    pub fn local(&self) -> Option<&LocalHandle> {
        self.local.get()
    }

    /// What every call starts with: refuses a closed handle, opens the queue again after a fork,
    /// and makes the call's wait, which a close ends.
    pub fn enter<'a>(
        &'a self,
        wait_options: WaitOptions<'a>,
    ) -> Result<(&'a LocalHandle, Wait<'a>)> {
        let Self { path, settings, closed, local } = self;
        if self.is_closed() {
            return Err(Error::Closed);
        }
        let local = local.get_or_try(|| {
            LocalHandle::new(
                Attachment::join(Real::open(path, false)?, None, wait_options)?,
                settings,
                wait_options,
            )
        })?;
        Ok((local, Wait::new(local.store().control().sys(), wait_options).unless_closed(closed)))
    }

    /// Buffers `item` if that takes no waiting at all.
    pub fn try_buffer(&self, item: &Item<'_>) -> Result<bool> {
        let Some(local) = self.local() else { return Ok(false) };
        local.producer.try_buffer(item, self.settings.write_buffer as u64, &self.closed)
    }

    pub fn close(&self, wait_options: WaitOptions<'_>) -> Result<()> {
        self.closed.store(true, SeqCst);
        self.local().map_or(Ok(()), |local| local.close(wait_options))
    }
}

/// The part of a handle that belongs to one process.
pub struct LocalHandle {
    attachment: Arc<Attachment>,
    producer: Producer,
    /// The open readers, by number, each with its group.
    readers: Mutex<FxHashMap<u64, JournalId>>,
    watches: Mutex<Vec<Weak<Watch>>>,
    /// The thread that closes it.
    closer: OnceLock<u64>,
    /// The close's result, once it is done.
    closed_with: OnceLock<Result<()>>,
}

impl LocalHandle {
    fn new(
        attachment: Arc<Attachment>,
        settings: &Settings,
        wait_options: WaitOptions<'_>,
    ) -> Result<Self> {
        // It is made first, so that after a failure below its drop leaves the attachment.
        let local = Self {
            producer: Producer::new(Arc::clone(attachment.store()), settings.durability),
            attachment,
            readers: Mutex::default(),
            watches: Mutex::default(),
            closer: OnceLock::new(),
            closed_with: OnceLock::new(),
        };
        local.store().locked(&Wait::new(local.store().control().sys(), wait_options), |state| {
            state.journals_mut().widen_cache(settings.page_cache);
            recovery::recover_failed(state.journals_mut())?;
            adopt_options(state, &settings.options)?;
            settings.groups.iter().try_for_each(|name| state.add_group(name, None, None).map(drop))
        })?;
        Ok(local)
    }

    pub fn store(&self) -> &Store {
        self.attachment.store()
    }

    pub fn producer(&self) -> &Producer {
        &self.producer
    }

    pub fn maintain(&self) -> Result<()> {
        self.attachment.maintenance().run()
    }

    /// Registers a reader, so that the handle's close releases its messages.
    pub fn add_reader(&self, number: u64, group: JournalId) {
        unpoisoned(&self.readers).insert(number, group);
    }

    /// Ends a reader's waits and releases its messages, unless the handle's close has done so.
    pub fn close_reader(&self, number: u64, wait_options: WaitOptions<'_>) {
        let group = unpoisoned(&self.readers).remove(&number);
        if let Some(group) = group {
            self.store().control().notify_waiters();
            self.store().release_readers([(group, number)], wait_options);
        }
    }

    /// What an event loop waits on for the watch in `slot`, which is made at the first call.
    pub fn pollable(
        &self,
        slot: &OnceLock<Arc<Watch>>,
        check: impl FnOnce() -> Check,
        wait: &Wait<'_>,
    ) -> Result<Pollable> {
        if slot.get().is_none() {
            let watch = self.attachment.watches().add(check())?;
            add_weakly(&mut unpoisoned(&self.watches), &watch);
            // Checked here, so that it is readable at once if there is something to take.
            watch.check(false);
            let _ = slot.set(watch);
            self.attachment.watches().check_within(0);
        }
        let watch = slot.get().expect("it was just set");
        // A close in another thread may have come too early to find the watch.
        wait.check_open().inspect_err(|_| watch.close())?;
        watch.pollable()
    }

    /// Flushes the producer, releases the readers' messages, and leaves the attachment.
    fn close(&self, wait_options: WaitOptions<'_>) -> Result<()> {
        let sys = self.store().control().sys();
        let (this_thread, wait) = (sys.thread(), Wait::new(sys, wait_options));
        if self.closer.set(this_thread).is_err() {
            // A second close waits for the first, and has its result: a return means that the
            // writes are on disk. The closing thread itself does not wait. It has had the result,
            // or it is in a signal handler within its own close.
            while self.closer.get() != Some(&this_thread) {
                match self.closed_with.get() {
                    Some(outcome) => return outcome.clone(),
                    None => wait.pause(MILLISECOND)?,
                }
            }
            return Ok(());
        }
        // After one interrupt, nothing more is waited for.
        let goes_on = Cell::new(true);
        let proceed = || {
            goes_on.set(goes_on.get() && (wait_options.proceed)());
            goes_on.get()
        };
        let wait_options = WaitOptions { proceed: &proceed, ..wait_options };
        self.store().control().notify_waiters();
        let watches = std::mem::take(&mut *unpoisoned(&self.watches));
        watches.iter().filter_map(Weak::upgrade).for_each(|watch| watch.close());
        let flushed = self.producer.flush(&Wait::new(self.store().control().sys(), wait_options));
        let readers = std::mem::take(&mut *unpoisoned(&self.readers));
        self.store()
            .release_readers(readers.into_iter().map(|(number, id)| (id, number)), wait_options);
        self.attachment.leave(wait_options);
        self.closed_with.get_or_init(|| flushed).clone()
    }
}

impl Drop for LocalHandle {
    fn drop(&mut self) {
        if self.closer.get().is_none()
            && let Err(error) = self.close(WaitOptions::NO_WAIT)
        {
            notices::post(format!("a queue that was never closed could not be committed: {error}"));
        }
    }
}
