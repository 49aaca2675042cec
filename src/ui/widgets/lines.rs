//! Fitting text to a width, measured in terminal cells.

use ratatui::style::Style;
use unicode_width::UnicodeWidthStr;

use super::{Line, Span, row};
use crate::text::printable;
use crate::ui::theme::{ACCENT, RULE, dim, plain, strong, styled, tint};

pub fn blank(width: usize) -> Span {
    Span::raw(" ".repeat(width))
}

/// Cuts the line to the width, ending in an ellipsis if anything was lost.
pub fn clip(line: Line, width: usize) -> Line {
    if line.width() <= width {
        return line;
    }
    let mut room = width.saturating_sub(1);
    let mut clipped = Line::default();
    for span in line.spans {
        let kept = &span.content[..split_at(&span.content, room)];
        room = room.saturating_sub(kept.width());
        clipped.push_span(Span::styled(kept.to_owned(), span.style));
        if kept.len() < span.content.len() {
            break;
        }
    }
    if width > 0 {
        clipped.push_span(dim("…"));
    }
    clipped
}

/// Keeps the end of the text, which is the telling part of a path.
pub fn tail(text: &str, width: usize) -> String {
    let text = printable(text);
    let excess = text.width().saturating_sub(width);
    if excess == 0 {
        return text.into();
    }
    // The ellipsis takes a cell, and a wide character may straddle the cut.
    let rest = &text[split_at(&text, excess + 1)..];
    let rest = if rest.width() >= width { &rest[split_at(rest, 2)..] } else { rest };
    format!("…{rest}")
}

pub fn left(line: Line, width: usize) -> Line {
    let mut line = clip(line, width);
    line.push_span(blank(width.saturating_sub(line.width())));
    line
}

pub fn right(line: Line, width: usize) -> Line {
    let mut line = clip(line, width);
    line.spans.insert(0, blank(width.saturating_sub(line.width())));
    line
}

/// Puts one line at each edge. If room is short, `start` is cut first.
pub fn ends(start: Line, end: Line, width: usize) -> Line {
    let gap = usize::from(end.width() > 0);
    let start = left(start, width.saturating_sub(end.width() + gap));
    join([start, end], blank(gap))
}

pub fn join(parts: impl IntoIterator<Item = Line>, gap: Span) -> Line {
    let mut joined = Line::default();
    for (index, part) in parts.into_iter().enumerate() {
        if index > 0 {
            joined.push_span(gap.clone());
        }
        joined.spans.extend(part.spans);
    }
    joined
}

/// Joins the parts, leaving out those of the lowest priority until the rest fit.
pub fn fitting(mut parts: Vec<(u8, Line)>, gap: Span, width: usize) -> Line {
    let needed = |parts: &[(u8, Line)]| -> usize {
        parts.iter().map(|(_, part)| part.width() + gap.width()).sum::<usize>() - gap.width()
    };
    while parts.len() > 1 && needed(&parts) > width {
        let least = (0..parts.len()).rev().min_by_key(|&index| parts[index].0);
        parts.remove(least.unwrap_or_default());
    }
    join(parts.into_iter().map(|(_, part)| part), gap)
}

/// Joins the parts over as many lines as they need.
pub fn flow(parts: impl IntoIterator<Item = Line>, gap: usize, width: usize) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for part in parts {
        match lines.last_mut() {
            Some(line) if line.width() + gap + part.width() <= width => {
                line.push_span(blank(gap));
                line.spans.extend(part.spans);
            }
            _ => lines.push(part),
        }
    }
    lines
}

/// Breaks text at its newlines, then at spaces, and inside a word only if it must.
pub fn wrap(text: &str, style: Style, width: usize) -> Vec<Line> {
    let mut lines = Vec::new();
    for paragraph in text.split('\n') {
        let paragraph = printable(paragraph.trim_end_matches('\r'));
        let mut rest = &*paragraph;
        loop {
            let end = split_at(rest, width.max(2));
            if end == rest.len() || end == 0 {
                lines.push(row![styled(rest, style)]);
                break;
            }
            let space =
                if rest[end..].starts_with(' ') { Some(end) } else { rest[..end].rfind(' ') };
            let (end, next) = space.filter(|&at| at > 0).map_or((end, end), |at| (at, at + 1));
            lines.push(row![styled(&rest[..end], style)]);
            rest = &rest[next..];
        }
    }
    lines
}

/// Wrapped text whose first line starts with the lead, and whose others are indented to match.
pub fn hanging(lead: Line, text: &str, style: Style, width: usize) -> Vec<Line> {
    let indent = lead.width();
    let leads = std::iter::once(lead).chain(std::iter::repeat(row![blank(indent)]));
    let lines = wrap(text, style, width.saturating_sub(indent));
    leads.zip(lines).map(|(lead, line)| join([lead, line], blank(0))).collect()
}

pub fn remark(text: &str, width: usize) -> Vec<Line> {
    wrap(text, dim("").style, width)
}

/// A heading with a rule, as in `Title  note ─────`.
pub fn heading(title: &str, note: Line, width: usize) -> Line {
    let mut line = row![strong(title, ACCENT), blank(1)];
    if note.width() > 0 {
        line = join([line, note, Line::default()], blank(1));
    }
    let rule = "─".repeat(width.saturating_sub(line.width()));
    line.push_span(tint(rule, RULE));
    if line.width() > width + 1 { clip(line, width) } else { line }
}

/// The lines under a heading, or nothing if there are none.
pub fn section(title: &str, note: Line, width: usize, lines: Vec<Line>) -> Vec<Line> {
    if lines.is_empty() { lines } else { [vec![heading(title, note, width)], lines].concat() }
}

/// Two columns of text; the first is cut or padded to the width.
pub fn beside(first: Vec<Line>, second: Vec<Line>, width: usize, gap: usize) -> Vec<Line> {
    let rows = first.len().max(second.len());
    let padded = |lines: Vec<Line>| lines.into_iter().chain(std::iter::repeat(Line::default()));
    let pairs = padded(first).zip(padded(second)).take(rows);
    pairs.map(|(first, second)| join([left(first, width), second], blank(gap))).collect()
}

/// The sections that are not empty, with a blank line between them.
pub fn spaced(sections: impl IntoIterator<Item = Vec<Line>>) -> Vec<Line> {
    let filled: Vec<_> = sections.into_iter().filter(|lines| !lines.is_empty()).collect();
    filled.join(&Line::default())
}

/// `label value`, as in the header.
pub fn labelled(label: &str, value: Span) -> Line {
    row![dim(label), plain(" "), value]
}

/// The length in bytes of the longest start of the text that fits the width.
fn split_at(text: &str, width: usize) -> usize {
    if text.is_ascii() {
        return text.len().min(width);
    }
    let (mut bytes, mut cells) = (0, 0);
    for grapheme in ratatui::text::Span::raw(text).styled_graphemes(Style::new()) {
        cells += grapheme.symbol.width();
        if cells > width {
            break;
        }
        bytes += grapheme.symbol.len();
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_never_overflow() {
        assert_eq!(left(row![plain("注意機構")], 6).to_string(), "注意… ");
        assert_eq!(
            [tail("注意機構", 6), tail("a.b.c", 4), tail("a.b", 3)],
            ["…機構", "…b.c", "a.b"]
        );
    }

    #[test]
    fn text_breaks_at_spaces_where_it_can() {
        let lines = wrap("one two three\nabcdefghij", Style::new(), 7);
        let lines: Vec<_> = lines.iter().map(Line::to_string).collect();
        assert_eq!(lines, ["one two", "three", "abcdefg", "hij"]);
    }
}
