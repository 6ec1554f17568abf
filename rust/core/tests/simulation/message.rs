//! The messages that the workers send. Each can be told from every other by its body.

use stowq_core::sys::Micros;
use stowq_core::{Headers, Item};

pub type Tenant = Option<&'static str>;

pub const TENANTS: [Tenant; 4] = [None, Some("x"), Some("y"), Some("z")];
/// A message with no header is of the empty kind.
pub const KINDS: [&str; 3] = ["", "m", "n"];

#[derive(Default)]
pub struct Message {
    pub key: Option<String>,
    pub due: Option<Micros>,
    pub dedup_id: Option<String>,
    pub priority: i8,
    pub tenant: Tenant,
    pub expires: Option<Micros>,
    pub kind: &'static str,
    pub body: Vec<u8>,
}

impl Message {
    /// The body is `number`, and then `padding` bytes that follow from it.
    pub fn new(number: usize, padding: usize) -> Self {
        let mut body = number.to_le_bytes().to_vec();
        body.resize(body.len() + padding, number as u8);
        if number.is_multiple_of(2) {
            fastrand::Rng::with_seed(number as u64).fill(&mut body[size_of::<usize>()..]);
        }
        Self { body, ..Self::default() }
    }

    pub fn number_of(item: &Item<'_>) -> Option<usize> {
        item.body.first_chunk().copied().map(usize::from_le_bytes)
    }

    pub fn item(&self) -> Item<'_> {
        let (key, dedup_id) = (self.key.as_deref(), self.dedup_id.as_deref());
        let headers = Headers(match self.kind {
            "m" => b"\x04task\x01m",
            "n" => b"\x04task\x01n",
            _ => b"",
        });
        let Self { due, priority, tenant, expires, .. } = *self;
        Item { key, headers, due, dedup_id, priority, tenant, expires, ..Item::of(&self.body) }
    }
}
