//! The space of a compacted queue comes back when it is needed.

use stowq_core::sys::SECOND;
use stowq_core::{
    BatchLimit, Codec, Item, Queue, Reason, Result, TOMBSTONE, Verdict, Which, Write,
};

use super::{GROUP, alone, create, drain, let_pass, open, options, reader, replay};
use crate::message::Message;
use crate::require;
use crate::setup::BRIEFLY;
use crate::world::{Odds, Scheduler, below, count, cut_power, one_in, pick, world};

const PADDING: usize = 1000;
const SPACE: usize = 600_000;

fn update(queue: &Queue, keys: &[usize], codec: Codec<'_>) -> Result<Vec<u64>> {
    let mut write = Write::default();
    for &key in keys {
        let message = Message { key: Some(key.to_string()), ..Message::new(key, PADDING) };
        write.push(&Item { codec, ..message.item() })?;
    }
    Ok(queue.store(&mut write, BRIEFLY)?.iter().collect())
}

/// The newest messages take up to half of what there is, and no update is ever refused.
pub fn endless_updates() {
    let (has_group, has_cap) = (one_in(2), one_in(2));
    let mut given = options(&[("_compact", 1), ("section_bytes", 32_000), ("overflow", 1)]);
    given.extend(has_cap.then(|| ("max_bytes".into(), Some(SPACE as i64))));
    world(|world| world.disk.page_bytes = 4096);
    create(given, has_group);
    count(if has_cap { "under max_bytes" } else { "on a small disk" });
    world(|world| match has_cap {
        true => world.max_bytes = Some(SPACE as u64),
        false => {
            let padding = world.disk.taken() - world.disk.used();
            world.disk.capacity = Some(SPACE + 100_000 + padding);
        }
    });
    let (keys, rests) = (SPACE / PADDING / pick(&[2, 2, 10]), pick(&[0, 3]));
    alone(move |queue| {
        let reader = has_group.then(|| reader(queue, GROUP)).transpose()?;
        let all: Vec<usize> = (0..keys).collect();
        let updates = (0..150).map(|_| (0..10).map(|_| below(keys)).collect());
        for keys in all.chunks(10).map(Vec::from).chain(updates) {
            update(queue, &keys, Codec::Bytes)?;
            reader.as_ref().map(drain).transpose()?;
            if one_in(rests) {
                queue.sync(BRIEFLY)?;
            }
        }
        let stored = replay(queue)?;
        let has = |key| stored.iter().any(|it| Message::number_of(&it.view().item()) == Some(key));
        require!((0..keys).all(has), "a key is lost");
        Ok(())
    });
}

/// A tombstone goes with the earlier values of its key, in the first collection after its time. So
/// does one that is discarded, in a queue that would keep it for ever.
pub fn prompt_removal() {
    let discards = one_in(2);
    create(options(&[("_compact", 1), ("keep", 100 * SECOND), ("section_bytes", 8192)]), false);
    alone(move |queue| {
        (0..20).try_for_each(|key| update(queue, &[key], Codec::Bytes).map(drop))?;
        let tombstones = update(queue, &[below(10), 10 + below(10)], TOMBSTONE)?;
        if discards {
            queue.fence(2, BRIEFLY)?;
        } else {
            let_pass(90 * SECOND);
        }
        if one_in(2) {
            queue.sync(BRIEFLY)?;
            require!(queue.count(tombstones[0]..u64::MAX, BRIEFLY)? == 2, "a tombstone is early");
        }
        let_pass(30 * SECOND);
        if discards { queue.discard(&tombstones, BRIEFLY) } else { queue.sync(BRIEFLY) }?;
        let stored = queue.count(0..u64::MAX, BRIEFLY)?;
        require!(stored == 18, "{stored} messages stay of 20, after two were deleted");
        Ok(())
    });
}

/// A tombstone outlasts the earlier value of its key, though a dead letter holds that up, or the
/// collection dies between their sections.
pub fn a_deleted_key_stays_deleted() {
    let is_held_up = one_in(3);
    create(options(&[("_compact", 1), ("keep", SECOND), ("section_bytes", 2048)]), true);
    alone(move |queue| {
        // The value's section has to be copied, and the tombstone's can simply be deleted.
        update(queue, &[0, 1, 2], Codec::Bytes)?;
        update(queue, &[0], TOMBSTONE)?;
        let reader = reader(queue, GROUP)?;
        if is_held_up {
            let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("it is stored");
            let verdict = Verdict::Reject(Reason { error: "bad", traceback: None });
            claim.settle(Which::Rest, verdict, BRIEFLY)?;
        }
        drain(&reader)?;
        queue.sync(BRIEFLY)
    });
    let_pass(100 * SECOND);
    Scheduler::run(|| {
        let _ = open(Default::default()).and_then(|queue| {
            world(|world| world.odds.kill = 100);
            queue.sync(BRIEFLY)
        });
    });
    world(|world| world.odds = Odds::CALM);
    if one_in(2) {
        cut_power();
    }
    alone(|queue| {
        let is_stored = |position| queue.record(position, BRIEFLY).map(|it| it.is_some());
        let (has_value, has_tombstone) = (is_stored(0)?, is_stored(3)?);
        require!(has_tombstone || !has_value, "a deleted key has come back");
        if has_tombstone && !has_value {
            count("between the two");
        }
        queue.retry_dead(GROUP, None, BRIEFLY)?;
        drain(&reader(queue, GROUP)?)?;
        let_pass(100 * SECOND);
        queue.sync(BRIEFLY)?;
        require!(!is_stored(0)? && !is_stored(3)?, "a deleted key never goes");
        Ok(())
    });
}
