//! The retry policy: how often a failed message is delivered again, and after how long.

use crate::error::{Error, Result};
use crate::sys::{Micros, SECOND};

#[derive(Clone, Debug, PartialEq)]
pub struct Retry {
    /// None retries for ever.
    pub attempts: Option<u32>,
    pub delay: Micros,
    pub factor: f64,
    pub max_delay: Micros,
    pub jitter: f64,
    /// Exact waits, in place of the four above.
    pub delays: Option<Vec<Micros>>,
}

impl Default for Retry {
    /// The waits add up to 34 minutes, which outlasts most outages.
    fn default() -> Self {
        let max_delay = 3600 * SECOND;
        Self {
            attempts: Some(12),
            delay: SECOND,
            factor: 2.0,
            max_delay,
            jitter: 0.1,
            delays: None,
        }
    }
}

impl Retry {
    pub fn with_delays(delays: Vec<Micros>) -> Self {
        let attempts = Some(u32::try_from(delays.len() + 1).unwrap_or(u32::MAX));
        Self { attempts, jitter: 0.0, delays: Some(delays), ..Self::default() }
    }

    pub fn check(&self) -> Result<()> {
        let problem = if self.attempts == Some(0) {
            "attempts must be at least 1, or None to retry for ever"
        } else if !(self.factor >= 1.0 && self.factor.is_finite()) {
            "factor must be 1 or more"
        } else if !(0.0..=1.0).contains(&self.jitter) {
            "jitter must be a fraction from 0 to 1"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem.into()))
    }

    /// The wait after `attempt` has failed, or None if it was the last.
    pub fn wait_after(&self, attempt: u32, random: u64) -> Option<Micros> {
        if self.attempts.is_some_and(|last| attempt >= last) {
            return None;
        }
        let failures_before = attempt.saturating_sub(1);
        if let Some(delays) = &self.delays {
            return delays.get(failures_before as usize).copied();
        }
        let growth = self.factor.powf(failures_before.into()).min(f64::MAX);
        let wait = (self.delay as f64 * growth).min(self.max_delay as f64);
        // The top 53 bits of `random`, as a number from -1 to 1.
        let spread = (random >> 11) as f64 / (1_u64 << 52) as f64 - 1.0;
        Some((wait * (1.0 + self.jitter * spread)).round() as Micros)
    }
}
