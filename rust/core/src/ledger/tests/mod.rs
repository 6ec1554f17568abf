//! Random events, fitting or not, go to the ledger and to a model, which have to agree on all.

mod cases;
mod model;

use fastrand::Rng;

use self::model::{Model, is_dead};
use super::{Entry, EntryState, Event, Hold, KeyHash, Ledger, Outcome, SeatLoad, Token, Totals};
use crate::control::Seat;

const KEYS: [&str; 2] = ["x", "y"];

fn hold(seat: u64) -> Hold {
    let (seat, max_attempts, quarantined) = (Seat(seat), None, false);
    Hold {
        seat,
        reader: 0,
        since: 0,
        max_attempts,
        holds_key: false,
        counts_deaths: true,
        quarantined,
    }
}

fn draw(rng: &mut Rng, model: &Model, note: u64) -> Event<'static> {
    let (cursor, time) = (model.cursor(), rng.i64(0..50));
    let next = cursor + [0, 0, 0, 1, 3][rng.usize(..5)];
    let anywhere = rng.u64(..cursor + 4);
    let position = rng.choice(model.entries.keys()).copied().filter(|_| rng.u8(..6) > 0);
    let position = position.unwrap_or(anywhere);
    let unopened = model.totals.next_token;
    let token = rng.choice(model.holds.keys()).copied().filter(|_| rng.u8(..9) > 0);
    let token = token.unwrap_or(unopened);
    let (perhaps, key) = (rng.bool().then_some(time), KEYS.get(rng.usize(..3)));
    let key = key.map(|key| KeyHash::of(key));
    let outcomes = [
        Outcome::Retry { due: time },
        Outcome::Orphaned { deaths: rng.u8(..4) },
        Outcome::Dead { holds_key: rng.bool() },
    ];
    match rng.u8(..56) {
        0..3 if model.holds.len() < 3 => {
            let quarantined = rng.bool() && model.holds.values().all(|hold| !hold.quarantined);
            Event::Open { token: unopened, hold: Hold { quarantined, ..hold(rng.u64(..3)) } }
        }
        0 => Event::Open { token, hold: hold(0) },
        1..5 => {
            Event::Take { token, first: next.min(anywhere + 9), count: rng.u64(..4), since: time }
        }
        5..11 => Event::Admit { position: next, key, since: time, delayed: rng.u8(..5) == 0 },
        11 => Event::Admit { position, key, since: time, delayed: false },
        12..24 => Event::Claim { token, position, lease_end: perhaps },
        24..28 => Event::Ack { first: position, count: rng.u64(1..4) },
        28 => Event::Cancel { position: anywhere },
        29 => Event::Drop { position },
        30 => Event::Skip { to: anywhere, dropped: rng.u64(..2) },
        31..33 => Event::Release { position, due: perhaps },
        33..37 => Event::Fail { position, note, outcome: outcomes[rng.usize(..3)] },
        37..40 => Event::Wake { position },
        40 => Event::Extend {
            position,
            token: model.holder(position).unwrap_or(token),
            lease_end: perhaps,
        },
        41 => Event::Pause { paused: rng.bool() },
        42 if rng.u8(..4) == 0 => Event::Seek { to: anywhere },
        43 => Event::Replace { position, record: b"" },
        44 => Event::Damaged { position, note, time },
        45..47 => Event::Pick { token, position: anywhere + 2, since: time },
        47..50 => {
            Event::Enter { position: anywhere + 2, key, since: time, delayed: rng.u8(..5) == 0 }
        }
        50 => Event::Pass { first: anywhere, count: rng.u32(..3) },
        51 => Event::Expire { position: anywhere },
        52 => Event::Epoch { epoch: rng.u64(1..) },
        // Where delays have put a line out of order, any place in it will do.
        _ if model.entries.get(&position).is_some_and(|e| !model.line(e.key).is_sorted()) => {
            Event::Cancel { position }
        }
        _ => Event::Revive { position, time },
    }
}

/// The same state, by way of a snapshot's bytes.
fn reloaded(ledger: &Ledger) -> Ledger {
    let (mut copy, mut bytes, mut length) = (Ledger::default(), Vec::new(), 0);
    ledger.snapshot("group", |event| {
        event.encode(&mut bytes);
        copy.apply(&Event::decode(&bytes).unwrap(), 0).expect("a snapshot's events fit");
        if !matches!(event, Event::Start { .. } | Event::Expired { .. } | Event::Epoch { .. }) {
            length += bytes.len() as u64;
        }
    });
    assert!((length..=8 * length + 1300).contains(&ledger.weight()));
    copy
}

fn compare(ledger: &Ledger, model: &Model) {
    let cursor = model.cursor();
    assert_eq!(*ledger.totals(), Totals { cursor, ..model.totals });
    let those = |wanted: &dyn Fn(u64, &Entry) -> bool| -> Vec<u64> {
        model.entries.iter().filter(|&(&at, entry)| wanted(at, entry)).map(|(&at, _)| at).collect()
    };
    let first = |time_of: fn(&Entry) -> Option<i64>| {
        model.entries.iter().filter_map(|(&at, entry)| Some((time_of(entry)?, at))).min()
    };

    for at in 0..model.passed.last().map_or(0, |last| last + 2) {
        assert_eq!(ledger.entry(at), model.entries.get(&at).copied(), "at {at}");
        assert_eq!(ledger.is_untouched(at), !model.passed.contains(&at), "at {at}");
        assert!(ledger.notes_of(at).eq(model.notes.get(&at).into_iter().flatten().copied()));
        assert_eq!(ledger.replacement_of(at), model.replacements.get(&at).copied());
    }
    for &at in model.entries.keys() {
        assert_eq!(ledger.held_followers(at), model.held_followers(at));
        for &token in model.holds.keys() {
            assert_eq!(ledger.can_claim(at, token), model.can_claim(at, Some(token)));
            let not_held = (at..at + 3).find(|&at| model.holder(at) != Some(token));
            assert_eq!(ledger.first_not_held(at..at + 3, token), not_held);
        }
    }
    for key in KEYS.map(KeyHash::of) {
        let unheld = model.line(Some(key)).into_iter().find(|&at| model.holder(at).is_none());
        assert_eq!(ledger.next_in_line(key), unheld);
    }

    let ready = those(&|at, entry| model.can_claim(at, None) && entry.deaths < 2);
    let poison = those(&|at, entry| model.can_claim(at, None) && entry.deaths >= 2);
    assert_eq!(
        (ledger.first_ready(), ledger.ready_count()),
        (ready.first().copied(), ready.len() as u64)
    );
    assert_eq!(ledger.first_poison(), poison.first().copied());
    assert_eq!(ledger.first_due(), first(|e| e.due().filter(|_| e.state == EntryState::Delayed)));
    assert_eq!(ledger.first_retry(), first(|e| e.due().filter(|_| e.state != EntryState::Delayed)));
    let lease =
        first(|e| if let EntryState::Held { lease_end, .. } = e.state { lease_end } else { None });
    assert_eq!(ledger.first_lease(), lease);
    let oldest =
        first(
            |e| {
                if let EntryState::Dead { order, .. } = e.state { Some(order as i64) } else { None }
            },
        );
    assert_eq!(ledger.oldest_dead(), oldest.map(|(_, at)| at));

    let (held, dead) = (those(&|_, e| e.token().is_some()), those(&|_, e| is_dead(e)));
    let waiting = those(&|_, entry| entry.token().is_none() && !is_dead(entry));
    let retrying = those(&|_, entry| matches!(entry.state, EntryState::Retrying { .. }));
    let not_due = those(&|_, entry| entry.due().is_some_and(|due| due > 25));
    assert!(
        ledger.held_where(|_| true).into_iter().flat_map(|held| held.0).eq(held.iter().copied())
    );
    let untried = waiting.iter().copied().find(|at| model.entries[at].attempts == 0);
    assert_eq!(ledger.first_untried(), untried);
    assert!(ledger.waiting().eq(waiting.iter().copied()));
    assert!(ledger.dead_from(0).map(|dead| dead.0).eq(dead.iter().copied()));
    assert_eq!(
        [
            ledger.in_flight(),
            ledger.waiting_count(),
            ledger.dead_count(),
            ledger.retry_count(),
            ledger.not_due_count(25)
        ],
        [&held, &waiting, &dead, &retrying, &not_due].map(|those| those.len() as u64)
    );
    assert_eq!(ledger.floor(), held.iter().chain(&waiting).copied().fold(cursor, u64::min));
    assert_eq!(sorted(ledger.touched()), those(&|_, _| true));
    let ahead = || model.passed.range(cursor..).copied();
    assert_eq!(
        (ledger.ahead().first(), ledger.ahead().count_in(0..u64::MAX)),
        (ahead().next(), ahead().count() as u64)
    );
    assert_eq!(
        Some(ledger.next_untouched(cursor + 2)),
        (cursor + 2..).find(|at| !model.passed.contains(at))
    );
    assert_eq!((ledger.expired(), ledger.epoch()), (model.expired, model.epoch));
    let referenced = model.notes.values().flatten().chain(model.replacements.values());
    assert_eq!(ledger.referenced_events(), sorted(referenced.copied()));

    for token in (0..=model.totals.next_token.0).map(Token) {
        assert_eq!(ledger.hold(token), model.holds.get(&token));
    }
    let seats = sorted(model.holds.values().map(|hold| hold.seat.0));
    assert_eq!(sorted(ledger.seats().iter().map(|load| load.seat.0)), seats);
    for load in ledger.seats() {
        assert_eq!(
            load.quarantined,
            model.holds.values().any(|h| h.seat == load.seat && h.quarantined)
        );
    }
}

/// What a reader knew when it went to sleep.
struct Outlook {
    claimable: Vec<u64>,
    timers: [i64; 3],
    seats: Vec<SeatLoad>,
}

impl Outlook {
    fn of(ledger: &Ledger) -> Self {
        let timers = [ledger.first_due(), ledger.first_retry(), ledger.first_lease()];
        Self {
            claimable: ledger.ready.union(&ledger.poison).copied().collect(),
            timers: timers.map(|timer| timer.map_or(i64::MAX, |(time, _)| time)),
            seats: ledger.seats().to_vec(),
        }
    }

    /// Whether there is more to take now, or sooner, or for a seat that has become free.
    fn is_outdated_by(&self, ledger: &Ledger) -> bool {
        let now = Self::of(ledger);
        let is_free = |load: &&SeatLoad| now.seats.iter().all(|other| other.seat != load.seat);
        let had_to_wait = |load: &SeatLoad| {
            load.quarantined && load.claims == 1 || ledger.first_poison().is_some()
        };
        now.claimable.iter().any(|at| !self.claimable.contains(at))
            || now.timers.iter().zip(self.timers).any(|(&now, then)| now < then)
            || self.seats.iter().filter(is_free).any(had_to_wait)
    }
}

fn sorted(numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    numbers.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[test]
fn the_ledger_and_its_snapshots_agree_with_the_model() {
    for seed in 0..300 {
        let (mut rng, mut model) = (Rng::with_seed(seed), Model::default());
        let (mut ledger, mut history) = (Ledger::default(), Vec::new());
        for at in 0..300 {
            (ledger.wakes_readers, ledger.totals.has_settled, model.totals.has_settled) =
                Default::default();
            let (event, mut changed) = (draw(&mut rng, &model, at), model.clone());
            if changed.apply(&event, at).is_none() {
                let refused = reloaded(&ledger).apply(&event, at).is_none();
                assert!(refused, "seed {seed}: {event:?} is taken after {history:?}");
                continue;
            }
            let outlook = Outlook::of(&ledger);
            let taken = ledger.apply(&event, at).is_some();
            assert!(taken, "seed {seed}: {event:?} is refused after {history:?}");
            let wakes = matches!(event, Event::Pause { .. } | Event::Seek { .. })
                || outlook.is_outdated_by(&ledger);
            assert!(ledger.wakes_readers || !wakes, "seed {seed}: {event:?} wakes no reader");
            history.push(event);
            model = changed;
            if rng.u8(..20) == 0 {
                ledger = reloaded(&ledger);
            }
            compare(&ledger, &model);
        }
    }
}
