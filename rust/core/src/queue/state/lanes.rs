//! Keeping a `Selection` in step with the messages and the ledger.
//!
//! It reads the stored index where there is one, and the messages elsewhere. A priority's part of
//! the stored index is loaded only once no higher one has anything, so an urgent message is found
//! without loading the backlog before it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::lookup::{self, Lookup, STEP, Sources};
use crate::error::Result;
use crate::journal::ITEMS;
use crate::journal::frame::HAS_LANE;
use crate::ledger::{Change, Event, Ledger, TenantLimits, Token};
use crate::queue::index::{Chunk, Covered, Wanted, lane_of};
use crate::selection::{Lane, Next, Runs, Scope, Selection};
use crate::sys::Micros;

/// Messages of one priority that the selection has not been given.
enum Part {
    /// Those at `positions`, in the stored chunk at `at`.
    Stored {
        at: u64,
        positions: Range<u64>,
    },
    Read(Lane, Runs),
}

#[derive(Default)]
pub struct Lanes {
    pub selection: Selection,
    /// The kinds that a reader which asks may claim with no permit.
    pub allowed: FxHashSet<Box<str>>,
    /// The untouched messages below this are in the selection, or in `unloaded`.
    known_to: u64,
    /// By priority, oldest first. None is empty.
    unloaded: BTreeMap<i8, VecDeque<Part>>,
    /// The next of the ledger's changes to look at.
    next_change: Option<u64>,
    /// The tenants' limits when it last looked.
    limits: TenantLimits,
    /// After changes were missed: from where the ready entries have yet to be added again.
    entries_from: Option<u64>,
}

impl Lanes {
    /// Forgets the messages and the blocks, which are learned again.
    pub fn clear(&mut self) {
        *self = Self { allowed: std::mem::take(&mut self.allowed), ..Self::default() };
    }

    /// Whether it would have to learn the ready entries again, if it missed some of the ledger's events.
    pub fn follows_changes(&self) -> bool {
        self.next_change.is_some()
    }

    /// Whether it knows of messages, and all of them are gone.
    pub fn is_spent(&self, ledger: &Ledger) -> bool {
        (1..=ledger.cursor()).contains(&self.known_to) && ledger.first_ready().is_none()
    }

    /// What the claim `token` should take next, among the messages below `committed`.
    pub fn next(
        &mut self,
        sources: &mut Sources<'_>,
        (token, now): (Token, Micros),
        committed: u64,
    ) -> Result<Next> {
        if !self.learn_changes(sources)? || !self.learn_messages(sources, committed)? {
            return Ok(Next::Again);
        }
        loop {
            match (
                self.selection.next(sources.ledger, token, now, self.top_unloaded()),
                self.top_unloaded(),
            ) {
                (Next::Nothing, Some(priority)) if self.load(sources, priority)? => {}
                (Next::Nothing, Some(_)) => return Ok(Next::Again),
                (next, _) => return Ok(next),
            }
        }
    }

    fn top_unloaded(&self) -> Option<i8> {
        self.unloaded.last_key_value().map(|(&priority, _)| priority)
    }

    pub fn stale_tickets(&mut self, ledger: &Ledger) -> Vec<Event<'static>> {
        self.selection.stale_tickets(ledger, self.top_unloaded())
    }

    /// Adds an entry that can be claimed. One that cannot be read counts as plain.
    pub fn add_entry(&mut self, sources: &mut Sources<'_>, position: u64) -> Result<()> {
        let Sources { id, ledger, journals, .. } = sources;
        let lane = match lookup::message(journals, ledger, *id, position)? {
            Lookup::Found(record) => lane_of(&record.view().item(), journals.limits().by_kind),
            Lookup::Damaged(_) | Lookup::Gone => Lane::default(),
        };
        self.selection.add_entry(lane, position, ledger);
        Ok(())
    }

    /// Learns of entries that became ready, and tenants that fell below their limit. False if there
    /// is more to do.
    fn learn_changes(&mut self, sources: &mut Sources<'_>) -> Result<bool> {
        let ledger = sources.ledger;
        let kept = ledger.changes();
        let mut next = self.next_change.filter(|&next| next >= kept.start).unwrap_or_else(|| {
            self.selection.unblock_tenants(self.limits == ledger.tenants().limits());
            self.entries_from = Some(0);
            kept.end
        });
        for _ in 0..STEP {
            self.next_change = Some(next);
            if next < kept.end {
                match ledger.change(next) {
                    Change::Ready(at) if ledger.is_ready(at) => self.add_entry(sources, at)?,
                    Change::Ready(_) => {}
                    Change::Limits => self.selection.unblock_tenants(false),
                    Change::Freed(tenant) => self.selection.unblock(Scope::Tenant(tenant)),
                }
                next += 1;
            } else if let Some(at) = self.entries_from.and_then(|from| ledger.ready_from(from)) {
                self.add_entry(sources, at)?;
                self.entries_from = Some(at + 1);
            } else {
                (self.entries_from, self.limits) = (None, ledger.tenants().limits());
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Learns of the untouched messages below `committed`. False if there is more to do.
    fn learn_messages(&mut self, sources: &mut Sources<'_>, committed: u64) -> Result<bool> {
        let Sources { ledger, journals, catalog, .. } = sources;
        while let from = ledger.next_untouched(self.known_to)
            && from < committed
            && let Some(section) = { journals.sections_from(ITEMS, from).next() }
        {
            let (from, end) = (from.max(section.first), section.end.min(committed));
            if section.tags & HAS_LANE == 0 && !journals.limits().by_kind {
                self.add(Lane::default(), Runs::of(from..end), ledger);
                self.known_to = end;
                if end == committed {
                    break;
                }
                continue;
            }
            catalog.catch_up(journals)?;
            match catalog.cover(journals, from) {
                Covered::By(at, summary) => {
                    for &priority in &summary.priorities {
                        let positions = from..summary.positions.end;
                        let parts = self.unloaded.entry(priority).or_default();
                        parts.push_back(Part::Stored { at, positions });
                    }
                    self.known_to = summary.positions.end;
                }
                Covered::Until(covered) => {
                    let (mut chunk, end) =
                        (Chunk::new(journals, from, Wanted::Lanes), end.min(covered));
                    chunk.read(journals, end)?;
                    self.known_to = chunk.summary.positions.end;
                    for (lane, runs) in chunk.into_lanes() {
                        self.add(lane, runs, ledger);
                    }
                    if self.known_to < committed {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// A lane gets its messages in order, so these wait behind any that are not loaded.
    fn add(&mut self, lane: Lane, runs: Runs, ledger: &Ledger) {
        match self.unloaded.get_mut(&lane.priority) {
            Some(parts) => parts.push_back(Part::Read(lane, runs)),
            None => self.selection.add(lane, runs, ledger),
        }
    }

    /// Loads some of a priority's parts. False if the lock should be given up before any more.
    fn load(&mut self, sources: &mut Sources<'_>, priority: i8) -> Result<bool> {
        let Sources { ledger, journals, catalog, .. } = sources;
        let parts = self.unloaded.get_mut(&priority).expect("the caller found it");
        let mut work = 0;
        while work < STEP
            && let Some(part) = parts.front_mut()
        {
            let lanes = match part {
                Part::Read(lane, runs) => vec![(*lane, std::mem::take(runs))],
                Part::Stored { positions, .. } if positions.end <= ledger.cursor() => Vec::new(),
                Part::Stored { at, positions } => {
                    work += STEP / 2;
                    let Some(lanes) = catalog.lanes(journals, *at, priority, positions)? else {
                        self.clear();
                        return Ok(false);
                    };
                    lanes
                }
            };
            parts.pop_front();
            work += lanes.len() as u64;
            lanes.into_iter().for_each(|(lane, runs)| self.selection.add(lane, runs, ledger));
        }
        if parts.is_empty() {
            self.unloaded.remove(&priority);
        }
        Ok(work < STEP)
    }
}
