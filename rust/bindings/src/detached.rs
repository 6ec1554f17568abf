//! A value whose drop may close a queue or a reader, and so wait for a lock or the disk.

use std::ops::Deref;
use std::sync::Arc;

use pyo3::Python;
use stowq_core::{Claim, Queue, Reader, Replay};

pub trait Closes: Send {
    fn may_close_on_drop(&self) -> bool {
        true
    }
}

impl Closes for Queue {}
impl Closes for Reader {}
impl Closes for Replay {}

impl Closes for Arc<Claim> {
    fn may_close_on_drop(&self) -> bool {
        // Its own count would not tell: without the GIL, two threads can drop the last two at once.
        self.is_last_of_its_reader()
    }
}

/// Drops it without the GIL.
pub struct Detached<T: Closes>(Option<T>);

impl<T: Closes> From<T> for Detached<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Closes> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Closes> Drop for Detached<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take_if(|value| value.may_close_on_drop()) {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
