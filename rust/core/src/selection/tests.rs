//! Several selections share one ledger through random work. Each choice is compared with a search
//! of all the messages, and the history with what fairness and the limits promise.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::{Lane, Next, Runs, Scope, Selection};
use crate::control::Seat;
use crate::ledger::{Change, Event, Hold, Ledger, Name, TenantLimits};
use crate::sys::Micros;

const HOLD: Hold = Hold {
    seat: Seat(1),
    reader: 0,
    since: 0,
    max_attempts: None,
    holds_key: false,
    counts_deaths: false,
    quarantined: false,
};

/// A selection, and how much it has been told.
#[derive(Default)]
struct Process {
    selection: Selection,
    known: usize,
    next_change: u64,
    blocks: BTreeMap<Scope, Micros>,
}

#[derive(Default)]
struct World {
    ledger: Ledger,
    /// Each position's lane.
    messages: Vec<Lane>,
    now: Micros,
    limits: TenantLimits,
    held: BTreeSet<u64>,
    starts: Vec<(Micros, Name)>,
    /// For each message that could be taken: the tenants that were served before it meanwhile.
    overtaken_by: BTreeMap<u64, BTreeSet<Name>>,
}

impl World {
    fn apply(&mut self, event: Event<'_>) {
        self.ledger.apply(&event, 0).unwrap_or_else(|| panic!("{event:?} does not fit"));
    }

    fn is_limited(&self, tenant: Name) -> bool {
        let held = self.held.iter().filter(|&&at| self.messages[at as usize].tenant == tenant);
        let within = |period| self.starts.iter().filter(move |it| it.0 > self.now - period);
        self.limits.concurrency.is_some_and(|most| held.count() >= most as usize)
            || self.limits.rate.is_some_and(|(most, period)| {
                within(period).filter(|it| it.1 == tenant).count() >= most as usize
            })
    }

    /// Every message that the process may take.
    fn available(&self, process: &Process) -> Vec<(u64, Lane)> {
        let is_blocked = |scope| process.blocks.get(&scope).is_some_and(|&until| until > self.now);
        let all = (0..).zip(self.messages.iter().copied());
        all.filter(|&(at, _)| self.ledger.is_untouched(at) || self.ledger.is_ready(at))
            .filter(|(_, it)| !is_blocked(Scope::Kind(it.kind)))
            .filter(|(_, it)| !is_blocked(Scope::KindOfTenant(it.kind, it.tenant)))
            .filter(|(_, it)| !self.is_limited(it.tenant))
            .collect()
    }

    fn search(&self, process: &Process) -> Next {
        let best = self.available(process).into_iter().min_by_key(|&(at, lane)| {
            let ticket =
                self.ledger.tenants().ticket(lane.priority, lane.tenant).unwrap_or_default();
            (-lane.priority, (at, u64::MAX).max((ticket.end, ticket.order)), at)
        });
        best.map_or(Next::Nothing, |(at, lane)| Next::Message(lane, at))
    }

    /// Tells the process what `Lanes` would.
    fn catch_up(&self, process: &mut Process) {
        let Process { selection, known, next_change, .. } = process;
        let (ledger, kept) = (&self.ledger, self.ledger.changes());
        let changes: Vec<Change> = match *next_change < kept.start {
            true => {
                selection.unblock_tenants(false);
                (0..self.messages.len() as u64).map(Change::Ready).collect()
            }
            false => (*next_change..kept.end).map(|number| ledger.change(number)).collect(),
        };
        for change in changes {
            match change {
                Change::Ready(at) if ledger.is_ready(at) => {
                    selection.add_entry(self.messages[at as usize], at, ledger);
                }
                Change::Ready(_) => {}
                Change::Limits => selection.unblock_tenants(false),
                Change::Freed(tenant) => selection.unblock(Scope::Tenant(tenant)),
            }
        }
        let mut lanes = BTreeMap::<Lane, Runs>::new();
        for (at, &lane) in (0..).zip(&self.messages).skip(*known) {
            lanes.entry(lane).or_default().push(at..at + 1);
        }
        for (lane, runs) in lanes {
            selection.add(lane, Runs::from_bytes(&runs.into_bytes(), &(0..u64::MAX)), ledger);
        }
        (*known, *next_change) = (self.messages.len(), kept.end);
        selection.advance_to(self.now);
    }

    fn receive(&mut self, process: &mut Process) {
        self.catch_up(process);
        let token = self.ledger.totals().next_token;
        let next = process.selection.next(&self.ledger, token, self.now, None);
        assert_eq!(next, self.search(process));
        let Next::Message(lane @ Lane { tenant, .. }, position) = next else { return };
        self.check_turn(process, lane, position);
        let is_entry = !self.ledger.is_untouched(position);
        self.apply(Event::Open { token, hold: HOLD });
        self.apply(match is_entry {
            true => Event::Claim { token, position, lease_end: None },
            false => Event::Pick { token, position, since: 0 },
        });
        self.held.insert(position);
        if self.limits.concurrency.is_some() {
            self.apply(Event::Count { position, tenant });
        }
        if self.limits.rate.is_some() {
            self.starts.push((self.now, tenant));
            self.apply(Event::Begin { tenant, time: self.now });
        }
        let (end, selection) = (self.messages.len() as u64, &mut process.selection);
        let turn = selection.end_turn(lane, is_entry, end, (&self.ledger, token));
        let events = selection.stale_tickets(&self.ledger, None).into_iter().chain(turn);
        events.for_each(|event| self.apply(event));
    }

    /// No tenant has two new messages delivered while one of another tenant could go throughout,
    /// unless that tenant is served in between.
    fn check_turn(&mut self, process: &Process, served: Lane, position: u64) {
        let could_go: BTreeMap<u64, Lane> = self.available(process).into_iter().collect();
        let is_served =
            |lane: &Lane| (lane.priority, lane.tenant) == (served.priority, served.tenant);
        self.overtaken_by.retain(|at, _| could_go.get(at).is_some_and(|lane| !is_served(lane)));
        for (at, lane) in
            could_go.iter().filter(|it| it.1.priority == served.priority && !is_served(it.1))
        {
            let is_first = self.overtaken_by.entry(*at).or_default().insert(served.tenant);
            assert!(is_first || !self.ledger.is_untouched(position), "{lane:?} has lost a turn");
        }
    }

    fn reload(&mut self) {
        self.ledger.forget_tickets();
        let mut events = Vec::new();
        self.ledger.snapshot("", |event| events.push(postcard::to_allocvec(&event).unwrap()));
        events.iter().for_each(|bytes| self.apply(Event::decode(bytes).unwrap()));
    }
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (priorities, tenants, kinds) = (rng.i8(1..4), [2, 5, 200][rng.usize(..3)], rng.u64(1..4));
    let draw_lane = |rng: &mut Rng| Lane {
        priority: rng.i8(0..priorities) - 1,
        tenant: Name(rng.u64(..tenants)),
        kind: Name(rng.u64(..kinds)),
    };
    let (mut world, mut processes) = (World::default(), <[Process; 3]>::default());
    world.ledger.keep_changes();
    for _ in 0..500 {
        let process = &mut processes[rng.usize(..3)];
        let (lane, held) = (draw_lane(&mut rng), rng.choice(&world.held).copied());
        let anywhere = rng.u64(..=world.messages.len() as u64);
        match (rng.u8(..40), held) {
            (0..3, _) => world.messages.extend(vec![lane; rng.usize(1..8)]),
            (3..6, _) => world.messages.extend((0..5).map(|_| draw_lane(&mut rng))),
            (6..16, Some(first)) => {
                world.apply(Event::Ack { first, count: 1 });
                world.held.remove(&first);
            }
            (16..18, Some(position)) => {
                world.apply(Event::Release { position, due: None });
                world.held.remove(&position);
            }
            (18, _)
                if world.ledger.is_untouched(anywhere + 1)
                    && anywhere + 1 < world.messages.len() as u64 =>
            {
                world.apply(Event::Cancel { position: anywhere + 1 });
            }
            (19..22, _) => world.now += rng.i64(0..6),
            (22, _) => {
                let scopes = [Scope::Kind(lane.kind), Scope::KindOfTenant(lane.kind, lane.tenant)];
                let (scope, until) = (scopes[rng.usize(..2)], world.now + rng.i64(0..12));
                process.selection.block(scope, until);
                process.blocks.insert(scope, until);
            }
            (23, None) => {
                let rate = rng.bool().then(|| (rng.u32(1..4), 10));
                world.limits =
                    TenantLimits { rate, concurrency: rng.bool().then(|| rng.u32(1..3)) };
                world.starts.retain(|_| rate.is_some());
                world.apply(Event::Limit { limits: world.limits });
            }
            (24, _) if rng.bool() => world.reload(),
            (25, _) if rng.bool() => *process = Process::default(),
            (26, _) => process.selection.prune(&world.ledger),
            _ => world.receive(process),
        }
    }
}

#[test]
fn the_choice_is_that_of_a_full_search_and_is_fair() {
    for seed in 0..300 {
        let outcome = std::panic::catch_unwind(|| run(seed));
        assert!(outcome.is_ok(), "with the seed {seed}");
    }
}

#[test]
fn tenants_that_are_done_are_forgotten() {
    let mut world = World::default();
    let mut process = Process::default();
    world.limits = TenantLimits { rate: Some((5, 10)), concurrency: Some(1) };
    world.apply(Event::Limit { limits: world.limits });
    let empty = world.ledger.weight();
    let lanes = (1..=100).map(|tenant| Lane { tenant: Name(tenant), ..Lane::default() });
    world.messages.extend(lanes.cycle().take(300));
    for _ in 0..=300 {
        world.receive(&mut process);
        if let Some(first) = world.held.pop_first() {
            world.apply(Event::Ack { first, count: 1 });
        }
    }
    assert_eq!(world.ledger.totals().acked, 300);
    assert!(world.ledger.weight() > empty);
    world.ledger.forget_starts(10);
    assert_eq!(world.ledger.weight(), empty);
    assert!(process.selection.bundles.is_empty() && !process.selection.has_blocks());
}

#[test]
fn runs_give_back_what_was_pushed() {
    for seed in 0..200 {
        let (mut rng, mut runs, mut plain) = (Rng::with_seed(seed), Runs::default(), Vec::new());
        let mut end = 0_u64;
        for _ in 0..40 {
            let start: u64 = end + [0, 1, 70, 1 << 40][rng.usize(..4)];
            end = start + [0, 1, 1, 200][rng.usize(..4)];
            runs.push(
                start.saturating_sub(u64::from(plain.last() == Some(&start.wrapping_sub(1))))..end,
            );
            plain.extend(start..end);
            if let Some(&skip) = rng.choice(&plain).filter(|_| rng.u8(..9) == 0) {
                runs.skip_to(skip);
                plain.retain(|&position| position >= skip);
            }
            assert!(runs.clone().flatten().eq(plain.iter().copied()), "with the seed {seed}");
        }
    }
}
