//! A second copy of the stored options, for the repair of a manifest.
//!
//! The copy may be missing, but never out of date: it is deleted before the options change.

use super::frame;
use super::options::{self, Options};
use crate::error::Result;
use crate::sys::{Access, Dir};

pub const OPTIONS: &str = "options";
const MAGIC: &[u8; 8] = b"stowqopt";
const MAX_BYTES: u64 = 4096;

/// None if it is missing or damaged.
pub fn read(dir: &Dir) -> Option<Options> {
    let bytes = dir.open(OPTIONS, Access::Read).ok()??.read(0..MAX_BYTES).ok()?;
    let (checked, crc) = bytes.split_last_chunk()?;
    let encoded = checked.strip_prefix(MAGIC).filter(|_| frame::crc(checked).to_le_bytes() == *crc);
    postcard::from_bytes(encoded?).ok().filter(|options| options::check(options).is_ok())
}

/// Brings the copy up to the manifest's `options`. It is not synced, since every open calls this.
pub fn write(dir: &Dir, options: &Options) {
    if read(dir).as_ref() != Some(options) {
        let mut bytes = postcard::to_extend(options, MAGIC.to_vec()).expect("a vector grows");
        bytes.extend(frame::crc(&bytes).to_le_bytes());
        let _ = dir.create(OPTIONS, Access::Replace).and_then(|file| file.write(&bytes, 0));
    }
}

pub fn remove(dir: &Dir) -> Result<()> {
    dir.remove(OPTIONS)?;
    dir.sync()
}
