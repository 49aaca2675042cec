//! What the two module tables share: names, marks, the caption and the change from a baseline.

use ratatui::style::Color;

use crate::export::diff::{Change, ModuleChange};
use crate::protocol::ModuleInfo;
use crate::ui::digest::MARKS;
use crate::ui::figures::{DASH, counted, module_name, percent};
use crate::ui::state::{App, Sort};
use crate::ui::theme::{BAD, GOOD, RULE, WARNING, bold, dim, owner, plain, styled, tint};
use crate::ui::widgets::lines::{blank, clip, join, tail};
use crate::ui::widgets::table::Column;
use crate::ui::widgets::{Line, Span, row};

/// A module's traits, each with the sign that stands for it where room is short.
pub const TRAITS: [(&str, &str, Color); 5] = [
    ("tied", "=", Color::Magenta),
    ("shared", "&", Color::Magenta),
    ("frozen", "*", Color::LightBlue),
    ("part frozen", "~", Color::LightBlue),
    ("compiled", "#", WARNING),
];

fn traits(info: &ModuleInfo, in_words: bool) -> Line {
    let frozen = info.trainable < info.params;
    let (whole, part) = (frozen && info.trainable == 0, frozen && info.trainable > 0);
    let held = TRAITS.iter().zip([info.tied, info.shared, whole, part, info.compiled]);
    let shown = |&(word, sign, colour)| match in_words {
        true => tint(format!(" {word}"), colour),
        false => tint(sign, colour),
    };
    held.filter(|(_, holds)| *holds).map(|(entry, _)| shown(entry)).collect()
}

/// A module's path, type and traits, as in `transformer.wte Embedding tied`.
pub fn in_full(info: &ModuleInfo) -> Line {
    let name = row![bold(module_name(&info.path)), blank(1), dim(&info.type_name)];
    join([name, traits(info, true)], blank(0))
}

pub fn name_column(app: &App, widest: usize) -> Column<'_> {
    let (outline, modules) = (&app.outline, &app.snapshot.modules);
    let deepest = outline.rows.iter().map(|&it| outline.tree.nodes[it].depth).max().unwrap_or(0);
    Column::text("MODULE", 20..widest, move |row, width| {
        let module = outline.rows[row];
        let (info, node) = (&modules[module].info, &outline.tree.nodes[module]);
        let mut line =
            if outline.is_flat() { Line::default() } else { guides(app, row, width, deepest) };
        let name = match node.parent {
            _ if info.path.is_empty() && !info.type_name.is_empty() => &info.type_name,
            Some(parent) if !outline.is_flat() => short(&info.path, &modules[parent].info.path),
            _ => module_name(&info.path),
        };
        let words = traits(info, true);
        let fits = line.width() + plain(name).width() + words.width() <= width;
        let marks = if fits { words } else { traits(info, false) };
        let room = width.saturating_sub(marks.width());
        line.push_span(match outline.matched[module] {
            false => dim(name),
            true if outline.is_flat() => plain(tail(name, room)),
            true if node.children.is_empty() => plain(name),
            true => bold(name),
        });
        join([clip(line, room), marks], blank(0))
    })
}

/// The part of a path below its parent. A bare number keeps the name of its list: `h.0`.
fn short<'a>(path: &'a str, parent: &str) -> &'a str {
    let own = path[parent.len()..].trim_start_matches('.');
    let numbered = own.bytes().all(|byte| byte.is_ascii_digit());
    if numbered { &path[parent.rfind('.').map_or(0, |dot| dot + 1)..] } else { own }
}

/// The lines that lead to a row, and its fold. A deep tree gets one cell for each level, and past
/// that its deepest rows lose their outermost lines.
fn guides(app: &App, row: usize, width: usize, deepest: usize) -> Line {
    let (outline, module) = (&app.outline, app.outline.rows[row]);
    let nodes = &outline.tree.nodes;
    let room = width.saturating_sub(10);
    let cells = if 2 * deepest > room { 1 } else { 2 };
    let levels = nodes[module].depth.min(room / cells);
    let mut parts: Vec<_> = (outline.tree.lineage(module).take(levels))
        .map(|above| match (above == module, outline.last[above]) {
            (true, true) => "└─",
            (true, false) => "├─",
            (false, true) => "  ",
            (false, false) => "│ ",
        })
        .map(|part| part.chars().take(cells).collect::<String>())
        .collect();
    parts.reverse();
    let open = outline.rows.get(row + 1).is_some_and(|&next| nodes[next].parent == Some(module));
    let fold = match nodes[module].children.is_empty() {
        true => tint("─ ", RULE),
        false => plain(if open { "▾ " } else { "▸ " }),
    };
    row![tint(parts.concat(), RULE), fold]
}

/// Each class of hook that the model has anywhere gets a place of its own.
pub fn hooks_column(app: &App) -> Column<'_> {
    let marks = &app.digest.placement.marks;
    let anywhere = marks.iter().fold(0, |all, marks| all | marks);
    let count = anywhere.count_ones() as usize;
    Column::text("HOOKS", count..count * 2, move |row, width| {
        let held = marks[app.outline.rows[row]];
        let classes = MARKS.iter().enumerate().filter(|(bit, _)| anywhere >> bit & 1 == 1);
        let letters = classes.map(|(bit, &(letter, _, of))| match held >> bit & 1 {
            1 => row![tint(letter, owner(of).1)],
            _ => row![blank(1)],
        });
        join(letters, blank(usize::from(width + 1 >= count * 2)))
    })
}

/// What the table shows, with whatever departs from the usual first.
pub fn caption(app: &App) -> Line {
    let outline = &app.outline;
    let mut parts = Vec::new();
    if !outline.filter().is_empty() {
        let found = outline.matched.iter().filter(|&&matched| matched).count();
        parts.push(tint(format!("/{} ({found})", outline.filter()), WARNING));
    }
    parts.push(if outline.own { tint("self", WARNING) } else { dim("inclusive") });
    if outline.sort != Sort::Model || outline.reversed {
        let arrow = if outline.reversed { "↑" } else { "↓" };
        parts.push(tint(format!("{:?} {arrow}", outline.sort).to_lowercase(), WARNING));
    }
    if parts.len() == 1 && outline.baseline.is_none() {
        parts.push(dim(counted(app.snapshot.modules.len(), "module")));
    }
    join(parts.into_iter().map(Line::from), dim(" · "))
}

/// The title of the columns that compare with the baseline.
pub fn baseline_title(app: &App) -> Option<String> {
    Some(format!("vs step {}", app.outline.baseline.as_ref()?.step()))
}

/// A change of lower bounds says nothing of the uncounted work, so it gets a `?`.
pub fn flops_shift(change: Option<ModuleChange>) -> Span {
    doubted(change.as_ref().and_then(|it| Some((it.flops?, it.either().lower_bound))))
}

pub fn time_shift(change: Option<ModuleChange>) -> Span {
    doubted(change.as_ref().and_then(|it| Some((it.time?, it.either().estimated))))
}

fn doubted(change: Option<(Change, bool)>) -> Span {
    let span = shift(change.map(|(change, _)| change));
    match change {
        Some((_, true)) => styled(format!("{}?", span.content), span.style),
        _ => span,
    }
}

/// `+12%`; `~3.1%` within noise; `=` for no change at all.
pub fn shift(change: Option<Change>) -> Span {
    let Some(change) = change else { return dim(DASH) };
    let size = match change.ratio().map(f64::abs) {
        None => return tint("new", BAD),
        Some(0.0) => return dim("="),
        Some(times @ 10.0..) => format!("{times:.0}×"),
        Some(share) => percent(share),
    };
    match change.after > change.before {
        _ if change.within_noise => dim(format!("~{size}")),
        true => tint(format!("+{size}"), BAD),
        false => tint(format!("-{size}"), GOOD),
    }
}

/// Why a module table has no rows.
pub fn absence(app: &App) -> Option<String> {
    match app.outline.filter() {
        _ if !app.outline.rows.is_empty() => None,
        _ if app.snapshot.modules.is_empty() && app.is_running() => {
            Some("Waiting for the model.".into())
        }
        _ if app.snapshot.modules.is_empty() => Some("No model was reported.".into()),
        filter => Some(format!("No module matches {filter}. Esc clears the filter.")),
    }
}
