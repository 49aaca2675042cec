//! A snapshot as plain text: the run, its phases, the module table and the findings.

use super::grid::{cells, grid, module_name, or_unknown};
use crate::profile::{ModuleRow, Snapshot};
use crate::protocol::{Passes, State};
use crate::text::printable;
use crate::units;

/// The root has depth 0, and `transformer.h` depth 2.
pub fn module_table(snapshot: &Snapshot, depth: Option<usize>) -> String {
    let mut text = String::new();
    for facts in [run(snapshot), rates(snapshot), phases(snapshot)] {
        if !facts.is_empty() {
            text += &format!("{}\n", printable(&facts.join(" · ")));
        }
    }
    let shown = |row: &&ModuleRow| {
        depth.is_none_or(|depth| row.info.path.split_terminator('.').count() <= depth)
    };
    text += "\n";
    text += &modules(&snapshot.modules.iter().filter(shown).collect::<Vec<_>>());
    for finding in &snapshot.findings {
        text += &format!("\n{}: {}\n", printable(&finding.kind), printable(&finding.message));
        text.extend(finding.remedy.iter().map(|remedy| format!("  {}\n", printable(remedy))));
    }
    if let Some(failure) = &snapshot.failure {
        text += "\nThe run failed:\n";
        text.extend(failure.message.lines().map(|line| format!("  {}\n", printable(line))));
    }
    text
}

fn run(snapshot: &Snapshot) -> Vec<String> {
    let run = &snapshot.run;
    let several =
        |count: Option<u32>, of: &str| Some(format!("{} {of}", count.filter(|&n| n > 1)?));
    let facts = [
        run.name.clone(),
        run.model.clone(),
        Some(snapshot.hardware.devices.join(", ")).filter(|names| !names.is_empty()),
        run.precision.clone(),
        several(run.stages, "stages"),
        several(run.replicas, "replicas"),
        run.sharding.clone(),
    ];
    facts.into_iter().flatten().collect()
}

fn rates(snapshot: &Snapshot) -> Vec<String> {
    let rates = &snapshot.rates;
    let total = snapshot.run.total_steps.map(|total| format!("/{total}")).unwrap_or_default();
    let facts = [
        Some(format!("step {}{total}", snapshot.step)),
        (snapshot.state == State::Finished).then(|| "finished".into()),
        snapshot.steps.last().and_then(|step| step.loss).map(|loss| format!("loss {:.4}", loss.0)),
        rates.step_ns.map(|step| format!("{} a step", units::duration(step.mean))),
        rates.tokens_per_s.map(|rate| format!("{} tok/s", units::count(rate as u64))),
        rates.flops_per_s.map(|rate| format!("{}/s", units::flop(rate))),
        rates.utilisation.map(|share| format!("{:.1}% of peak", share * 100.0)),
    ];
    facts.into_iter().flatten().collect()
}

fn phases(snapshot: &Snapshot) -> Vec<String> {
    let spent = snapshot.phases.iter().filter(|(_, time)| time.mean > 0);
    spent.map(|(phase, time)| format!("{} {}", phase.name(), units::duration(time.mean))).collect()
}

/// Columns of figures that no row has are left out.
fn modules(rows: &[&ModuleRow]) -> String {
    type Column = (&'static str, fn(&ModuleRow) -> Option<String>);
    fn recomputed(passes: Option<Passes>) -> Option<u64> {
        passes.map(|passes| passes.recompute)
    }
    let mut columns: Vec<Column> = vec![
        ("PARAMS", |row| Some(units::count(row.info.params))),
        ("FORWARD", |row| Some(units::flop(row.flops?.forward as f64))),
        ("BACKWARD", |row| Some(units::flop(row.flops?.backward as f64))),
        ("FWD TIME", |row| Some(units::duration(row.time_ns?.forward))),
        ("BWD TIME", |row| Some(units::duration(row.time_ns?.backward))),
        ("RATE", |row| {
            let (work, time_ns) = (row.flops?.total(), row.time_ns?.total());
            (work > 0 && time_ns > 0)
                .then(|| units::flop(work as f64 * 1e9 / time_ns as f64) + "/s")
        }),
        ("ACTIVATIONS", |row| Some(units::bytes(row.memory?.activations))),
    ];
    if rows.iter().any(|row| recomputed(row.flops).max(recomputed(row.time_ns)) > Some(0)) {
        columns.insert(5, ("REC TIME", |row| recomputed(row.time_ns).map(units::duration)));
        columns.insert(3, ("RECOMPUTE", |row| Some(units::flop(recomputed(row.flops)? as f64))));
    }
    columns.retain(|(_, cell)| rows.iter().any(|row| cell(row).is_some()));
    let mut lines = vec![cells(["MODULE", "TYPE"])];
    lines[0].extend(columns.iter().map(|(title, _)| title.to_string()));
    for row in rows {
        let mut line = cells([module_name(&row.info.path), &row.info.type_name]);
        line.extend(columns.iter().map(|(_, cell)| or_unknown(cell(row), |text| text)));
        lines.push(line);
    }
    grid(&format!("ll{}", "r".repeat(columns.len())), &lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::synthetic::Job;

    #[test]
    fn the_table_stops_at_the_depth_and_shows_unknown_as_such() {
        let mut snapshot = Job::new(2, 2).trained(12).snapshot();
        snapshot.modules[2].flops = None;
        std::sync::Arc::make_mut(&mut snapshot.modules[2].info).type_name = "注意\x1b[2J".into();
        insta::assert_snapshot!(module_table(&snapshot, Some(2)));
    }
}
