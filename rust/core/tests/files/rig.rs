//! A queue in a temporary directory. It has no thread, so nothing happens but what a test does.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use stowq_core::sys::Real;
use stowq_core::{
    BatchLimit, Error, Item, Options, Policy, Queue, Result, Settings, Start, Stats, Verdict,
    WaitOptions, Which, Write,
};
use tempfile::TempDir;

pub const NOW: WaitOptions<'static> = WaitOptions::NO_WAIT;
pub const GROUP: &str = "workers";
pub const SECTION_HEADER: u64 = 32;
pub const FRAME_HEADER: u64 = 40;

pub fn options(given: &[(&str, i64)]) -> Options {
    given.iter().map(|&(name, value)| (name.to_owned(), Some(value))).collect()
}

pub fn settings(given: &[(&str, i64)]) -> Settings {
    Settings { options: options(given), groups: vec![GROUP.into()], ..Settings::default() }
}

/// Bytes that follow from `seed`, and that no compression shortens.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub struct Place(TempDir);

impl Place {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn sys(&self) -> Real {
        Real::open(self.0.path(), true).unwrap()
    }

    pub fn try_open(&self, settings: Settings) -> Result<Queue> {
        Queue::open_on(Arc::new(self.sys()), settings, NOW)
    }

    pub fn open(&self, given: &[(&str, i64)]) -> Queue {
        self.try_open(settings(given)).unwrap()
    }

    /// The files whose names start so, in order.
    pub fn files(&self, prefix: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.path()).unwrap().map(io::Result::unwrap);
        let wanted =
            entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with(prefix));
        let mut paths: Vec<_> = wanted.map(|entry| entry.path()).collect();
        paths.sort();
        paths
    }

    pub fn newest(&self, prefix: &str) -> PathBuf {
        self.files(prefix).pop().unwrap()
    }

    pub fn lengths(&self, prefix: &str) -> Vec<u64> {
        self.files(prefix).iter().map(|path| length(path)).collect()
    }

    /// What a kill would leave now.
    pub fn copy(&self) -> Self {
        let copy = Self::new();
        for path in self.files("") {
            fs::copy(&path, copy.0.path().join(path.file_name().unwrap())).unwrap();
        }
        copy
    }
}

pub fn length(path: &Path) -> u64 {
    path.metadata().unwrap().len()
}

fn edit(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

pub fn resize(path: &Path, length: u64) {
    edit(path).set_len(length).unwrap();
}

pub fn flip(path: &Path, offset: u64) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset as usize] ^= 1;
    io::Write::write_all(&mut edit(path), &bytes).unwrap();
}

/// Each frame's bytes and positions, by the format's description.
pub fn frames(path: &Path) -> Vec<(Range<u64>, Range<u64>)> {
    let (bytes, mut frames, mut at) = (fs::read(path).unwrap(), Vec::new(), SECTION_HEADER);
    while let Some(header) = bytes[at as usize..].first_chunk::<40>().filter(|h| h[15] == 0xf7) {
        let number = |field: &[u8]| field.iter().rfold(0, |n, &byte| n << 8 | u64::from(byte));
        let [length, count, first] = [8..12, 12..14, 16..24].map(|field| number(&header[field]));
        frames.push((at..at + FRAME_HEADER + length, first..first + count));
        at += FRAME_HEADER + length;
    }
    frames
}

pub fn batch(bodies: &[Vec<u8>]) -> Write {
    let mut write = Write::default();
    bodies.iter().for_each(|body| write.push(&Item::of(body)).unwrap());
    write
}

pub fn store(queue: &Queue, bodies: &[Vec<u8>]) {
    queue.store(&mut batch(bodies), NOW).unwrap();
}

pub fn enqueue(queue: &Queue, body: &[u8]) -> u64 {
    queue.enqueue(&Item::of(body), NOW).unwrap()
}

pub fn body_at(queue: &Queue, position: u64) -> Vec<u8> {
    queue.record(position, NOW).unwrap().unwrap().view().item().body.to_vec()
}

pub fn stats(queue: &Queue) -> Stats {
    queue.stats(GROUP, NOW).unwrap()
}

/// The positions that a replay reads, and those that it reports as damaged.
pub fn survey(queue: &Queue) -> (Vec<u64>, Vec<u64>) {
    let replay = queue.replay(Start::Earliest, false, NOW).unwrap();
    let (mut sound, mut damaged) = (Vec::new(), Vec::new());
    loop {
        match replay.next(NOW) {
            Ok(Some(record)) => sound.push(record.view().position()),
            Ok(None) => return (sound, damaged),
            Err(Error::Corrupt(damage)) => damaged.extend(damage.positions),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Gives every ready message the verdict for its position.
pub fn judge_all(queue: &Queue, verdict: impl Fn(u64) -> Verdict<'static>) {
    let reader = queue.reader(GROUP, Policy::default(), NOW).unwrap();
    while let Some(claim) =
        reader.receive(BatchLimit { items: 100, bytes: u64::MAX }, 0, NOW).unwrap()
    {
        for index in 0..claim.len() {
            claim.settle(Which::One(index), verdict(claim.position(index)), NOW).unwrap();
        }
    }
}
