//! What the queue has promised so far, judged only by what its calls have returned.
//!
//! A call that fails, or whose process dies, may or may not have had its effect. So the model keeps
//! two bounds: what is sure, and what may be. It checks the first and excuses the second.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use stowq_core::sys::Micros;
use stowq_core::{Claim, Item};

use crate::choosing::line::{Line, Standing};
use crate::message::Message;
use crate::require;
use crate::setup::{GROUPS, Setup};
use crate::world::{count, fail, now, trace, world};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sure {
    #[default]
    No,
    UntilPowerCut,
    ForGood,
}

impl Sure {
    pub fn holds(self) -> bool {
        self == Self::ForGood || self == Self::UntilPowerCut && !is_cache_lost()
    }
}

/// After a failed sync the kernel may forget unsynced pages, which is as bad as a power cut.
pub fn is_cache_lost() -> bool {
    world(|world| world.disk.has_forgotten)
}

pub struct Sent {
    pub message: Rc<Message>,
    /// The messages that are stored together with it, or not at all.
    pub batch: Range<usize>,
    /// Whether readers may see it only once it is on disk.
    pub is_gated: bool,
    pub is_refused: bool,
    /// That it is stored, at a position that the caller was not told.
    pub is_committed: Sure,
    pub positions: Vec<u64>,
}

#[derive(Clone, Copy)]
pub struct Holder {
    pub process: usize,
    /// The earliest that its lease can end.
    pub until: Micros,
}

/// One message in one group.
#[derive(Clone, Copy, Default)]
pub struct Status {
    /// That it is not to be delivered again: acked, cancelled or, if `is_rejected`, dead.
    pub is_over: Sure,
    pub is_rejected: bool,
    pub may_be_settled: bool,
    pub may_be_dead: bool,
    /// Then it has lost its place among its key's messages.
    pub may_have_been_dead: bool,
    pub is_dropped: bool,
    pub is_expired: bool,
    /// The last claim that had it, and who has that.
    pub claim: u64,
    pub holder: Option<Holder>,
    pub changed_at: u64,
    pub standing: Standing,
}

impl Status {
    pub fn is_held(&self) -> bool {
        self.holder.is_some_and(|Holder { process, until }| {
            world(|world| world.processes[process].is_alive) && until > now() && !is_cache_lost()
        })
    }
}

pub struct Stored {
    pub number: usize,
    pub is_kept: Sure,
    pub kept_at: u64,
    pub statuses: [Status; GROUPS.len()],
}

#[derive(Clone, Copy)]
pub struct Group {
    /// None while it is in doubt, as for `is_paused`.
    pub exists: Option<bool>,
    pub is_paused: Option<bool>,
    pub was_added: bool,
    /// It is sure to get the messages from this number on, but for those below `sought_past`.
    pub first_number: usize,
    pub sought_past: u64,
    pub was_sought: bool,
    /// A seek or a revival is under way.
    pub is_rewinding: bool,
    /// How many processes are opening a reader, which would make the group anew if it went.
    pub joiners: usize,
}

pub struct Model {
    pub setup: Rc<Setup>,
    pub sent: Vec<Sent>,
    pub stored: BTreeMap<u64, Stored>,
    pub groups: [Group; GROUPS.len()],
    pub lines: [Line; GROUPS.len()],
    /// No message from here on has been delivered.
    pub delivered_to: u64,
    /// None while it is in doubt.
    pub is_complete: Option<bool>,
    pub completion_changed_at: u64,
    /// One process makes admin changes at a time, so that the order of their changes is known.
    pub is_administering: bool,
    pub administered_at: u64,
    /// Whether a power cut, or the like, may have taken messages that were not on disk.
    pub has_lost_writes: bool,
    /// Whether damage may have been seen, which makes dead letters that no reader asked for.
    pub may_be_damaged: bool,
    ticks: u64,
}

impl Model {
    pub fn new(setup: Rc<Setup>) -> Self {
        let groups = std::array::from_fn(|group| {
            let is_first = group < setup.first_groups;
            Group {
                exists: Some(is_first),
                is_paused: Some(false),
                was_added: is_first,
                first_number: if is_first { 0 } else { usize::MAX },
                sought_past: 0,
                was_sought: false,
                is_rewinding: false,
                joiners: 0,
            }
        });
        let (sent, stored) = Default::default();
        Self {
            setup,
            sent,
            stored,
            groups,
            lines: Default::default(),
            delivered_to: 0,
            is_complete: Some(false),
            completion_changed_at: 0,
            is_administering: false,
            administered_at: 0,
            has_lost_writes: false,
            may_be_damaged: false,
            ticks: 0,
        }
    }

    /// A moment, later than all before it.
    pub fn tick(&mut self) -> u64 {
        self.ticks += 1;
        self.ticks
    }

    pub fn status(&mut self, group: usize, position: u64) -> &mut Status {
        &mut self.stored.get_mut(&position).expect("it has been seen").statuses[group]
    }

    pub fn statuses(&mut self, group: usize) -> impl Iterator<Item = (u64, &mut Status)> {
        self.stored
            .iter_mut()
            .map(move |(&position, stored)| (position, &mut stored.statuses[group]))
    }

    pub fn next_position(&self) -> u64 {
        self.stored.last_key_value().map_or(0, |(position, _)| position + 1)
    }

    fn place_one(&mut self, number: usize, position: u64, is_kept: Sure) {
        let (tick, sent) = (self.tick(), &mut self.sent[number]);
        require!(!sent.is_refused, "promise 2: message {number} was refused, and is at {position}");
        let stored = self.stored.entry(position).or_insert_with(|| {
            trace(format_args!("== message {number} is at {position}"));
            sent.positions.push(position);
            let statuses = self.groups.map(|group| Status {
                may_be_settled: number < group.first_number || position < group.sought_past,
                ..Status::default()
            });
            Stored { number, is_kept: Sure::No, kept_at: tick, statuses }
        });
        let other = stored.number;
        require!(other == number, "promise 7: messages {other} and {number} both got {position}");
        if is_kept > stored.is_kept {
            (stored.is_kept, stored.kept_at) = (is_kept, tick);
        }
        let positions = &sent.positions;
        let copies = match sent.message.dedup_id {
            None => positions.len(),
            Some(_) if !self.setup.dedups_for_long => 1,
            Some(_) => positions.iter().filter(|at| self.stored[at].is_kept.holds()).count(),
        };
        require!(copies <= 1, "message {number} is stored twice, at {positions:?}");
    }

    /// Learns where a message is, and so where the rest of its batch is.
    pub fn place(&mut self, number: usize, position: u64, is_kept: Sure) {
        for other in self.sent[number].batch.clone() {
            self.place_one(other, position + other as u64 - number as u64, is_kept);
        }
    }

    /// Checks a message that the queue has handed out. False if it is none that was sent.
    pub fn see(&mut self, position: u64, item: &Item<'_>, is_kept: Sure) -> bool {
        let is_it =
            |&number: &usize| self.sent.get(number).is_some_and(|s| s.message.item() == *item);
        let Some(number) = Message::number_of(item).filter(is_it) else {
            fail(format!("promise 5: what is at {position} was never sent"));
            return false;
        };
        let Sent { is_gated, is_committed, .. } = self.sent[number];
        let is_kept = if is_gated { Sure::ForGood } else { is_kept.max(is_committed) };
        self.place(number, position, is_kept);
        true
    }

    /// Learns that an appended message is stored.
    pub fn commit(&mut self, number: usize, is_kept: Sure) {
        let sent = &mut self.sent[number];
        sent.is_committed = sent.is_committed.max(is_kept);
        sent.positions.clone().into_iter().for_each(|at| self.place(number, at, is_kept));
    }

    /// Checks a claim whose lease ends at `until` or later. Returns its number.
    pub fn deliver(&mut self, group: usize, claim: &Claim, until: Micros) -> u64 {
        let (number, process) = (self.tick(), world(|world| world.running));
        require!(self.groups[group].is_paused != Some(true), "promise 4: a paused group delivers");
        for view in claim.views() {
            let (at, item) = (view.position(), view.item());
            if !self.see(at, &item, Sure::No) {
                break;
            }
            count("deliveries");
            let is_due = item.due.is_none_or(|due| due <= world(|world| world.latest_wall));
            require!(is_due, "{at} is delivered before it is due");
            let status = self.status(group, at);
            require!(!status.is_held(), "promise 3: {at} has two holders");
            require!(
                !status.is_over.holds(),
                "promise 4: {at} was settled, and is delivered again"
            );
            (status.claim, status.holder) = (number, Some(Holder { process, until }));
            if item.key.is_some() {
                self.check_key(group, at, &item, number);
            }
        }
        number
    }

    fn check_key(&self, group: usize, at: u64, item: &Item<'_>, claim: u64) {
        // With a limit on attempts, a claim that nobody lived to see can make a dead letter.
        let is_order_known = self.setup.policy.retry.attempts.is_none()
            && !(self.setup.drops || self.groups[group].was_sought)
            && !(self.may_be_damaged || is_cache_lost());
        for (&other, stored) in &self.stored {
            let (message, status) = (&self.sent[stored.number].message, &stored.statuses[group]);
            if message.key.as_deref() == item.key && status.claim != claim {
                require!(!status.is_held(), "{at} and {other} have one key, and two holders");
                let is_waiting =
                    stored.is_kept.holds() && !status.may_be_settled && !status.may_have_been_dead;
                let comes_first =
                    other < at && message.due.is_none() && !self.may_expire(group, other);
                require!(!(is_order_known && is_waiting && comes_first), "{at} overtakes {other}");
            }
        }
    }

    /// All messages that were stored before `began` are on disk, and perhaps all acks.
    pub fn secure(&mut self, began: u64, acks_too: bool) {
        for stored in self.stored.values_mut() {
            if stored.is_kept.holds() && stored.kept_at < began {
                stored.is_kept = Sure::ForGood;
            }
            for status in &mut stored.statuses {
                if acks_too && status.is_over.holds() && status.changed_at < began {
                    status.is_over = Sure::ForGood;
                }
            }
        }
    }

    /// Gives up all that was promised only until a power cut. No process is running.
    pub fn lose_the_unsynced(&mut self) {
        self.has_lost_writes = true;
        for group in 0..GROUPS.len() {
            self.rewind(group);
            self.lines[group].doubt_starts();
        }
        self.may_be_damaged |= world(|world| std::mem::take(&mut world.disk.has_forgotten));
        for sent in self.sent.iter_mut().filter(|sent| sent.is_committed < Sure::ForGood) {
            sent.is_committed = Sure::No;
        }
        for stored in self.stored.values_mut() {
            let statuses = stored.statuses.iter_mut().map(|status| &mut status.is_over);
            for sure in statuses.chain([&mut stored.is_kept]).filter(|sure| **sure < Sure::ForGood)
            {
                *sure = Sure::No;
            }
        }
    }
}
