//! A process's coming and going: finding or making the queue, taking a seat, and leaving it clean.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use super::store::Store;
use super::tidy::Effort;
use crate::control::{CONTROL, Control, Door, Entry, LOCK, Patience, Wait};
use crate::error::{Error, Result};
use crate::journal::manifest::MANIFEST;
use crate::journal::marks::{self, MARKS};
use crate::journal::options::Options;
use crate::journal::options_copy::OPTIONS;
use crate::journal::section::{self, SECTION_HEADER_BYTES};
use crate::journal::{ITEMS, Journals, Manifest, RESERVE, create_section};
use crate::sys::{Access, Dir, PerProcess, Real, unpoisoned};

type Stores = Mutex<HashMap<(u64, u64), Weak<Store>>>;

static STORES: PerProcess<Stores> = PerProcess::new();

fn no_queue(dir: &Dir) -> Error {
    Error::NotFound(format!("there is no queue at {}: check the path", dir.shown()))
}

/// Refuses a directory that is no queue and may not become one. It changes nothing.
pub fn check_directory(dir: &Dir, create: bool) -> Result<()> {
    dir.check_file_system()?;
    let names = dir.list()?;
    if let Some(bytes) = Manifest::read_bytes(dir).ok().flatten()
        && Manifest::envelope(&bytes).is_some()
    {
        return match Manifest::load(dir) {
            Err(newer @ Error::Unsupported(_)) => Err(newer),
            _ => Ok(()),
        };
    }
    if names.iter().any(|name| section::parse_name(name).is_some()) {
        return Ok(());
    }
    let is_harmless = |name: &str| name.starts_with('.') || name == "lost+found" || name == LOCK;
    match names.iter().filter(|name| !is_harmless(name)).min() {
        _ if !create => Err(no_queue(dir)),
        None => Ok(()),
        Some(name) => Err(Error::Invalid(format!(
            "{} is no queue, and holds other files, such as {name:?}. Give the queue a new or an \
             empty directory",
            dir.shown()
        ))),
    }
}

/// Whether no queue was ever completed here. A maker that died leaves one empty section at most.
fn is_unmade(dir: &Dir) -> Result<bool> {
    for name in dir.list()? {
        let is_of_a_queue = match section::parse_name(&name) {
            Some(("items", 0, _)) => {
                dir.create(&name, Access::Read)?.length()? > SECTION_HEADER_BYTES
            }
            Some(_) => true,
            None => [MANIFEST, CONTROL, MARKS].contains(&name.as_str()),
        };
        if is_of_a_queue {
            return Ok(false);
        }
    }
    Ok(true)
}

fn make(dir: &Dir, options: &Options) -> Result<Manifest> {
    dir.checked("sync the directories above", dir.sys.sync_ancestors())?;
    let manifest = Manifest::new(options.clone(), vec![create_section(dir, "items", 0, None)?]);
    dir.sync()?;
    manifest.stage(dir)?;
    Manifest::install(dir)?;
    Ok(manifest)
}

fn open_cold(dir: &Dir, create: Option<&Options>) -> Result<Journals> {
    let manifest = match Manifest::load(dir) {
        Err(Error::Corrupt(_)) if is_unmade(dir)? => {
            make(dir, create.ok_or_else(|| no_queue(dir))?)?
        }
        loaded => loaded?,
    };
    // The last to rename a manifest may have died before this. Nothing may be deleted on its word
    // until it is on disk, and a `control` that outlived the first one would pass for damage.
    dir.sync()?;
    // The directory's rights may have changed, or an earlier release made the files.
    manifest.file_names().for_each(|name| dir.sys.share(&name));
    [MANIFEST, MARKS, RESERVE, OPTIONS, CONTROL, LOCK].iter().for_each(|name| dir.sys.share(name));
    let control = match Control::rebuild(dir, manifest.slots()) {
        Err(Error::DiskFull(_)) => {
            dir.discard(RESERVE);
            dir.sync()?;
            Control::rebuild(dir, manifest.slots())?
        }
        rebuilt => rebuilt?,
    };
    let mut journals = Journals::new(Arc::new(control), manifest);
    journals.recover()?;
    journals.control.publish();
    Ok(journals)
}

impl Store {
    /// Takes a seat. With `create`, a missing queue is made with those options.
    pub fn open(dir: &Dir, create: Option<&Options>, patience: Patience<'_>) -> Result<Self> {
        check_directory(dir, create.is_some())?;
        let wait = Wait::new(&*dir.sys, patience);
        let door = Door::acquire(dir, &wait)?;
        let opened = door.enter(&wait).and_then(|entry| match entry {
            Entry::Cold => {
                open_cold(dir, create).and_then(|journals| door.share().map(|()| journals))
            }
            Entry::Warm => Ok(Journals::new(Arc::new(Control::attach(dir)?), Manifest::load(dir)?)),
        });
        // Before the door opens, or the next to come would find the directory in sole use.
        opened.map(Self::new).inspect_err(|_| dir.sys.release())
    }

    fn add_user(known: Option<&Weak<Self>>) -> Option<Arc<Self>> {
        let one_more = |users| (users > 0).then_some(users + 1);
        known?.upgrade().filter(|store| store.users.fetch_update(SeqCst, SeqCst, one_more).is_ok())
    }

    /// This process's store for the directory, opened now unless another handle has it.
    pub fn join(real: Real, create: Option<&Options>, patience: Patience<'_>) -> Result<Arc<Self>> {
        let (identity, stores) = (real.identity(), STORES.get_or_default());
        let dir = Dir { sys: Arc::new(real) };
        let known = Self::add_user(unpoisoned(stores).get(&identity));
        if let Some(store) = known {
            // The files may have been changed behind the store's back.
            return Manifest::load(&dir).inspect_err(|_| store.leave(patience)).map(|_| store);
        }
        let store = Arc::new(Self::open(&dir, create, patience)?);
        let mut stores = unpoisoned(stores);
        if let Some(earlier) = Self::add_user(stores.get(&identity)) {
            drop(stores);
            store.leave(patience);
            return Ok(earlier);
        }
        stores.retain(|_, store| store.strong_count() > 0);
        stores.insert(identity, Arc::downgrade(&store));
        drop(stores);
        store.join_the_rounds().inspect_err(|_| store.leave(patience))?;
        Ok(store)
    }

    /// The last handle to leave gives up the seat.
    pub fn leave(&self, patience: Patience<'_>) {
        if self.users.fetch_sub(1, SeqCst) > 1 {
            return;
        }
        self.stopping.store(true, SeqCst);
        self.leave_the_rounds();
        self.wait_for_the_janitor();
        self.stop_watching();
        // Nothing that was promised depends on this: the next open recovers from its absence.
        let door = self.put_in_order(patience);
        let items = self.control.slot(0);
        *unpoisoned(&self.last_seen) = Some((items.durable(), items.failures()));
        self.control.close();
        drop(door);
        self.private_state().forget();
    }

    fn put_in_order(&self, patience: Patience<'_>) -> Result<Door<'_>> {
        let (wait, seat) = (self.unless_stalled(patience), self.control.seat);
        let (has_settled, items) = self.locked(&wait, |state| {
            let _ =
                state.release_the_closed().and_then(|()| state.remove_ownerless_groups(Some(seat)));
            Ok((state.has_settled, state.journals.promise(ITEMS)))
        })?;
        let mut chores = self.await_durable(items, &wait);
        if has_settled {
            chores = chores.and_then(|()| self.tidy(Effort::Thorough, &wait).map(drop));
        }
        if let Err(given_up @ (Error::Stalled(_) | Error::Interrupted)) = chores {
            return Err(given_up);
        }
        let marks = self.locked(&wait, |state| Ok(state.journals.new_marks()))?;
        let dir = &self.control.dir;
        let door = Door::acquire(dir, &Wait::strict(&*dir.sys, Wait::STALL));
        let is_last = door.as_ref().is_ok_and(|door| door.leave().unwrap_or(false));
        if !is_last || self.locked(&wait, |state| state.journals.close_cleanly()).is_err() {
            let _ = marks::write(&self.control, &marks);
        }
        door
    }
}
