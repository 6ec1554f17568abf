//! Deleting the files that a dead collector has left, or that were busy when their time came.

use super::compact::nested;
use crate::control::{LockGuard, Wait};
use crate::error::Result;
use crate::queue::store::Store;

/// Takes the GC lock, and first deletes any leftovers.
pub(super) fn lock_and_sweep<'a>(store: &'a Store, wait: &Wait<'_>) -> Result<LockGuard<'a>> {
    let control = store.control();
    let held = control.gc_lock().acquire(wait)?;
    if held.holder_died {
        // Only one taker hears of the death, and its sweep may fail.
        control.set_leftovers(true);
    }
    if control.has_leftovers() {
        store.locked(&nested(wait), |state| state.journals().sweep_with_gc_lock())?;
    }
    Ok(held)
}
