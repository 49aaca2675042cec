//! What `torch.compile` has made of the job: its graphs, where they break, and what they took.

use ratatui::buffer::Buffer;

use crate::protocol::{Compilation, Graph, GraphBreak};
use crate::ui::figures::{DASH, counted, figure, module_name};
use crate::ui::state::{App, View};
use crate::ui::theme::{ACCENT, WARNING, bold, dim, plain, tint};
use crate::ui::widgets::lines::{blank, hanging, join, labelled, section, spaced, tail};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

const ROWS_LISTED: usize = 200;
/// Dynamo follows a reason with paragraphs of hints.
const REASON_LINES: usize = 3;

pub const VIEW: View = View { has_content, is_rare: true, ..View::new("Compile", 'C', draw) };

fn has_content(app: &App) -> bool {
    app.snapshot.compilation.as_ref().is_some_and(|it| !it.is_empty())
}

fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let Some(compilation) = &app.snapshot.compilation else {
        return area.explain(screen, "The graphs that torch.compile makes appear here.");
    };
    let (Compilation { graphs, breaks, compile_ns }, width) = (&**compilation, area.width());
    let summary = [
        row![bold(counted(graphs.len(), "graph"))],
        row![bold(counted(breaks.len(), "break"))],
        labelled("compile time", bold(units::duration(*compile_ns))),
    ];
    let sections = [
        vec![join(summary, blank(3))],
        section("Breaks", row![dim("where a graph ends early")], width, break_list(breaks, width)),
        section("Graphs", row![dim("longest to compile first")], width, graph_table(graphs, width)),
    ];
    area.page(screen, spaced(sections), &app.scroll);
}

fn break_list(breaks: &[GraphBreak], width: usize) -> Vec<Line> {
    let entry = |it: &GraphBreak| {
        let mut title = match &it.source {
            Some(frame) => row![tint(frame.short(), ACCENT), blank(2), plain(&frame.function)],
            None => row![dim(DASH)],
        };
        title.spans.extend((it.count > 1).then(|| dim(format!("  ×{}", it.count))));
        let reason = hanging(row![blank(3)], it.reason.trim(), plain("").style, width);
        [title].into_iter().chain(reason.into_iter().take(REASON_LINES))
    };
    let rest = breaks.len().saturating_sub(ROWS_LISTED);
    let more = (rest > 0).then(|| row![dim(format!("and {rest} more"))]);
    breaks.iter().take(ROWS_LISTED).flat_map(entry).chain(more).collect()
}

fn graph_table(graphs: &[Graph], width: usize) -> Vec<Line> {
    if graphs.is_empty() {
        return Vec::new();
    }
    let mut graphs = Vec::from_iter(graphs);
    graphs.sort_by_key(|graph| std::cmp::Reverse(graph.compile_ns));
    let columns = vec![
        Column::text("FUNCTION", 14..44, |row, width| {
            row![plain(tail(&graphs[row].function.function, width))]
        }),
        Column::text("LINE", 14..32, |row, width| {
            row![tint(tail(&graphs[row].function.short(), width), ACCENT)]
        }),
        Column::text("MODULE", 12..40, |row, width| {
            row![figure(graphs[row].module.as_deref(), |path| tail(module_name(path), width))]
        })
        .priority(3),
        Column::number("OPS", 5, |row| plain(units::count(graphs[row].operations))).priority(2),
        Column::number("COMPILES", 8, |row| match graphs[row].compiles {
            once @ ..=1 => plain(once.to_string()),
            often => tint(often.to_string(), WARNING),
        }),
        Column::number("TIME", 7, |row| plain(units::duration(graphs[row].compile_ns))),
    ];
    Table::new(columns, width).first_lines(graphs.len(), ROWS_LISTED)
}
