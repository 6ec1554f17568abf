//! What random work is too short or too hasty to show.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use stowq_core::sys::{MILLISECOND, Micros, SECOND};
use stowq_core::{
    BatchLimit, Durability, Error, Headers, Item, Kinds, Policy, Queue, Result, Retry, Start,
    TenantLimits, Verdict, WaitOptions, Which,
};

use crate::handover::{run_as, spawn_as};
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::world::{
    Odds, Scheduler, below, count, cut_power, die, is_alive, now, pause, pick, world,
};

const SECTION_BYTES: usize = 8192;
const URGENT_BYTES: usize = 1000;

fn reader(queue: &Queue) -> Result<stowq_core::Reader> {
    let retry = Retry { attempts: None, ..Retry::default() };
    queue.reader(GROUPS[0], Policy { retry, ..Policy::default() }, BRIEFLY)
}

/// Sends and acks urgent messages, and now and then adds to the `starved` ones.
fn starve(queue: &Queue, starved: &RefCell<BTreeSet<u64>>) -> Result<()> {
    let reader = reader(queue)?;
    for round in 0..100 {
        if round % 40 == 0 {
            let item = Item { priority: -1, ..Item::of(b"starved") };
            let position = queue.enqueue(&item, BRIEFLY)?;
            starved.borrow_mut().extend(is_alive().then_some(position));
        }
        let tenant = pick(&[None, Some("x"), Some("y")]);
        queue.enqueue(&Item { tenant, ..Item::of(&[1; URGENT_BYTES]) }, BRIEFLY)?;
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("one was sent");
        let priority = claim.record(0).view().item().priority;
        require!(!is_alive() || priority == 0, "promise 9: a starved message goes first");
        claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)?;
        if round % 10 == 9 {
            pause(400 * MILLISECOND);
            queue.maintain()?;
        }
    }
    Ok(())
}

/// Messages of a low priority wait through many sections of others, and through kills and power
/// cuts. The others' space comes back, and the starved ones stay.
pub fn a_starved_message() {
    world(|world| world.disk.page_bytes = 4096);
    let starved = Rc::new(RefCell::new(BTreeSet::new()));
    run_as(Durability::Disk, |queue| {
        queue.configure(&[("section_bytes".into(), Some(SECTION_BYTES as i64))].into(), BRIEFLY)
    });
    for odds in [1500, 1500, 0] {
        let (mut scheduler, starved) = (Scheduler::default(), starved.clone());
        world(|world| world.odds = Odds { kill: odds, power_cut: odds, ..Odds::CALM });
        spawn_as(&mut scheduler, Durability::Disk, move |queue| starve(&queue, &starved));
        while scheduler.turn() {}
        if world(|world| world.is_power_cut) {
            cut_power();
        }
    }
    run_as(Durability::Disk, move |queue| {
        queue.sync(BRIEFLY)?;
        let (replay, mut urgent) = (queue.replay(Start::Earliest, false, BRIEFLY)?, 0);
        while let Some(record) = replay.next(BRIEFLY)? {
            urgent += usize::from(record.view().item().priority == 0);
        }
        // Each death may have left a few unsettled, and those keep their sections.
        let is_pruned = urgent * URGENT_BYTES <= 4 * SECTION_BYTES;
        require!(is_pruned, "promise 6: {urgent} messages are kept behind a starved one");
        let (reader, mut starved) = (reader(&queue)?, starved.borrow_mut());
        while let Some(claim) = reader.receive(BatchLimit::ONE, 0, WaitOptions::NO_WAIT)? {
            starved.remove(&claim.position(0));
            claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)?;
        }
        require!(starved.is_empty(), "promise 2: the starved messages {starved:?} are lost");
        Ok(())
    });
}

/// A message that was touched ahead draws the cursor over a compacted section's gaps. A frame that is
/// cut off looks like one more gap, and has to be reported.
pub fn damage_behind_a_gap() {
    const BODY: [u8; 100] = [1; 100];
    run_as(Durability::Disk, |queue| {
        queue.configure(&[("items_per_section".into(), Some(8))].into(), BRIEFLY)?;
        (0..10).try_for_each(|_| queue.enqueue(&Item::of(&BODY), BRIEFLY).map(drop))?;
        let limit = BatchLimit { items: 8, ..BatchLimit::ONE };
        let claim = reader(&queue)?.receive(limit, 0, BRIEFLY)?.expect("10 wait");
        for index in [0, 2, 3, 4, 5, 7] {
            claim.settle(Which::One(index), Verdict::Ack, BRIEFLY)?;
        }
        queue.sync(BRIEFLY)?;
        queue.close(BRIEFLY)
    });
    world(|world| {
        let mut sections = world.disk.names.iter().filter(|(name, _)| name.starts_with("items"));
        let compacted = &mut world.disk.inodes[*sections.next().expect("1 and 6 are kept").1];
        compacted.resize(compacted.cache.len() - BODY.len() - 10);
    });
    run_as(Durability::Disk, |queue| {
        queue.seek(GROUPS[0], Start::Earliest, BRIEFLY)?;
        for position in [9, 1] {
            queue.cancel(GROUPS[0], position, BRIEFLY)?;
        }
        let received = reader(&queue)?.receive(BatchLimit::ONE, 0, BRIEFLY);
        let is_reported = matches!(received, Err(Error::Corrupt(it)) if it.positions.contains(&6));
        require!(is_reported, "promise 5: 6 is lost in silence");
        Ok(())
    });
}

/// One process has a tenant's place or turn. Another waits for the tenant's next message, and gets
/// it as soon as the limit allows.
pub fn a_reader_that_waits_for_a_limit() {
    let ending = pick(&["acked", "died", "lifted", "the period passed"]);
    let (period, has_rate) = (SECOND + below(SECOND as usize) as Micros, ending.contains("period"));
    count(ending);
    let [started_at, allowed_at, came_at] = [(); 3].map(|()| Rc::new(Cell::new(None)));
    let (mut scheduler, started, allowed) =
        (Scheduler::default(), started_at.clone(), allowed_at.clone());
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        let limits = TenantLimits {
            rate: has_rate.then_some((1, period)),
            concurrency: (!has_rate).then_some(1),
        };
        queue.limit_tenants(GROUPS[0], limits, BRIEFLY)?;
        for _ in 0..2 {
            queue.enqueue(&Item { tenant: Some("x"), ..Item::of(b"work") }, BRIEFLY)?;
        }
        let reader = reader(&queue)?;
        allowed.set(has_rate.then(|| now() + period));
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("2 wait");
        started.set(Some(now()));
        if !has_rate {
            pause(period);
            allowed.set(Some(now()));
        }
        match ending {
            "died" => crate::world::die(),
            "lifted" => queue.limit_tenants(GROUPS[0], TenantLimits::default(), BRIEFLY)?,
            _ => claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)?,
        }
        pause(5 * SECOND);
        Ok(())
    });
    while started_at.get().is_none() && scheduler.turn() {}
    let came = came_at.clone();
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        let wait_options = WaitOptions::up_to(Duration::from_secs(4));
        came.set(reader(&queue)?.receive(BatchLimit::ONE, 0, wait_options)?.map(|_| now()));
        Ok(())
    });
    while scheduler.turn() {}
    let most = if ending == "died" { 250 * MILLISECOND } else { 20 * MILLISECOND };
    let late_by = came_at.get().zip(allowed_at.get()).map(|(came, allowed)| came - allowed);
    let is_prompt = late_by.is_some_and(|late_by| (0..=most).contains(&late_by));
    require!(is_prompt, "promise 9: {ending}, and the next message was {late_by:?} late");
}

/// A power cut takes a delayed message that has a key, and leaves the ledger's entry for it.
pub fn a_lost_delay() {
    let mut scheduler = Scheduler::default();
    spawn_as(&mut scheduler, Durability::Process, |queue| {
        let due = Some(world(|world| world.wall()) + SECOND);
        let item = Item { priority: 1, ..Item::of(b"kept") };
        queue.enqueue(&item, BRIEFLY)?;
        queue.flush(BRIEFLY)?;
        queue.enqueue(&Item { priority: 0, ..item }, BRIEFLY)?;
        queue.enqueue(&Item { key: Some("k"), due, priority: 2, ..item }, BRIEFLY)?;
        reader(&queue)?.receive(BatchLimit::ONE, 0, BRIEFLY)?;
        // This syncs the ledger.
        queue.set_paused(GROUPS[0], false, BRIEFLY)?;
        die();
        Ok(())
    });
    while scheduler.turn() {}
    cut_power();
    world(|world| world.step_clock(2 * SECOND));
    run_as(Durability::Disk, |queue| {
        count(if queue.count(0..u64::MAX, BRIEFLY)? == 1 { "lost" } else { "kept" });
        let claim = reader(&queue)?.receive(BatchLimit::ONE, 0, BRIEFLY)?;
        require!(claim.is_some(), "promise 2: the message that was kept is not delivered");
        Ok(())
    });
}

/// A delayed message gets its entry ahead of the cursor. The clock was set back before it was
/// stored, so it seems to have been due before an older message of its key.
pub fn a_delay_ahead_of_the_cursor() {
    run_as(Durability::Disk, |queue| {
        queue.configure(&[("_kinds".into(), Some(1))].into(), BRIEFLY)?;
        let of_kind = |headers| Item { key: Some("k"), headers: Headers(headers), ..Item::of(b"") };
        queue.enqueue(&of_kind(b"\x04task\x01m"), BRIEFLY)?;
        world(|world| world.step_clock(-5 * SECOND));
        let due = Some(world(|world| world.wall()) + SECOND);
        queue.enqueue(&Item { due, ..of_kind(b"\x04task\x01n") }, BRIEFLY)?;
        let asker = queue.reader(GROUPS[0], Policy { asks: true, ..Policy::default() }, BRIEFLY)?;
        // A reader forgets a `pass_over` that comes before its first `take`.
        asker.take(None, BRIEFLY)?;
        asker.pass_over(Kinds { kind: "m", tenant: None }, Micros::MAX)?;
        asker.take(None, BRIEFLY)?;
        pause(2 * SECOND);
        let first = reader(&queue)?.receive(BatchLimit::ONE, 0, BRIEFLY)?.map(|it| it.position(0));
        require!(first == Some(0), "promise 9: {first:?} goes before 0, of the same key");
        Ok(())
    });
}
