//! Whether the queue keeps to `max_items` and `max_bytes`, and refuses nothing that fits.

use stowq_core::{Result, Stage};

use crate::model::is_cache_lost;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::worker::{Worker, outcome};
use crate::world::{count, has_happened, world};

impl Worker {
    /// After a write that `began` then. Only an admin change may take a group past the limit.
    pub fn check_max_items(&self, began: u64) {
        let Some(most) = self.setup.option("max_items") else { return };
        let group = GROUPS[self.pick_group()];
        let Ok((_, backlog)) = outcome("backlog", self.queue.backlog(group, BRIEFLY)) else {
            return;
        };
        let model = self.model();
        if !(model.is_administering || model.administered_at > began || is_cache_lost()) {
            if backlog == most {
                count("writes up to max_items");
            }
            require!(backlog <= most, "max_items is {most}, and {group} has {backlog} to settle");
        }
    }

    /// A write is refused exactly if some group is at `max_items`. Nobody else may be running.
    pub fn probe_max_items(&mut self) -> Result<()> {
        let Some(most) = self.setup.option("max_items") else { return Ok(()) };
        if self.setup.drops || self.setup.option("max_bytes").is_some() {
            return Ok(());
        }
        let (longest, batch) = (self.longest_backlog()?, self.compose(1, false));
        self.store(batch.clone());
        let is_refused = self.model().sent[batch.start].is_refused;
        // Messages may expire while the write waits.
        let is_right = is_refused == (longest >= most)
            || !is_refused && self.setup.choices.expiries > 0 && self.longest_backlog()? <= most;
        require!(is_right, "{longest} of {most}, refused: {is_refused}");
        Ok(())
    }

    fn longest_backlog(&self) -> Result<u64> {
        let mut groups = self.live_groups().into_iter();
        groups
            .try_fold(0, |most, group| Ok(self.queue.backlog(GROUPS[group], BRIEFLY)?.1.max(most)))
    }

    /// What a write drops for room is older than all that still waits. Nobody else may be running.
    pub fn probe_drop_oldest(&mut self) -> Result<()> {
        let drops = self.setup.option("overflow") == Some(2);
        if !drops
            || self.setup.option("max_items").is_none()
            || self.setup.option("max_age").is_some()
        {
            return Ok(());
        }
        let waiting = |worker: &Self, mut positions: Vec<u64>| {
            for at in std::mem::take(&mut positions) {
                let stage = worker.queue.progress(GROUPS[0], at, BRIEFLY)?.map(|it| it.stage);
                positions
                    .extend(matches!(stage, Some(Stage::Ready | Stage::Delayed)).then_some(at));
            }
            Result::Ok(positions)
        };
        let model = self.model();
        let lasting = model.stored.keys().filter(|&&at| model.message_at(at).expires.is_none());
        let lasting = lasting.copied().collect();
        drop(model);
        let before = waiting(self, lasting)?;
        self.store(self.compose(5, false));
        let after = waiting(self, before.clone())?;
        require!(before.ends_with(&after), "drop_oldest leaves {after:?} of {before:?}");
        if !after.is_empty() && after.len() < before.len() {
            count("drops of the oldest");
        }
        Ok(())
    }

    /// What `max_bytes` is held against is what the disk has.
    pub fn check_disk_bytes(&self) -> Result<()> {
        let counted = self.queue.stats(GROUPS[0], BRIEFLY)?.disk_bytes as usize;
        let used = world(|world| world.disk.used());
        // A fault can prevent or undo the cut that takes the prepared space off a sealed section.
        let may_have_zeros =
            self.model().has_lost_writes || has_happened("EIO") || has_happened("refused cuts");
        // Blocks for `marks`, which may not exist, and for the manifest, which is estimated.
        let is_near = counted <= used + 3 * 4096 && (counted >= used || may_have_zeros);
        require!(is_near, "the queue takes {used} bytes, and counts {counted}");
        Ok(())
    }
}
