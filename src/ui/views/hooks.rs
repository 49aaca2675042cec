//! The inventory: every hook, whoever owns it, with what it costs.

use ratatui::buffer::Buffer;

use crate::protocol::Owner;
use crate::ui::digest::Total;
use crate::ui::figures::{counted, figure, module_name, percent};
use crate::ui::state::{App, Controls, HookSort, View};
use crate::ui::theme::{WARNING, bold, dim, owner, plain, tint};
use crate::ui::widgets::bars::bar;
use crate::ui::widgets::lines::{flow, tail};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

pub const VIEW: View = View { controls: Controls::Hooks, ..View::new("Hooks", '2', draw) };

fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    let inventory = &app.inventory;
    let totals = &app.digest.costs().totals;
    let foreign = totals.iter().any(|total| total.owner == Owner::Foreign);
    let mut summary =
        flow(settings(app).into_iter().chain(totals.iter().map(total_line)), 2, area.width());
    summary.truncate(area.height() / 4);
    area.stack(screen, summary);
    if inventory.len() == 0 {
        let reason = match inventory.filter() {
            "" if app.takes("attach") => "No hook is attached. A attaches one.".into(),
            "" => "No hook is attached.".into(),
            filter => format!("No hook matches {filter}. Esc clears the filter."),
        };
        return area.explain(screen, &reason);
    }
    if let Some(hook) = inventory.selected().filter(|_| foreign && area.height() > 8) {
        let texts = [("function ", &hook.info.function), ("source   ", &hook.info.source)];
        let lines = texts.into_iter().filter_map(|(label, text)| {
            let text = tail(text.as_ref()?, area.width().saturating_sub(label.len()));
            Some(row![dim(label), plain(text)])
        });
        let lines: Vec<_> = lines.collect();
        area.cut_bottom(2).paint(screen, lines);
    }
    area.cut_top(usize::from(area.height() > 24));
    let table = Table::new(columns(app, foreign), area.width());
    table.paint(screen, area, inventory.len(), &inventory.cursor);
}

fn columns(app: &App, foreign: bool) -> Vec<Column<'_>> {
    let inventory = &app.inventory;
    let hook = move |row| inventory.hook(row);
    let by = |sort| inventory.sort == sort;
    let kind = move |row, _| {
        let info = &hook(row).info;
        match inventory.is_on(row) {
            true => row![tint("● ", owner(info.owner).1), plain(&info.kind)],
            false => row![dim(format!("○ {} off", info.kind))],
        }
    };
    let each = move |row| hook(row).cost_ns?.checked_div(hook(row).calls?);
    let mut columns = vec![
        Column::text("KIND", 14..if foreign { 20 } else { 14 }, kind).sorted(by(HookSort::Kind)),
        Column::text("MODULE", if foreign { 22 } else { 26 }..48, move |row, width| {
            row![plain(tail(module_name(&hook(row).info.module), width))]
        }),
        Column::text("OWNER", 8..8, move |row, _| {
            let (name, colour) = owner(hook(row).info.owner);
            row![tint(name, colour)]
        })
        .priority(7),
        Column::number("CALLS", 5, move |row| figure(hook(row).calls, units::count))
            .priority(5)
            .sorted(by(HookSort::Calls)),
        Column::number("COST", 7, move |row| figure(hook(row).cost_ns, units::duration))
            .priority(6)
            .sorted(by(HookSort::Cost)),
        Column::number("EACH", 7, move |row| figure(each(row), units::duration))
            .priority(if foreign { 1 } else { 2 }),
        Column::number("OF STEP", 7, move |row| figure(hook(row).share, percent)).priority(3),
    ];
    if foreign {
        let end = |text: &Option<String>, width| tail(text.as_deref().unwrap_or_default(), width);
        let function = move |row, width| row![plain(end(&hook(row).info.function, width))];
        let source = move |row, width| row![dim(end(&hook(row).info.source, width))];
        columns.push(Column::text("FUNCTION", 16..48, function).priority(4));
        columns.push(Column::text("SOURCE", 18..48, source).priority(2));
    } else {
        let most = app.digest.costs().largest_share;
        let picture = move |row, width| {
            let share = hook(row).share.unwrap_or_default() / most;
            row![bar(share, width, owner(hook(row).info.owner).1)]
        };
        columns.push(Column::text("", 8..48, picture).priority(1));
    }
    columns
}

fn settings(app: &App) -> Vec<Line> {
    let inventory = &app.inventory;
    let mut parts = vec![row![bold(counted(app.snapshot.hooks.len(), "hook"))]];
    if !inventory.filter().is_empty() {
        parts.push(row![tint(format!("/{} ({})", inventory.filter(), inventory.len()), WARNING)]);
    }
    if inventory.sort != HookSort::Firing || inventory.reversed {
        let arrow = if inventory.reversed { "↑" } else { "↓" };
        parts.push(row![tint(format!("{:?} {arrow}", inventory.sort).to_lowercase(), WARNING)]);
    }
    parts
}

fn total_line(total: &Total) -> Line {
    let share = total.share.map_or(String::new(), |share| format!(" {}", percent(share)));
    row![tint(&total.name, owner(total.owner).1), dim(format!(" ×{}", total.count)), plain(share)]
}
