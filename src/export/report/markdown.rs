//! A report as Markdown, for an issue tracker. Charts become lines of block characters.

use super::chart::Chart;
use super::contents::{Block, Report};
use crate::export::grid::cells;
use crate::profile::Snapshot;
use crate::text::printable;
use crate::units::percent;

const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const TREND_WIDTH: usize = 32;

pub fn markdown(snapshot: &Snapshot) -> String {
    let Report { title, facts, outcome, sections } = Report::new(snapshot);
    let mut parts = vec![
        format!("# dstop: {}", escape(&title)),
        escape(&facts.join(" · ")),
        format!("**{}**", escape(outcome.0.trim())),
    ];
    for (heading, blocks) in &sections {
        parts.push(format!("## {heading}"));
        parts.extend(blocks.iter().map(block));
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n") + "\n"
}

/// Escapes whatever could begin markup, a mention or a table's next cell.
fn escape(text: &str) -> String {
    let text = printable(text.trim());
    let after_number = text.find(|it: char| !it.is_ascii_digit());
    let escaped = text.char_indices().flat_map(|(at, character)| {
        let begins_list = Some(at) == after_number
            && "-+.)=".contains(character)
            && (at == 0 || text[at + 1..].starts_with(' '));
        let is_special = begins_list || "\\`*_[]<>|#&~@$!".contains(character);
        is_special.then_some('\\').into_iter().chain([character])
    });
    escaped.collect()
}

fn block(it: &Block) -> String {
    match it {
        Block::Text(text) => escape(text),
        // No text can end an indented block early, as it could a fenced one.
        Block::Code(lines) => {
            Vec::from_iter(lines.iter().map(|it| format!("    {}", printable(it)))).join("\n")
        }
        Block::Finding(heading, _, blocks) => {
            let heading = format!("### {}", escape(heading));
            Vec::from_iter([heading].into_iter().chain(blocks.iter().map(block))).join("\n\n")
        }
        Block::Shares(parts) => {
            let rows =
                parts.iter().map(|(name, share, amount)| cells([name, &percent(*share), amount]));
            table(1, &Vec::from_iter([cells(["PART", "SHARE", "TIME"])].into_iter().chain(rows)))
        }
        Block::Charts(charts) => {
            let titles = cells(["SERIES", "STEPS", "TREND", "LEAST", "GREATEST", "LAST"]);
            table(3, &Vec::from_iter([titles].into_iter().chain(charts.iter().map(chart))))
        }
        Block::Table(text_columns, rows) => table(*text_columns, rows),
        Block::Tree(_, rows) => table(2, rows),
    }
}

fn table(text_columns: usize, rows: &[Vec<String>]) -> String {
    let line = |cells: &Vec<String>| {
        format!("| {} |", Vec::from_iter(cells.iter().map(|it| escape(it))).join(" | "))
    };
    let rule: String = (0..rows[0].len())
        .map(|column| if column < text_columns { "---|" } else { "--:|" })
        .collect();
    let mut lines: Vec<_> = rows.iter().map(line).collect();
    lines.insert(1, format!("|{rule}"));
    lines.join("\n")
}

fn chart(chart: &Chart) -> Vec<String> {
    let ((first, last), (low, high)) = (chart.steps(), chart.bounds());
    let level = |part: &[(u64, [f64; 3])]| {
        let mean = part.iter().map(|(_, values)| values[1]).sum::<f64>() / part.len() as f64;
        LEVELS[(((mean - low) / (high - low) * 7.0).round() as usize).min(7)]
    };
    let trend: String =
        chart.points.chunks(chart.points.len().div_ceil(TREND_WIDTH)).map(level).collect();
    let least = chart.points.iter().map(|(_, values)| values[0]).fold(high, f64::min);
    cells([
        &chart.title,
        &format!("{first}–{last}"),
        &trend,
        &(chart.label)(least),
        &(chart.label)(high),
        &chart.last(),
    ])
}
