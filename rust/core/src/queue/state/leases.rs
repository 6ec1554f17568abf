//! Taking messages back from holders that have died, or whose leases have expired.
//!
//! No process watches for that. Whichever next looks at the group records it, on the terms that are
//! stored with the claim.

use super::expiry::trim_dead;
use super::group::Group;
use crate::control::Seat;
use crate::error::Result;
use crate::journal::Journals;
use crate::ledger::{Event, Hold, Ledger, Outcome, POISON_DEATHS};
use crate::sys::{MILLISECOND, Micros};

/// A probe is a system call for each holder, so a busy reader probes only this often.
const PROBE_EVERY: Micros = 20 * MILLISECOND;
/// A poison message that is out of attempts is dead-lettered for a death beside other messages once
/// it has had this many more. By then another message that caused two of those deaths is poison
/// itself, and is no longer delivered beside it.
const EXTRA_ATTEMPTS: u32 = 3;

/// When to ask whether other holders are alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    IfDue,
    Now,
}

/// Takes messages back from dead holders and from expired leases, and then applies `max_dead`.
pub fn reclaim(group: &mut Group, journals: &Journals, now: Micros, probe: Probe) -> Result<()> {
    let control = journals.control();
    if has_other_holders(group.ledger(), control.seat) {
        let monotonic = control.sys().monotonic();
        if probe == Probe::Now || group.probed_at().is_none_or(|at| monotonic - at >= PROBE_EVERY) {
            if group.probed_at().is_none() {
                end_loans_of_an_earlier_boot(group, monotonic);
            }
            group.set_probed_at(monotonic);
            for load in group.ledger().seats().to_vec() {
                if load.seat != Seat::NOBODY && !control.is_alive(load.seat)? {
                    reclaim_from_dead(group, load.seat, now, journals.space().is_crowded());
                }
            }
        }
    }
    expire(group, journals, now);
    trim_dead(group, journals);
    Ok(())
}

/// A loan outlives every process, but the monotonic clock starts again with the machine. Once that
/// has passed a loan's stamp, what is left of its lease is no longer than the lease was.
fn end_loans_of_an_earlier_boot(group: &mut Group, monotonic: Micros) {
    let is_stale = |hold: &Hold| hold.seat == Seat::NOBODY && hold.reader > monotonic as u64;
    for (run, token) in group.ledger().held_where(is_stale) {
        for position in run {
            group.record(Event::Extend { position, token, lease_end: Some(0) });
        }
    }
}

pub fn has_other_holders(ledger: &Ledger, seat: Seat) -> bool {
    ledger.seats().iter().any(|load| load.seat != seat)
}

/// The outcome for a held message that is out of attempts, or None if it has more.
fn final_outcome(ledger: &Ledger, position: u64) -> Option<Outcome> {
    let entry = ledger.entry(position)?;
    let hold = ledger.hold(entry.token()?)?;
    (entry.attempts >= hold.max_attempts?).then_some(Outcome::Dead { holds_key: hold.holds_key })
}

/// Fails every message that the dead `seat` held, or releases them if the seat was forgiven.
fn reclaim_from_dead(group: &mut Group, seat: Seat, now: Micros, is_crowded: bool) {
    let held = group.ledger().held_where(|hold| hold.seat == seat);
    let held_only_one = matches!(&held[..], [(range, _)] if range.end - range.start == 1);
    let is_poison = |at: u64| group.ledger().entry(at).is_some_and(|entry| entry.is_poison());
    let poison_held = held.iter().filter(|(range, _)| is_poison(range.start)).count();
    let error = format!("its holder, process {}, died", seat.pid());
    let note = (!held.is_empty() && !group.ledger().is_forgiven(seat))
        .then(|| group.record(Event::Note { time: now, error: &error, traceback: None }));
    // Failing a message releases those behind it in its key's line, uncounted. Any of them may
    // have caused the death, so the last is failed first.
    for (range, token) in held.into_iter().rev() {
        for position in range.rev() {
            let entry = group.ledger().entry(position).filter(|e| e.token() == Some(token));
            let Some((entry, hold)) = entry.zip(group.ledger().hold(token)) else { continue };
            let deaths = entry.deaths.saturating_add(hold.counts_deaths.into());
            // A message that kills slowly outlasts its quarantine, and so is never held by itself
            // at a death. It is blamed once it has been the only poison message at enough of them.
            let is_blamed = poison_held == 1
                && entry.is_poison()
                && hold
                    .max_attempts
                    .is_some_and(|most| entry.attempts.saturating_sub(most) >= EXTRA_ATTEMPTS);
            let outcome = match final_outcome(group.ledger(), position) {
                Some(dead) if held_only_one || is_blamed => dead,
                // Another message may have been the cause, so this one is retried in quarantine.
                Some(_) => Outcome::Orphaned { deaths: deaths.max(POISON_DEATHS) },
                None => Outcome::Orphaned { deaths },
            };
            group.record(match note {
                Some(note) => {
                    let note = group.note_to_repeat(position, outcome, is_crowded).unwrap_or(note);
                    Event::Fail { position, note, outcome }
                }
                None => Event::Release { position, due: None },
            });
        }
    }
}

/// Fails every message whose lease has ended.
pub fn expire(group: &mut Group, journals: &Journals, now: Micros) {
    if group.ledger().first_lease().is_none() {
        return;
    }
    let (monotonic, mut note) = (journals.control().sys().monotonic(), None);
    while let Some((_, position)) =
        group.ledger().first_lease().filter(|lease| lease.0 <= monotonic)
    {
        let error = "its lease ended before it was settled";
        let deaths = group.ledger().entry(position).map_or(0, |entry| entry.deaths);
        let outcome =
            final_outcome(group.ledger(), position).unwrap_or(Outcome::Orphaned { deaths });
        let first = group.note_to_repeat(position, outcome, journals.space().is_crowded());
        let note = first.unwrap_or_else(|| {
            *note.get_or_insert_with(|| {
                group.record(Event::Note { time: now, error, traceback: None })
            })
        });
        group.record(Event::Fail { position, note, outcome });
    }
}
