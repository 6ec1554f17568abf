//! Quarantine: finding the message that kills its holders, without holding up the others for long.
//!
//! A message is poison once `POISON_DEATHS` of its holders have died. It is then delivered only to
//! a process that holds nothing else, so that another death can be blamed on it. But a process may
//! need more messages before it settles any. So once quarantine has held a process up for `BUDGET`,
//! it takes poison messages beside the others.

use rustc_hash::FxHashMap;

use super::group::Group;
use crate::control::Control;
use crate::journal::JournalId;
use crate::ledger::{Entry, Ledger, Token};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, SECOND};

/// The documented bound is five seconds, and a waiting reader looks only every so often.
const BUDGET: Micros = 4500 * MILLISECOND;
/// A process that holds messages goes on for this long, since an idle one may take the poison.
const GRACE: Micros = SECOND;
/// After this long with no poison message, the budget is whole again.
const FORGET_AFTER: Micros = 600 * SECOND;

/// A poison message that this process has claimed.
#[derive(Clone, Copy)]
pub struct HeldPoison {
    pub group: JournalId,
    pub position: u64,
    pub token: Token,
    pub is_out_of_attempts: bool,
}

impl HeldPoison {
    pub fn is_held(&self, ledger: &Ledger) -> bool {
        ledger.entry(self.position).as_ref().and_then(Entry::token) == Some(self.token)
    }
}

/// What a reader may do about poison messages now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// Take one, and nothing else.
    Quarantine,
    /// Take other messages only.
    PassOver,
    /// Take nothing.
    Wait,
    /// Take one beside other messages.
    Mix,
}

/// One process's quarantine, over all of a queue's groups. Times are on the monotonic clock.
#[derive(Default)]
pub struct Quarantine {
    /// The poison message that it claimed last.
    held: Option<HeldPoison>,
    /// How much of `BUDGET` is used. Zero until the first poison message.
    spent: Micros,
    last_seen: Micros,
    /// The groups in which a poison message was waiting or held when they were last polled.
    groups: Vec<JournalId>,
}

impl Quarantine {
    pub fn held(&self) -> Option<HeldPoison> {
        self.held
    }

    pub fn set_held(&mut self, held: Option<HeldPoison>) {
        self.held = held;
    }

    /// The rule for a reader of the group `id`. None if no poison message is known to wait or be
    /// held.
    pub fn rule(
        &mut self,
        id: JournalId,
        groups: &FxHashMap<JournalId, Group>,
        control: &Control,
    ) -> Option<Rule> {
        let has_poison =
            |id: &JournalId| groups.get(id).is_some_and(|group| group.ledger().poison().len() > 0);
        if self.held.is_none() && !has_poison(&id) {
            self.groups.retain(has_poison);
            return None;
        }
        let (spent, seat) = (self.spend(id, control), control.seat);
        let holds = |group: &Group| group.ledger().seats().iter().any(|load| load.seat == seat);
        Some(match self.held {
            Some(_) if spent < BUDGET => Rule::Wait,
            // It can be blamed for the next death only if it is the one poison message held.
            Some(poison) if poison.is_out_of_attempts => Rule::PassOver,
            _ if spent >= BUDGET => Rule::Mix,
            _ if !groups.values().any(holds) => Rule::Quarantine,
            _ if spent < GRACE => Rule::PassOver,
            _ => Rule::Wait,
        })
    }

    /// Adds the time since the last poll, if there was a poison message throughout. Returns the
    /// sum.
    fn spend(&mut self, id: JournalId, control: &Control) -> Micros {
        let (now, shown) = (control.sys().monotonic(), control.dir.shown());
        let passed = now - std::mem::replace(&mut self.last_seen, now);
        let before = self.spent;
        if !self.groups.is_empty() {
            self.spent += passed;
        } else if before == 0 || passed >= FORGET_AFTER {
            self.spent = 1;
            notices::post(format!(
                "messages of the queue {shown} were held by processes that died, so this process \
                 takes them one at a time, to find the one that kills. That holds up its other \
                 messages for five seconds at most"
            ));
        }
        if before < BUDGET && self.spent >= BUDGET {
            notices::post(format!(
                "isolating suspected poison messages of the queue {shown} has taken five seconds, \
                 so this process now takes them beside the others"
            ));
        }
        if !self.groups.contains(&id) {
            self.groups.push(id);
        }
        self.spent
    }
}
