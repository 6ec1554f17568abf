//! Bytes whose checksums are right, and that make no sense.

use crate::Options;
use crate::journal::frame::{HEADER_BYTES, Header, ZSTD};
use crate::journal::{Journal, JournalId, Manifest, Page, Role, Section};

const TOO_HIGH: u64 = 1 << 62;

fn section(first: u64, end: u64, count: u64) -> Section {
    Section { end, count, ..Section::empty(first, first, 0) }
}

fn manifest() -> Manifest {
    let mut manifest = Manifest::new(Options::new(), vec![section(0, 10, 4), section(10, 12, 2)]);
    let (role, sections) = (Role::Standby, vec![section(0, 1, 1)]);
    manifest.journals.push(Journal { id: JournalId(1), slot: 1, role, section_limit: 0, sections });
    Manifest { next_journal: 2, ..manifest }
}

#[test]
fn a_manifest_is_refused_for_any_one_flaw() {
    let is_taken = |change: fn(&mut Manifest)| {
        let mut manifest = manifest();
        change(&mut manifest);
        Manifest::decode(&manifest.encode()) == Some(manifest)
    };
    assert!(is_taken(|m| (m.largest_item, m.ceiling) = (1 << 30, TOO_HIGH - 1)));
    assert!(is_taken(|m| (m.journals[1].slot, m.journals[0].sections[0].length) = (4095, 1 << 40)));
    let flaws: [fn(&mut Manifest); _] = [
        |m| _ = m.options.insert("overflow".into(), Some(3)),
        |m| m.largest_item = (1 << 30) + 1,
        |m| m.ceiling = TOO_HIGH,
        |m| m.pruned = TOO_HIGH,
        |m| m.next_journal = 1,
        |m| m.journals.clear(),
        |m| _ = m.journals.remove(0),
        |m| m.journals.push(Journal { slot: 2, ..m.journals[1].clone() }),
        |m| m.journals[1].slot = 0,
        |m| {
            m.journals.push(Journal { id: JournalId(2), ..m.journals[1].clone() });
            m.next_journal = 3;
        },
        |m| m.journals[1].slot = 4096,
        |m| m.journals[1].role = Role::Items,
        |m| m.journals[0].role = Role::Ids,
        |m| m.journals[1].sections.clear(),
        |m| m.journals[0].sections[0] = section(5, 4, 0),
        |m| m.journals[0].sections[0] = section(0, 11, 4),
        |m| m.journals[0].sections[0] = section(5, 10, 6),
        |m| m.journals[0].sections[1] = section(10, 12, 1),
        |m| m.journals[0].sections[1] = section(TOO_HIGH, TOO_HIGH, 0),
        |m| m.journals[0].sections[0].length = 31,
        |m| m.journals[0].sections[0].length = 1 << 48,
    ];
    for (index, flaw) in flaws.into_iter().enumerate() {
        assert!(!is_taken(flaw), "flaw {index}");
    }
}

#[test]
fn a_header_counts_only_in_its_place_and_within_bounds() {
    let parses = |header: Header, salt, offset| {
        let mut bytes = [0; HEADER_BYTES];
        header.stamp(&mut bytes, 7, 32);
        Header::parse(&bytes, salt, offset).is_some()
    };
    let sound = Header { count: 1, first: 5, durable: 5, ..Header::default() };
    assert!(parses(sound, 7, 32));
    assert!(!parses(sound, 8, 32));
    assert!(!parses(sound, 7, 33));
    assert!(!parses(Header { count: 0, ..sound }, 7, 32));
    assert!(!parses(Header { durable: 6, ..sound }, 7, 32));
    assert!(!parses(Header { first: TOO_HIGH, ..sound }, 7, 32));
}

#[test]
fn a_body_counts_only_if_it_is_what_its_header_says() {
    let plain = b"\x03one\x03two";
    let packed = |length: u32| {
        [&length.to_le_bytes()[..], &zstd::bulk::compress(plain, 1).unwrap()].concat()
    };
    let records = |count, flags, body: &[u8], max_body| {
        let mut page = Page::default();
        let is_added = page.add(&Header { count, flags, ..Header::default() }, body, max_body);
        assert_eq!(is_added, page.byte_length() > 0);
        page.len()
    };
    assert_eq!([1, 2, 3].map(|count| records(count, 0, plain, 8)), [0, 2, 0]);
    assert_eq!([7, 8, 9].map(|length| records(2, ZSTD, &packed(length), 99)), [0, 2, 0]);
    assert_eq!([7, 8].map(|max_body| records(2, ZSTD, &packed(8), max_body)), [0, 2]);
}

#[test]
fn a_frame_lies_within_its_section_and_after_the_last() {
    let spans =
        |first, count| section(0, 10, 4).spans(&Header { first, count, ..Header::default() }, 5);
    assert_eq!([spans(5, 5), spans(4, 5), spans(5, 6)], [true, false, false]);
}

#[test]
fn a_body_may_be_a_mebibyte_longer_than_the_largest_item() {
    assert_eq!(Manifest { largest_item: 7, ..manifest() }.max_body(), 7 + (1 << 20));
}
