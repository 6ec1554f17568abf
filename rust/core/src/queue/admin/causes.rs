//! Both ends of a cause. The queue that has the event names it by its group's epoch, and says when
//! it is settled for good. The queue that has the effects remembers them until then.

use crate::control::Wait;
use crate::error::Result;
use crate::journal::{ITEMS, Journals};
use crate::ledger::Event;
use crate::queue::state::State;
use crate::queue::state::causes::Causes;
use crate::queue::store::Store;
use crate::sys::Micros;

/// What a queue has stored for one event.
pub struct Effects {
    /// Each one's number and position.
    pub stored: Vec<(u64, u64)>,
    /// The highest offset of the event's source that has any.
    pub last_offset: Option<u64>,
}

pub fn epoch(store: &Store, name: &str, known: u64, wait: &Wait<'_>) -> Result<u64> {
    let (epoch, receipt) = store.locked(wait, |state| {
        let id = state.group_id(name)?;
        let epoch = state.with_group(id, |group, journals| {
            if group.ledger().epoch() == 0 {
                journals.upgrade_format()?;
                group.record(Event::Epoch { epoch: journals.control().sys().random().max(1) });
            }
            Ok(group.ledger().epoch())
        })?;
        Ok((epoch, (epoch != known).then(|| state.journals_mut().receipt(id, u64::MAX))))
    })?;
    receipt.map_or(Ok(()), |receipt| store.await_durable(receipt, wait))?;
    Ok(epoch)
}

/// Whether any of the queue's messages can have been named as a cause. A ledger that cannot be read
/// does not count.
pub fn has_an_epoch(state: &mut State) -> bool {
    let ids: Vec<_> = state.journals().manifest().ledgers().map(|ledger| ledger.id).collect();
    ids.into_iter().any(|id| {
        state.journals().is_consistent()
            && matches!(state.with_group(id, |group, _| Ok(group.ledger().epoch())), Ok(1..))
    })
}

pub fn settled(
    store: &Store,
    (name, epoch): (&str, u64),
    positions: &[u64],
    wait: &Wait<'_>,
) -> Result<Vec<u64>> {
    let (settled, receipt) = store.locked(wait, |state| {
        let Some(id) = state.journals().manifest().group(name) else {
            return Ok((positions.to_vec(), None));
        };
        let settled: Vec<u64> = state.with_group(id, |group, _| {
            let ledger = group.ledger();
            let is_settled = |&at: &u64| {
                ledger.epoch() != epoch || ledger.entry(at).is_none() && !ledger.is_untouched(at)
            };
            Ok(positions.iter().copied().filter(is_settled).collect())
        })?;
        let receipt = (!settled.is_empty()).then(|| state.journals_mut().receipt(id, u64::MAX));
        Ok((settled, receipt))
    })?;
    receipt.map_or(Ok(()), |receipt| store.await_durable(receipt, wait))?;
    Ok(settled)
}

/// Runs `step` under the lock, on causes that are up to date.
pub fn caught_up<T>(
    store: &Store,
    wait: &Wait<'_>,
    mut step: impl FnMut(&mut Journals, &Causes, Micros) -> Result<T>,
) -> Result<T> {
    store.in_steps(wait, |state| {
        let (now, (journals, causes)) = (state.now(), state.causes());
        causes.catch_up(journals)?.then(|| step(journals, causes, now)).transpose()
    })
}

pub fn effects(store: &Store, (source, offset): (u64, u64), wait: &Wait<'_>) -> Result<Effects> {
    let (effects, receipt) = caught_up(store, wait, |journals, causes, _| {
        let stored = causes.effects(source, offset);
        // Its writer may have died before the sync, and the caller is about to commit the event.
        let end = stored.iter().map(|effect| effect.1 + 1).max();
        let receipt = end.map(|end| journals.receipt(ITEMS, end));
        Ok((Effects { stored, last_offset: causes.last_offset(source) }, receipt))
    })?;
    receipt.map_or(Ok(()), |receipt| store.await_durable(receipt, wait))?;
    Ok(effects)
}
