//! The state as events, so that loading a snapshot is the same code as following a ledger.

use super::{Event, Ledger};

/// What a message that has failed once adds to the weight.
pub const FAILED_ENTRY_WEIGHT: u64 = 32 + 12;

impl Ledger {
    /// A little over what a snapshot takes, in bytes.
    pub fn weight(&self) -> u64 {
        let entries = self.open.len() + self.delayed.len() + self.dead.len();
        let claims = self.runs.len() + self.holds.len();
        let references = self.ahead.len() + self.notes.len() + self.replacements.len();
        (32 * (entries + claims) + 12 * (references + self.forgiven.len())) as u64
    }

    /// The weight, should every message that is held in a run fail.
    pub fn weight_if_all_fail(&self) -> u64 {
        self.weight() + FAILED_ENTRY_WEIGHT * self.in_runs
    }

    pub fn snapshot(&self, group: &str, mut emit: impl FnMut(Event<'_>)) {
        emit(Event::Start { group, totals: self.totals });
        // Before the entries, some of which are ahead too.
        self.ahead.iter().for_each(|&position| emit(Event::Cancel { position }));
        self.forgiven.iter().for_each(|&seat| emit(Event::Forgive { seat }));
        self.holds.iter().for_each(|(&token, &(hold, _))| emit(Event::Open { token, hold }));
        for (&first, run) in &self.runs {
            emit(Event::Run { token: run.token, first, count: run.end - first, since: run.since });
        }
        // A line is rebuilt in the order in which its entries come.
        for &position in self.lines.values().flat_map(|line| &line.positions) {
            let entry = self.entry(position).expect("a line has only entries");
            emit(Event::Restore { position, entry });
        }
        let maps = [&self.open, &self.delayed, &self.dead];
        for (position, &entry) in maps.into_iter().flat_map(|map| map.iter_from(0)) {
            if entry.line().is_none() {
                emit(Event::Restore { position, entry });
            }
        }
        self.notes.iter().for_each(|&(position, note)| emit(Event::Noted { position, note }));
        for (&position, &event) in &self.replacements {
            emit(Event::Replaced { position, event });
        }
    }
}
