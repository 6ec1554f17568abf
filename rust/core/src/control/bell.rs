//! A wake-up that costs one load when nobody sleeps.
//!
//! The word's low bit says that somebody may be asleep, and the rest counts rings. A sleeper
//! takes a ticket, checks its condition, and sleeps on the ticket; a ringer changes the condition
//! first. So either the sleeper sees the change, or the ringer sees the bit.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::Control;
use crate::sys::{Micros, Slept, Sys};

#[derive(Clone, Copy)]
pub struct Bell<'a> {
    word: &'a AtomicU32,
    sys: &'a dyn Sys,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(u32);

impl<'a> Bell<'a> {
    pub(super) fn new(control: &'a Control, index: usize) -> Self {
        Self::on(control.memory.half_word(index), control.sys())
    }

    pub(super) fn on(word: &'a AtomicU32, sys: &'a dyn Sys) -> Self {
        Self { word, sys }
    }

    pub fn ticket(self) -> Ticket {
        Ticket(self.word.fetch_or(1, SeqCst) | 1)
    }

    /// A ringer may die before it wakes anyone, so no sleep is without end.
    pub fn sleep(self, ticket: Ticket, duration: Micros) -> Slept {
        self.sys.sleep(self.word, ticket.0, duration)
    }

    /// The word and its value, for a sleep on several bells.
    pub fn sleeping_place(self, ticket: Ticket) -> (&'a AtomicU32, u32) {
        (self.word, ticket.0)
    }

    pub fn ring(self) {
        let seen = self.word.load(SeqCst);
        if seen & 1 == 1
            && self.word.compare_exchange(seen, seen.wrapping_add(1), SeqCst, SeqCst).is_ok()
        {
            self.sys.wake(self.word);
        }
    }
}
