//! Lines of source and Python stacks.

use crate::export::stacks::{location, shown};
use crate::protocol::{Excerpt, Frame};
use crate::ui::theme::{ACCENT, WARNING, bold, dim, plain, strong, tint};
use crate::ui::widgets::lines::{blank, clip, tail};
use crate::ui::widgets::{Line, row};

/// The lines with their numbers, and a mark on the one that is meant.
pub fn excerpt(excerpt: &Excerpt, width: usize) -> Vec<Line> {
    let written = excerpt.lines.iter().filter(|text| !text.trim().is_empty());
    let indent = written.map(|text| text.len() - text.trim_start_matches(' ').len()).min();
    let line = |(number, text): (u64, &String)| {
        let text = text.get(indent.unwrap_or(0)..).unwrap_or_default();
        match number == u64::from(excerpt.line) {
            true => row![strong(format!("   ▸{number:>5} │ "), WARNING), bold(text)],
            false => row![dim(format!("    {number:>5} │ {text}"))],
        }
    };
    (excerpt.first_line.into()..).zip(&excerpt.lines).map(|it| clip(line(it), width)).collect()
}

/// The frames, innermost first. The user's own stand out, and `code` follows the first of them.
pub fn stack(frames: &[Frame], code: Option<&str>, width: usize) -> Vec<Line> {
    let source = Frame::source_in(frames);
    let lines_of = |frame: &Frame| {
        let function = tail(&frame.function, width / 3);
        let place = tail(&location(frame), width.saturating_sub(function.chars().count() + 6));
        let is_source = source.is_some_and(|it| std::ptr::eq(it, frame));
        let mark = if is_source { strong(" ▸ ", WARNING) } else { blank(3) };
        let line = match frame.is_users() {
            true => row![mark, tint(place, ACCENT), blank(2), plain(function)],
            false => row![mark, dim(place), blank(2), dim(function)],
        };
        let code = code.filter(|_| is_source).map(|code| clip(row![blank(7), bold(code)], width));
        Vec::from_iter([line].into_iter().chain(code))
    };
    // A long run of libraries' frames would push the user's own off the screen.
    let of_run = |run: &[&Frame]| match run {
        [first, _, _, .., last] => {
            let left_out = row![dim(format!("   … {} more in libraries", run.len() - 2))];
            [lines_of(first), vec![left_out], lines_of(last)].concat()
        }
        _ => run.iter().flat_map(|frame| lines_of(frame)).collect(),
    };
    let frames = Vec::from_iter(shown(frames));
    frames.chunk_by(|a, b| !a.is_users() && !b.is_users()).flat_map(of_run).collect()
}
