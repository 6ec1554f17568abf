//! A worker's readers that ask before they claim a message of some kind.

use std::collections::BTreeSet;

use stowq_core::sys::{MILLISECOND, Micros};
use stowq_core::{Answer, Kinds, Offer, Policy, Reader, Result};

use crate::consuming::{Hand, returning_at_once};
use crate::message::{KINDS, Tenant};
use crate::model::Sure;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::worker::Worker;
use crate::world::{World, below, count, is_alive, one_in, pick, trace, world};

/// A reader, and what it has been told. It may forget any of that.
pub struct Asker {
    group: usize,
    reader: Reader,
    allowed: BTreeSet<&'static str>,
    blocks: Vec<(&'static str, Option<Tenant>, Micros)>,
}

impl Asker {
    fn pass_over(&mut self, kinds: Kinds<'static>, until: Micros) -> Result<()> {
        trace(format_args!("== pass over {kinds:?} until {until}"));
        self.reader.pass_over(kinds, until)?;
        self.allowed.remove(kinds.kind);
        self.blocks.retain(|&(kind, tenant, _)| (kind, tenant) != (kinds.kind, kinds.tenant));
        self.blocks.push((kinds.kind, kinds.tenant, until));
        Ok(())
    }
}

impl Worker {
    /// Takes a message as a worker of tasks does, or decides not to.
    pub fn ask(&mut self, group: usize) -> Result<Option<Hand>> {
        let known = self.askers.iter().position(|asker| asker.group == group);
        let mut asker = match known {
            Some(index) => self.askers.swap_remove(index),
            None => {
                let policy = Policy { asks: true, ..self.setup.policy.clone() };
                let Some(reader) = self.open_reader(group, policy)? else { return Ok(None) };
                self.common.borrow_mut().askers.push(reader.clone());
                Asker { group, reader, allowed: BTreeSet::new(), blocks: Vec::new() }
            }
        };
        let hand = self.negotiate(&mut asker);
        self.askers.push(asker);
        hand
    }

    fn negotiate(&mut self, asker: &mut Asker) -> Result<Option<Hand>> {
        let (group, mut permit) = (asker.group, None);
        if !asker.blocks.is_empty() && one_in(4) {
            let (kind, tenant, _) = pick(&asker.blocks);
            asker.pass_over(Kinds { kind, tenant }, 0)?;
        }
        for _ in 0..4 {
            let (mut call, until) = (self.model().begin_call(), self.lease_end());
            call.blocks.clone_from(&asker.blocks);
            let (mut offer, reader) = (None::<Box<Offer>>, &asker.reader);
            let claim = returning_at_once(|| reader.take(permit, BRIEFLY)).map(|it| match it {
                Answer::Claim(claim) => Some(claim),
                Answer::Offer(offered) => offer.replace(offered).and(None),
                Answer::Nothing => None,
            });
            let call = call.ended();
            let Some(offer) = offer.filter(|_| is_alive()) else {
                let hand = self.received((group, reader), (&call, 1), until, claim)?;
                if let Some(at) = hand.as_ref().map(Hand::first_position) {
                    count("claims by readers that ask");
                    self.check_leave(asker, permit, at);
                }
                return Ok(hand);
            };
            let (view, mut model) = (offer.record.view(), self.model());
            let at = view.position();
            trace(format_args!("== group {} offers {at}", GROUPS[group]));
            if !model.see(at, &view.item(), Sure::No) {
                break;
            }
            model.check_offer(group, &call, at, offer.is_expired);
            let (kind, tenant) = (model.message_at(at).kind, model.message_at(at).tenant);
            drop(model);
            let kinds = Kinds { kind, tenant: one_in(2).then_some(tenant) };
            match below(8) {
                _ if offer.is_expired => self.as_admin(|worker| worker.expire(group, &[at])),
                0 => {
                    asker.allowed.insert(kind);
                    asker.reader.allow(kind)?;
                }
                1 => asker.pass_over(kinds, Micros::MAX)?,
                2 => asker.pass_over(kinds, world(World::wall) + (MILLISECOND << below(8)))?,
                3 => permit = Some(Kinds { kind: pick(&KINDS), ..kinds }),
                _ => permit = Some(kinds),
            }
        }
        Ok(None)
    }

    fn check_leave(&self, asker: &Asker, permit: Option<Kinds<'_>>, at: u64) {
        let model = self.model();
        let Some(stored) = model.stored.get(&at) else { return };
        let message = &model.sent[stored.number].message;
        let is_permitted = permit.is_some_and(|Kinds { kind, tenant }| {
            kind == message.kind && tenant.is_none_or(|tenant| tenant == message.tenant)
        });
        require!(is_permitted || asker.allowed.contains(message.kind), "{at} is claimed unasked");
    }
}
