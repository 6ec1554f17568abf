//! A compacted queue keeps each key's newest message and what its groups need, and no more.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use stowq_core::sys::{MILLISECOND, Micros, SECOND};
use stowq_core::{
    Codec, Error, Item, Queue, Reason, Result, Start, TOMBSTONE, Verdict, Which, Write,
};

use super::{
    GROUP, Subject, alone, create, drain, let_pass, options, positions_of, reader, receive, replay,
    run_phases, store,
};
use crate::message::Message;
use crate::require;
use crate::setup::{BRIEFLY, LONG};
use crate::worker::outcome;
use crate::world::{World, below, count, one_in, pick, world};

/// The second comes and goes.
const GROUPS: [&str; 2] = [GROUP, "b"];
const PADDING: usize = 150;

struct Sent {
    key: usize,
    is_tombstone: bool,
    /// It was stored no sooner, by the wall clock.
    earliest: Micros,
    /// The steps at which its write began and ended.
    steps: (u64, u64),
    /// Set once it is known to have been on disk.
    position: Option<u64>,
    is_discarded: bool,
    /// Whether the queue may have been without `_compact` while it was stored.
    is_unprotected: bool,
}

#[derive(Default)]
struct Group {
    /// It changes with each new group of this name. None while there may be none.
    life: Option<u64>,
    /// What has to be stored, since the group has yet to settle it.
    needs: BTreeSet<u64>,
    may_be_settled: BTreeSet<u64>,
}

#[derive(Default)]
struct Model {
    keys: usize,
    keep: Micros,
    switches: bool,
    may_be_off: Cell<bool>,
    sent: RefCell<Vec<Sent>>,
    groups: [RefCell<Group>; 2],
    /// One thread at a time uses each group, and one switches `_compact`.
    in_use: [Cell<bool>; 3],
}

fn steps() -> u64 {
    world(|world| world.steps)
}

impl Model {
    fn write(&self, queue: &Queue) -> Result<()> {
        let (mut write, first) = (Write::default(), self.sent.borrow().len());
        let numbers = first..first + 1 + below(5);
        for number in numbers.clone() {
            let (key, is_tombstone) = (below(self.keys), one_in(4));
            let message = Message { key: Some(key.to_string()), ..Message::new(number, PADDING) };
            let codec = if is_tombstone { TOMBSTONE } else { Codec::Bytes };
            write.push(&Item { codec, ..message.item() })?;
            self.sent.borrow_mut().push(Sent {
                key,
                is_tombstone,
                earliest: world(World::wall),
                steps: (steps(), u64::MAX),
                position: None,
                is_discarded: false,
                is_unprotected: self.may_be_off.get(),
            });
        }
        let lives = self.groups.each_ref().map(|group| group.borrow().life);
        world(|world| world.thread().walls = None);
        let stored = store(queue, &mut write);
        let earliest = world(|world| world.thread().walls).map_or(Micros::MAX, |walls| walls.0);
        let sent = &mut self.sent.borrow_mut()[numbers];
        for sent in sent.iter_mut() {
            (sent.earliest, sent.steps.1) = (sent.earliest.min(earliest), steps());
        }
        for (sent, position) in sent.iter_mut().zip(stored?) {
            sent.position = Some(position);
            for (group, life) in self.groups.iter().zip(lives) {
                let group = &mut *group.borrow_mut();
                if life.is_some() && group.life == life && !group.may_be_settled.contains(&position)
                {
                    group.needs.insert(position);
                }
            }
        }
        Ok(())
    }

    fn consume(&self, queue: &Queue, group: usize) -> Result<()> {
        let reader = reader(queue, GROUPS[group])?;
        let Some(claim) = receive(&reader)? else { return Ok(()) };
        if one_in(8) {
            let verdict = Verdict::Reject(Reason { error: "bad", traceback: None });
            return outcome("reject", claim.settle(Which::One(0), verdict, BRIEFLY));
        }
        for position in positions_of(&claim) {
            let group = &mut *self.groups[group].borrow_mut();
            group.needs.remove(&position);
            group.may_be_settled.insert(position);
        }
        outcome(("ack", positions_of(&claim)), claim.settle(Which::Rest, Verdict::Ack, BRIEFLY))
    }

    /// After a group has gone back to the start: it needs all that is stored and known of.
    fn need_all(&self, queue: &Queue, group: usize) -> Result<()> {
        for record in replay(queue)? {
            let number = Message::number_of(&record.view().item()).expect("it was sent");
            let (position, group) =
                (self.sent.borrow()[number].position, &mut self.groups[group].borrow_mut());
            group.needs.extend(position);
        }
        Ok(())
    }

    fn seek(&self, queue: &Queue, group: usize) -> Result<()> {
        outcome(("seek", group), queue.seek(GROUPS[group], Start::Earliest, BRIEFLY))?;
        count("seeks");
        self.need_all(queue, group)
    }

    fn replace_group(&self, queue: &Queue) -> Result<()> {
        self.groups[1].take();
        match outcome("remove", queue.remove_group(GROUPS[1], BRIEFLY)) {
            Err(Error::NotFound(_)) => {}
            removed => return removed,
        }
        outcome("add", queue.add_group(GROUPS[1], Start::Earliest, false, BRIEFLY))?;
        count("new groups");
        self.groups[1].borrow_mut().life = Some(steps());
        self.need_all(queue, 1)
    }

    fn discard(&self, queue: &Queue) -> Result<()> {
        let (key, mut positions) = (below(self.keys), Vec::new());
        if let Some(sent) = self.sent.borrow_mut().iter_mut().rfind(|sent| sent.key == key) {
            sent.is_discarded |= sent.position.is_some();
            positions.extend(sent.position);
        }
        outcome(("discard", &positions), queue.discard(&positions, BRIEFLY))?;
        count("discards");
        Ok(())
    }

    fn set_compact(&self, queue: &Queue, is_on: bool) -> Result<()> {
        if !is_on {
            self.may_be_off.set(true);
            self.sent.borrow_mut().iter_mut().for_each(|sent| sent.is_unprotected = true);
        }
        let change = [("_compact".into(), is_on.then_some(1))].into();
        outcome(("compact", is_on), queue.configure(&change, BRIEFLY))?;
        if is_on && self.may_be_off.replace(false) {
            count("switches");
            for record in replay(queue)? {
                let number = Message::number_of(&record.view().item()).expect("it was sent");
                self.sent.borrow_mut()[number].is_unprotected = false;
            }
        }
        Ok(())
    }

    fn in_turn(&self, what: usize, job: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.in_use[what].replace(true) {
            return Ok(());
        }
        let done = job();
        self.in_use[what].set(false);
        done
    }

    /// `last` is the position of the key's last message that is stored.
    fn check_key(&self, key: usize, last: Option<u64>) {
        let sent = self.sent.borrow();
        let of_key = || sent.iter().filter(|sent| sent.key == key);
        let Some((newest, at)) =
            of_key().filter_map(|sent| Some((sent, sent.position?))).max_by_key(|it| it.1)
        else {
            return;
        };
        if last == Some(at) || newest.is_unprotected || newest.is_discarded && !newest.is_tombstone
        {
            return;
        }
        // A write whose outcome nobody learned may have replaced it, and have gone in its turn.
        let mut later = of_key().filter(|it| it.position.is_none() && it.steps.1 >= newest.steps.0);
        let has_had_its_time = |sent: &Sent| {
            sent.is_tombstone && sent.earliest + self.keep <= world(|world| world.latest_wall)
        };
        if later.clone().any(|it| it.is_unprotected) {
            return;
        }
        require!(last.is_none(), "key {key} has gone back from {at} to {last:?}");
        let may_go = newest.is_discarded || has_had_its_time(newest) || later.any(has_had_its_time);
        require!(may_go, "the newest message of key {key}, at {at}, is lost");
        count("tombstones gone");
    }

    /// Every group gets what it needs, and then the space of the rest comes back.
    fn finish(&self, queue: &Queue, section_bytes: usize) -> Result<()> {
        self.set_compact(queue, true)?;
        for name in queue.groups(BRIEFLY)? {
            queue.retry_dead(&name, None, BRIEFLY)?;
            let acked: BTreeSet<u64> = drain(&reader(queue, &name)?)?.into_iter().collect();
            let needs = self.groups[usize::from(name != GROUP)].take().needs;
            require!(needs.is_subset(&acked), "group {name} needed {needs:?}, and got {acked:?}");
        }
        queue.sync(BRIEFLY)?;
        self.audit(queue)?;
        let_pass(2 * LONG);
        queue.sync(BRIEFLY)?;
        self.audit(queue)?;
        let stored = replay(queue)?;
        // A tombstone whose key has a later value is a replaced message like any other.
        let views = stored.iter().map(|record| record.view());
        let newest: BTreeMap<_, _> = views
            .map(|it| {
                (it.item().key.map(String::from), (it.item().codec == TOMBSTONE, it.position()))
            })
            .collect();
        let tombstone = newest.values().find(|it| it.0).map(|it| it.1);
        require!(tombstone.is_none(), "the tombstone at {tombstone:?} never goes");
        // Half of a surveyed section may be replaced, and a third of the queue is not surveyed.
        let most = 3 * self.keys + section_bytes / PADDING;
        require!(stored.len() <= most, "{} messages stay for {} keys", stored.len(), self.keys);
        Ok(())
    }
}

impl Subject for Model {
    fn work(&self, queue: &Queue) -> Result<()> {
        let group = below(2);
        match below(40) {
            ..18 => self.write(queue),
            18..34 if self.groups[group].borrow().life.is_none() => Ok(()),
            18..33 => self.in_turn(group, || self.consume(queue, group)),
            33 => self.in_turn(group, || self.seek(queue, group)),
            34 => self.in_turn(1, || self.replace_group(queue)),
            35 => self.discard(queue),
            36 => outcome("revive", queue.retry_dead(GROUPS[group], None, BRIEFLY).map(drop)),
            _ if self.switches => self.in_turn(2, || self.set_compact(queue, !one_in(3))),
            _ => Ok(()),
        }
    }

    fn audit(&self, queue: &Queue) -> Result<()> {
        let (mut stored, mut last) = (BTreeSet::new(), BTreeMap::new());
        for record in replay(queue)? {
            let (position, item) = (record.view().position(), record.view().item());
            let number = Message::number_of(&item).expect("it was sent");
            let sent = &mut self.sent.borrow_mut()[number];
            let is_sound = item.body == Message::new(number, PADDING).body
                && item.key == Some(&sent.key.to_string())
                && *sent.position.get_or_insert(position) == position;
            require!(is_sound, "promise 5: {position} is not the message that was sent");
            stored.insert(position);
            last.insert(sent.key, position);
        }
        (0..self.keys).for_each(|key| self.check_key(key, last.get(&key).copied()));
        for (group, name) in self.groups.iter().zip(GROUPS) {
            let lost = group.borrow().needs.difference(&stored).next().copied();
            require!(lost.is_none(), "promise 1: {lost:?} is gone, and group {name} needs it");
        }
        Ok(())
    }
}

pub fn simulate() {
    let (keep, section_bytes) =
        (pick(&[0, 50 * MILLISECOND, 2 * SECOND, LONG]), pick(&[1024, 1024, 2048, 8192]));
    let mut given = options(&[("_compact", 1), ("keep", keep), ("section_bytes", section_bytes)]);
    if one_in(4) {
        given.extend(options(&[("max_bytes", 100_000), ("overflow", pick(&[0, 1]))]));
    }
    let (keys, has_group) = (pick(&[1, 3, 12]), !one_in(3));
    let model = Rc::new(Model { keys, keep, switches: one_in(4), ..Model::default() });
    model.groups[0].borrow_mut().life = has_group.then_some(0);
    create(given, has_group);
    run_phases(&model);
    alone(move |queue| model.finish(queue, section_bytes as usize));
}
