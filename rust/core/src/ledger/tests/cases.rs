//! What random events do not reach.

use super::{hold, reloaded};
use crate::control::Seat;
use crate::ledger::MAX_NOTES;
use crate::ledger::position_map::PositionMap;
use crate::ledger::{Entry, EntryState, Event, KeyHash, Ledger, Outcome, Token, Totals};

fn after(events: &[Event<'_>]) -> Option<Ledger> {
    let mut ledger = Ledger::default();
    events.iter().try_for_each(|event| ledger.apply(event, 0)).map(|()| ledger)
}

#[test]
fn a_message_that_fails_for_ever_keeps_its_first_failure_and_its_latest() {
    let (mut ledger, position) = (Ledger::default(), 0);
    ledger.apply(&Event::Admit { position, key: None, since: 0, delayed: false }, 0).unwrap();
    for note in 0..150 {
        let token = Token(note);
        for event in [
            Event::Open { token, hold: hold(1) },
            Event::Claim { token, position, lease_end: None },
            Event::Fail { position, note, outcome: Outcome::Orphaned { deaths: 0 } },
        ] {
            ledger.apply(&event, 0).unwrap();
        }
    }
    assert!(ledger.notes_of(position).eq([0].into_iter().chain(151 - MAX_NOTES as u64..150)));
}

#[test]
fn a_snapshot_remembers_the_latest_forgiven_seats() {
    let mut ledger = Ledger::default();
    (0..1000).for_each(|seat| ledger.apply(&Event::Forgive { seat: Seat(seat) }, 0).unwrap());
    let forgiven = [0, 900, 999, 1000].map(|seat| reloaded(&ledger).is_forgiven(Seat(seat)));
    assert_eq!(forgiven, [false, true, true, false]);
}

/// Ledgers store it. The values are among those that are published with FNV.
#[test]
fn the_hash_of_a_key_is_fnv_1a() {
    let hashes = ["", "a", "foobar"].map(|key| KeyHash::of(key).0.get());
    assert_eq!(hashes, [0xcbf2_9ce4_8422_2325, 0xaf63_dc4c_8601_ec8c, 0x8594_4171_f739_67e8]);
}

#[test]
fn numbers_stay_below_two_to_the_62nd() {
    let (token, since) = (Token(0), 0);
    let start = |totals| Event::Start { group: "", totals };
    for (number, fits) in [((1 << 62) - 1, true), (1 << 62, false)] {
        for event in [
            start(Totals { cursor: number, ..Totals::default() }),
            start(Totals { acked: number, ..Totals::default() }),
            Event::Open { token: Token(number), hold: hold(1) },
            Event::Take { token, first: number, count: 1, since },
            Event::Admit { position: number, key: None, since, delayed: false },
            Event::Skip { to: number, dropped: 0 },
            Event::Seek { to: number },
        ] {
            let ledger = after(&[Event::Open { token, hold: hold(1) }, event]);
            assert_eq!(ledger.is_some(), fits, "{event:?}");
        }
    }
}

#[test]
fn a_snapshot_that_contradicts_itself_is_refused() {
    let (token, key, since) = (Token(0), Some(KeyHash::of("x")), 0);
    let queued = Entry { key, since, attempts: 0, deaths: 0, state: EntryState::Queued };
    let held = |token| Entry { state: EntryState::Held { token, lease_end: None }, ..queued };
    let restore = |position, entry| Event::Restore { position, entry };
    let run = |first, count| Event::Run { token, first, count, since };
    let opening = [
        Event::Start { group: "", totals: Totals { cursor: 10, ..Totals::default() } },
        Event::Open { token, hold: hold(1) },
        run(4, 2),
        restore(1, held(token)),
    ];
    let fits = |events: &[Event<'_>]| after(&[&opening, events].concat()).is_some();
    assert!(fits(&[restore(2, held(token)), restore(3, queued), run(6, 4)]));
    for events in [
        &[restore(1, queued)][..],
        &[restore(5, queued)],
        &[restore(10, queued)],
        &[restore(1 << 62, queued)],
        &[restore(2, held(Token(7)))],
        &[restore(2, queued), restore(3, held(token))],
        &[run(0, 2)],
        &[run(5, 2)],
        &[run(9, 2)],
        &[Event::Noted { position: 2, note: 0 }],
        &[Event::Replaced { position: 2, event: 0 }],
    ] {
        assert!(!fits(events), "{events:?}");
    }
}

#[test]
fn plain_claims_and_acks_wake_no_reader() {
    let token = Token(0);
    let ledger = after(&[
        Event::Open { token, hold: hold(1) },
        Event::Take { token, first: 0, count: 3, since: 0 },
        Event::Ack { first: 0, count: 3 },
    ]);
    assert!(!ledger.unwrap().wakes_readers);
}

#[test]
fn a_map_that_is_emptied_keeps_no_memory() {
    let mut map = PositionMap::default();
    (0..200).for_each(|position| map.insert(position, ()));
    (0..200).for_each(|position| map.remove(position).unwrap());
    assert_eq!(map, PositionMap::default());
}
