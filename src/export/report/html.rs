//! A report as a page with no script and nothing to fetch. maud escapes every text.

use std::collections::BTreeSet;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::Chart;
use super::contents::{Block, Report};
use crate::profile::Snapshot;
use crate::protocol::Severity;
use crate::text::printable;
use crate::units::percent;

const STYLE: &str = include_str!("style.css");
/// A chart's size in its own coordinates. The style stretches it to fit.
const SIZE: f64 = 1000.0;

pub fn html(snapshot: &Snapshot) -> String {
    let Report { title, facts, outcome, sections } = Report::new(snapshot);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (printable(&title)) " · dstop" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { span { "dstop" } " " (printable(&title)) }
                p.dim { (printable(&facts.join(" · "))) }
                p.outcome.(class_of(outcome.1)) { (printable(&outcome.0)) }
                @for (heading, blocks) in &sections {
                    h2 { (heading) }
                    @for it in blocks { (block(it)) }
                }
            }
        }
    };
    page.into_string()
}

fn class_of(severity: Option<Severity>) -> &'static str {
    match severity {
        Some(Severity::Error) => "error",
        Some(Severity::Warning) => "warning",
        None => "calm",
    }
}

fn block(it: &Block) -> Markup {
    html! {
        @match it {
            Block::Text(text) => p { (printable(text)) },
            Block::Code(lines) => pre { @for line in lines { (printable(line)) "\n" } },
            Block::Finding(heading, severity, blocks) => article.(class_of(*severity)) {
                h3 { (printable(heading)) }
                @for it in blocks { (block(it)) }
            },
            Block::Shares(parts) => div.shares {
                @for (name, share, amount) in parts {
                    span { (name) }
                    span.bar { span style={ "width:" (format!("{:.1}", share * 100.0)) "%" } {} }
                    span.figure { (percent(*share)) }
                    span.figure.dim { (amount) }
                }
            },
            Block::Charts(charts) => div.charts { @for it in charts { (chart(it)) } },
            Block::Table(text_columns, rows) => (table(*text_columns, rows, None)),
            Block::Tree(depths, rows) => (table(2, rows, Some(depths))),
        }
    }
}

fn table(text_columns: usize, rows: &[Vec<String>], depths: Option<&[usize]>) -> Markup {
    let indent = |row: usize| Some(format!("padding-left:{}em", depths?[row].min(12) as f64 * 0.8));
    html! {
        div.scroll {
            table.tree[depths.is_some()] {
                thead { tr { @for (column, title) in rows[0].iter().enumerate() {
                    th.figure[column >= text_columns] { (title) }
                } } }
                tbody { @for (row, cells) in rows[1..].iter().enumerate() {
                    tr { @for (column, cell) in cells.iter().enumerate() {
                        td.figure[column >= text_columns] style=[indent(row).filter(|_| column == 0)] { (printable(cell)) }
                    } }
                } }
            }
        }
    }
}

fn chart(chart: &Chart) -> Markup {
    let ((first, last), (low, high)) = (chart.steps(), chart.bounds());
    let x =
        |step: u64| (step.clamp(first, last) - first) as f64 / (last - first).max(1) as f64 * SIZE;
    // Halving first keeps the difference of two huge values finite.
    let y = |value: f64| {
        if high > low {
            (high / 2.0 - value / 2.0) / (high / 2.0 - low / 2.0) * SIZE
        } else {
            SIZE / 2.0
        }
    };
    let line = |part: usize| {
        chart
            .points
            .iter()
            .map(move |(step, values)| format!("{:.0},{:.0} ", x(*step), y(values[part])))
    };
    let band: String = line(0).chain(line(2).rev()).collect();
    // The first point is repeated, so that a lone one shows as a dot.
    let curve: String = line(1).take(1).chain(line(1)).collect();
    let kinds: BTreeSet<_> = chart.marks.iter().map(|(_, mark)| *mark).collect();
    html! {
        figure {
            figcaption { b { (printable(&chart.title)) } " " (chart.last()) }
            div.scale.dim { span { ((chart.label)(high)) } span { ((chart.label)(low)) } }
            div.plot {
                svg viewBox="0 0 1000 1000" preserveAspectRatio="none" role="img" aria-label=(printable(&chart.title)) {
                    polygon points=(band) {}
                    polyline points=(curve) {}
                }
                @for &(step, mark) in &chart.marks {
                    i class=(format!("{mark:?}")) style={ "left:" (format!("{:.1}", x(step) / 10.0)) "%" } title={ (mark.name()) " at step " (step) } { (mark.sign()) }
                }
            }
            div.axis.dim {
                span { "step " (first) }
                span { @for mark in kinds { i class=(format!("{mark:?}")) { (mark.sign()) } " " (mark.name()) " " } }
                span { (last) }
            }
        }
    }
}
