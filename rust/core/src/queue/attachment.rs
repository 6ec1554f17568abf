//! One process's use of one queue, from its first handle's open to its last handle's close.
//!
//! All of a process's handles on a directory share one `Attachment`, and with it one seat, one
//! `Store` and one place in the background threads. A forked child starts with none.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use super::directory;
use super::gc::{self, Effort, Maintenance, scheduler};
use super::store::Store;
use super::watch::WatchSet;
use crate::control::{OpenLock, Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::journal::options::Options;
use crate::journal::{ITEMS, Manifest, marks, roll};
use crate::sys::{Dir, PerProcess, Real, unpoisoned};

/// By the directory's `Real::identity`.
type Attachments = Mutex<HashMap<(u64, u64), Weak<Attachment>>>;

static ATTACHMENTS: PerProcess<Attachments> = PerProcess::new();

pub struct Attachment {
    store: Arc<Store>,
    maintenance: Arc<Maintenance>,
    watches: Arc<WatchSet>,
    /// The open handles. Once it is zero it stays so.
    users: AtomicUsize,
}

impl Attachment {
    /// Takes a seat of its own, and starts no thread. With `create`, a missing queue is made with
    /// those options.
    pub fn open(
        dir: &Dir,
        create: Option<&Options>,
        wait_options: WaitOptions<'_>,
    ) -> Result<Arc<Self>> {
        let store = Arc::new(Store::new(directory::open(dir, create, wait_options)?));
        Ok(Arc::new(Self {
            maintenance: Arc::new(Maintenance::new(Arc::clone(&store))),
            watches: Arc::new(WatchSet::new(Arc::clone(&store))),
            store,
            users: 1.into(),
        }))
    }

    /// This process's attachment to the directory, opened now unless another handle has it.
    pub fn join(
        real: Real,
        create: Option<&Options>,
        wait_options: WaitOptions<'_>,
    ) -> Result<Arc<Self>> {
        let (identity, registry) = (real.identity(), ATTACHMENTS.get_or_default());
        let dir = Dir::new(Arc::new(real));
        let known = Self::add_user(unpoisoned(registry).get(&identity));
        if let Some(attachment) = known {
            // Something else may have damaged or replaced the files, which an open has to report.
            return Manifest::load(&dir)
                .inspect_err(|_| attachment.leave(wait_options))
                .map(|_| attachment);
        }
        // The registry is not locked during the open, so another thread may get there first.
        let attachment = Self::open(&dir, create, wait_options)?;
        let mut registry = unpoisoned(registry);
        if let Some(earlier) = Self::add_user(registry.get(&identity)) {
            drop(registry);
            attachment.leave(wait_options);
            return Ok(earlier);
        }
        registry.retain(|_, attachment| attachment.strong_count() > 0);
        registry.insert(identity, Arc::downgrade(&attachment));
        drop(registry);
        dir.checked("start a thread for", scheduler::add(&attachment.maintenance))
            .inspect_err(|_| attachment.leave(wait_options))?;
        Ok(attachment)
    }

    /// Counts one more handle, unless the last has already left.
    fn add_user(known: Option<&Weak<Self>>) -> Option<Arc<Self>> {
        let one_more = |users| (users > 0).then_some(users + 1);
        known?.upgrade().filter(|it| it.users.fetch_update(SeqCst, SeqCst, one_more).is_ok())
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn maintenance(&self) -> &Maintenance {
        &self.maintenance
    }

    pub fn watches(&self) -> &Arc<WatchSet> {
        &self.watches
    }

    /// Counts one handle fewer. The last stops the background work and gives up the seat.
    pub fn leave(&self, wait_options: WaitOptions<'_>) {
        if self.users.fetch_sub(1, SeqCst) > 1 {
            return;
        }
        self.store.stopping().store(true, SeqCst);
        scheduler::remove(&self.maintenance);
        self.maintenance.wait_until_idle();
        self.watches.stop();
        // No guarantee depends on this: if it fails, the next open recovers the queue.
        let open_lock = finish_work(&self.store, wait_options);
        // The seat goes before the open lock does, so that the next process to open does not see
        // it.
        self.store.close();
        drop(open_lock);
        self.store.private_state().forget();
    }
}

/// Syncs the items, collects garbage and extends the index, and closes the queue cleanly if no other process has it
/// open. Returns the open lock.
fn finish_work<'a>(store: &'a Store, wait_options: WaitOptions<'_>) -> Result<OpenLock<'a>> {
    let (wait, seat) = (store.unless_stalled(wait_options), store.control().seat);
    let (may_have_garbage, items) = store.locked(&wait, |state| {
        let _ =
            state.release_closed_readers().and_then(|()| state.remove_ownerless_groups(Some(seat)));
        Ok((state.may_have_garbage(), state.journals().sync_target(ITEMS)))
    })?;
    let mut outcome = store.await_durable(items, &wait);
    if may_have_garbage {
        outcome = outcome.and_then(|()| gc::collect(store, Effort::Thorough, &wait).map(drop));
    }
    outcome = outcome.and_then(|()| gc::extend_index(store, &wait));
    if let Err(given_up @ (Error::Stalled(_) | Error::Interrupted)) = outcome {
        return Err(given_up);
    }
    let marks = store.locked(&wait, |state| Ok(state.journals().unrecorded_marks()))?;
    let dir = &store.control().dir;
    let open_lock = OpenLock::acquire(dir, &Wait::strict(&*dir.sys, Wait::STALL));
    let is_last = open_lock.as_ref().is_ok_and(|open_lock| open_lock.leave().unwrap_or(false));
    if !is_last || store.locked(&wait, |state| roll::close_cleanly(state.journals_mut())).is_err() {
        let _ = marks::write(store.control(), &marks);
    }
    open_lock
}
