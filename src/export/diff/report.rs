//! A comparison as plain text.

use super::{Change, Comparison, ModuleChange, losses, settings};
use crate::export::grid::{UNKNOWN, cells, grid, module_name};
use crate::export::marks::Marks;
use crate::profile::Snapshot;
use crate::text::{counted, printable};
use crate::units;

const MODULES_SHOWN: usize = 30;
const PATHS_SHOWN: usize = 5;

pub fn report(comparison: &Comparison, before: &Snapshot, after: &Snapshot) -> String {
    let mut sections = vec![totals(comparison, before, after)];
    sections.extend(losses::compare(before, after));
    sections.push(modules(&comparison.modules));
    sections.extend(only_in("A", &comparison.removed));
    sections.extend(only_in("B", &comparison.added));
    let mut settings = settings::differences(before, after);
    sections.push(if settings.is_empty() {
        "The settings are the same.\n".into()
    } else {
        settings.insert(0, cells(["SETTING", "A", "B"]));
        grid("lll", &settings)
    });
    sections.join("\n")
}

fn totals(comparison: &Comparison, before: &Snapshot, after: &Snapshot) -> String {
    let exact = |figure: fn(&Snapshot) -> Option<u64>| Change::exact(figure(before), figure(after));
    let tokens = exact(|side| side.steps.last()?.tokens).filter(|tokens| tokens.size() > 0);
    let peak = exact(|side| side.ranks.iter().filter_map(|rank| rank.bytes.peak).max());
    let mut rows = vec![cells(["", "A", "B", "CHANGE"])];
    rows.push(match comparison.step {
        Some(step) => row("step (mean)", step, units::duration),
        None => cells(["step (mean)", UNKNOWN, UNKNOWN, UNKNOWN]),
    });
    for (phase, change) in &comparison.phases {
        rows.push(row(&format!("  {}", phase.name()), *change, units::duration));
    }
    rows.extend(tokens.map(|tokens| row("tokens a step", tokens, units::count)));
    rows.extend(peak.map(|peak| row("peak memory", peak, units::bytes)));
    let mut text = grid("lrrrrl", &rows);
    for (side, outlier) in ["A", "B"].iter().zip(&comparison.outliers) {
        if let Some(step) = outlier {
            let (number, time) = (step.step, units::duration(step.time_ns));
            text += &format!("Left out of {side}: step {number}, which alone took {time}.\n");
        }
    }
    text
}

fn row(name: &str, change: Change, unit: fn(u64) -> String) -> Vec<String> {
    let Change { before, after, within_noise } = change;
    let sign = if after < before { '-' } else { '+' };
    vec![
        name.into(),
        unit(before),
        unit(after),
        format!("{sign}{}", unit(before.abs_diff(after))),
        percent(change),
        if within_noise { "within noise".into() } else { String::new() },
    ]
}

fn percent(change: Change) -> String {
    change.ratio().map_or("from 0".into(), |ratio| format!("{:+.1}%", ratio * 100.0))
}

fn modules(modules: &[(String, ModuleChange)]) -> String {
    let measured = modules.iter().filter_map(|(_, m)| m.time.or(m.flops).or(m.activations)).count();
    let changed: Vec<_> = modules.iter().filter(|(_, module)| module.sizes() != [0; 3]).collect();
    if measured == 0 {
        return "No module has a flops, time or memory hook in both.\n".into();
    }
    let mut text = String::new();
    if !changed.is_empty() {
        let mut rows = vec![cells(["MODULE", "A", "B", "CHANGE", ""])];
        rows.extend(changed.iter().take(MODULES_SHOWN).map(|(path, it)| module_row(path, it)));
        text += &grid("lrrrrl", &rows);
    }
    if changed.len() > MODULES_SHOWN {
        text += &format!("Smaller changes: {} more.\n", changed.len() - MODULES_SHOWN);
    }
    text += &format!("Same or within noise: {} of {measured} modules.\n", measured - changed.len());
    let bounded = modules.iter().filter(|(_, it)| it.flops.is_some() && it.either().lower_bound);
    if let count @ 1.. = bounded.count() {
        let modules = counted(count, "module");
        text +=
            &format!("The FLOPs of {modules} are lower bounds; only counted work is compared.\n");
    }
    let estimated = changed.iter().take(MODULES_SHOWN).any(|(_, it)| it.either().estimated);
    text + &Marks { lower_bound: false, estimated }.legend()
}

fn module_row(path: &str, module: &ModuleChange) -> Vec<String> {
    let name = module_name(path);
    let mut row = match module.time {
        Some(time) => {
            let mut row = row(name, time, units::duration);
            let marks = module.marks.into_iter().chain([module.either(); 2]);
            for (cell, marks) in row[1..].iter_mut().zip(marks) {
                *cell = marks.time(std::mem::take(cell));
            }
            row
        }
        None => cells([name, UNKNOWN, UNKNOWN, UNKNOWN, "", ""]),
    };
    let mut notes: Vec<_> = row.pop().filter(|note| !note.is_empty()).into_iter().collect();
    let flops = if module.either().lower_bound { "counted FLOPs" } else { "FLOPs" };
    for (figure, change) in [(flops, module.flops), ("activations", module.activations)] {
        let change = change.filter(|change| change.size() > 0);
        notes.extend(change.map(|change| format!("{figure} {}", percent(change))));
    }
    row.push(notes.join(", "));
    row
}

fn only_in(side: &str, paths: &[String]) -> Option<String> {
    let shown: Vec<_> = paths.iter().take(PATHS_SHOWN).map(|path| module_name(path)).collect();
    let rest = paths.len() - shown.len();
    let more = if rest > 0 { format!(" and {rest} more") } else { String::new() };
    (!paths.is_empty()).then(|| format!("Only in {side}: {}{more}\n", printable(&shown.join(", "))))
}
