//! State that a forked child must not share with its parent.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::os::{fork_count, generation};

/// A value that each process makes for itself. A forked child leaks its parent's.
pub struct PerProcess<T> {
    current: AtomicPtr<(u64, T)>,
    owned: PhantomData<T>,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), owned: PhantomData }
    }

    /// The value, if this process has made it.
    pub fn get(&self) -> Option<&T> {
        // SAFETY: what is published is freed only by `drop`. Acquire pairs with the exchange.
        let (made_in, value) = unsafe { self.current.load(Acquire).as_ref() }?;
        (*made_in == generation()).then_some(value)
    }

    /// Threads may race to `make` it; the losers' values are dropped.
    pub fn get_or_try<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let inherited = self.current.load(Acquire);
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let made = Box::into_raw(Box::new((fork_count(), make()?)));
        if self.current.compare_exchange(inherited, made, AcqRel, Acquire).is_err() {
            // SAFETY: it was never published.
            drop(unsafe { Box::from_raw(made) });
        }
        Ok(self.get().expect("a value of this generation was just published"))
    }

    pub fn get_or_default(&self) -> &T
    where
        T: Default,
    {
        let Ok(value) = self.get_or_try(|| Ok::<_, Infallible>(T::default()));
        value
    }
}

impl<T: Send + Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: it came from `Box::into_raw`, and `&mut self` rules out any borrower.
        unsafe {
            if !current.is_null() && (*current).0 == generation() {
                drop(Box::from_raw(current));
            }
        }
    }
}
