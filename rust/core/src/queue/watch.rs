//! Waking an event loop when a reader or a replay has something to take.
//!
//! A loop cannot wait on an event count, so each reader that it uses gets a `Watch`, with a waker
//! that the loop can wait on. A `Watcher` thread waits on the event counts of many queues at once,
//! and checks a queue's watches, its `WatchSet`, when that is notified.
//!
//! A watch is either raised or armed. A poll that finds nothing arms it under the main lock, so any
//! message that comes later is notified after that, and no wake-up is lost.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::store::Store;
use crate::control::{Wait, WaitKey};
use crate::error::{Error, Result};
use crate::notices;
use crate::sys::{self, MILLISECOND, Micros, PerProcess, Pollable, Waker, unpoisoned};

/// The longest that the check of one watch may keep the thread from the others.
const CHECK_LIMIT: Micros = 20 * MILLISECOND;
/// A check that is at least this far off is brought forward to a multiple of it, so that one
/// wake-up serves every queue.
const GRID: Micros = 100 * MILLISECOND;
/// The most queues for one thread, since each of its wake-ups costs time for every one of them.
const MAX_QUEUES: usize = 64;

/// Says whether there is something to take: None if so, or else how soon to check again. It may
/// lead a sync that holds messages back only if the last argument is true.
pub type Check = Box<dyn Fn(&Store, &Wait<'_>, bool) -> Result<Option<Micros>> + Send + Sync>;

pub struct Watch {
    set: Arc<WatchSet>,
    check: Check,
    /// None once it is closed.
    waker: Mutex<Option<Waker>>,
}

impl Watch {
    /// What is readable while the watch is raised.
    pub fn pollable(&self) -> Result<Pollable> {
        unpoisoned(&self.waker).as_ref().map(Waker::pollable).ok_or(Error::Closed)
    }

    /// Lowers the waker, and has the watch checked at the next notification, or after `retry_in`.
    pub fn arm(&self, retry_in: Micros) {
        unpoisoned(&self.waker).as_mut().map(Waker::lower);
        self.set.check_within(retry_in);
    }

    fn is_armed(&self) -> bool {
        unpoisoned(&self.waker).as_ref().is_some_and(|waker| !waker.is_raised())
    }

    /// Raises the waker if there is anything to take. If not, says how soon to check again.
    pub fn check(&self, may_sync: bool) -> Micros {
        let store = &self.set.store;
        match (self.check)(store, &Wait::strict(store.control().sys(), CHECK_LIMIT), may_sync) {
            Ok(Some(retry_in)) if !notices::any() => retry_in,
            Err(Error::Busy(_)) if !notices::any() => MILLISECOND,
            // The owner is woken for an error or a notice too, so that its next call reports it.
            Ok(_) | Err(_) => {
                unpoisoned(&self.waker).as_mut().map(Waker::raise);
                Micros::MAX
            }
        }
    }

    /// Wakes those who wait on the waker, or on a duplicate of it, and closes it.
    pub fn close(&self) {
        if let Some(mut waker) = unpoisoned(&self.waker).take() {
            waker.raise();
        }
    }
}

/// Adds `watch` to a list that does not keep it alive.
pub fn add_weakly(watches: &mut Vec<Weak<Watch>>, watch: &Arc<Watch>) {
    watches.retain(|known| known.strong_count() > 0);
    watches.push(Arc::downgrade(watch));
}

/// This process's watches on one queue.
pub struct WatchSet {
    store: Arc<Store>,
    schedule: Mutex<Schedule>,
}

#[derive(Default)]
struct Schedule {
    watches: Vec<Weak<Watch>>,
    watcher: Option<Arc<Watcher>>,
    /// What the thread waits on. None makes it check at once, if any watch is armed.
    key: Option<WaitKey>,
    /// When it checks even with no notification, on the monotonic clock.
    due: Micros,
}

fn due_in(delay: Micros, now: Micros) -> Micros {
    let due = now + delay.min(Wait::BACKSTOP);
    if delay >= GRID { due / GRID * GRID } else { due }
}

impl WatchSet {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, schedule: Mutex::default() }
    }

    /// Makes an armed watch. The queue's first is given to a thread that has room, or to a new one.
    pub fn add(self: &Arc<Self>, check: Check) -> Result<Arc<Watch>> {
        let dir = &self.store.control().dir;
        let waker = Mutex::new(Some(dir.checked("make a pipe for", Waker::new())?));
        let watch = Arc::new(Watch { set: Arc::clone(self), check, waker });
        let (mut watchers, mut schedule) = (watchers(), unpoisoned(&self.schedule));
        if self.store.stopping().load(SeqCst) {
            return Err(Error::Closed);
        }
        add_weakly(&mut schedule.watches, &watch);
        if schedule.watcher.is_some() {
            return Ok(watch);
        }
        if let Some(watcher) = watchers.iter().find(|it| unpoisoned(&it.sets).len() < it.capacity) {
            unpoisoned(&watcher.sets).push(Arc::clone(self));
            schedule.watcher = Some(Arc::clone(watcher));
            return Ok(watch);
        }
        // One of the words that it waits on is its own.
        let capacity = (sys::max_wait_words() - 1).clamp(1, MAX_QUEUES);
        let sets = Mutex::new(vec![Arc::clone(self)]);
        let watcher = Arc::new(Watcher { sets, capacity, interrupts: 0.into() });
        let (thread, shared) =
            (std::thread::Builder::new().name("stowq-watcher".into()), Arc::clone(&watcher));
        dir.checked("start a thread for", thread.spawn(move || shared.run()))?;
        watchers.push(Arc::clone(&watcher));
        schedule.watcher = Some(watcher);
        Ok(watch)
    }

    /// Takes the queue from its thread. `Store::stopping` is set, so no watch is added afterwards.
    pub fn stop(&self) {
        let mut watchers = watchers();
        let Some(watcher) = unpoisoned(&self.schedule).watcher.take() else { return };
        unpoisoned(&watcher.sets).retain(|set| !std::ptr::eq(&**set, self));
        watchers.retain(|watcher| !unpoisoned(&watcher.sets).is_empty());
        watcher.interrupt(&self.store);
    }

    /// Has the armed watches checked within `limit`.
    pub fn check_within(&self, limit: Micros) {
        let mut schedule = unpoisoned(&self.schedule);
        let due = due_in(limit, self.store.control().sys().monotonic());
        schedule.key = schedule.key.filter(|_| limit > 0);
        if schedule.key.is_none() || due < schedule.due {
            schedule.due = due;
            schedule.watcher.as_ref().inspect(|watcher| watcher.interrupt(&self.store));
        }
    }

    /// Checks the armed watches if the queue was notified, or their time has come. Returns what to
    /// wait on next and until when, or None if no watch is armed.
    fn check_if_due(&self) -> Option<(WaitKey, Micros)> {
        let mut schedule = unpoisoned(&self.schedule);
        let watches = schedule.watches.iter().filter_map(Weak::upgrade);
        let armed: Vec<_> = watches.filter(|watch| watch.is_armed()).collect();
        let key = (!armed.is_empty()).then(|| self.store.control().ready().prepare_wait());
        let was_notified = std::mem::replace(&mut schedule.key, key) != key;
        let (key, now) = (key?, self.store.control().sys().monotonic());
        if was_notified || now >= schedule.due {
            schedule.due = due_in(Micros::MAX, now);
            drop(schedule);
            // Leading a sync would keep this thread from the other queues. So after a notification
            // it is left to the writer, and only a check on the timer does it.
            let retry_in =
                armed.iter().map(|watch| watch.check(!was_notified)).fold(Micros::MAX, Micros::min);
            schedule = unpoisoned(&self.schedule);
            schedule.due = schedule.due.min(due_in(retry_in, now));
        }
        Some((key, schedule.due))
    }
}

/// A thread that waits on the `ready` event counts of several queues.
struct Watcher {
    /// The thread ends with the last of them.
    sets: Mutex<Vec<Arc<WatchSet>>>,
    capacity: usize,
    /// The thread also waits on this, so that it can be made to look at its sets again.
    interrupts: AtomicU32,
}

fn watchers() -> MutexGuard<'static, Vec<Arc<Watcher>>> {
    static WATCHERS: PerProcess<Mutex<Vec<Arc<Watcher>>>> = PerProcess::new();
    unpoisoned(WATCHERS.get_or_default())
}

impl Watcher {
    fn interrupt(&self, store: &Store) {
        store.control().sys().notify(&self.interrupts, self.interrupts.fetch_add(1, SeqCst));
        if self.capacity == 1 {
            // This system waits on only one word, which may be the queue's event count.
            store.control().ready().notify();
        }
    }

    fn run(&self) {
        loop {
            let mut words = vec![(&self.interrupts, self.interrupts.load(SeqCst))];
            let sets = unpoisoned(&self.sets).clone();
            let Some(sys) = sets.first().map(|set| set.store.control().sys()) else { return };
            let mut wakes_at = sys.monotonic() + 3600 * sys::SECOND;
            for set in &sets {
                if let Some((key, due)) = set.check_if_due() {
                    words.push(set.store.control().ready().wait_target(key));
                    wakes_at = wakes_at.min(due);
                }
            }
            sys::wait_on_any(&words, wakes_at - sys.monotonic());
        }
    }
}
