//! Compares the checksums that two replicas took at the same steps.

use crate::protocol::Checksum;

pub struct ReplicaPair<'a> {
    pub rank: u32,
    pub other_rank: u32,
    /// The checksums of the steps that both ranks have, oldest first.
    pub checks: Vec<(&'a Checksum, &'a Checksum)>,
}

/// The latest checks in a row that all have a symptom.
pub struct Streak {
    pub rank: u32,
    pub other_rank: u32,
    pub first_step: u64,
    /// The last step that was checked and did not have the symptom.
    pub last_good_step: Option<u64>,
}

impl ReplicaPair<'_> {
    /// `has_symptom` gives `None` for checksums that cannot tell.
    pub fn streak(
        &self,
        fewest: usize,
        has_symptom: fn(&Checksum, &Checksum) -> Option<bool>,
    ) -> Option<Streak> {
        let known = self.checks.iter().filter_map(|(a, b)| Some((a.step, has_symptom(a, b)?)));
        let mut newest_first = known.rev().peekable();
        let bad: Vec<_> = std::iter::from_fn(|| newest_first.next_if(|it| it.1)).collect();
        Some(Streak {
            rank: self.rank,
            other_rank: self.other_rank,
            first_step: bad.last().filter(|_| bad.len() >= fewest)?.0.max(1),
            last_good_step: newest_first.next().map(|(step, _)| step),
        })
    }
}

impl Streak {
    /// Only some steps are checked, so the start may be known only within a range.
    pub fn since(&self) -> String {
        let (first, earliest) =
            (self.first_step, self.last_good_step.unwrap_or(0).saturating_add(1));
        match earliest >= first {
            true => format!("since step {first}"),
            false => format!("since a step from {earliest} to {first}"),
        }
    }
}
