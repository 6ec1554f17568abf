//! Finding a header among other bytes.

use std::sync::Arc;

use crate::journal::frame::{FrameReader, HEADER_BYTES, Header, MAGIC};
use crate::sys::{Access, Dir, DirFile, Real};

const SALT: u64 = 7;

/// A file of `filler` up to `offset`, and then one frame with a body of `length` bytes.
fn file_with_frame(filler: u8, offset: u64, length: u32) -> DirFile {
    let place = tempfile::tempdir().unwrap();
    let dir = Dir::new(Arc::new(Real::open(place.path(), false).unwrap()));
    let mut bytes = vec![filler; offset as usize + HEADER_BYTES + length as usize];
    let header = Header { count: 1, length, ..Header::default() };
    header.stamp(&mut bytes[offset as usize..], SALT, offset);
    let file = dir.create("section", Access::Create).unwrap();
    file.write(&bytes, 0).unwrap();
    file
}

#[test]
fn a_header_is_found_wherever_the_reads_end() {
    for (filler, offset) in (0..200).flat_map(|offset| [(0, offset), (MAGIC, offset)]) {
        let file = file_with_frame(filler, offset, 0);
        let found_before = |end| {
            let mut frames = FrameReader::new(&file, SALT, file.length().unwrap(), 0, 64);
            frames.search(0..end, |_| true).unwrap().map(|(offset, _)| offset)
        };
        assert_eq!([found_before(offset + 1), found_before(offset)], [Some(offset), None]);
    }
}

#[test]
fn a_length_past_either_limit_is_not_believed() {
    let file = file_with_frame(0, 0, 100);
    let is_believed = |limit, max_body| {
        FrameReader::new(&file, SALT, limit, max_body, 0).header(0).unwrap().is_some()
    };
    assert_eq!(
        [is_believed(140, 100), is_believed(139, 100), is_believed(140, 99)],
        [true, false, false]
    );
}
