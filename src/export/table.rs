//! A snapshot as plain text: the run, its phases, the module table and the findings.

use super::grid::{cells, grid, module_name, or_unknown};
use super::marks::Marks;
use super::{plain, sections};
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
    let shown: Vec<_> = snapshot.modules.iter().filter(shown).collect();
    let rows = module_rows(&shown);
    text += &grid(&format!("ll{}", "r".repeat(rows[0].len() - 2)), &rows);
    text += &legend(snapshot, &shown);
    text += &sections::sections(snapshot);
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

/// What the marks on these rows and on the run's rates mean.
pub fn legend(snapshot: &Snapshot, rows: &[&ModuleRow]) -> String {
    rows.iter().copied().map(Marks::of).fold(Marks::of_rates(&snapshot.rates), Marks::or).legend()
}

pub fn run(snapshot: &Snapshot) -> Vec<String> {
    let run = &snapshot.run;
    let facts = [
        run.name.clone(),
        run.model.clone(),
        Some(snapshot.hardware.devices.join(", ")).filter(|names| !names.is_empty()),
        run.precision.clone(),
        Some(plain::layout(run).join(" · ")).filter(|axes| !axes.is_empty()),
        run.sharding.clone(),
    ];
    facts.into_iter().flatten().collect()
}

pub fn rates(snapshot: &Snapshot) -> Vec<String> {
    let rates = &snapshot.rates;
    let total = snapshot.run.total_steps.map(|total| format!("/{total}")).unwrap_or_default();
    let facts = [
        Some(format!("step {}{total}", snapshot.step)),
        (snapshot.state == State::Finished)
            .then(|| if snapshot.stopped { "stopped" } else { "finished" }.into()),
        snapshot.steps.last().and_then(|step| step.loss).map(|loss| format!("loss {:.4}", loss.0)),
        rates.step_ns.map(|step| format!("{} a step", units::duration(step.mean))),
        rates.tokens_per_s.map(|rate| format!("{} tok/s", units::count(rate as u64))),
        plain::padding(rates),
        plain::flop_rate(rates),
        plain::utilisation(rates),
    ];
    facts.into_iter().flatten().collect()
}

fn phases(snapshot: &Snapshot) -> Vec<String> {
    let spent = snapshot.phases.iter().filter(|(_, time)| time.mean > 0);
    spent.map(|(phase, time)| format!("{} {}", phase.name(), units::duration(time.mean))).collect()
}

/// The titles and then the rows. Columns of figures that no row has are left out.
pub fn module_rows(rows: &[&ModuleRow]) -> Vec<Vec<String>> {
    type Column = (&'static str, fn(&ModuleRow) -> Option<String>);
    fn work(row: &ModuleRow, pass: fn(Passes) -> u64) -> Option<String> {
        Some(Marks::of(row).work(units::flop(pass(row.flops?) as f64)))
    }
    fn time(row: &ModuleRow, pass: fn(Passes) -> u64) -> Option<String> {
        Some(Marks::of(row).time(units::duration(pass(row.time_ns?))))
    }
    let mut columns: Vec<Column> = vec![
        ("PARAMS", |row| Some(units::count(row.info.params))),
        ("FORWARD", |row| work(row, |it| it.forward)),
        ("BACKWARD", |row| work(row, |it| it.backward)),
        ("FWD TIME", |row| time(row, |it| it.forward)),
        ("BWD TIME", |row| time(row, |it| it.backward)),
        ("RATE", |row| {
            let (work, time_ns) = (row.flops?.total(), row.time_ns?.total());
            let rate = || units::flop(work as f64 * 1e9 / time_ns as f64) + "/s";
            (work > 0 && time_ns > 0).then(|| Marks::of(row).rate(rate()))
        }),
        ("ACTIVATIONS", |row| Some(units::bytes(row.memory?.activations))),
    ];
    if rows.iter().flat_map(|row| [row.flops, row.time_ns]).flatten().any(|it| it.recompute > 0) {
        columns.insert(5, ("REC TIME", |row| time(row, |it| it.recompute)));
        columns.insert(3, ("RECOMPUTE", |row| work(row, |it| it.recompute)));
    }
    columns.retain(|(_, cell)| rows.iter().any(|row| cell(row).is_some()));
    let mut lines = vec![cells(["MODULE", "TYPE"])];
    lines[0].extend(columns.iter().map(|(title, _)| title.to_string()));
    for row in rows {
        let mut line = cells([module_name(&row.info.path), &row.info.type_name]);
        line.extend(columns.iter().map(|(_, cell)| or_unknown(cell(row), |text| text)));
        lines.push(line);
    }
    lines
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

    #[test]
    fn a_compiled_job_has_marks_and_more_sections() {
        let snapshot = Job::compiled().profile.snapshot();
        insta::assert_snapshot!(module_table(&snapshot, Some(2)));
        assert!(plain::step_line(&snapshot).contains("≥369 MFLOP/s"));
        let verdict = crate::export::verdict::lines(&snapshot);
        assert_eq!(verdict[1], "work: ≥369 MFLOP/s; no FLOP formula for aten::_fft_r2c");
    }
}
