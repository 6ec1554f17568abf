//! Loans: messages that a reader claims for a worker elsewhere, as over HTTP.
//!
//! A loan's claim belongs to no seat, so only its lease ends it, and any process can settle it.

use super::settle::{Verdict, record_verdict};
use super::terms::Policy;
use crate::control::Seat;
use crate::error::Result;
use crate::journal::JournalId;
use crate::ledger::Token;
use crate::queue::state::State;
use crate::queue::state::leases::{self, Probe};

/// What names one delivery of a lent message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loan {
    pub position: u64,
    pub token: u64,
    /// The monotonic clock at the claim. It tells the claim from one that has got its token again
    /// after a power cut.
    pub stamp: u64,
}

/// Applies `verdict` to each loan that is still good. Returns the indexes of the others.
pub fn settle_loans(
    state: &mut State,
    id: JournalId,
    (loans, policy): (&[Loan], &Policy),
    verdict: Verdict<'_>,
) -> Result<Vec<usize>> {
    let now = state.now();
    state.with_group(id, |group, journals| {
        leases::reclaim(group, journals, now, Probe::IfDue)?;
        let (mut good, mut lost) = (Vec::new(), Vec::new());
        for (index, &Loan { position, token, stamp }) in loans.iter().enumerate() {
            let (ledger, token) = (group.ledger(), Token(token));
            let is_good = ledger.entry(position).is_some_and(|entry| entry.token() == Some(token))
                && ledger
                    .hold(token)
                    .is_some_and(|it| (it.seat, it.reader) == (Seat::NOBODY, stamp));
            if is_good { good.push((token.0, position)) } else { lost.push(index) }
        }
        good.sort_unstable();
        good.dedup();
        for claim in good.chunk_by(|one, other| one.0 == other.0) {
            let runs: Vec<_> = claim.iter().map(|&(_, position)| position..position + 1).collect();
            record_verdict((group, journals, now), (policy, Token(claim[0].0)), &runs, verdict);
        }
        Ok(lost)
    })
}
