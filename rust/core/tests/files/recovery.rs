//! What an open makes of the files that a kill, or a careless hand, has left.

use std::fs;

use stowq_core::{Error, Verdict, notices};

use crate::rig::*;

/// Three batches, the last of three frames, as a kill leaves them.
fn killed() -> Place {
    let place = Place::new();
    let queue = place.open(&[]);
    enqueue(&queue, b"first");
    enqueue(&queue, b"second");
    store(&queue, &vec![noise(0, 20_000); 3]);
    place.copy()
}

fn outcome(place: &Place) -> (Vec<u64>, Vec<u64>, u64) {
    let queue = place.open(&[]);
    let (sound, damaged) = survey(&queue);
    (sound, damaged, stats(&queue).torn_tails)
}

#[test]
fn prepared_space_is_no_torn_tail() {
    let place = killed();
    let path = place.newest("items");
    assert!(length(&path) > frames(&path)[4].0.end);
    assert_eq!(outcome(&place), (vec![0, 1, 2, 3, 4], vec![], 0));
}

#[test]
fn a_torn_batch_goes_whole_and_is_counted_once() {
    let whole = killed();
    let frames = frames(&whole.newest("items"));
    let tears: [fn(&std::path::Path, u64); 2] = [flip, resize];
    for (bytes, _) in &frames[2..] {
        for (tear, at) in tears.iter().flat_map(|t| [(t, bytes.start + 9), (t, bytes.end - 1)]) {
            let place = whole.copy();
            tear(&place.newest("items"), at);
            for _ in 0..2 {
                assert_eq!(outcome(&place), (vec![0, 1], vec![], 1), "at {at}");
            }
            assert_eq!(place.lengths("items"), [frames[1].0.end]);
        }
    }
}

#[test]
fn a_stray_byte_far_into_the_zeros_is_a_torn_tail() {
    let place = killed();
    resize(&place.newest("items"), 1 << 20);
    flip(&place.newest("items"), (1 << 20) - 1);
    assert_eq!(outcome(&place), (vec![0, 1, 2, 3, 4], vec![], 1));
    // No other test takes the notices, and all of them together post too few to crowd this one out.
    let path = place.newest("items");
    assert!(notices::take().iter().any(|notice| notice.contains(path.to_str().unwrap())));
}

#[test]
fn zeros_after_a_clean_close_are_a_torn_tail_of_the_items_only() {
    for (prefix, torn_tails) in [("items", 1), ("ledger", 0)] {
        let place = Place::new();
        enqueue(&place.open(&[]), b"only");
        resize(&place.newest(prefix), 4096);
        assert_eq!(outcome(&place), (vec![0], vec![], torn_tails));
    }
}

#[test]
fn a_later_frame_proves_that_a_bad_one_was_confirmed() {
    let place = killed();
    let path = place.newest("items");
    flip(&path, frames(&path)[1].0.end - 1);
    assert_eq!(outcome(&place), (vec![0, 2, 3, 4], vec![1], 0));
}

#[test]
fn the_marks_prove_it_of_the_last_frame_of_each_journal() {
    let place = Place::new();
    let queue = place.open(&[]);
    enqueue(&queue, b"first");
    judge_all(&queue, |_| Verdict::Ack);
    enqueue(&queue, b"second");
    queue.sync(NOW).unwrap();
    let damaged = |prefix| {
        let copy = place.copy();
        let path = copy.newest(prefix);
        flip(&path, frames(&path).pop().unwrap().0.end - 1);
        copy
    };

    let copy = damaged("items");
    assert_eq!(outcome(&copy), (vec![0], vec![1], 0));
    assert!(matches!(damaged("ledger").open(&[]).stats(GROUP, NOW), Err(Error::Corrupt(_))));

    let copy = damaged("items");
    flip(&copy.path("marks"), 16);
    assert_eq!(outcome(&copy), (vec![0], vec![], 1), "a damaged mark proves nothing");
}

#[test]
fn positions_skip_after_a_kill_and_not_after_a_close() {
    let place = Place::new();
    enqueue(&place.open(&[]), b"first");
    let queue = place.open(&[]);
    assert_eq!(enqueue(&queue, b"second"), 1);
    let copy = place.copy();
    assert_eq!(enqueue(&copy.open(&[]), b"third"), 2 + (1 << 20));
}

#[test]
fn a_newest_section_that_is_gone_after_a_kill_is_reported() {
    for length in [None, Some(SECTION_HEADER - 1)] {
        let place = killed();
        match length {
            Some(length) => resize(&place.newest("items"), length),
            None => fs::remove_file(place.newest("items")).unwrap(),
        }
        assert_eq!(outcome(&place), (vec![], vec![0], 0));
    }
}

#[test]
fn abandoned_files_go_unless_a_repair_may_need_them() {
    let place = Place::new();
    let queue = place.open(&[("items_per_section", 1)]);
    (0..2).for_each(|_| _ = enqueue(&queue, b"work"));
    drop(queue);
    let unlisted = "ledger9-00000000000000000000-0000000000000001.sec";
    let names = ["tmp-manifest", "tmp-1-0000000000000001", unlisted, "notes.txt", "tmp-my-notes"];
    let survivors = || {
        names.iter().for_each(|name| fs::write(place.path(name), b"").unwrap());
        drop(place.open(&[]));
        names.map(|name| place.path(name).exists())
    };
    assert_eq!(survivors(), [false, false, false, true, true]);
    fs::remove_file(&place.files("items")[0]).unwrap();
    assert_eq!(survivors(), [false, false, true, true, true]);
}
