//! What is stored comes back, from files that are laid out as the format says.

use std::fs;

use stowq_core::sys::SECOND;
use stowq_core::{Durability, Item, Reason, Settings, Start, Verdict};

use crate::rig::*;

const REJECT: Verdict<'static> = Verdict::Reject(Reason { error: "no", traceback: None });

#[test]
fn bodies_of_every_awkward_size_come_back() {
    let edges = [1, 128, 1 << 14, 32 << 10, 64 << 10, 256 << 10];
    let sizes = edges.into_iter().flat_map(|edge: usize| edge.saturating_sub(3)..edge + 2);
    let bodies: Vec<_> = sizes.flat_map(|size| [noise(size as u64, size), vec![7; size]]).collect();
    for given in [&[][..], &[("compression", 1)]] {
        let place = Place::new();
        store(&place.open(given), &bodies);
        let queue = place.open(given);
        for (position, body) in bodies.iter().enumerate().rev() {
            assert!(body_at(&queue, position as u64) == *body, "at {position}");
        }
        assert_eq!(survey(&queue), ((0..bodies.len() as u64).collect(), vec![]));
    }
}

#[test]
fn a_batch_is_cut_into_frames_of_about_32_kib() {
    let place = Place::new();
    store(&place.open(&[]), &vec![Vec::new(); 70_000]);
    let frames = frames(&place.newest("items"));
    let (last, full) = frames.split_last().unwrap();
    assert_eq!(last.1.end, 70_000);
    assert!(full.iter().all(|(bytes, _)| (32_000..33_000).contains(&(bytes.end - bytes.start))));
    assert_eq!(full.len(), 4);
}

#[test]
fn compression_shortens_what_it_can_and_lengthens_nothing() {
    let length = |given, body: &[u8]| {
        let place = Place::new();
        enqueue(&place.open(given), body);
        place.lengths("items")[0]
    };
    assert!(length(&[("compression", 1)], &[7; 10_000]) < 200);
    for body in (0..40).map(|size| vec![7; size]).chain([noise(1, 10_000)]) {
        assert!(length(&[("compression", 1)], &body) <= length(&[], &body));
    }
}

#[test]
fn a_write_in_parts_keeps_its_order_across_frames() {
    let place = Place::new();
    let queue = place.open(&[("max_items", 50), ("overflow", 2), ("keep", 1000 * SECOND)]);
    let bodies: Vec<_> = (0..100).map(|seed| noise(seed, 3000)).collect();
    let mut write = batch(&bodies);
    write.in_parts = true;
    assert!(queue.store(&mut write, NOW).unwrap().iter().eq(0..100));
    assert!((0..100).map(|position| body_at(&queue, position)).eq(bodies));
    assert_eq!((stats(&queue).ready, stats(&queue).dropped), (50, 50));
}

#[test]
fn sections_end_at_their_limits() {
    let counts = |given: &[(&str, i64)]| {
        let place = Place::new();
        let queue = place.open(given);
        (0..7).for_each(|_| store(&queue, &[vec![0; 200], vec![0; 200]]));
        let count = |path: &std::path::PathBuf| 2 * frames(path).len();
        place.files("items").iter().map(count).collect::<Vec<_>>()
    };
    assert_eq!(counts(&[]), [14]);
    assert_eq!(counts(&[("items_per_section", 6)]), [6, 6, 2]);
    assert_eq!(counts(&[("items_per_section", 5)]), [4, 4, 4, 2]);
    let three_frames = SECTION_HEADER as i64 + 3 * (FRAME_HEADER as i64 + 2 * 203);
    assert_eq!(counts(&[("section_bytes", three_frames)]), [6, 6, 2]);
    assert_eq!(counts(&[("section_bytes", three_frames - 1)]), [4, 4, 4, 2]);
}

#[test]
fn sections_start_small_and_double() {
    let place = Place::new();
    let queue = place.open(&[]);
    (0..40).for_each(|_| _ = enqueue(&queue, &[0; 50_000]));
    let counts: Vec<_> = place.files("items").iter().map(|path| frames(path).len()).collect();
    assert_eq!(counts, [5, 10, 20, 5]);
}

#[test]
fn compaction_keeps_positions_times_and_ids() {
    for compression in [&[][..], &[("compression", 1)]] {
        let place = Place::new();
        let queue =
            place.try_open(Settings { durability: Durability::Process, ..settings(compression) });
        let (queue, start) = (queue.unwrap(), stowq_core::sys::wall_clock());
        // One large batch, so that the sections after it are large too.
        store(&queue, &[vec![0; 2 << 20]]);
        let body = |position| [noise(position, 1500), vec![0; 1500]].concat();
        // The clock steps back after a third. Messages of one tick come to share a frame.
        let per_tick = 1 + compression.len() as u64;
        let time = |at: u64| start + (if at < 300 { at + 900 } else { at } / per_tick) as i64;
        for position in 1..900 {
            queue.fix_clock(time(position), NOW).unwrap();
            let (body, id) = (body(position), position.to_string());
            queue.enqueue(&Item { dedup_id: Some(&id), ..Item::of(&body) }, NOW).unwrap();
        }
        let is_kept = |position: &u64| (2..5).contains(&(position % 8));
        judge_all(&queue, |position| if is_kept(&position) { REJECT } else { Verdict::Ack });
        queue.sync(NOW).unwrap();
        drop(queue);

        let (queue, kept) = (place.open(&[]), (0..900).filter(is_kept).collect::<Vec<_>>());
        queue.fix_clock(start, NOW).unwrap();
        assert_eq!(survey(&queue), (kept.clone(), vec![]));
        let most = kept.len() as u64 * if compression.is_empty() { 3100 } else { 1600 };
        assert!(place.lengths("items").iter().sum::<u64>() < most);
        for &position in &kept {
            let record = queue.record(position, NOW).unwrap().unwrap();
            assert_eq!(record.view().time(), time(position));
            assert!(record.view().item().body == body(position));
            let first = kept.iter().find(|&&other| time(other) >= time(position));
            assert_eq!(Some(&queue.locate(Start::Time(time(position)), NOW).unwrap()), first);
        }
        for position in [2, 5, 898] {
            let id = position.to_string();
            let repeat = Item { dedup_id: Some(&id), ..Item::of(b"") };
            assert_eq!(queue.enqueue(&repeat, NOW).unwrap(), position);
        }
    }
}

#[test]
fn a_time_is_found_in_a_long_section_after_the_clock_stepped_back() {
    let place = Place::new();
    let queue = place.open(&[]);
    for time in (100..106).chain(0..18) {
        queue.fix_clock(time, NOW).unwrap();
        enqueue(&queue, &[0; 10_000]);
    }
    for queue in [&queue, &place.copy().open(&[])] {
        assert_eq!(queue.locate(Start::Time(103), NOW).unwrap(), 3);
    }
}

#[test]
fn of_many_messages_with_one_time_the_first_is_found() {
    let place = Place::new();
    let queue = place.open(&[]);
    for position in 0..24 {
        queue.fix_clock(position.min(2), NOW).unwrap();
        enqueue(&queue, &[0; 10_000]);
    }
    assert_eq!(queue.locate(Start::Time(2), NOW).unwrap(), 2);
}

#[test]
fn control_has_room_for_every_group() {
    let place = Place::new();
    let groups: Vec<_> = (0..23).map(|number| number.to_string()).collect();
    // With the items and its own words that is one slot of 256 bytes more than two pages hold.
    drop(place.try_open(Settings { groups: groups.clone(), ..Settings::default() }).unwrap());
    assert_eq!(place.lengths("control"), [3 * 4096]);
    fs::remove_file(place.path("control")).unwrap();
    let queue = place.try_open(Settings::default()).unwrap();
    assert_eq!(place.lengths("control"), [3 * 4096]);
    enqueue(&queue, b"for all");
    assert!(groups.iter().all(|group| queue.stats(group, NOW).unwrap().ready == 1));
}

/// By their number the live messages look small, so only the copy finds out that they are not.
#[test]
fn compaction_gives_up_a_copy_that_would_pass_max_bytes() {
    for (cap, is_compacted) in [(600_000, false), (800_000, true)] {
        let place = Place::new();
        let queue = place.open(&[("max_bytes", cap), ("items_per_section", 100)]);
        store(&queue, &[vec![noise(0, 100_000); 3], vec![b"small".to_vec(); 97]].concat());
        let source = place.newest("items");
        enqueue(&queue, b"this seals it");
        judge_all(&queue, |position| if position < 3 { REJECT } else { Verdict::Ack });
        queue.sync(NOW).unwrap();
        assert_eq!((source.exists(), place.files("tmp")), (!is_compacted, vec![]));
        assert!(body_at(&queue, 2) == noise(0, 100_000));
    }
}
