//! The threads that run every open queue's maintenance.
//!
//! One timer thread starts workers, which last only as long as there is work. So a thousand idle
//! queues cost one thread.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::maintenance::{Maintenance, TICK};
use crate::sys::{PerProcess, unpoisoned};

/// The most threads that one tick starts, when the last tick's have not kept up.
const MAX_NEW_WORKERS: usize = 16;

#[derive(Default)]
struct Scheduler {
    queues: Vec<Arc<Maintenance>>,
    due: VecDeque<Arc<Maintenance>>,
    timer: Option<Thread>,
}

fn scheduler() -> MutexGuard<'static, Scheduler> {
    static SCHEDULER: PerProcess<Mutex<Scheduler>> = PerProcess::new();
    unpoisoned(SCHEDULER.get_or_default())
}

fn work() {
    loop {
        let Some(queue) = scheduler().due.pop_front() else { return };
        queue.run_queued();
    }
}

fn run_timer() {
    let tick = Duration::from_micros(TICK as u64);
    let mut next_tick = Instant::now() + tick;
    loop {
        thread::park_timeout(next_tick.saturating_duration_since(Instant::now()));
        let Scheduler { queues, due, timer } = &mut *scheduler();
        if queues.is_empty() {
            *timer = None;
            return;
        }
        if Instant::now() < next_tick {
            continue;
        }
        next_tick = Instant::now() + tick;
        // Each tick starts a new worker, so that a slow or stalled queue does not hold up the
        // others.
        let workers = (due.len() + 1).min(MAX_NEW_WORKERS);
        due.extend(queues.iter().filter(|queue| queue.queue_if_due()).cloned());
        for _ in 0..workers.min(due.len()) {
            // If there is no thread to be had, the next tick tries again.
            let _ = thread::Builder::new().name("stowq-maintain".into()).spawn(work);
        }
    }
}

/// Starts running `queue`'s maintenance, and the timer thread if this is the first queue.
pub fn add(queue: &Arc<Maintenance>) -> io::Result<()> {
    let mut scheduler = scheduler();
    if scheduler.timer.is_none() {
        let spawned = thread::Builder::new().name("stowq-timer".into()).spawn(run_timer)?;
        scheduler.timer = Some(spawned.thread().clone());
    }
    scheduler.queues.push(Arc::clone(queue));
    Ok(())
}

/// Schedules no more runs for `queue`. The timer thread ends with the last queue.
pub fn remove(queue: &Arc<Maintenance>) {
    let mut scheduler = scheduler();
    scheduler.queues.retain(|other| !Arc::ptr_eq(other, queue));
    if let Some(timer) = scheduler.timer.as_ref().filter(|_| scheduler.queues.is_empty()) {
        timer.unpark();
    }
}
