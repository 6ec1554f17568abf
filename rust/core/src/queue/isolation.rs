//! Finding the message that kills its holders, without holding up the others for long.
//!
//! A suspect is handed to a process that holds nothing else, so that a death can be blamed on it.
//! But a process may need more messages before it settles any. So once isolation has taken
//! `BUDGET`, the process takes suspects beside other messages.

use super::group::Group;
use super::state::State;
use crate::error::Result;
use crate::journal::JournalId;
use crate::ledger::{Entry, Ledger, Token};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, SECOND};

/// The promise is five seconds, and a waiting reader looks only every so often.
const BUDGET: Micros = 4500 * MILLISECOND;
/// A process that holds messages goes on for this long, since an idle one may take the suspect.
const GRACE: Micros = SECOND;
/// After this long with no suspect, the budget is whole again.
const FORGET_AFTER: Micros = 600 * SECOND;
/// A suspect that is out of attempts is blamed for a death in company once it has had this many
/// more. By then a companion that caused two of them is a suspect itself, and is kept away.
pub const EXTRA_ATTEMPTS: u32 = 3;

/// A suspect that this process has taken.
#[derive(Clone, Copy)]
pub struct Suspect {
    pub group: JournalId,
    pub position: u64,
    pub token: Token,
    pub is_out_of_attempts: bool,
}

/// One process's dealings with a queue's suspects. Times are on the monotonic clock.
#[derive(Default)]
pub struct Isolation {
    /// The latest.
    pub held: Option<Suspect>,
    spent: Micros,
    last_seen: Micros,
    /// The groups in which a suspect was waiting or held when they were last asked.
    groups: Vec<JournalId>,
}

/// What a reader may do about suspects now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// Take one alone.
    Isolate,
    /// Take other messages only.
    PassOver,
    /// Take nothing.
    Wait,
    /// Take one beside other messages.
    Mix,
}

impl Group {
    /// The suspect to hand out next. If its isolation has been in vain, they take turns.
    pub fn next_suspect(&self, max_attempts: Option<u32>) -> Option<(u64, bool)> {
        let excess = |position| {
            let attempts = self.ledger.entry(position)?.attempts;
            attempts.checked_sub(max_attempts?)
        };
        let turn = excess(self.ledger.suspects().next()?).unwrap_or(0) as usize;
        let position = self.ledger.suspects().nth(turn % self.ledger.suspects().len())?;
        Some((position, excess(position).is_some()))
    }
}

impl Suspect {
    fn is_held(&self, ledger: &Ledger) -> bool {
        ledger.entry(self.position).as_ref().and_then(Entry::token) == Some(self.token)
    }
}

impl State {
    /// The suspect that this process took last, if it still holds it.
    fn held_suspect(&mut self) -> Result<Option<Suspect>> {
        let (Some(suspect), now) = (self.isolation.held, self.now) else { return Ok(None) };
        let is_held = self.journals.manifest.find(suspect.group).is_some()
            && self.with_group(suspect.group, |group, journals| {
                group.end_leases(journals, now);
                Ok(suspect.is_held(&group.ledger))
            })?;
        self.isolation.held = is_held.then_some(suspect);
        Ok(self.isolation.held)
    }

    /// Adds the time since the last look, if a suspect was about throughout. Returns the sum.
    fn spend_on_isolation(&mut self, id: JournalId) -> Micros {
        let (control, isolation) = (&self.journals.control, &mut self.isolation);
        let (now, shown) = (control.sys().monotonic(), control.dir.shown());
        let passed = now - std::mem::replace(&mut isolation.last_seen, now);
        let before = isolation.spent;
        if !isolation.groups.is_empty() {
            isolation.spent += passed;
        } else if before == 0 || passed >= FORGET_AFTER {
            isolation.spent = 1;
            notices::post(format!(
                "messages of the queue {shown} were held by processes that died, so this process \
                 takes them one at a time, to find the one that kills. That holds up its other \
                 messages for five seconds at most"
            ));
        }
        if before < BUDGET && isolation.spent >= BUDGET {
            notices::post(format!(
                "isolating suspected poison messages of the queue {shown} has taken five seconds, \
                 so this process now takes them beside the others"
            ));
        }
        if !isolation.groups.contains(&id) {
            isolation.groups.push(id);
        }
        isolation.spent
    }

    /// The rule for a reader of the group `id`. None if no suspect is known to wait or be held.
    pub fn isolation_rule(&mut self, id: JournalId) -> Result<Option<Rule>> {
        let held = self.held_suspect()?;
        let has_suspect = |id: &JournalId| {
            self.groups.get(id).is_some_and(|group| group.ledger.suspects().len() > 0)
        };
        if held.is_none() && !has_suspect(&id) {
            self.isolation.groups.retain(has_suspect);
            return Ok(None);
        }
        let (spent, seat) = (self.spend_on_isolation(id), self.journals.control.seat);
        let holds = |group: &Group| group.ledger.seats().iter().any(|load| load.seat == seat);
        Ok(Some(match held {
            Some(_) if spent < BUDGET => Rule::Wait,
            // The next death must be its alone among the suspects.
            Some(suspect) if suspect.is_out_of_attempts => Rule::PassOver,
            _ if spent >= BUDGET => Rule::Mix,
            _ if !self.groups.values().any(holds) => Rule::Isolate,
            _ if spent < GRACE => Rule::PassOver,
            _ => Rule::Wait,
        }))
    }
}
