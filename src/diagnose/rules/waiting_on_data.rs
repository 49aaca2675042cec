//! Much of the step goes to waiting for the next batch.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, percent};
use crate::protocol::{Finding, Phase};

pub fn check(evidence: &Evidence) -> Option<(u32, f64)> {
    evidence.periods.iter().find_map(|stages| {
        let ranks = stages.values().flatten();
        let shares = ranks.filter_map(|rank| Some((rank.id, rank.share_over(Phase::Data, 0.2)?)));
        shares.max_by(|a, b| a.1.total_cmp(&b.1))
    })
}

pub fn describe((rank, share): (u32, f64), evidence: &Evidence) -> Finding {
    let message = format!("Rank {rank} waits for its data for {} of the step.", percent(share));
    let engine = "Put data.path on a local disk or tokenise it beforehand; in a data source of \
                  your own, prepare batches on another thread.";
    let python = "Raise the DataLoader's num_workers, or prepare the samples beforehand.";
    let finding = Finding { rank: Some(rank), ..finding(message, evidence.remedy(engine, python)) };
    finding.at(evidence.hot_lines(rank, Phase::Data).first().map(|line| &line.source))
}
