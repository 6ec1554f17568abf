//! The stored options: their defaults, their ranges, and what they do to a write.

use stowq_core::sys::SECOND;
use stowq_core::{Error, Item, Settings, WaitOptions};

use crate::rig::*;

#[test]
fn the_defaults_are_the_documented_ones() {
    let place = Place::new();
    let mut defaults = place.open(&[]).options(NOW).unwrap();
    defaults.retain(|_, value| value.is_some());
    let documented = [
        ("overflow", 0),
        ("max_item_bytes", 64 << 20),
        ("keep", 0),
        ("dedup_window", 300 * SECOND),
        ("section_bytes", 64 << 20),
    ];
    assert_eq!(defaults, options(&documented));
}

#[test]
fn a_value_out_of_range_is_refused_by_name() {
    let place = Place::new();
    let queue = place.open(&[]);
    for (name, least, most) in [
        ("overflow", 0, 2),
        ("max_item_bytes", 1, 1 << 30),
        ("compression", 1, 22),
        ("section_bytes", 1 << 10, 4 << 30),
        ("keep", 0, i64::MAX / 4),
    ] {
        let set = |value| queue.configure(&options(&[(name, value)]), NOW);
        set(least).and(set(most)).unwrap();
        for value in [least - 1, most + 1] {
            assert!(matches!(set(value), Err(Error::Invalid(why)) if why.contains(name)));
        }
    }
    assert!(matches!(queue.configure(&options(&[("size", 1)]), NOW), Err(Error::Invalid(_))));
}

#[test]
fn a_conflict_is_told_in_the_units_that_users_write() {
    let place = Place::new();
    drop(place.open(&[("keep", 3 * SECOND / 2), ("overflow", 1), ("max_items", 7)]));
    for (name, told) in [
        ("keep", "keep=1.5, not 0.000002"),
        ("overflow", r#"overflow="reject", not "drop_oldest""#),
        ("max_items", "max_items=7, not 2"),
    ] {
        let refusal = place.try_open(settings(&[(name, 2)])).err().unwrap().to_string();
        assert!(refusal.contains(told), "{refusal}");
    }
}

#[test]
fn a_full_queue_blocks_rejects_or_drops() {
    for (overflow, expected) in [(0, (true, true)), (1, (true, false)), (2, (false, false))] {
        let place = Place::new();
        let queue = place.open(&[("max_items", 1), ("overflow", overflow)]);
        enqueue(&queue, b"first");
        // An open queue asks whether to go on only while it waits.
        let has_waited = std::cell::Cell::new(false);
        let proceed = || has_waited.replace(true);
        let wait_options = WaitOptions { proceed: &proceed, ..WaitOptions::FOREVER };
        let second = queue.enqueue(&Item::of(b"second"), wait_options);
        assert_eq!((second.is_err(), has_waited.get()), expected);
    }
}

#[test]
fn a_raised_max_item_bytes_holds_for_files_that_are_open() {
    let place = Place::new();
    let queue = place
        .try_open(Settings { page_cache: 0, ..settings(&[("max_item_bytes", 4 << 20)]) })
        .unwrap();
    enqueue(&queue, &vec![0; 4 << 20]);
    enqueue(&queue, b"so that the next section is open, and has room");
    body_at(&queue, 1);
    let large = vec![1; 6 << 20];
    assert!(matches!(queue.enqueue(&Item::of(&large), NOW), Err(Error::TooLarge(_))));
    queue.configure(&options(&[("max_item_bytes", 6 << 20)]), NOW).unwrap();
    let key = "k".repeat(4096);
    queue.enqueue(&Item { key: Some(&key), ..Item::of(&large) }, NOW).unwrap();
    assert!(body_at(&queue, 2) == large);
    queue.configure(&options(&[("max_item_bytes", 1)]), NOW).unwrap();
    assert!(body_at(&queue, 2) == large);
}

#[test]
fn max_bytes_is_filled_and_not_passed() {
    for cap in [1 << 20, 8 << 20] {
        let place = Place::new();
        let queue = place.open(&[("max_bytes", cap as i64), ("overflow", 1)]);
        let (body, mut stored) = (vec![0; cap as usize / 100], 0);
        while queue.enqueue(&Item::of(&body), NOW).is_ok() {
            stored += 1;
            let used: u64 = place.lengths("").iter().map(|n| n.next_multiple_of(4096)).sum();
            assert!(used <= cap);
            assert!((used..=used + 2 * 4096).contains(&stats(&queue).disk_bytes));
        }
        assert!(stored >= 70, "only {stored}% of {cap} bytes are for messages");
    }
}
