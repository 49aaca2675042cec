//! The kernels of one profiled step, and the gaps in which the GPU ran none.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ratatui::buffer::Buffer;

use crate::export::sections::{kernel_name, kernel_rate};
use crate::profile::{GapRow, KernelRow, KernelTable, Snapshot};
use crate::protocol::Phase;
use crate::text::rank_list;
use crate::ui::figures::{figure, flop_rate, module_name, percent, ratio};
use crate::ui::state::{App, ListRow, View};
use crate::ui::theme::{WARNING, bold, dim, phase_colour, plain, tint};
use crate::ui::widgets::lines::{
    blank, clip, fitting, hanging, heading, join, labelled, remark, section, tail,
};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

const ROWS_LISTED: usize = 500;
const LINES_IN_DETAIL: usize = 32;

pub const VIEW: View = View { rows, has_content, is_rare: true, ..View::new("Kernels", '0', draw) };

fn has_content(app: &App) -> bool {
    app.snapshot.kernels.is_some() || app.digest.placement.has_anywhere("kernels")
}

fn listed(table: &KernelTable) -> &[KernelRow] {
    &table.kernels[..table.kernels.len().min(ROWS_LISTED)]
}

fn rows(snapshot: &Snapshot) -> Vec<ListRow> {
    let row = |KernelRow { rank, module, name, phase, .. }: &KernelRow| {
        let id = format!("{rank} {module:?} {} {name}", phase.name());
        ListRow { id, module: module.clone() }
    };
    snapshot.kernels.as_deref().into_iter().flat_map(listed).map(row).collect()
}

fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    let Some(table) = app.snapshot.kernels.as_deref() else {
        let reason = match has_content(app) {
            true => "Waiting for a profiled step.",
            false => "No kernels hook is attached. K on a module attaches it.",
        };
        return area.explain(screen, reason);
    };
    let (kernels, width) = (listed(table), area.width());
    if kernels.is_empty() {
        let why = table.unavailable.as_deref().unwrap_or("none ran in the profiled step");
        return area.explain(screen, &format!("No kernels: {why}"));
    }
    area.stack(screen, vec![title(table, width)]);
    if let Some(why) = &table.unavailable {
        let lead = row![tint("A stage is missing: ", WARNING)];
        area.stack(
            screen,
            hanging(lead, why, plain("").style, width).into_iter().take(2).collect(),
        );
    }
    let gaps = gaps(table, width, area.height() / 3);
    area.cut_bottom(gaps.len()).paint(screen, gaps);
    // Only a GPU's kernels have names too long for their column.
    if let Some(selected) = kernels.get(app.cursor().at()).filter(|_| table.on_gpu) {
        area.cut_bottom(1).paint(screen, [clip(row![dim(kernel_name(&selected.name))], width)]);
    }
    let mut columns = columns(table, kernels);
    let module = |row: usize, width| module_cell(&kernels[row].module, width);
    columns.insert(1, Column::text("MODULE", 16..40, module));
    if table.ranks.len() > 1 {
        let rank = Column::number("RANK", 4, |row| plain(kernels[row].rank.to_string()));
        columns.insert(2, rank.priority(2));
    }
    Table::new(columns, width).paint(screen, area, kernels.len(), app.cursor());
}

fn title(table: &KernelTable, width: usize) -> Line {
    let noun = if table.on_gpu { "Kernels" } else { "Operators" };
    let idle = table.idle_ns.and_then(|idle_ns| ratio(idle_ns, table.time_ns));
    let cut = format!("longest {ROWS_LISTED} of {}", table.kernels.len());
    let step_ns = table.time_ns / table.ranks.len().max(1) as u64;
    let notes = [
        (3, Some(labelled("step", plain(table.step.to_string())))),
        (2, Some(row![plain(units::duration(step_ns))])),
        (1, (!table.ranks.is_empty()).then(|| row![dim(rank_list(table.ranks.iter().copied()))])),
        (4, idle.map(|share| labelled("GPU idle", bold(percent(share))))),
        (2, (table.kernels.len() > ROWS_LISTED).then(|| row![dim(cut)])),
    ];
    let notes = notes.into_iter().filter_map(|(priority, note)| Some((priority, note?)));
    heading(noun, fitting(notes.collect(), blank(2), width.saturating_sub(noun.len() + 2)), width)
}

fn columns<'a>(table: &'a KernelTable, kernels: &'a [KernelRow]) -> Vec<Column<'a>> {
    let title = if table.on_gpu { "KERNEL" } else { "OPERATOR" };
    let share = |row: usize| figure(ratio(kernels[row].time_ns, table.time_ns), percent);
    vec![
        Column::text(title, 18..64, |row, _| row![plain(kernel_name(&kernels[row].name))]),
        Column::text("PHASE", 5..9, |row, width| phase_cell(kernels[row].phase, width)).priority(6),
        Column::number("CALLS", 5, |row| plain(units::count(kernels[row].calls))).priority(3),
        Column::number("TIME", 7, |row| plain(units::duration(kernels[row].time_ns))),
        Column::number("SHARE", 5, share).priority(4),
        Column::number("RATE", 12, |row| figure(kernel_rate(&kernels[row]), flop_rate)).priority(5),
    ]
}

fn module_cell(module: &Option<String>, width: usize) -> Line {
    row![figure(module.as_deref(), |path| tail(module_name(path), width))]
}

fn phase_cell(phase: Phase, width: usize) -> Line {
    let short = match phase {
        _ if width >= 9 => phase.name(),
        Phase::Forward => "fwd",
        Phase::Backward => "bwd",
        Phase::Recompute => "redo",
        Phase::Optimizer => "optim",
        _ => phase.name(),
    };
    row![tint(short, phase_colour(phase))]
}

fn gaps(table: &KernelTable, width: usize, height: usize) -> Vec<Line> {
    let gaps: &[GapRow] = &table.gaps[..table.gaps.len().min(height.saturating_sub(2))];
    if gaps.is_empty() {
        return Vec::new();
    }
    let mut columns = vec![
        Column::number("IDLE", 7, |row| plain(units::duration(gaps[row].time_ns))),
        Column::number("AT", 7, |row| plain(units::duration(gaps[row].start_ns))).priority(3),
        Column::text("PHASE", 9..9, |row, width| phase_cell(gaps[row].phase, width)),
        Column::text("MODULE", 16..40, |row, width| module_cell(&gaps[row].module, width)),
        Column::text("UNTIL", 16..width, |row, _| row![dim(kernel_name(&gaps[row].before))]),
    ];
    if table.ranks.len() > 1 {
        let rank = Column::number("RANK", 4, |row| plain(gaps[row].rank.to_string()));
        columns.insert(2, rank.priority(2));
    }
    let lines = Table::new(columns, width).lines(0..gaps.len());
    section("Gaps", row![dim("the longest times with no kernel")], width, lines)
}

/// A section with the kernels of a module, added up by name and phase; `None` if it has no hook.
pub fn of_module(app: &App, path: &str, width: usize) -> Option<Vec<Line>> {
    let table = app.snapshot.kernels.as_deref()?;
    let is_inside = |module: &str| match module.strip_prefix(path) {
        Some("") => true,
        Some(rest) => !app.outline.own && (path.is_empty() || rest.starts_with('.')),
        None => false,
    };
    let mut sums = BTreeMap::new();
    for kernel in table.kernels.iter().filter(|it| it.module.as_deref().is_some_and(is_inside)) {
        let add = |sum: &mut KernelRow| {
            sum.calls = sum.calls.saturating_add(kernel.calls);
            sum.time_ns = sum.time_ns.saturating_add(kernel.time_ns);
            sum.flops = sum.flops.zip(kernel.flops).map(|(a, b)| a.saturating_add(b));
        };
        sums.entry((&kernel.name, kernel.phase)).and_modify(add).or_insert_with(|| kernel.clone());
    }
    let mut kernels = Vec::from_iter(sums.into_values());
    kernels.sort_by_key(|kernel| Reverse(kernel.time_ns));
    let lines = match (&kernels[..], &table.unavailable) {
        ([], _) if !app.is_hooked("kernels") => return None,
        ([], Some(why)) => remark(&format!("Not measured: {why}"), width),
        ([], None) => remark("None ran.", width),
        _ => {
            Table::new(columns(table, &kernels), width).first_lines(kernels.len(), LINES_IN_DETAIL)
        }
    };
    let scope = if app.outline.own { tint("self", WARNING) } else { dim("inclusive") };
    let note = join([row![scope], row![dim(format!("step {}", table.step))]], dim(" · "));
    Some(section("Kernels", note, width, lines))
}
