//! Descriptors for `select` and event loops.
//!
//! A watch is raised, or else armed. It is armed under the main lock by a call that found nothing,
//! so whatever comes later rings the bell after that.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::deliver::Want;
use super::handle::Local;
use super::offer::{Request, Terms};
use super::store::Store;
use crate::control::Wait;
use crate::error::{Error, Result};
use crate::journal::ITEMS;
use crate::sys::{MILLISECOND, Micros, Pipe, unpoisoned};

/// The longest that one watch may keep the thread from the others.
const LOOK_LIMIT: Micros = 20 * MILLISECOND;

pub enum Subject {
    Group(Arc<Terms>),
    /// A replay, and the position that it has come to.
    Replay(Arc<AtomicU64>),
}

pub struct Watch {
    subject: Subject,
    /// None once it is finished.
    pipe: Mutex<Option<Pipe>>,
}

impl Watch {
    pub fn is_armed(&self) -> bool {
        unpoisoned(&self.pipe).as_ref().is_some_and(|pipe| !pipe.is_raised())
    }

    /// Wakes those who wait on the descriptor, or on a duplicate of it, and closes it.
    pub fn finish(&self) {
        if let Some(mut pipe) = unpoisoned(&self.pipe).take() {
            pipe.raise();
        }
    }
}

/// A watch that is made when its descriptor is first asked for.
#[derive(Default)]
pub struct LazyWatch(OnceLock<Arc<Watch>>);

impl LazyWatch {
    pub fn get(&self) -> Option<&Watch> {
        self.0.get().map(Arc::as_ref)
    }

    pub fn finish(&self) {
        self.get().inspect(|watch| watch.finish());
    }

    pub(super) fn descriptor(
        &self,
        local: &Local,
        subject: impl FnOnce() -> Subject,
        wait: &Wait<'_>,
    ) -> Result<RawFd> {
        let store = &local.store;
        if self.0.get().is_none() {
            let pipe = store.control.dir.checked("make a pipe for", Pipe::new())?;
            let watch = Arc::new(Watch { subject: subject(), pipe: Mutex::new(Some(pipe)) });
            store.start_watching(&watch)?;
            add_weakly(&mut unpoisoned(&local.watches), &watch);
            // So that it is readable at once if there is something.
            store.look(&watch, false);
            let _ = self.0.set(watch);
            store.look_within(0);
        }
        wait.check_open().inspect_err(|_| self.finish())?;
        let pipe = unpoisoned(&self.get().expect("it was just set").pipe);
        pipe.as_ref().map(Pipe::descriptor).ok_or(Error::Closed)
    }
}

pub fn add_weakly(watches: &mut Vec<Weak<Watch>>, watch: &Arc<Watch>) {
    watches.retain(|known| known.strong_count() > 0);
    watches.push(Arc::downgrade(watch));
}

impl Store {
    pub fn arm(&self, watch: &Watch, retry_in: Micros) {
        unpoisoned(&watch.pipe).as_mut().map(Pipe::lower);
        self.look_within(retry_in);
    }

    /// Raises the watch if there is anything for it. If not, says when to look again.
    pub fn look(&self, watch: &Watch, may_sync: bool) -> Micros {
        let wait = Wait::strict(self.control.sys(), LOOK_LIMIT);
        let found = match &watch.subject {
            Subject::Group(terms) => {
                let request = Request { terms, want: Want::PEEK, may_sync, watch: None };
                self.ask(request, &wait).map(|asked| asked.map(drop))
            }
            Subject::Replay(next) => self.locked(&wait, |state| {
                let committed = state.journals.committed();
                let run = state.journals.run_from(ITEMS, next.load(SeqCst))?;
                Ok(run.filter(|run| run.start < committed).map(drop).ok_or(Micros::MAX))
            }),
        };
        match found {
            Ok(Err(retry_in)) => retry_in,
            Err(Error::Busy(_)) if !crate::notices::any() => MILLISECOND,
            // An error is for the owner's next call to raise, and a stall for it to log.
            Ok(Ok(())) | Err(_) => {
                unpoisoned(&watch.pipe).as_mut().map(Pipe::raise);
                Micros::MAX
            }
        }
    }
}
