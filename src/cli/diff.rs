//! `dstop diff`: what changed between two runs, and a gate on the step time.

use std::path::{Path, PathBuf};

use super::output::print;
use crate::error::Failure;
use crate::export::diff::{Comparison, report};
use crate::fs::bad_file;
use crate::profile::Snapshot;
use crate::store::Stored;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// The baseline: a snapshot, a recording, or a run's folder
    a: PathBuf,
    /// What to compare with it
    b: PathBuf,
    /// Exit with code 1 if B's step is slower than A's by more than this, as in 5%
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_over: Option<f64>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let open = |path: &Path| {
        let snapshot = Stored::open(path)?.last_snapshot();
        if args.fail_over.is_some() && snapshot.steps.is_empty() {
            return Err(bad_file(path, "holds no step, so --fail-over has no time to compare"));
        }
        Ok(snapshot)
    };
    let (before, after) = (open(&args.a)?, open(&args.b)?);
    let comparison = Comparison::new(&before, &after);
    let (a, b) = (heading(&args.a, &before), heading(&args.b, &after));
    print(&format!("A: {a}\nB: {b}\n\n{}", report(&comparison, &before, &after)))?;

    let Some((step, allowed)) = comparison.step.zip(args.fail_over) else { return Ok(()) };
    if let Some(failure) = &after.failure {
        return Err(Failure::run(printable(&format!("B's run failed: {failure}"))));
    }
    let (before, after) = (step.before as f64, step.after as f64);
    if 100.0 * (after - before) <= allowed * before {
        return Ok(());
    }
    let slower = 100.0 * (after - before) / before;
    let doubt = if step.within_noise { "; that is within the noise of these runs" } else { "" };
    Err(Failure::run(format!(
        "B's step is {slower:.1}% slower, over the {allowed}% allowed{doubt}"
    )))
}

fn heading(path: &Path, snapshot: &Snapshot) -> String {
    let failed = if snapshot.failure.is_some() { "failed " } else { "" };
    printable(&format!("{}, {failed}at step {}", path.display(), snapshot.step)).into()
}

/// A bare 0.05 could mean 5% or 0.05%, so the sign is required.
fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
    number
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("write a percentage with its sign, as in 5%")
}
