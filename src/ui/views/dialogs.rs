//! What opens over a view: help, quitting, choosing a hook and generating text.

use ratatui::buffer::Buffer;
use ratatui::style::Modifier;

use super::names::TRAITS;
use crate::pattern;
use crate::protocol::Source;
use crate::text::printable;
use crate::ui::digest::MARKS;
use crate::ui::figures::counted;
use crate::ui::keys::SECTIONS;
use crate::ui::state::{App, Dialog, Field, Form, Scroll};
use crate::ui::theme::{
    ACCENT, BAD, GOOD, WARNING, bold, dim, inverse, owner, plain, strong, tint,
};
use crate::ui::widgets::lines::{
    beside, blank, flow, hanging, heading, join, left, remark, section, spaced, tail, wrap,
};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::{GUTTER, Line, row};

const KEYS_WIDTH: usize = 19;
const HELP_COLUMN: usize = 69;
const LABEL_WIDTH: usize = 13;
const SIGNS: [&str; 5] = [
    "– not measured",
    "≥ a lower bound: some work is uncounted",
    "~ an estimate, or a change within noise",
    "! not finite",
    "? a change of lower bounds or estimates",
];

pub fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let Some(dialog) = app.dialog.as_ref().filter(|dialog| !matches!(dialog, Dialog::Filter(_)))
    else {
        return;
    };
    screen.set_style(area.0, Modifier::DIM);
    let room = area.width().saturating_sub(4);
    match dialog {
        Dialog::Help(scroll) => help(app, screen, area, scroll),
        Dialog::Attach(form) => {
            let width = room.min(64);
            let mut lines =
                spaced([fields(form, width), matches(app, form.value("pattern").trim(), width)]);
            lines.resize(form.fields.len() + 3, Line::default());
            area.dialog(screen, "Hook", width, lines.len()).paint(screen, lines);
        }
        Dialog::Generate => {
            let width = room.min(96);
            let mut inside = area.dialog(screen, "Generate", width, 22);
            inside.stack(screen, fields(&app.sampler.form, width));
            inside.cut_top(1);
            inside.page(screen, samples(app, width), &app.sampler.scroll);
        }
        Dialog::Quit | Dialog::Filter(_) => {
            let lines = quit(app, room.min(56));
            area.dialog(screen, "Quit", room.min(56), lines.len()).paint(screen, lines);
        }
    }
}

fn quit(app: &App, width: usize) -> Vec<Line> {
    let choice =
        |key, text: &str| hanging(left(row![strong(key, ACCENT)], 5), text, plain("").style, width);
    let name = app.latest.run.name.as_deref().unwrap_or_default();
    let is_joined = app.latest.run.joined == Some(true);
    let leave = format!(
        "{}; `{}` brings this screen back",
        if is_joined { "Keep watching" } else { "Leave it running" },
        format!("dstop attach {name}").trim()
    );
    let job = app.latest.source == Some(Source::Python);
    let stop = if job { "Stop the job" } else { "Stop training after this step" };
    let stop = choice("s", if is_joined { "Stop watching; the job goes on" } else { stop });
    let stop = if app.is_running() { stop } else { remark("The run has ended.", width) };
    [stop, choice("l", &leave), choice("Esc", "Stay")].concat()
}

fn help(app: &App, screen: &mut Buffer, area: Area, scroll: &Scroll) {
    let width = HELP_COLUMN.min(area.width().saturating_sub(4));
    let mut sections = Vec::from_iter(SECTIONS.iter().map(|keys| {
        let offered = keys.bindings.iter().filter(|binding| binding.is_offered(app));
        let lines = offered.flat_map(|binding| {
            let names = left(row![bold(binding.names(app.views).join(" "))], KEYS_WIDTH);
            hanging(names, binding.help, plain("").style, width)
        });
        section(keys.title, row![], width, lines.collect())
    }));
    let hooks =
        MARKS.map(|(letter, name, of)| row![tint(letter, owner(of).1), plain(format!(" {name}"))]);
    let traits =
        TRAITS.map(|(word, sign, colour)| row![tint(sign, colour), plain(format!(" {word}"))]);
    let signs = SIGNS.map(|text| row![plain(text)]);
    let marks = [flow(hooks, 2, width), flow(traits, 2, width), flow(signs, 2, width)];
    sections.push(section("Marks", row![], width, marks.concat()));
    let (lines, width) = if area.width() >= 2 * width + GUTTER + 4 {
        let second = sections.split_off(sections.len() / 2);
        (beside(spaced(sections), spaced(second), width, GUTTER), 2 * width + GUTTER)
    } else {
        (spaced(sections), width)
    };
    area.dialog(screen, "Keys", width, lines.len()).page(screen, lines, scroll);
}

fn fields(form: &Form, width: usize) -> Vec<Line> {
    let line = |(index, (label, value)): (usize, &(&str, Field))| {
        let focused = index == form.focus;
        let label = if focused {
            strong(format!("▸ {label}"), ACCENT)
        } else {
            dim(format!("  {label}"))
        };
        let value = field(value, focused, width.saturating_sub(LABEL_WIDTH + 2));
        join([left(row![label], LABEL_WIDTH), value], blank(2))
    };
    form.fields.iter().enumerate().map(line).collect()
}

pub fn field(field: &Field, focused: bool, width: usize) -> Line {
    match field {
        Field::Text(input) if focused => {
            let at = input.value().char_indices().nth(input.cursor()).map(|(at, _)| at);
            let (before, rest) = input.value().split_at(at.unwrap_or(input.value().len()));
            let (under, after) = rest.split_at(rest.ceil_char_boundary(1));
            let cursor = inverse(if under.is_empty() { " " } else { under }, ACCENT);
            row![plain(tail(before, width.saturating_sub(2))), cursor, plain(after)]
        }
        Field::Text(input) => row![plain(tail(input.value(), width))],
        Field::Choice { options, chosen } => {
            let option = |(index, option)| match index == *chosen {
                true if focused => strong(format!("[{option}]"), ACCENT),
                true => bold(format!("[{option}]")),
                false => dim(format!(" {option} ")),
            };
            options.iter().enumerate().map(option).collect()
        }
    }
}

fn matches(app: &App, wanted: &str, width: usize) -> Vec<Line> {
    let paths = app.latest.modules.iter().map(|module| &module.info.path[..]);
    let wanted_paths = pattern::Pattern::new(wanted);
    let count = paths.filter(|path| wanted_paths.matches(path)).count();
    let found = tint(
        format!("  matches {}", counted(count, "module")),
        if count > 0 { GOOD } else { WARNING },
    );
    [vec![row![found]], remark("  * stays within a segment, ** spans any number", width)].concat()
}

fn samples(app: &App, width: usize) -> Vec<Line> {
    if app.sampler.samples.is_empty() {
        return remark("Type a prompt. Enter samples from the model between two steps.", width);
    }
    spaced(app.sampler.samples.iter().map(|sample| {
        let mut lines = vec![heading(&format!("Step {}", sample.step), Line::default(), width)];
        let text = sample.outcome.iter().flatten().map(|answer| &answer.text[..]).next();
        lines.extend(continued(&sample.prompt, text.unwrap_or_default(), width));
        lines.extend(match &sample.outcome {
            None => vec![row![tint("… pending", WARNING)]],
            Some(Ok(_)) => Vec::new(),
            Some(Err(failure)) => {
                hanging(row![strong("✗ ", BAD)], &failure.message, plain("").style, width)
            }
        });
        lines
    }))
}

/// One paragraph, in which the prompt stands out from what the model added.
fn continued(prompt: &str, text: &str, width: usize) -> Vec<Line> {
    // Wrapping drops spaces, so the prompt's end is found by counting everything else.
    let mut left = printable(prompt).chars().filter(|&character| character != ' ').count();
    let restyle = |line: Line| {
        let line = line.to_string();
        let ends = line.char_indices().filter(|&(_, character)| character != ' ');
        let ends: Vec<_> =
            ends.take(left).map(|(at, character)| at + character.len_utf8()).collect();
        left -= ends.len();
        let (given, added) = line.split_at(ends.last().copied().unwrap_or_default());
        row![strong(given, ACCENT), plain(added)]
    };
    wrap(&format!("{prompt}{text}"), plain("").style, width).into_iter().map(restyle).collect()
}
