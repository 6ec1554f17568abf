//! One seed: a few phases of work and faults, and then the final audit.

use std::cell::RefCell;
use std::rc::Rc;

use crate::audit::{damage, run_solo};
use crate::model::Model;
use crate::setup::{Setup, choose_odds, choose_odds_of_a_dying_disk};
use crate::windows;
use crate::worker::{SharedModel, Worker};
use crate::world::{Odds, Scheduler, below, count, cut_power, one_in, trace, world};

/// Workers come and go, until enough have or the power fails.
fn phase(shared: &SharedModel, odds: Odds) {
    let mut scheduler = Scheduler::default();
    trace(format_args!("#### {odds:?}"));
    world(|world| world.odds = odds);
    let (at_once, mut lives) = (1 + below(4), 2 + below(3));
    loop {
        while lives > 0 && scheduler.alive() < at_once {
            let shared = shared.clone();
            scheduler.spawn(move || Worker::live(&shared));
            lives -= 1;
        }
        if !scheduler.turn() {
            break;
        }
    }
    shared.borrow_mut().free_all();
    if world(|world| world.is_power_cut) || one_in(3) {
        cut_power();
        shared.borrow_mut().lose_the_unsynced();
    }
    world(|world| {
        world.stop_scanning();
        (world.odds, world.disk.capacity, world.has_failed_a_call) = (Odds::CALM, None, false);
        world.has_failed_a_cut_with_no_reserve = false;
    });
}

pub fn simulate() {
    simulate_with(choose_odds);
}

pub fn a_dying_disk() {
    simulate_with(choose_odds_of_a_dying_disk);
}

fn simulate_with(choose_odds: fn() -> Odds) {
    let setup = Rc::new(if one_in(3) { Setup::choose() } else { Setup::choose().with_choices() });
    trace(format_args!("#### {setup:?}"));
    world(|world| {
        world.disk.copies_on_write = world.one_in(4);
        world.max_bytes = setup.option("max_bytes");
        world.may_complete = setup.choices.completes;
        world.has_limit = world.max_bytes.or(setup.option("max_items")).is_some();
    });
    windows::in_some_seeds();
    let shared = Rc::new(RefCell::new(Model::new(setup.clone())));
    for _ in 0..1 + below(3) {
        phase(&shared, choose_odds());
        // The index is only a cache, so nothing may come of its loss.
        if one_in(4) && damage("index") {
            count("damage to the index");
        }
        // Otherwise the recovery is left to the next phase, and its faults.
        if one_in(3) {
            run_solo(&shared, Worker::audit);
        }
    }
    run_solo(&shared, Worker::stir_up);
    if !setup.drops && one_in(4) {
        damage("items");
        shared.borrow_mut().may_be_damaged = true;
        run_solo(&shared, Worker::drain_damaged);
    } else {
        run_solo(&shared, Worker::drain);
    }
}
