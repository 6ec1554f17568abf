//! Both ends of a cause, in one queue: it remembers effects, and says what its group has settled.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use stowq_core::{Cause, Item, Queue, Reason, Result, Start, Verdict, Which, Write};

use super::{
    GROUP, Subject, alone, create, drain, let_pass, open, options, positions_of, reader, receive,
    replay, run_phases, store,
};
use crate::require;
use crate::setup::{BRIEFLY, LONG};
use crate::worker::outcome;
use crate::world::{
    Odds, Scheduler, below, count, has_happened, is_alive, one_in, pause, pick, world,
};

const SOURCES: u64 = 3;
/// How many events are being handled at a time.
const OPEN_EVENTS: usize = 12;

/// A source and an offset.
type Event = (u64, u64);

#[derive(Default)]
struct Model {
    last_offset: Cell<u64>,
    /// Those that nobody has begun to forget.
    events: RefCell<Vec<Event>>,
    forgotten: RefCell<Vec<Event>>,
    /// The effects that were on disk, and their positions.
    effects: RefCell<BTreeMap<Cause, u64>>,
    /// What the group may have acked.
    acked: RefCell<BTreeMap<u64, Cause>>,
    /// By epoch and position, the step at which `settled` named it.
    settled: RefCell<BTreeMap<(u64, u64), u64>>,
    delivered: RefCell<Vec<(u64, u64)>>,
}

fn effects_of((source, offset): Event, numbers: &[u64]) -> Result<Write> {
    let (mut write, key) = (Write::default(), (offset % 4).to_string());
    for _ in numbers {
        write.push(&Item { key: Some(&key), ..Item::of(&[7; 150]) })?;
    }
    write.set_causes((source, &format!("source {source}")), offset, numbers)?;
    Ok(write)
}

impl Model {
    fn choose_event(&self) -> Event {
        let events = &mut *self.events.borrow_mut();
        if events.is_empty() || events.len() < OPEN_EVENTS && one_in(2) {
            self.last_offset.set(self.last_offset.get() + 1);
            events.push((1 + below(SOURCES as usize) as u64, self.last_offset.get()));
            return events[events.len() - 1];
        }
        pick(events)
    }

    /// The effect of `cause` is on disk at `position`.
    fn note(&self, cause: Cause, position: u64) {
        if self.events.borrow().contains(&(cause.source, cause.offset)) {
            let first = *self.effects.borrow_mut().entry(cause).or_insert(position);
            require!(first == position, "{cause:?} has effects at {first} and {position}");
        }
    }

    fn publish(&self, queue: &Queue, event: Event, numbers: &[u64]) -> Result<()> {
        let positions = store(queue, &mut effects_of(event, numbers)?)?;
        for (&number, position) in numbers.iter().zip(positions) {
            let cause = Cause { source: event.0, offset: event.1, number };
            if self.effects.borrow().contains_key(&cause) {
                let is_pruned = matches!(queue.record(position, BRIEFLY), Ok(None));
                count(if is_pruned { "repeats of what is pruned" } else { "repeats" });
            }
            self.note(cause, position);
        }
        Ok(())
    }

    fn look_up(&self, queue: &Queue, (source, offset): Event) -> Result<()> {
        let cause = |number| Cause { source, offset, number };
        let known = self.effects.borrow().range(cause(0)..=cause(u64::MAX)).count();
        let found = outcome(("effects", offset), queue.effects(source, offset, BRIEFLY))?;
        found.stored.iter().for_each(|&(number, position)| self.note(cause(number), position));
        let is_whole =
            found.stored.len() >= known && (known == 0 || found.last_offset >= Some(offset));
        let is_forgotten = !self.events.borrow().contains(&(source, offset));
        require!(is_whole || is_forgotten, "an effect of {offset} is forgotten unasked");
        Ok(())
    }

    fn forget(&self, queue: &Queue) -> Result<()> {
        let mut events: Vec<Event> =
            self.events.borrow_mut().extract_if(.., |_| one_in(3)).collect();
        self.forgotten.borrow_mut().extend(&events);
        events.extend(self.forgotten.borrow().iter().filter(|_| one_in(4)));
        let starts =
            || world(|world| world.disk.names.keys().rfind(|it| it.starts_with("causes")).cloned());
        let before = starts();
        outcome(("forget", &events), queue.forget_causes(&events, BRIEFLY))?;
        if starts() != before {
            count("new starts");
        }
        Ok(())
    }

    fn consume(&self, queue: &Queue) -> Result<()> {
        let epoch = |known| outcome("epoch", queue.epoch(GROUP, known, BRIEFLY));
        let (before, reader) = (epoch(0)?, reader(queue, GROUP)?);
        let began = world(|world| world.steps);
        let Some(claim) = receive(&reader)? else { return Ok(()) };
        if epoch(before)? == before {
            for position in positions_of(&claim) {
                let named_at = self.settled.borrow().get(&(before, position)).copied();
                let is_fresh = named_at.is_none_or(|step| step >= began);
                require!(is_fresh, "{position} was called settled, and comes again");
                self.delivered.borrow_mut().push((before, position));
            }
        }
        if one_in(6) {
            let verdict = Verdict::Reject(Reason { error: "bad", traceback: None });
            return outcome("reject", claim.settle(Which::One(0), verdict, BRIEFLY));
        }
        let causes = claim.views().filter_map(|it| Some((it.position(), it.item().cause?)));
        self.acked.borrow_mut().extend(causes);
        outcome(("ack", positions_of(&claim)), claim.settle(Which::Rest, Verdict::Ack, BRIEFLY))
    }

    fn ask_what_is_settled(&self, queue: &Queue) -> Result<()> {
        let delivered = self.delivered.borrow().clone();
        let Some(&(epoch, last)) = delivered.last() else { return Ok(()) };
        let positions: Vec<u64> = delivered.iter().map(|it| it.1).chain([last + 1]).collect();
        for position in outcome("settled", queue.settled((GROUP, epoch), &positions, BRIEFLY))? {
            let step = world(|world| world.steps);
            self.settled.borrow_mut().entry((epoch, position)).or_insert(step);
            count("settled for good");
        }
        Ok(())
    }

    /// Every effect is remembered after its message has gone, and then forgotten.
    fn finish(&self, queue: &Queue, is_compacted: bool) -> Result<()> {
        (0..3).try_for_each(|_| self.consume(queue))?;
        queue.retry_dead(GROUP, None, BRIEFLY)?;
        let is_full = one_in(2);
        world(|world| world.disk.capacity = is_full.then(|| world.disk.taken()));
        let (epoch, acked) = (queue.epoch(GROUP, 0, BRIEFLY)?, drain(&reader(queue, GROUP)?)?);
        let is_named = |at: &&u64| self.settled.borrow().contains_key(&(epoch, **at));
        let again = acked.iter().find(is_named);
        require!(again.is_none(), "{again:?} was called settled, and comes again");
        require!(queue.settled((GROUP, epoch), &acked, BRIEFLY)? == acked, "an ack is not settled");
        for _ in 0..2 {
            let_pass(LONG);
            queue.sync(BRIEFLY)?;
        }
        let stored = queue.count(0..u64::MAX, BRIEFLY)?;
        require!(is_compacted || stored == 0, "promise 6: a drained queue stores {stored}");
        world(|world| world.disk.capacity = None);

        let (events, mut all) = (self.events.borrow().clone(), Vec::new());
        events.iter().try_for_each(|&event| self.publish(queue, event, &[0, 1, 2]))?;
        for source in queue.sources(BRIEFLY)? {
            all.extend(source.offsets.iter().map(|&offset| (source.source, offset)));
        }
        require!(events.iter().all(|event| all.contains(event)), "`sources` leaves out an event");
        queue.forget_causes(&all, BRIEFLY)?;
        require!(queue.sources(BRIEFLY)?.is_empty(), "a cause cannot be forgotten");
        queue.sync(BRIEFLY)?;
        let bytes: usize = world(|world| {
            let files = world.disk.names.iter().filter(|it| it.0.starts_with("causes"));
            files.map(|(_, &inode)| world.disk.inodes[inode].cache.len()).sum()
        });
        require!(bytes <= 4096, "promise 6: with no cause left, their journal takes {bytes} bytes");
        Ok(())
    }
}

impl Subject for Model {
    fn work(&self, queue: &Queue) -> Result<()> {
        match below(40) {
            ..18 => {
                self.publish(queue, self.choose_event(), pick(&[&[0][..], &[0, 1], &[0, 1, 2]]))
            }
            // A write that nobody waits for is lost to a power cut, unless the durability is `Disk`.
            18..20 => {
                let mut write = effects_of(self.choose_event(), &[0])?;
                outcome("store", queue.store(&mut write, BRIEFLY)).map(drop)
            }
            20..23 => self.look_up(queue, self.choose_event()),
            23..27 => self.forget(queue),
            27..35 => self.consume(queue),
            35..38 => self.ask_what_is_settled(queue),
            38 => outcome("revive", queue.retry_dead(GROUP, None, BRIEFLY)).map(drop),
            _ => outcome("seek", queue.seek(GROUP, Start::Earliest, BRIEFLY))
                .map(|()| count("seeks")),
        }
    }

    fn audit(&self, queue: &Queue) -> Result<()> {
        let mut stored = BTreeSet::new();
        for record in replay(queue)? {
            let (position, cause) = (record.view().position(), record.view().item().cause);
            self.note(cause.expect("each has one"), position);
            stored.extend(cause.map(|cause| (cause, position)));
        }
        let events = self.events.borrow().clone();
        events.into_iter().try_for_each(|event| self.look_up(queue, event))?;
        for (&cause, &position) in self.effects.borrow().iter() {
            let was_stored = stored.contains(&(cause, position))
                || self.acked.borrow().get(&position) == Some(&cause);
            require!(was_stored, "{cause:?} is remembered, and its effect at {position} is lost");
        }
        Ok(())
    }
}

pub fn simulate() {
    let mut given = options(&[("section_bytes", 1024), ("dedup_window", pick(&[0, LONG / 2]))]);
    let is_compacted = one_in(3);
    given.extend(is_compacted.then(|| ("_compact".into(), Some(1))));
    create(given, true);
    let model = Rc::new(Model::default());
    run_phases(&model);
    alone(move |queue| model.finish(queue, is_compacted));
}

/// A process dies in a failed sync of the journal of causes, whose pages then leave the cache.
/// Another finds that out within its next cover, when the section is full.
pub fn a_recovery_within_a_cover() {
    world(|world| world.disk.page_bytes = 64);
    create(options(&[("section_bytes", 1024)]), true);
    let (mut scheduler, stage) = (Scheduler::default(), Rc::new(Cell::new(0)));
    let (survivor, victim) = (stage.clone(), stage);
    let wait_for = |stage: &Cell<u32>, wanted| {
        while stage.get() < wanted && is_alive() {
            pause(1000);
        }
    };
    scheduler.spawn(move || {
        let publish = |queue: &Queue, offsets: std::ops::Range<u64>| {
            offsets
                .map(|offset| {
                    store(queue, &mut effects_of((1, offset), &[0, 1, 2, 3, 4, 5, 6, 7])?)
                })
                .collect::<Result<Vec<_>>>()
        };
        let done = open(Default::default()).and_then(|queue| {
            let first = publish(&queue, 0..10)?;
            queue.forget_causes(&[], BRIEFLY)?;
            publish(&queue, 10..30)?;
            survivor.set(1);
            wait_for(&survivor, 2);
            // It may report the failure.
            let _ = queue.forget_causes(&[], BRIEFLY);
            require!(publish(&queue, 0..10)? == first, "a cause has a second effect");
            Ok(())
        });
        require!(done.is_ok() || !is_alive(), "{done:?}");
    });
    let stage = victim.clone();
    let process = scheduler.spawn(move || {
        wait_for(&victim, 1);
        let _ = open(Default::default()).and_then(|queue| {
            world(|world| world.odds.failed_sync = 1);
            queue.sync(BRIEFLY)
        });
    });
    while !has_happened("failed syncs") && scheduler.turn() {}
    scheduler.kill(process);
    world(|world| {
        world.odds = Odds::CALM;
        world.disk.inodes.iter_mut().for_each(|inode| _ = inode.evict());
    });
    stage.set(2);
    while scheduler.turn() {}
}
