//! The ledger's rules, in the plainest way: no runs, no indexes, and a search for every answer.

use std::collections::{BTreeMap, BTreeSet};

use crate::ledger::{Entry, EntryState, Event, Hold, KeyHash, Outcome, Token, Totals};

#[derive(Clone, Default)]
pub struct Model {
    /// Every position that is not untouched.
    pub passed: BTreeSet<u64>,
    pub entries: BTreeMap<u64, Entry>,
    /// The messages that stand in any key's line, in the order in which they have their turns.
    turns: Vec<u64>,
    pub holds: BTreeMap<Token, Hold>,
    pub notes: BTreeMap<u64, Vec<u64>>,
    pub replacements: BTreeMap<u64, u64>,
    /// But for the cursor.
    pub totals: Totals,
    pub expired: u64,
    pub epoch: u64,
}

fn fresh(key: Option<KeyHash>, since: i64, state: EntryState) -> Entry {
    Entry { key, since, attempts: 0, deaths: 0, state }
}

pub fn is_dead(entry: &Entry) -> bool {
    matches!(entry.state, EntryState::Dead { .. })
}

fn is_in_line(entry: &Entry) -> bool {
    entry.key.is_some()
        && !matches!(entry.state, EntryState::Delayed | EntryState::Dead { holds_key: false, .. })
}

impl Model {
    pub fn cursor(&self) -> u64 {
        (0..).find(|position| !self.passed.contains(position)).expect("few are passed")
    }

    pub fn line(&self, key: Option<KeyHash>) -> Vec<u64> {
        self.turns.iter().copied().filter(|at| self.entries[at].key == key).collect()
    }

    pub fn holder(&self, position: u64) -> Option<Token> {
        self.entries.get(&position)?.token()
    }

    pub fn can_claim(&self, position: u64, token: Option<Token>) -> bool {
        self.entries.get(&position).is_some_and(|entry| {
            let mut before = self.line(entry.key).into_iter().take_while(|&at| at != position);
            entry.state == EntryState::Queued
                && before.all(|at| token.is_some() && self.holder(at) == token)
        })
    }

    pub fn held_followers(&self, position: u64) -> Vec<u64> {
        let Some(entry) = self.held(position) else { return Vec::new() };
        let after = self.line(entry.key).into_iter().skip_while(|&at| at != position).skip(1);
        after.filter(|&at| self.holder(at).is_some()).collect()
    }

    fn held(&self, position: u64) -> Option<Entry> {
        self.entries.get(&position).copied().filter(|entry| entry.token().is_some())
    }

    fn set(&mut self, position: u64, entry: Entry) {
        self.entries.insert(position, entry);
        if !is_in_line(&entry) {
            self.turns.retain(|&at| at != position);
        } else if !self.turns.contains(&position) {
            self.turns.push(position);
        }
    }

    fn settle(&mut self, position: u64) {
        self.totals.has_settled = true;
        self.entries.remove(&position);
        self.notes.remove(&position);
        self.replacements.remove(&position);
        self.turns.retain(|&at| at != position);
    }

    fn settle_unheld(&mut self, position: u64) -> Option<()> {
        let is_untouched = self.passed.insert(position);
        (is_untouched || self.entries.get(&position)?.token().is_none())
            .then(|| self.settle(position))
    }

    fn release(&mut self, position: u64, state: EntryState) -> Option<()> {
        let entry = self.held(position)?;
        self.set(position, Entry { attempts: entry.attempts - 1, state, ..entry });
        Some(())
    }

    fn release_followers(&mut self, position: u64) -> Option<()> {
        self.held_followers(position)
            .into_iter()
            .try_for_each(|at| self.release(at, EntryState::Queued))
    }

    fn bury(&mut self, position: u64, entry: Entry, holds_key: bool) {
        self.totals.has_settled = true;
        self.totals.dead_lettered += 1;
        let state = EntryState::Dead { order: self.totals.dead_lettered, holds_key };
        self.set(position, Entry { state, ..entry });
    }

    /// None if the event does not fit, and the model is then of no further use.
    pub fn apply(&mut self, event: &Event<'_>, at: u64) -> Option<()> {
        let in_use = |model: &Self| model.entries.values().filter_map(Entry::token).collect();
        let before: BTreeSet<Token> = in_use(self);
        self.change(event, at)?;
        let after: BTreeSet<Token> = in_use(self);
        self.holds.retain(|token, _| after.contains(token) || !before.contains(token));
        Some(())
    }

    fn change(&mut self, event: &Event<'_>, at: u64) -> Option<()> {
        let only_if = |condition: bool| condition.then_some(());
        match *event {
            Event::Open { token, hold } => {
                only_if(self.holds.insert(token, hold).is_none())?;
                self.totals.next_token = self.totals.next_token.max(Token(token.0 + 1));
            }
            Event::Take { token, first, count, since } => {
                only_if(self.holds.contains_key(&token) && count > 0 && first >= self.cursor())?;
                only_if(self.entries.range(first..first + count).next().is_none())?;
                let entry = fresh(None, since, EntryState::Held { token, lease_end: None });
                (first..first + count).for_each(|at| self.set(at, Entry { attempts: 1, ..entry }));
                self.passed.extend(0..first + count);
            }
            Event::Admit { position, key, since, delayed } => {
                only_if(!self.passed.contains(&position))?;
                self.passed.extend(0..=position);
                let state = if delayed { EntryState::Delayed } else { EntryState::Queued };
                self.set(position, fresh(key, since, state));
            }
            Event::Claim { token, position, lease_end } => {
                only_if(self.holds.contains_key(&token) && self.can_claim(position, Some(token)))?;
                let (entry, state) =
                    (self.entries[&position], EntryState::Held { token, lease_end });
                self.set(position, Entry { attempts: entry.attempts + 1, state, ..entry });
            }
            Event::Ack { first, count } => {
                (first..first + count).try_for_each(|at| self.held(at).map(|_| self.settle(at)))?;
                self.totals.acked += count;
            }
            Event::Cancel { position } => self.settle_unheld(position)?,
            Event::Drop { position } => {
                self.settle_unheld(position)?;
                self.totals.dropped += 1;
            }
            Event::Skip { to, dropped } => {
                only_if(to >= self.cursor())?;
                self.passed.extend(0..to);
                self.totals.dropped += dropped;
                self.totals.has_settled |= dropped > 0;
            }
            Event::Release { position, due } => {
                self.release_followers(position)?;
                self.release(
                    position,
                    due.map_or(EntryState::Queued, |due| EntryState::Retrying { due }),
                )?;
            }
            Event::Fail { position, note, outcome } => {
                let entry = self.held(position)?;
                if outcome != (Outcome::Dead { holds_key: false }) {
                    self.release_followers(position)?;
                }
                match outcome {
                    Outcome::Retry { due } => {
                        self.set(position, Entry { state: EntryState::Retrying { due }, ..entry });
                    }
                    Outcome::Orphaned { deaths } => {
                        self.set(position, Entry { deaths, state: EntryState::Queued, ..entry });
                    }
                    Outcome::Dead { holds_key } => self.bury(position, entry, holds_key),
                }
                self.notes.entry(position).or_default().push(note);
            }
            Event::Wake { position } => {
                let entry = *self.entries.get(&position).filter(|entry| entry.due().is_some())?;
                self.set(position, Entry { state: EntryState::Queued, ..entry });
            }
            Event::Extend { position, token, lease_end } => {
                let entry = self.held(position).filter(|_| self.holds.contains_key(&token))?;
                self.set(position, Entry { state: EntryState::Held { token, lease_end }, ..entry });
            }
            Event::Pause { paused } => self.totals.paused = paused,
            Event::Epoch { epoch } => self.epoch = epoch,
            Event::Seek { to } => {
                self.epoch = 0;
                self.totals.has_settled |= to > self.cursor();
                for (at, entry) in self.entries.clone() {
                    if entry.token().is_none() && !(is_dead(&entry) && at < to) {
                        self.settle(at);
                    }
                }
                self.passed = (0..to).chain(self.entries.keys().copied()).collect();
            }
            Event::Revive { position, time } => {
                let key = self.entries.get(&position).filter(|entry| is_dead(entry))?.key;
                if key.is_some() && !self.turns.contains(&position) {
                    // Behind what is held, and otherwise by position.
                    let is_later = |&at: &u64| {
                        self.entries[&at].key == key && at > position && self.holder(at).is_none()
                    };
                    let index = self.turns.iter().position(is_later).unwrap_or(self.turns.len());
                    self.turns.insert(index, position);
                }
                self.notes.remove(&position);
                self.set(position, fresh(key, time, EntryState::Queued));
            }
            Event::Replace { position, .. } => {
                only_if(self.entries.get(&position).is_some_and(is_dead))?;
                self.replacements.insert(position, at);
            }
            Event::Damaged { position, note, time } => {
                let entry = match self.passed.contains(&position) {
                    true => {
                        *self.entries.get(&position).filter(|e| e.state == EntryState::Queued)?
                    }
                    false => {
                        self.passed.extend(0..=position);
                        fresh(None, time, EntryState::Queued)
                    }
                };
                self.bury(position, entry, false);
                self.notes.entry(position).or_default().push(note);
            }
            Event::Pick { token, position, since } => {
                only_if(self.holds.contains_key(&token) && self.passed.insert(position))?;
                let entry = fresh(None, since, EntryState::Held { token, lease_end: None });
                self.set(position, Entry { attempts: 1, ..entry });
            }
            Event::Enter { position, key, since, delayed } => {
                only_if(self.passed.insert(position))?;
                let state = if delayed { EntryState::Delayed } else { EntryState::Queued };
                self.set(position, fresh(key, since, state));
            }
            Event::Pass { first, count } => self.passed.extend(first..first + u64::from(count)),
            Event::Expire { position } => {
                self.settle_unheld(position)?;
                self.expired += 1;
            }
            _ => unreachable!("{event:?} is not drawn"),
        }
        Some(())
    }
}
