//! The tools keep what a queue remembers of causes, and say when they cannot.

use std::fs;

use stowq_core::tools::{backup, repair, verify};
use stowq_core::{Item, Queue, Verdict, Write};

use crate::rig::*;

const SOURCE: u64 = 7;

fn publish(queue: &Queue, offset: u64) -> u64 {
    let mut write = Write::of(&Item::of(&[1; 40_000])).unwrap();
    write.set_causes((SOURCE, "orders"), offset, &[0]).unwrap();
    queue.store(&mut write, NOW).unwrap().iter().next().unwrap()
}

/// A closed queue whose effects, at positions 0 and 1, are pruned. The first is forgotten.
fn pruned() -> Place {
    let place = Place::new();
    let queue = place.open(&[("dedup_window", 0)]);
    assert_eq!([publish(&queue, 10), publish(&queue, 11)], [0, 1]);
    judge_all(&queue, |_| Verdict::Ack);
    queue.sync(NOW).unwrap();
    queue.forget_causes(&[(SOURCE, 10)], NOW).unwrap();
    assert_eq!(queue.count(0..u64::MAX, NOW).unwrap(), 0);
    place
}

fn assert_remembered(place: &Place) {
    assert!(verify(&place.path(""), &|_, _| true).unwrap().damage.is_empty());
    let queue = place.open(&[]);
    let [source] = &queue.sources(NOW).unwrap()[..] else { panic!("there is one source") };
    assert_eq!((source.name.as_deref(), &source.offsets[..]), (Some("orders"), &[11][..]));
    assert_eq!(publish(&queue, 11), 1);
    assert!(publish(&queue, 10) > 1);
}

fn repaired(place: &Place) -> Vec<String> {
    repair(&place.path(""), &Place::new().path("aside"), &|_, _| true, NOW).unwrap().notes
}

fn backed_up(place: &Place) -> Place {
    let copy = Place::new();
    backup(&place.path(""), &copy.path(""), &|_, _| true, NOW).unwrap();
    copy
}

#[test]
fn a_backup_remembers_the_causes() {
    assert_remembered(&backed_up(&pruned()));
}

#[test]
fn the_copy_of_a_source_gives_no_new_message_the_position_of_a_later_one() {
    let place = Place::new();
    let queue = place.open(&[]);
    enqueue(&queue, b"before");
    let epoch = queue.epoch(GROUP, 0, NOW).unwrap();
    drop(queue);
    let copy = backed_up(&place).copy();
    let (later, copy) = (enqueue(&place.open(&[]), b"after"), copy.open(&[]));
    assert_eq!(copy.epoch(GROUP, 0, NOW).unwrap(), epoch);
    assert!(enqueue(&copy, b"another") > later + 1_000_000);
}

#[test]
fn a_manifest_that_is_made_anew_lists_the_causes() {
    let place = pruned();
    fs::remove_file(place.path("manifest")).unwrap();
    repaired(&place);
    assert_remembered(&place);
}

#[test]
fn damage_to_the_causes_is_found_and_repaired() {
    let place = pruned();
    let path = place.newest("causes");
    flip(&path, frames(&path)[1].0.end - 1);
    let damage = verify(&place.path(""), &|_, _| true).unwrap().damage;
    assert_eq!(damage.iter().map(|it| it.file.file_name()).collect::<Vec<_>>(), [path.file_name()]);
    assert!(repaired(&place).concat().contains("Some causes are lost"));
    assert!(verify(&place.path(""), &|_, _| true).unwrap().damage.is_empty());
    let first = publish(&place.open(&[]), 11);
    assert!(first > 1);
    assert_eq!(publish(&place.open(&[]), 11), first);
}

#[test]
fn a_write_that_is_stored_once_needs_only_its_first_id() {
    let place = Place::new();
    let queue = place.open(&[]);
    let positions = [(); 2].map(|()| {
        let mut write = Write::of(&Item { dedup_id: Some("id"), ..Item::of(b"first") }).unwrap();
        write.push(&Item::of(b"second")).unwrap();
        write.once = true;
        queue.store(&mut write, NOW).unwrap().iter().collect::<Vec<_>>()
    });
    assert_eq!((positions, stats(&queue).ready), ([vec![0, 1], vec![0]], 2));
}
