//! Sleeping on a shared word, which `WaitOnAddress` can do only within one process.
//!
//! There is a named event for each word and value. A waiter opens it and then looks at the word
//! again; a notifier changes the word and then sets the event of the old value. So either the waiter
//! sees the change, or the notifier finds the event. It is never reset: it ends with its last waiter.

use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use windows_sys::Win32::Foundation::{FALSE, HANDLE, WAIT_TIMEOUT};
use windows_sys::Win32::System::Threading::*;

use super::mapping::place_of;
use super::rights::Rights;
use crate::sys::{MILLISECOND, Micros, Slept};

/// `MAXIMUM_WAIT_OBJECTS`.
const MAX_EVENTS: usize = 64;
/// A wait for an event ends at a tick of the system's clock, which has 64 in a second. A shorter
/// one sleeps on a fine timer instead, and so does one whose event cannot be had.
const TICK: Micros = 15 * MILLISECOND;
const NAP: Micros = MILLISECOND;

/// Any user who has logged on may wait for and set the events, since any may share a queue. All
/// that a stranger gains is to wake a waiter needlessly.
static OPEN_TO_USERS: LazyLock<Rights> = LazyLock::new(|| Rights::new("D:(A;;0x100002;;;AU)"));

/// `Global` reaches across sessions, as from a service to a desktop.
fn name(word: &AtomicU32, value: u32) -> Vec<u16> {
    let address = word.as_ptr().addr();
    let name = match place_of(address) {
        Some(((volume, file), offset)) => format!("Global\\stowq-{volume:x}-{file:x}-{offset:x}"),
        None => format!("Local\\stowq-{:x}-{address:x}", std::process::id()),
    };
    format!("{name}-{value:x}\0").encode_utf16().collect()
}

/// # Safety
/// `handle` is null, or is open and has no other owner.
unsafe fn owned(handle: HANDLE) -> Option<OwnedHandle> {
    // SAFETY: the caller's promise.
    unsafe { HandleOrNull::from_raw_handle(handle) }.try_into().ok()
}

fn open_event(word: &AtomicU32, value: u32) -> Option<OwnedHandle> {
    let security = OPEN_TO_USERS.attributes();
    let (name, rights) = (name(word, value), SYNCHRONIZATION_SYNCHRONIZE);
    // SAFETY: the name ends with a zero, and the call gives a new handle or null.
    unsafe { owned(CreateEventExW(&security, name.as_ptr(), CREATE_EVENT_MANUAL_RESET, rights)) }
}

pub fn notify(word: &AtomicU32, previous: u32) {
    let name = name(word, previous);
    // SAFETY: as in `open_event`.
    unsafe {
        if let Some(event) = owned(OpenEventW(EVENT_MODIFY_STATE, FALSE, name.as_ptr())) {
            SetEvent(event.as_raw_handle());
        }
    }
}

/// How many words one `wait_on_any` can watch.
pub fn max_wait_words() -> usize {
    MAX_EVENTS
}

/// Sleeps until any word leaves its value.
pub fn wait_on_any(words: &[(&AtomicU32, u32)], duration: Micros) -> Slept {
    let has_changed = || words.iter().any(|(word, expected)| word.load(SeqCst) != *expected);
    let open = || words.iter().map(|&(word, value)| open_event(word, value)).collect();
    let events: Option<Vec<_>> = if duration >= TICK { open() } else { None };
    if let Some(events) = events.filter(|_| !has_changed()) {
        let handles: Vec<_> = events.iter().map(AsRawHandle::as_raw_handle).collect();
        let (count, first) = (handles.len() as u32, handles.as_ptr());
        let milliseconds = (duration as u64).div_ceil(1000).min(u64::from(INFINITE) - 1) as u32;
        // SAFETY: `events` keeps the handles open.
        match unsafe { WaitForMultipleObjects(count, first, FALSE, milliseconds) } {
            WAIT_TIMEOUT => return Slept::TimedOut,
            // A stranger may have set the event, and the caller must not spin on that.
            _ if has_changed() => return Slept::Woken,
            _ => {}
        }
    }
    let mut left = duration;
    while !has_changed() {
        if left <= 0 {
            return Slept::TimedOut;
        }
        std::thread::sleep(Duration::from_micros(left.min(NAP) as u64));
        left -= NAP;
    }
    Slept::Woken
}
