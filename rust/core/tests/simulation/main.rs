//! The real core on a simulated machine, held to its promises by a model.
//!
//! | Variable | Effect |
//! |---|---|
//! | `STOWQ_SEED=n` | runs that seed alone, and prints each of its steps |
//! | `STOWQ_SEEDS=a..b` | runs those seeds in place of the fixed ones |
//! | `STOWQ_SECONDS=n` | how long `soak` runs |

mod admin;
mod audit;
mod choosing;
mod consuming;
mod costs;
mod counts;
mod disk;
mod failed_writes;
mod full_disk;
mod handover;
mod leftovers;
mod limits;
mod message;
mod migration;
mod model;
mod producing;
mod races;
mod recovery;
mod scenario;
mod setup;
mod system;
mod threads;
mod topics;
mod windows;
mod worker;
mod world;

use std::collections::BTreeMap;
use std::env;
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Instant;

use stowq_core::{Durability, Error};

use crate::setup::Setup;
use crate::world::{Scheduler, World, world};

const FIXED_SEEDS: Range<u64> = 0..10_000;

type Tally = BTreeMap<&'static str, u64>;

fn number(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} takes a number")))
}

fn chosen_seeds() -> Option<Range<u64>> {
    let range = env::var("STOWQ_SEEDS").ok().map(|text| {
        let parse = |(first, end): (&str, &str)| Some(first.parse().ok()?..end.parse().ok()?);
        text.split_once("..").and_then(parse).expect("STOWQ_SEEDS takes a range, such as 0..100")
    });
    number("STOWQ_SEED").map(|seed| seed..seed + 1).or(range)
}

fn run(seeds: impl Iterator<Item = u64>, simulate: fn()) -> Tally {
    let (mut tally, traces) = (Tally::new(), number("STOWQ_SEED").is_some());
    for seed in seeds {
        world(|world| *world = World::new(seed, traces));
        // A panic of the simulator itself leaves coroutines half run, so nothing more is done.
        if catch_unwind(simulate).is_err() {
            panic!("seed {seed} failed: see above\nTo see each step: make replay SEED={seed}");
        }
        let ended = world(std::mem::take);
        if let Some(failure) = ended.failure {
            panic!("seed {seed} failed: {failure}\nTo see each step: make replay SEED={seed}");
        }
        for (what, count) in ended.tally.into_iter().chain([("seeds", 1), ("steps", ended.steps)]) {
            *tally.entry(what).or_default() += count;
        }
    }
    println!("{tally:#?}");
    tally
}

/// Runs the seeds that the environment chooses, or else `usual`.
fn run_usual(usual: Range<u64>, simulate: fn()) -> Tally {
    run(chosen_seeds().unwrap_or(usual), simulate)
}

/// A script's own seeds have to meet each of its endings.
fn assert_reached(tally: &Tally, endings: &[&str]) {
    assert!(chosen_seeds().is_some() || endings.iter().all(|ending| tally.contains_key(ending)));
}

#[test]
fn the_promises_hold_through_every_fault() {
    if let Some(seeds) = chosen_seeds() {
        run(seeds, scenario::simulate);
        return;
    }
    let tally = run(FIXED_SEEDS, scenario::simulate);
    let faults = ["kills", "power cuts", "ENOSPC", "EIO", "failed syncs", "clock steps", "stops"];
    let work = [
        "compactions",
        "ledger sections deleted",
        "seeks",
        "lost leases",
        "damage reported",
        "replacements",
        "writes of several frames",
        "writes up to max_items",
        "waits for a mutex",
        "closes of a closed handle",
        "choices between priorities",
        "choices between tenants",
        "checks of an empty answer",
        "deliveries up to a concurrency",
        "deliveries up to a rate",
        "expiries",
        "claims by readers that ask",
        "expired by a reader that asks",
        "reads of the index",
        "index sections deleted",
        "damage to the index",
        "pruned ahead of a cursor",
    ];
    let on_windows = ["refusals for the scanner", "files that stayed busy", "refused deletions"];
    for what in faults.into_iter().chain(work).chain(on_windows) {
        assert!(tally.get(what) > Some(&100), "the seeds have too few {what} to prove much");
    }
    assert_reached(&tally, &["renames over an open file", "sweeps after the scanner"]);
}

#[test]
fn the_promises_hold_on_a_dying_disk() {
    run_usual(0..3000, scenario::a_dying_disk);
}

#[test]
fn a_full_disk_drains_whatever_its_queue_has_been_through() {
    // In this one a ledger outgrows what the cursor planned for, as in about one seed of 2,000. If
    // the planted bug `late-snapshot` is missed, the seeds have shifted: find another that fails
    // with it.
    run(4636..4637, full_disk::simulate);
    let tally = run_usual(0..300, full_disk::simulate);
    assert_reached(&tally, &["kills", "Ack", "Cancel", "Seek", "dead letters on a full disk"]);
}

#[test]
fn a_full_disk_drains_with_priorities_tenants_and_limits() {
    // In these a loop of retries under a rate outgrows the reserve, unless the core prevents that.
    run([459, 515].into_iter(), full_disk::with_choices);
    let tally = run_usual(0..100, full_disk::with_choices);
    assert_reached(&tally, &["kills", "Ack", "Cancel", "Seek"]);
}

#[test]
fn space_comes_back_behind_a_starved_message() {
    let tally = run_usual(0..20, choosing::scripts::a_starved_message);
    assert_reached(&tally, &["kills", "power cuts", "compactions", "index sections deleted"]);
}

#[test]
fn a_delayed_message_that_a_power_cut_took_stops_no_reader() {
    assert_reached(&run_usual(0..20, choosing::scripts::a_lost_delay), &["lost"]);
}

#[test]
fn compaction_keeps_each_keys_newest_message_and_no_more() {
    let tally = run_usual(0..500, topics::compaction::simulate);
    let work = ["compactions", "tombstones gone", "discards", "switches", "seeks", "new groups"];
    assert_reached(&tally, &work);
    assert_reached(&tally, &topics::FAULTS);
}

#[test]
fn a_compacted_queue_takes_updates_without_end_in_bounded_space() {
    let tally = run_usual(0..24, topics::space::endless_updates);
    assert_reached(&tally, &["under max_bytes", "on a small disk", "ENOSPC"]);
}

#[test]
fn a_tombstone_and_a_discarded_message_go_in_one_collection() {
    run_usual(0..20, topics::space::prompt_removal);
}

#[test]
fn a_tombstone_outlasts_the_values_of_its_key() {
    let tally = run_usual(0..300, topics::space::a_deleted_key_stays_deleted);
    assert_reached(&tally, &["between the two"]);
}

#[test]
fn a_cause_has_one_effect_until_it_is_forgotten() {
    let tally = run_usual(0..500, topics::causes::simulate);
    let work = ["repeats", "repeats of what is pruned", "settled for good", "new starts", "seeks"];
    assert_reached(&tally, &work);
    assert_reached(&tally, &topics::FAULTS);
}

#[test]
fn a_cover_that_recovers_its_journal_loses_no_cause() {
    run_usual(0..100, topics::causes::a_recovery_within_a_cover);
}

#[test]
fn nothing_crosses_a_fence() {
    let tally = run_usual(0..200, topics::fences::simulate);
    assert_reached(&tally, &["stale writers", "stale readers", "readers at their bound"]);
    assert_reached(&tally, &topics::FAULTS);
}

#[test]
fn a_loan_has_one_holder_until_its_lease_ends() {
    let tally = run_usual(0..300, topics::loans::simulate);
    assert_reached(&tally, &["stale loans", "loans of the dead", "loans of an earlier boot"]);
    assert_reached(&tally, &topics::FAULTS);
}

#[test]
fn a_clock_that_was_set_back_lets_no_delayed_message_pass_an_older_one() {
    run_usual(0..3, choosing::scripts::a_delay_ahead_of_the_cursor);
}

#[test]
fn damage_is_not_taken_for_a_gap() {
    assert_reached(&run_usual(0..3, choosing::scripts::damage_behind_a_gap), &["compactions"]);
}

#[test]
fn a_waiting_reader_gets_a_message_as_soon_as_its_limit_allows() {
    let tally = run_usual(0..200, choosing::scripts::a_reader_that_waits_for_a_limit);
    assert_reached(&tally, &["acked", "died", "lifted", "the period passed"]);
}

#[test]
fn a_queue_of_version_1_opens_whole_after_a_death_at_any_step() {
    let tally = run_usual(0..4, migration::simulate);
    let endings = ["with room", "on a full disk", "deaths before the upgrade", "deaths after it"];
    assert_reached(&tally, &endings);
}

#[test]
fn the_reserve_follows_the_failures_of_messages_that_the_cursor_has_passed() {
    run_usual(0..3, full_disk::failures_before_the_disk_fills);
}

#[test]
fn a_dead_writers_copy_gives_its_space_back() {
    assert_reached(&run_usual(0..20, leftovers::simulate), &["warm", "cold"]);
}

#[test]
fn space_that_a_dead_writer_was_preparing_is_cut_off() {
    run_usual(0..20, leftovers::prepared_space);
}

#[test]
fn a_close_answers_for_a_write_that_races_it() {
    let tally = run_usual(0..300, threads::a_write_beside_a_close);
    assert_reached(&tally, &["written", "refused"]);
}

#[test]
fn every_thread_hears_of_a_failed_sync_that_lost_its_write() {
    let tally = run_usual(0..500, threads::a_failed_sync);
    assert_reached(&tally, &["lost"]);
}

#[test]
fn a_writer_that_sleeps_through_a_close_and_a_recovery_confirms_nothing_that_was_cut() {
    let tally = run_usual(0..300, threads::a_writer_that_sleeps_through_a_recovery);
    assert_reached(&tally, &["kept", "lost"]);
}

#[test]
fn a_stopped_opener_does_not_take_a_death_for_a_deleted_lock_file() {
    run_usual(0..30, races::a_stop_within_an_open);
}

#[test]
fn a_failed_write_is_refused_only_once_it_cannot_be_delivered() {
    let tally = run_usual(0..20, failed_writes::a_write_beside_a_stopped_sync);
    assert_reached(&tally, &["stalled", "stored"]);
    run_usual(0..10, failed_writes::an_ack_beside_a_stopped_sync);
}

#[test]
fn a_section_that_a_recovery_finds_cut_short_takes_no_more() {
    run_usual(0..20, failed_writes::damage_within_a_recovery);
}

#[test]
fn a_waiting_reader_soon_gets_what_is_new_and_what_the_dead_held() {
    run_usual(0..500, handover::simulate);
}

#[test]
fn a_waiting_reader_commits_what_a_dead_writer_left() {
    run_usual(0..500, handover::a_dead_writer);
}

#[test]
fn counts_survive_a_power_cut_after_a_seek() {
    run_usual(0..50, counts::a_seek_over_the_unsynced);
}

#[test]
fn an_open_recovers_a_failed_sync_beside_other_processes() {
    let tally = run_usual(0..100, recovery::simulate);
    assert_reached(&tally, &["cut", "written again"]);
    run_usual(0..100, recovery::a_bystander);
    run_usual(0..10, recovery::handles_that_missed_the_failure);
    run_usual(0..1000, recovery::an_eviction_within_a_recovery);
}

#[test]
fn a_write_that_recovers_confirms_nothing_that_was_cut() {
    let tally = run_usual(0..500, recovery::a_recovery_within_a_write);
    assert_reached(&tally, &["cut", "written again", "not confirmed"]);
}

#[test]
fn an_ack_that_recovers_leaves_the_ledger_sound() {
    run_usual(0..200, recovery::a_recovery_within_an_ack);
}

#[test]
fn a_snapshot_keeps_no_replacement_that_a_failed_sync_lost() {
    let tally = run_usual(0..300, recovery::a_snapshot_of_a_lost_replacement);
    assert_reached(&tally, &["cut"]);
}

#[test]
fn a_batch_in_parts_fails_if_another_recovers_between_them() {
    run_usual(0..50, recovery::a_failure_between_parts);
}

#[test]
fn rare_races_lose_nothing() {
    run_usual(0..1000, races::a_torn_batch);
    run_usual(0..100, races::a_seek_during_a_collection);
    run_usual(0..10, races::an_abandoned_batch);
    run_usual(0..20, races::a_repeat_behind_a_new_write);
    run_usual(0..20, races::a_write_during_a_flush);
    run_usual(0..2000, races::an_unfinished_queue);
}

#[test]
fn a_seed_takes_the_same_course_every_time() {
    assert_eq!(run(0..30, scenario::simulate), run((0..30).rev(), scenario::simulate));
}

#[test]
fn a_network_file_system_is_refused_and_left_untouched() {
    world(|world| (*world, world.network_file_system) = (World::new(0, false), Some("NFS")));
    Scheduler::run(|| {
        let opened = Setup::choose().open(Durability::Disk);
        assert!(matches!(opened, Err(Error::Unsupported(why)) if why.contains("(NFS)")));
    });
    assert_eq!(world(|world| (world.failure.take(), world.disk.names.len())), (None, 0));
}

#[test]
#[ignore = "runs for as long as STOWQ_SECONDS says"]
fn soak() {
    let (first, started) = (fastrand::u64(1 << 32..1 << 48), Instant::now());
    let seconds = number("STOWQ_SECONDS").unwrap_or(60);
    println!("from seed {first} on, for {seconds} s");
    for (simulate, until) in [
        (scenario::simulate as fn(), seconds / 2),
        (scenario::a_dying_disk, seconds * 4 / 5),
        (full_disk::with_choices, seconds),
    ] {
        run((first..).take_while(|_| started.elapsed().as_secs() < until), simulate);
    }
}
