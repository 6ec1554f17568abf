//! What a group's ledger keeps, and what it lets go.

use stowq_core::{BatchLimit, Codec, Item, Policy, Reason, Start, Verdict, Which};

use crate::rig::*;

#[test]
fn a_new_group_starts_where_it_is_told() {
    let place = Place::new();
    let queue = place.open(&[]);
    store(&queue, &vec![b"work".to_vec(); 3]);
    for (name, start, ready) in
        [("all", Start::Earliest, 3), ("one", Start::Position(2), 1), ("none", Start::Latest, 0)]
    {
        queue.add_group(name, start, false, NOW).unwrap();
        assert_eq!(queue.stats(name, NOW).unwrap().ready, ready);
    }
}

#[test]
fn a_snapshot_lets_the_events_go_and_keeps_failures_and_replacements() {
    let place = Place::new();
    let queue = place.open(&[]);
    store(&queue, &vec![b"work".to_vec(); 2]);
    judge_all(&queue, |_| Verdict::Reject(Reason { error: "no", traceback: Some("here") }));
    queue.replace_dead(GROUP, 1, (Codec::Bytes, b"mended"), NOW).unwrap();
    judge_all(&queue, |_| Verdict::Reject(Reason { error: "still no", traceback: None }));
    for _ in 0..2 {
        store(&queue, &vec![b"work".to_vec(); 500]);
        let reader = queue.reader(GROUP, Policy::default(), NOW).unwrap();
        while let Some(claim) = reader.receive(BatchLimit::ONE, 0, NOW).unwrap() {
            claim.settle(Which::Rest, Verdict::Ack, NOW).unwrap();
        }
        queue.sync(NOW).unwrap();
        let lengths = place.lengths("ledger");
        assert!(lengths.len() == 2 && lengths.iter().all(|&length| length < 300), "{lengths:?}");
    }
    drop(queue);

    let letters = place.open(&[]).dead_letters(GROUP, 0, 10, NOW).unwrap();
    let told =
        letters.iter().map(|dead| (dead.record.view().item().body, &*dead.failures[0].error));
    assert!(told.eq([(&b"work"[..], "no"), (b"mended", "still no")]));
}

#[test]
fn groups_keep_their_own_state_when_one_before_them_goes() {
    let place = Place::new();
    let queue = place.open(&[]);
    store(&queue, &vec![b"work".to_vec(); 3]);
    let names = ["a", "b", "c"];
    for (name, start) in names.into_iter().zip(0..) {
        queue.add_group(name, Start::Position(start), false, NOW).unwrap();
    }
    queue.remove_group(GROUP, NOW).unwrap();
    drop(queue);
    let queue = place.try_open(Default::default()).unwrap();
    assert_eq!(names.map(|name| queue.stats(name, NOW).unwrap().ready), [3, 2, 1]);
}

#[test]
fn only_what_is_stored_can_be_cancelled() {
    let place = Place::new();
    let queue = place.open(&[]);
    enqueue(&queue, b"before a kill");
    let place = place.copy();
    let queue = place.open(&[]);
    let later = enqueue(&queue, b"after a gap");
    let cancelled = [1, later + 1, later].map(|at| queue.cancel(GROUP, at, NOW).unwrap());
    assert_eq!((cancelled, stats(&queue).ready), ([false, false, true], 1));
}

#[test]
fn what_is_held_fills_a_queue_and_not_a_partition() {
    for (retry_room, fits) in [(0, false), (1, true)] {
        let place = Place::new();
        let queue = place.open(&[("max_items", 1), ("overflow", 2), ("_retry_room", retry_room)]);
        enqueue(&queue, b"held");
        let reader = queue.reader(GROUP, Policy::default(), NOW).unwrap();
        let _held = reader.receive(BatchLimit::ONE, 0, NOW).unwrap().unwrap();
        assert_eq!(queue.enqueue(&Item::of(b"next"), NOW).is_ok(), fits);
    }
}
