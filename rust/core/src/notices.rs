//! Warnings for the program's log.
//!
//! The core never calls the program's code while it holds a lock, so it queues its warnings here,
//! and the bindings log them after each call and during long waits.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::sys::{PerProcess, unpoisoned};

/// Bounds the memory of a program that never collects them.
const MAX_NOTICES: usize = 100;

static NOTICES: PerProcess<Mutex<Vec<String>>> = PerProcess::new();
/// Only a hint: the mutex orders the notices themselves.
static ANY: AtomicBool = AtomicBool::new(false);

/// Queues a warning, unless the same text is queued already.
pub(crate) fn post(text: String) {
    let mut notices = unpoisoned(NOTICES.get_or_default());
    if notices.len() < MAX_NOTICES && !notices.contains(&text) {
        notices.push(text);
    }
    ANY.store(true, Relaxed);
}

/// Whether `take` is worth calling.
pub fn any() -> bool {
    ANY.load(Relaxed)
}

/// The warnings since the last call.
pub fn take() -> Vec<String> {
    let mut notices = unpoisoned(NOTICES.get_or_default());
    ANY.store(false, Relaxed);
    std::mem::take(&mut notices)
}
