//! A run in plain lines, for logs and for the moments before and after the screen.

use std::fs;
use std::path::{Path, PathBuf};

use super::marks::Marks;
use crate::profile::{Rates, Snapshot};
use crate::protocol::{Progress, RunInfo};
use crate::units;

/// `step 412/2000  loss 3.2140  612 ms/step  142 tok/s  70.1 GFLOP/s  eta 14m 05s  epoch 0.82`.
pub fn step_line(snapshot: &Snapshot) -> String {
    let total = snapshot.run.total_steps;
    let (last, rates) = (snapshot.steps.last(), &snapshot.rates);
    let step_ns = rates.step_ns.map(|time| time.mean);
    let left = total.map(|total| total.saturating_sub(snapshot.step)).filter(|left| *left > 0);
    let parts = [
        Some(format!("step {}", step_of(snapshot.step, total))),
        last.and_then(|step| step.loss).map(|loss| format!("loss {:.4}", loss.0)),
        last.filter(|step| step.skipped).map(|_| "skipped".into()),
        step_ns.map(|time| format!("{}/step", units::duration(time))),
        rates.tokens_per_s.map(|rate| format!("{} tok/s", units::count(rate as u64))),
        padding(rates),
        flop_rate(rates),
        left.zip(step_ns)
            .map(|(left, time)| format!("eta {}", units::duration(left.saturating_mul(time)))),
        last.and_then(|step| step.epoch).map(|epoch| format!("epoch {:.2}", epoch.0)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("  ")
}

/// `12% padding`, if there is any.
pub fn padding(rates: &Rates) -> Option<String> {
    let share = rates.padding_share.filter(|&share| share >= 0.005)?;
    Some(format!("{:.0}% padding", share * 100.0))
}

/// `70.1 GFLOP/s`, or `≥70.1 GFLOP/s`.
pub fn flop_rate(rates: &Rates) -> Option<String> {
    Some(Marks::of_rates(rates).work(format!("{}/s", units::flop(rates.flops_per_s?))))
}

/// `54.0% of peak`, or `≥54.0% of peak`.
pub fn utilisation(rates: &Rates) -> Option<String> {
    Some(Marks::of_rates(rates).work(format!("{:.1}% of peak", rates.utilisation? * 100.0)))
}

/// The axes along which the run is split: `2 stages`, `4 replicas`, `TP 2`.
pub fn layout(run: &RunInfo) -> Vec<String> {
    let several = |size: Option<u32>| size.filter(|&size| size > 1);
    let axes = [
        several(run.stages).map(|size| format!("{size} stages")),
        several(run.replicas).map(|size| format!("{size} replicas")),
        several(run.tensor).map(|size| format!("TP {size}")),
        several(run.context).map(|size| format!("CP {size}")),
        several(run.expert).map(|size| format!("EP {size}")),
    ];
    axes.into_iter().flatten().collect()
}

/// `412/2000`, or `412`.
pub fn step_of(step: u64, total: Option<u64>) -> String {
    total.map_or_else(|| step.to_string(), |total| format!("{step}/{total}"))
}

pub fn progress_line(progress: &Progress) -> String {
    let (label, done) = (&progress.label, units::bytes(progress.done));
    match progress.total.filter(|total| *total > 0) {
        Some(total) => {
            let percent = (progress.done as f64 / total as f64 * 100.0).floor();
            format!("{label}  {done} of {} ({percent}%)", units::bytes(total))
        }
        None if progress.done > 0 => format!("{label}  {done}"),
        None => label.clone(),
    }
}

pub fn opening_line(run: &RunInfo) -> String {
    format!("run {}: files in {}", run.name.as_deref().unwrap_or_default(), folder(run))
}

/// The last line of a run that has ended well.
pub fn closing_line(snapshot: &Snapshot) -> String {
    let early = snapshot.run.total_steps.is_some_and(|total| snapshot.step < total);
    let how = if early || snapshot.stopped { "stopped" } else { "finished" };
    let is_left = snapshot.stopped && snapshot.run.joined == Some(true);
    let how = if is_left { "left the job running" } else { how };
    format!("{how} at step {}; files in {}", snapshot.step, folder(&snapshot.run))
}

/// Where a run may have saved: its own folder, and the one in its config.
pub fn checkpoint_folders(snapshot: &Snapshot) -> Vec<PathBuf> {
    let own = snapshot.run.dir.as_ref().map(|dir| Path::new(dir).join("checkpoints"));
    let configured = snapshot.config.as_ref().and_then(|it| it["checkpoint"]["dir"].as_str());
    own.into_iter().chain(configured.map(PathBuf::from)).collect()
}

/// Names the checkpoint that was written last, if there is one.
pub fn checkpoint_line(folders: &[PathBuf]) -> Option<String> {
    let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let written = entries.filter_map(|entry| {
        let step: u64 = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
        let manifest = entry.path().join("checkpoint.json").metadata().ok()?;
        Some((manifest.modified().ok()?, step, entry.path()))
    });
    Some(format!("the latest checkpoint is {}", relative(&written.max()?.2)))
}

fn folder(run: &RunInfo) -> String {
    relative(Path::new(run.dir.as_deref().unwrap_or_default()))
}

/// The path relative to the current folder, if it lies in that folder.
fn relative(path: &Path) -> String {
    let relative = std::env::current_dir().ok().and_then(|here| path.strip_prefix(here).ok());
    relative.unwrap_or(path).display().to_string()
}
