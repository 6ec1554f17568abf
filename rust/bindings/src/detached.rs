//! A value whose drop may close a queue or a reader, and so wait for a lock or the disk.

use std::ops::Deref;
use std::sync::Arc;

use pyo3::Python;
use stowq_core::{Claim, Queue, Reader, Replay};

pub trait Closes: Sized {
    /// Drops it, but for what may close something.
    fn drop_harmless(self) -> Option<impl Send>;
}

macro_rules! always_closes {
    ($($name:ty),*) => {$(
        impl Closes for $name {
            fn drop_harmless(self) -> Option<impl Send> {
                Some(self)
            }
        }
    )*};
}

always_closes!(Queue, Reader, Replay);

impl Closes for Arc<Claim> {
    fn drop_harmless(self) -> Option<impl Send> {
        Self::into_inner(self).filter(Claim::is_last_of_its_reader)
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
        if let Some(value) = self.0.take().and_then(T::drop_harmless) {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
