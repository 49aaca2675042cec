//! The host waits for the GPU many times a step, and the GPU then idles until it gets more work.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::protocol::{Fact, Finding, SyncLine};

/// Logging a few figures of each micro-batch stays below this many waits on any one line.
const FEWEST_PER_MICRO_BATCH: u64 = 10;

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(u32, u64, &'a SyncLine)> {
    evidence.facts.iter().find_map(|&(rank, fact)| {
        let Fact::HostSyncs { step, micro_batches, lines } = fact else { return None };
        let is_frequent =
            |it: &&SyncLine| it.count / micro_batches.max(&1) >= FEWEST_PER_MICRO_BATCH;
        Some((rank, *step, lines.first().filter(is_frequent)?))
    })
}

pub fn describe((rank, step, line): (u32, u64, &SyncLine), _: &Evidence) -> Finding {
    let message = format!(
        "In step {step}, rank {rank} waited for its GPU {} times at {}, in `{}`. Each wait empties \
         the GPU's queue, so it idles until the host has launched more.",
        line.count,
        line.source.short(),
        line.operation
    );
    let remedy = "Keep those values on the GPU, and read them all at once.";
    Finding { rank: Some(rank), ..finding(message, remedy) }.at(Some(&line.source))
}
