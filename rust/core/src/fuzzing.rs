//! The bodies of the targets in `rust/fuzz`. Each makes the checksums right, as no fuzzer would,
//! so that its input reaches the code behind them.

use std::sync::{Arc, LazyLock};

use crate::journal::frame::{self, HEADER_BYTES, Header};
use crate::journal::section::{self, SECTION_HEADER_BYTES};
use crate::journal::{Found, Limits, MAX_POSITION, Manifest, Section, SectionReader, scan};
use crate::ledger::{Event, Ledger, Totals};
use crate::queue::{CauseRecord, IndexRecord, KeptId};
use crate::selection::Runs;
use crate::sys::{Access, Dir, DirFile, Real};
use crate::{Item, Options};

/// The fuzzer is told to fail any allocation that is much larger.
const MAX_BODY: u64 = 64 * 1024;

pub fn manifest(contents: &[u8]) {
    let envelope = Manifest::new(Options::new(), Vec::new()).encode();
    let mut bytes = [&envelope[..12], contents].concat();
    bytes.extend(frame::crc(&bytes).to_le_bytes());
    if let Some(manifest) = Manifest::decode(&bytes) {
        Limits::new(&manifest.options);
        assert!(manifest.file_names().all(|name| section::parse_name(&name).is_some()));
        assert_eq!(Manifest::decode(&manifest.encode()), Some(manifest));
    }
}

pub fn record(bytes: &[u8]) {
    let _ = postcard::from_bytes::<KeptId<'_>>(bytes);
    let _ = postcard::from_bytes::<CauseRecord<'_>>(bytes);
    let _ = postcard::from_bytes::<IndexRecord<'_>>(bytes);
    // An index's lists of positions.
    let runs = Runs::from_bytes(bytes, &(0..MAX_POSITION));
    assert!(Runs::from_bytes(&runs.clone().into_bytes(), &(0..MAX_POSITION)).eq(runs));
    let _ = str::from_utf8(bytes).map(section::parse_name);
    if let Some(item) = Item::parse(bytes) {
        assert!(item.headers.count() <= bytes.len());
        let mut again = Vec::new();
        item.put_head(&mut again);
        again.extend_from_slice(item.body);
        assert_eq!(Item::parse(&again), Some(item));
    }
}

/// Whatever events the ledger takes, its snapshot loads and says the same.
pub fn ledger(mut bytes: &[u8]) {
    let (mut ledger, mut at) = (Ledger::default(), 0);
    while let Ok((event, rest)) = postcard::take_from_bytes::<Event<'_>>(bytes) {
        // A seek takes memory for each held message, as the claim did that holds them.
        let is_huge = matches!(event, Event::Seek { .. }) && ledger.in_flight() > 10_000;
        if is_huge || ledger.apply(&event, at).is_none() {
            return;
        }
        (bytes, at) = (rest, at + 1);
    }
    // No queue counts so far, and a snapshot that does is taken for damage.
    let &Totals { cursor, next_token, acked, dead_lettered, .. } = ledger.totals();
    if [cursor, next_token.0, acked, dead_lettered].iter().any(|&count| count >= MAX_POSITION) {
        return;
    }
    let mut copy = Ledger::default();
    ledger.snapshot("", |event| copy.apply(&event, 0).expect("a snapshot's events fit"));
    for position in ledger.touched().take(200) {
        assert_eq!(copy.entry(position), ledger.entry(position));
        ledger.held_followers(position);
    }
    assert_eq!((copy.floor(), copy.first_ready()), (ledger.floor(), ledger.first_ready()));
    let ahead = |it: &Ledger| (it.ahead().first(), it.ahead().last(), it.expired(), it.epoch());
    assert_eq!(ahead(&copy), ahead(&ledger));
    let (tenants, copied) = (ledger.tenants(), copy.tenants());
    assert_eq!(copied.limits(), tenants.limits());
    for (priority, tenant) in tenants.with_tickets() {
        assert_eq!(copied.ticket(priority, tenant), tenants.ticket(priority, tenant));
    }
}

fn scratch_file() -> DirFile {
    static DIR: LazyLock<Dir> = LazyLock::new(|| {
        Dir::new(Arc::new(Real::open(&std::env::temp_dir(), false).expect("it exists")))
    });
    let name = format!("stowq-fuzz-{}", std::process::id());
    let file = DIR.create(&name, Access::Replace).expect("it is writable");
    DIR.discard(&name);
    file
}

/// Makes a short input into a body of any size, which may be a true zstd frame.
fn as_body(input: &[u8], padding: u8, packs: bool) -> Vec<u8> {
    let mut body = Vec::new();
    if let padding @ 1.. = usize::from(padding.saturating_sub(128)).pow(2) * 5 {
        frame::put_varint(&mut body, padding as u64);
        body.resize(body.len() + padding, 1);
    }
    body.extend_from_slice(input);
    if packs {
        let packed = zstd::bulk::compress(&body, 1).expect("anything compresses");
        body = [&(body.len() as u32).to_le_bytes()[..], &packed].concat();
    }
    body
}

/// Each piece of input is seven bytes that make a header, and then a body.
fn as_frames(mut input: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; SECTION_HEADER_BYTES as usize];
    while let Some((&[length, padding, count, flags, first, durable, harm], rest)) =
        input.split_first_chunk()
        && bytes.len() < 1 << 20
    {
        let body;
        (body, input) = rest.split_at(rest.len().min(length.into()));
        let body = &as_body(body, padding, harm == 5);
        let header = Header {
            body_crc: frame::crc(body) ^ u32::from(harm == 1),
            length: if harm >= 224 { 1 << (harm - 224) } else { body.len() as u32 },
            count: if harm == 2 { u16::MAX } else { count.into() },
            flags,
            first: u64::from(first) << if harm == 3 { 54 } else { 0 },
            durable: durable.into(),
            time: harm.into(),
        };
        let offset = bytes.len();
        bytes.resize(offset + HEADER_BYTES, 0);
        header.stamp(&mut bytes[offset..], u64::from(harm == 4), offset as u64);
        bytes.extend_from_slice(body);
    }
    bytes
}

/// Recovers a section, and then reads all of it, in order and to its end.
pub fn section(input: &[u8]) {
    let (file, empty) = (scratch_file(), Section::empty(0, 0, 0));
    file.write(&as_frames(input), 0).expect("there is room");
    let scanned = scan::scan(Some(&file), &empty, empty.start(), u64::MAX, 0, MAX_BODY).unwrap();
    let whole = Section { end: 1 << 20, length: scanned.file_length, ..empty };
    for section in [scanned.section, whole] {
        let (mut file, mut position) = (SectionReader::new(file.clone(), MAX_BODY), 0);
        file.locate_time(&section, 100).unwrap();
        assert!(file.runs(&section).unwrap().is_sorted_by(|a, b| a.end < b.start));
        while position < section.end {
            let next = match file.read(&section, position, None).unwrap() {
                Found::Page(page) => {
                    assert!(
                        page.iter_from(position).map(|r| r.position).is_sorted_by(|a, b| a < b)
                    );
                    page.next.position
                }
                Found::Damage(damage) => damage.positions.end,
                Found::Nothing => break,
            };
            assert!(next > position, "a reader would stay at {position} for ever");
            position = next;
        }
    }
}
