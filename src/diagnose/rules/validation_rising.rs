//! The loss on held-out data has turned upward.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::profile::MetricPoint;
use crate::protocol::{Finding, VALIDATION_LOSS};

/// The latest two losses must both be this much above the lowest, since one may be noise.
const LEAST_RISE: f64 = 1.01;

/// The lowest loss and the latest.
pub fn check<'a>(evidence: &Evidence<'a>) -> Option<[&'a MetricPoint; 2]> {
    let series = evidence.profile.metrics.series.get(VALIDATION_LOSS)?;
    let (earlier, latest) = series.split_last_chunk::<2>()?;
    let lowest = MetricPoint::lowest(earlier)?;
    latest.iter().all(|it| it.value.0 > LEAST_RISE * lowest.value.0).then_some([lowest, &latest[1]])
}

pub fn describe([lowest, latest]: [&MetricPoint; 2], _: &Evidence) -> Finding {
    let message = format!(
        "The validation loss has risen from {:.4} after step {} to {:.4} after step {}.",
        lowest.value.0, lowest.step, latest.value.0, latest.step
    );
    let remedy = "Export the checkpoint named `best`, and next time train for less, lower \
        optimizer.lr or add data.";
    Finding { step: Some(lowest.step), ..finding(message, remedy) }
}
