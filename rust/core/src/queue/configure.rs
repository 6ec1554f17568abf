//! Setting the stored options: once by an open, and after that only on purpose.

use super::handle::Queue;
use super::state::State;
use crate::control::Patience;
use crate::error::{Error, Result};
use crate::journal::options::{self, FLOOR, KEEP_UNTIL_SET, Options, Overflow};
use crate::journal::{ITEMS, Limits, options_copy};

impl State {
    /// Takes the options that a handle was opened with.
    pub fn adopt_options(&mut self, given: &Options) -> Result<()> {
        let stored = &self.journals.manifest.options;
        let (in_effect, mut merged) = (options::in_effect(stored), stored.clone());
        for (name, &value) in given {
            if name == "keep" && in_effect[name] == Some(KEEP_UNTIL_SET) {
                merged.remove(name);
            } else if stored.contains_key(name) && in_effect[name] != value {
                return Err(Error::Invalid(format!(
                    "the queue {} has {name}={}, not {}. Leave the option out, or change it for \
                     every process with configure",
                    self.journals.control.dir.shown(),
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
            && self.holds_messages()?
        {
            return Err(Error::Invalid(format!(
                "the queue {} holds messages, and {name}={} could drop some. If that is meant, \
                 set it with configure",
                self.journals.control.dir.shown(),
                options::shown(name, given[name]),
            )));
        }
        self.store_options(merged)
    }

    fn holds_messages(&mut self) -> Result<bool> {
        let ids: Vec<_> = self.journals.manifest.ledgers().map(|ledger| ledger.id).collect();
        let mut held = if ids.is_empty() { self.journals.count(ITEMS, 0..u64::MAX)? } else { 0 };
        for id in ids {
            held += self.with_group(id, |group, journals| {
                Ok(journals.backlog(&group.ledger)? + group.ledger.dead_count())
            })?;
        }
        Ok(held > 0)
    }

    /// Keeps gone what is gone, and leaves the option out once it has no effect.
    fn carry_floor(&mut self, options: &mut Options) -> Result<()> {
        // `_keep_items` binds only beside it.
        options.entry(FLOOR.into()).or_default().get_or_insert(0);
        let (old, new) = (self.journals.limits, Limits::new(options));
        let keeps_more = new.keep_items == 0 || new.keep_items > old.keep_items;
        let floor = new.floor.max(if keeps_more { self.journals.head()? } else { old.floor });
        let oldest = self.journals.manifest.journal(ITEMS).sections[0].first;
        match floor > oldest || new.keep_items > 0 {
            true => options.insert(FLOOR.into(), Some(floor as i64)),
            false => options.remove(FLOOR),
        };
        Ok(())
    }

    fn store_options(&mut self, mut options: Options) -> Result<()> {
        if options != self.journals.manifest.options {
            self.carry_floor(&mut options)?;
        }
        if options != self.journals.manifest.options {
            self.replace_options(options)?;
        }
        options_copy::write(&self.journals.control.dir, &self.journals.manifest.options);
        Ok(())
    }

    fn replace_options(&mut self, options: Options) -> Result<()> {
        options_copy::remove(&self.journals.control.dir)?;
        // A longer `keep` or `dedup_window` wants what a prune under way has given up.
        self.journals.rewind();
        let mut manifest = self.journals.manifest.clone();
        manifest.largest_item = manifest.largest_item.max(Limits::new(&options).max_item_bytes);
        manifest.options = options;
        self.journals.replace_manifest(&manifest)?;
        self.journals.refit_reserve();
        Ok(())
    }
}

impl Queue {
    /// Every stored option, with the defaults filled in.
    pub fn options(&self, patience: Patience<'_>) -> Result<Options> {
        let (local, wait) = self.enter(patience)?;
        local.store.locked(&wait, |state| Ok(options::in_effect(&state.journals.manifest.options)))
    }

    pub fn configure(&self, changes: &Options, patience: Patience<'_>) -> Result<()> {
        options::check(changes)?;
        let (local, wait) = self.enter(patience)?;
        local.store.locked(&wait, |state| {
            let mut options = state.journals.manifest.options.clone();
            options.extend(changes.clone());
            // A tighter limit gives up messages, whose space a close should free.
            state.has_settled = true;
            state.store_options(options)
        })
    }
}
