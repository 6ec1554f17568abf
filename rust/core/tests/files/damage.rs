//! Damage costs the messages that it touches, and no others.

use std::fs;

use stowq_core::{Error, Item, Reason, Verdict};

use crate::rig::*;

/// One section, with more frames than a read takes in.
fn closed() -> Place {
    let place = Place::new();
    let queue = place.open(&[]);
    (0..12).for_each(|seed| {
        store(&queue, &vec![noise(seed, [20, 300, 15_000][seed as usize % 3]); 4])
    });
    place
}

fn assert_lost(place: &Place, lost: std::ops::Range<u64>) {
    let queue = place.open(&[]);
    let rest = (0..48).filter(|at| !lost.contains(at)).collect();
    assert_eq!(survey(&queue), (rest, lost.clone().collect()));
    for position in (0..48).rev() {
        assert_eq!(queue.record(position, NOW).is_err(), lost.contains(&position), "{position}");
    }
}

#[test]
fn a_flipped_bit_costs_its_frame() {
    let place = closed();
    let path = place.newest("items");
    for (bytes, positions) in frames(&path) {
        for at in [bytes.start + 9, bytes.end - 1] {
            flip(&path, at);
            assert_lost(&place, positions.clone());
            flip(&path, at);
        }
    }
}

#[test]
fn a_cut_costs_what_follows_it() {
    let place = closed();
    let path = place.newest("items");
    for (bytes, positions) in frames(&path).into_iter().rev() {
        for length in [bytes.end - 1, bytes.start + 20, bytes.start] {
            resize(&path, length);
            assert_lost(&place, positions.start..48);
        }
    }
}

#[test]
fn nothing_is_written_to_a_section_whose_end_is_damaged() {
    let place = closed();
    let path = place.newest("items");
    resize(&path, length(&path) - 1);
    let before = fs::read(&path).unwrap();
    let queue = place.open(&[]);
    let position = enqueue(&queue, b"later");
    assert!(position >= 48 && body_at(&queue, position) == b"later");
    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn compaction_leaves_a_section_whose_live_message_is_damaged() {
    let place = closed();
    let queue = place.open(&[("items_per_section", 48)]);
    let path = place.newest("items");
    enqueue(&queue, b"this seals it");
    let reject = Verdict::Reject(Reason { error: "no", traceback: None });
    judge_all(&queue, |position| if [5, 40].contains(&position) { reject } else { Verdict::Ack });
    flip(&path, frames(&path)[1].0.end - 1);
    queue.sync(NOW).unwrap();
    assert!(path.exists() && place.files("tmp").is_empty());
}

#[test]
fn a_manifest_from_an_older_copy_is_refused() {
    let place = Place::new();
    let queue = place.open(&[("items_per_section", 1)]);
    enqueue(&queue, b"first");
    let old = fs::read(place.path("manifest")).unwrap();
    enqueue(&queue, b"second");
    drop(queue);
    fs::write(place.path("manifest"), old).unwrap();
    assert!(matches!(place.try_open(settings(&[])), Err(Error::Corrupt(_))));
    assert_eq!(place.files("items").len(), 2);
}

#[test]
fn a_later_version_is_told_from_damage() {
    let place = Place::new();
    drop(place.open(&[]));
    let open_with = |(at, byte): (usize, u8), has_checksum: bool| {
        let (copy, mut bytes) = (place.copy(), fs::read(place.path("manifest")).unwrap());
        bytes[at] = byte;
        let (checked, crc) = bytes.split_last_chunk_mut().unwrap();
        if has_checksum {
            *crc = crc_fast::crc32_iscsi(checked).to_le_bytes();
        }
        fs::write(copy.path("manifest"), bytes).unwrap();
        copy.try_open(settings(&[])).err()
    };
    let version = |number| (8, number);
    assert!(matches!(open_with((12, 99), true), Some(Error::Corrupt(_))), "99 options are missing");
    assert!(open_with(version(1), true).is_none());
    assert!(matches!(open_with(version(3), true), Some(Error::Unsupported(_))));
    assert!(matches!(open_with(version(3), false), Some(Error::Corrupt(_))));
    assert!(matches!(open_with(version(0), true), Some(Error::Corrupt(_))));
}

#[test]
fn no_write_goes_into_a_section_that_was_deleted_while_open() {
    let place = Place::new();
    enqueue(&place.open(&[]), b"the manifest lists this one");
    let queue = place.open(&[]);
    enqueue(&queue, b"first");
    fs::remove_file(place.newest("items")).unwrap();
    queue.maintain().unwrap();
    let refusal = queue.enqueue(&Item::of(b"second"), NOW);
    assert!(matches!(refusal, Err(Error::Corrupt(damage)) if damage.positions.is_empty()));
}
