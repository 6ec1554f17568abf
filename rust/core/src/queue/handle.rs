//! `Queue`: one handle on a queue, from its opening to its close.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::produce::Outbox;
use super::state::check_group_name;
use super::store::Store;
use super::watch::Watch;
use crate::control::{Patience, Seat, Wait};
use crate::error::{Error, Result};
use crate::journal::JournalId;
use crate::journal::options::{self, Options};
use crate::notices;
use crate::sys::{Dir, MILLISECOND, Micros, PerProcess, Real, Sys, unpoisoned};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// A write is on disk when it returns.
    Disk,
    /// A write outlives its process, and is on disk within about a second.
    Process,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub durability: Durability,
    pub create: bool,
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

/// The part of a handle that belongs to one process.
pub(crate) struct Local {
    pub store: Arc<Store>,
    pub durability: Durability,
    pub outbox: Mutex<Outbox>,
    pub has_said_why_it_blocks: AtomicBool,
    /// The open readers, by number, each with its group.
    pub readers: Mutex<FxHashMap<u64, JournalId>>,
    pub watches: Mutex<Vec<Weak<Watch>>>,
    /// The thread that closes it.
    closer: OnceLock<u64>,
    /// What the close came to, once it is done.
    closed_with: OnceLock<Result<()>>,
}

impl Local {
    fn new(store: Arc<Store>, settings: &Settings, patience: Patience<'_>) -> Result<Self> {
        let local = Self {
            store,
            durability: settings.durability,
            outbox: Mutex::default(),
            has_said_why_it_blocks: false.into(),
            readers: Mutex::default(),
            watches: Mutex::default(),
            closer: OnceLock::new(),
            closed_with: OnceLock::new(),
        };
        local.store.locked(&Wait::new(local.store.control.sys(), patience), |state| {
            state.journals.widen_cache(settings.page_cache);
            state.journals.mend()?;
            state.adopt_options(&settings.options)?;
            settings.groups.iter().try_for_each(|name| state.add_group(name, None, None).map(drop))
        })?;
        Ok(local)
    }

    fn close(&self, patience: Patience<'_>) -> Result<()> {
        let sys = self.store.control.sys();
        let (us, wait) = (sys.thread(), Wait::new(sys, patience));
        if self.closer.set(us).is_err() {
            // A return means that the commit is done, unless this thread has had the outcome, or
            // has interrupted its own first call.
            while self.closer.get() != Some(&us) {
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
            goes_on.set(goes_on.get() && (patience.proceed)());
            goes_on.get()
        };
        let patience = Patience { proceed: &proceed, ..patience };
        self.store.control.rouse();
        let watches = std::mem::take(&mut *unpoisoned(&self.watches));
        watches.iter().filter_map(Weak::upgrade).for_each(|watch| watch.finish());
        let flushed = self.flush(&Wait::new(self.store.control.sys(), patience));
        let readers = std::mem::take(&mut *unpoisoned(&self.readers));
        self.store.release_readers(readers.into_iter().map(|(number, id)| (id, number)), patience);
        self.store.leave(patience);
        self.closed_with.get_or_init(|| flushed).clone()
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        if self.closer.get().is_none()
            && let Err(error) = self.close(Patience::NONE)
        {
            notices::post(format!("a queue that was never closed could not be committed: {error}"));
        }
    }
}

struct Handle {
    path: PathBuf,
    /// As a forked child opens it again: nothing is made or set.
    settings: Settings,
    closed: AtomicBool,
    local: PerProcess<Local>,
}

/// Clones are the same handle. It closes when told to, or with its last clone, reader or claim.
#[derive(Clone)]
pub struct Queue(Arc<Handle>);

impl Queue {
    pub fn open(path: &Path, settings: Settings, patience: Patience<'_>) -> Result<Self> {
        settings.check()?;
        let store =
            Store::join(Real::open(path, settings.create)?, settings.to_create(), patience)?;
        Self::new(path, store, settings, patience)
    }

    /// Opens it on any `Sys`, as a process of its own that starts no thread. See `maintain`.
    pub fn open_on(sys: Arc<dyn Sys>, settings: Settings, patience: Patience<'_>) -> Result<Self> {
        settings.check()?;
        let dir = Dir { sys };
        let store = Store::open(&dir, settings.to_create(), patience)?;
        Self::new(dir.sys.path(), Arc::new(store), settings, patience)
    }

    fn new(
        path: &Path,
        store: Arc<Store>,
        settings: Settings,
        patience: Patience<'_>,
    ) -> Result<Self> {
        let local = PerProcess::new();
        local.get_or_try(|| Local::new(store, &settings, patience))?;
        let settings =
            Settings { create: false, groups: Vec::new(), options: Options::new(), ..settings };
        Ok(Self(Arc::new(Handle { path: path.to_owned(), settings, closed: false.into(), local })))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn is_closed(&self) -> bool {
        self.0.closed.load(SeqCst)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// None in a forked child that has not used the handle.
    pub(crate) fn local(&self) -> Option<&Local> {
        self.0.local.get()
    }

    /// What every call starts with.
    pub(crate) fn enter<'a>(&'a self, patience: Patience<'a>) -> Result<(&'a Local, Wait<'a>)> {
        let Handle { path, settings, closed, local } = &*self.0;
        if self.is_closed() {
            return Err(Error::Closed);
        }
        let local = local.get_or_try(|| {
            Local::new(Store::join(Real::open(path, false)?, None, patience)?, settings, patience)
        })?;
        Ok((local, Wait::new(local.store.control.sys(), patience).unless(closed)))
    }

    /// The wall clock, by which delays run.
    pub fn now(&self) -> Micros {
        self.local().map_or_else(crate::sys::wall_clock, |local| local.store.now())
    }

    /// Stops the wall clock at `now`, for this process's handles on the queue.
    pub fn fix_clock(&self, now: Micros, patience: Patience<'_>) -> Result<()> {
        self.enter(patience).map(|(local, _)| local.store.fix_clock(now))
    }

    pub fn seat(&self, patience: Patience<'_>) -> Result<Seat> {
        Ok(self.enter(patience)?.0.store.control.seat)
    }

    pub fn live_seats(&self, patience: Patience<'_>) -> Result<Vec<Seat>> {
        self.enter(patience)?.0.store.control.live_seats()
    }

    /// One round of the chores that a thread does by itself, unless the queue came from `open_on`.
    pub fn maintain(&self) -> Result<()> {
        self.enter(Patience::NONE)?.0.store.maintain()
    }

    /// Commits, and releases what its readers hold. It is closed even if that fails.
    pub fn close(&self, patience: Patience<'_>) -> Result<()> {
        self.0.closed.store(true, SeqCst);
        self.local().map_or(Ok(()), |local| local.close(patience))
    }
}
