//! Setting the stored options.
//!
//! An open may set an option that has no value yet, unless that could drop stored messages. Every
//! other change has to be asked for, with `configure`.

use crate::error::{Error, Result};
use crate::journal::options::{self, FENCE, FLOOR, KEEP_UNTIL_SET, Options, Overflow, PARTITIONS};
use crate::journal::{ITEMS, Journals, Limits, options_copy};
use crate::queue::state::{State, lookup};

/// Applies `changes`, which have passed `options::check`, for every process.
pub fn configure(state: &mut State, changes: &Options) -> Result<()> {
    let mut options = state.journals().manifest().options.clone();
    options.extend(changes.clone());
    // A tighter limit gives up messages, whose space a close should free.
    state.expect_garbage();
    store_options(state.journals_mut(), options)
}

/// Refuses from now on the writers and readers that know of fewer than `partitions`. Returns the
/// position from which that holds, or None if the topic has grown again since.
pub fn fence(state: &mut State, partitions: u64) -> Result<Option<u64>> {
    if state.journals().limits().partitions < partitions {
        let (count, end) = (partitions as i64, state.journals().tail(ITEMS).resume as i64);
        let changes = [(PARTITIONS.into(), Some(count)), (FENCE.into(), Some(end))].into();
        options::check(&changes)?;
        configure(state, &changes)?;
    }
    let fence = state.journals().manifest().options.get(FENCE).copied().flatten();
    let is_current = state.journals().limits().partitions == partitions;
    Ok(fence.filter(|_| is_current).map(|position| position as u64))
}

/// Stores the options that a handle was opened with, or refuses them if they conflict.
pub fn adopt_options(state: &mut State, given: &Options) -> Result<()> {
    let stored = &state.journals().manifest().options;
    let (in_effect, mut merged) = (options::in_effect(stored), stored.clone());
    for (name, &value) in given {
        if name == "keep" && in_effect[name] == Some(KEEP_UNTIL_SET) {
            merged.remove(name);
        } else if stored.contains_key(name) && in_effect[name] != value {
            return Err(Error::Invalid(format!(
                "the queue {} has {name}={}, not {}. Leave the option out, or change it for \
                     every process with configure",
                state.journals().control().dir.shown(),
                options::shown(name, in_effect[name]),
                options::shown(name, value),
            )));
        }
        merged.entry(name.clone()).or_insert(value);
    }
    let drops_for_room = Limits::new(&merged).overflow == Overflow::DropOldest;
    let can_drop = |name: &&String| match name.as_str() {
        _ if given[*name] == in_effect[*name] => false,
        "max_age" | "max_dead" => true,
        "overflow" | "max_items" | "max_bytes" => drops_for_room,
        _ => false,
    };
    if let Some(name) = given.keys().find(can_drop)
        && holds_messages(state)?
    {
        return Err(Error::Invalid(format!(
            "the queue {} holds messages, and {name}={} could drop some. If that is meant, \
                 set it with configure",
            state.journals().control().dir.shown(),
            options::shown(name, given[name]),
        )));
    }
    store_options(state.journals_mut(), merged)
}

fn holds_messages(state: &mut State) -> Result<bool> {
    let ids: Vec<_> = state.journals().manifest().ledgers().map(|ledger| ledger.id).collect();
    let mut held =
        if ids.is_empty() { state.journals_mut().count(ITEMS, 0..u64::MAX)? } else { 0 };
    for id in ids {
        held += state.with_group(id, |group, journals| {
            Ok(lookup::backlog(journals, group.ledger())? + group.ledger().dead_count())
        })?;
    }
    Ok(held > 0)
}

fn store_options(journals: &mut Journals, mut options: Options) -> Result<()> {
    if options != journals.manifest().options {
        carry_floor(journals, &mut options)?;
    }
    if options != journals.manifest().options {
        replace_options(journals, options)?;
    }
    options_copy::write(&journals.control().dir, &journals.manifest().options);
    Ok(())
}

/// Sets the floor in `options`, so that messages that `keep_items` has given up stay gone when it
/// is raised. The floor is left out once it has no effect.
fn carry_floor(journals: &mut Journals, options: &mut Options) -> Result<()> {
    // `Limits` applies `_keep_items` only if there is a floor.
    options.entry(FLOOR.into()).or_default().get_or_insert(0);
    let (old, new) = (*journals.limits(), Limits::new(options));
    let keeps_more = new.keep_items == 0 || new.keep_items > old.keep_items;
    let floor = new.floor.max(if keeps_more { journals.head()? } else { old.floor });
    let oldest = journals.manifest().journal(ITEMS).sections[0].first;
    match floor > oldest || new.keep_items > 0 {
        true => options.insert(FLOOR.into(), Some(floor as i64)),
        false => options.remove(FLOOR),
    };
    Ok(())
}

fn replace_options(journals: &mut Journals, options: Options) -> Result<()> {
    options_copy::remove(&journals.control().dir)?;
    // A longer `keep` or `dedup_window` needs records that a collection under way would delete.
    journals.rewind();
    let mut manifest = journals.manifest().clone();
    let (old, new) = (journals.limits(), Limits::new(&options));
    manifest.largest_item = manifest.largest_item.max(new.max_item_bytes);
    // A compacted queue's stamps have another meaning, which depends on `keep`.
    if old.is_compacted != new.is_compacted || new.is_compacted && old.keep != new.keep {
        let sections = manifest.journal_mut(ITEMS).sections.iter_mut();
        sections.for_each(|section| section.unsettled_since = None);
    }
    manifest.options = options;
    journals.replace_manifest(&manifest)?;
    journals.space().refit_reserve();
    Ok(())
}
