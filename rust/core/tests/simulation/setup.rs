//! What a seed chooses: the queue's options, the readers' terms, and the faults of each phase.

use std::sync::Arc;
use std::time::Duration;

use stowq_core::sys::{MILLISECOND, Micros, SECOND};
use stowq_core::{Durability, Options, Policy, Queue, Result, Retry, Settings, WaitOptions};

use crate::message::{KINDS, Message, TENANTS};
use crate::system::System;
use crate::windows::choose_scans;
use crate::world::{Odds, World, below, one_in, pick, world};

/// The first one or two are made with the queue. The rest may come and go.
pub const GROUPS: [&str; 4] = ["a", "b", "c", "d"];
/// Longer than any seed runs, clock steps included.
pub const LONG: Micros = 100_000 * SECOND;
pub const BRIEFLY: WaitOptions<'static> = WaitOptions::up_to(Duration::from_millis(30));

/// What makes another message than the oldest the next. By default nothing does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Choices {
    /// One message in so many has a priority and a tenant, or an expiry. Zero is none.
    pub lanes: u32,
    pub expiries: u32,
    pub priorities: &'static [i8],
    pub tenants: usize,
    pub has_kinds: bool,
    pub limits: bool,
    pub completes: bool,
}

impl Choices {
    pub fn choose() -> Self {
        Self {
            lanes: pick(&[0, 1, 1, 1, 1, 8]),
            expiries: pick(&[0, 0, 2, 8]),
            priorities: pick(&[&[0][..], &[0, 0, 1], &[-100, 0, 7, 100]]),
            tenants: pick(&[1, 2, 4, 4]),
            has_kinds: one_in(3),
            limits: one_in(2),
            completes: one_in(6),
        }
    }

    pub fn are_any(&self) -> bool {
        self.tenants > 0
    }

    pub fn label(&self, mut message: Message) -> Message {
        if one_in(self.lanes) {
            message.priority = pick(self.priorities);
            message.tenant = pick(&TENANTS[..self.tenants]);
        }
        if one_in(self.expiries) {
            let lifetime = if one_in(4) { LONG / 10 } else { 250 << below(16) };
            message.expires = Some(world(World::wall) + lifetime);
        }
        if self.has_kinds {
            message.kind = pick(&KINDS);
        }
        message
    }
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub options: Options,
    pub first_groups: usize,
    pub policy: Policy,
    /// Whether a limit drops messages.
    pub drops: bool,
    pub administers: bool,
    pub seeks: bool,
    pub dedups_for_long: bool,
    pub keys: usize,
    pub largest_body: usize,
    pub choices: Choices,
}

impl Setup {
    pub fn choose() -> Self {
        let mut options = Options::new();
        let mut maybe = |odds, name: &str, values: &[i64]| {
            one_in(odds)
                .then(|| pick(values))
                .inspect(|&v| _ = options.insert(name.into(), Some(v)))
        };
        maybe(1, "section_bytes", &[1024, 1024, 2048, 8192, 200_000]);
        maybe(5, "items_per_section", &[1, 3, 10]);
        maybe(16, "compression", &[1]);
        maybe(8, "keep", &[50 * MILLISECOND, 2 * SECOND]);
        let window = maybe(1, "dedup_window", &[LONG, LONG, 100 * MILLISECOND]);
        let has_cap = maybe(4, "max_bytes", &[64_000, 100_000, 250_000]).is_some()
            | maybe(8, "max_items", &[8, 30]).is_some();
        let drops = (maybe(1, "overflow", &[0, 1, 2]) == Some(2) && has_cap)
            | maybe(16, "max_age", &[200 * MILLISECOND, 3 * SECOND]).is_some()
            | maybe(16, "max_dead", &[0, 2]).is_some();
        let attempts = pick(&[None, None, Some(1), Some(3)]);
        let retry = Retry { attempts, delay: MILLISECOND, max_delay: SECOND, ..Retry::default() };
        let lease = pick(&[None, None, None, Some(2 * MILLISECOND), Some(100 * MILLISECOND)]);
        Self {
            options,
            first_groups: pick(&[1, 1, 2]),
            policy: Policy { lease, retry, holds_key: one_in(4), ..Policy::default() },
            drops,
            administers: one_in(2),
            seeks: one_in(2),
            dedups_for_long: window == Some(LONG),
            keys: pick(&[0, 0, 2, 6]),
            largest_body: if one_in(20) { 30_000 } else { pick(&[40, 400, 1500]) },
            choices: Choices::default(),
        }
    }

    pub fn with_choices(mut self) -> Self {
        self.choices = Choices::choose();
        self.options.extend(self.choices.has_kinds.then(|| ("_kinds".into(), Some(1))));
        self
    }

    pub fn option(&self, name: &str) -> Option<u64> {
        self.options.get(name).copied().flatten().map(|value| value as u64)
    }

    pub fn open(&self, durability: Durability) -> Result<Queue> {
        let settings = Settings {
            durability,
            page_cache: pick(&[0, 4096, 4 << 20]),
            write_buffer: 2048,
            groups: GROUPS[..self.first_groups].iter().map(|&name| name.into()).collect(),
            options: self.options.clone(),
            ..Settings::default()
        };
        Queue::open_on(Arc::new(System::default()), settings, BRIEFLY)
    }
}

/// Each kind of fault is often left out, since one kind can hide what another would show.
pub fn choose_odds() -> Odds {
    let has_bad_disk = one_in(2);
    let on_bad_disk = |choices: &[u32]| if has_bad_disk { pick(choices) } else { 0 };
    Odds {
        switch: 1 << below(7),
        stop: pick(&[0, 300, 3000]),
        kill: pick(&[0, 400, 2000]),
        power_cut: pick(&[0, 1500, 5000]),
        clock_step: pick(&[0, 0, 500]),
        full_disk: on_bad_disk(&[0, 0, 400]),
        failed_call: on_bad_disk(&[0, 60, 400]),
        failed_sync: on_bad_disk(&[0, 10, 50]),
        short_call: pick(&[0, 10]),
        evicts: one_in(3),
        scan: choose_scans(),
        ..Odds::CALM
    }
}

/// Faults come so thick that one meets the recovery of another, or a leader's stop or death.
pub fn choose_odds_of_a_dying_disk() -> Odds {
    Odds {
        switch: 1 << below(4),
        stop: pick(&[0, 60, 300]),
        kill: pick(&[0, 80, 200, 1000]),
        power_cut: pick(&[0, 0, 0, 600]),
        full_disk: pick(&[0, 0, 0, 100]),
        failed_call: pick(&[0, 0, 25, 100]),
        failed_sync: pick(&[0, 4, 8, 16, 32]),
        stir: pick(&[4, 16, 64]),
        evicts: !one_in(4),
        scan: choose_scans(),
        ..Odds::CALM
    }
}
