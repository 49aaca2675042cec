//! The table widget. It drops columns by priority, and asks only for the cells on screen.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::style::{Modifier, Style};
use unicode_width::UnicodeWidthStr;

use super::lines::{blank, join, left, right};
use super::paint::Area;
use super::{Line, Span, row};
use crate::ui::state::Cursor;
use crate::ui::theme::{ACCENT, RULE, dim, strong, tint};

/// Gives the cell of a row, for a width.
type Cell<'a> = Box<dyn Fn(usize, usize) -> Line + 'a>;

pub struct Column<'a> {
    title: String,
    /// A title that the column shares with its neighbours, in the line above.
    group: String,
    width: usize,
    widest: usize,
    right: bool,
    priority: u8,
    sorted: bool,
    cell: Cell<'a>,
}

impl<'a> Column<'a> {
    /// A left-aligned column, as wide within `width` as the room allows.
    pub fn text(
        title: &str,
        width: Range<usize>,
        cell: impl Fn(usize, usize) -> Line + 'a,
    ) -> Self {
        let least = width.start.max(title.width());
        Self {
            title: title.into(),
            group: String::new(),
            width: least,
            widest: width.end.max(least),
            right: false,
            priority: u8::MAX,
            sorted: false,
            cell: Box::new(cell),
        }
    }

    pub fn number(title: &str, width: usize, cell: impl Fn(usize) -> Span + 'a) -> Self {
        Self { right: true, ..Self::text(title, width..width, move |row, _| row![cell(row)]) }
    }

    /// Sets the priority. When room is short, the lowest columns are dropped first, and equal ones
    /// together. Priority 1 is dropped even before the gaps narrow.
    pub fn priority(self, priority: u8) -> Self {
        Self { priority, ..self }
    }

    pub fn group(self, group: &str) -> Self {
        Self { group: group.into(), ..self }
    }

    pub fn sorted(self, sorted: bool) -> Self {
        Self { sorted, ..self }
    }
}

pub struct Table<'a> {
    columns: Vec<Column<'a>>,
    gap: usize,
}

impl<'a> Table<'a> {
    pub fn new(mut columns: Vec<Column<'a>>, width: usize) -> Self {
        let needed = |columns: &[Column], gap: usize| {
            columns.iter().map(|column| column.width + gap).sum::<usize>().saturating_sub(gap)
        };
        if needed(&columns, 2) > width {
            columns.retain(|column| column.priority > 1);
        }
        let least_gap = if width < 100 { 1 } else { 2 };
        while needed(&columns, least_gap) > width {
            let lowest = columns.iter().map(|column| column.priority).min();
            let Some(lowest) = lowest.filter(|&lowest| lowest < u8::MAX) else { break };
            columns.retain(|column| column.priority > lowest);
        }
        let gap = if needed(&columns, 2) <= width { 2 } else { 1 };
        let mut spare = width.saturating_sub(needed(&columns, gap));
        while spare > 0 && columns.iter().any(|column| column.width < column.widest) {
            for column in columns.iter_mut().filter(|c| c.width < c.widest).take(spare) {
                column.width += 1;
                spare -= 1;
            }
        }
        Self { columns, gap }
    }

    /// The titles, then the rows.
    pub fn lines(&self, rows: Range<usize>) -> Vec<Line> {
        std::iter::once(self.titles()).chain(rows.map(|row| self.row(row, false))).collect()
    }

    /// The titles and the first rows in `height` lines, of which the last counts any left out.
    pub fn first_lines(&self, rows: usize, height: usize) -> Vec<Line> {
        let shown = if rows < height { rows } else { height.saturating_sub(2) };
        let mut lines = self.lines(0..shown);
        lines.extend((shown < rows).then(|| row![dim(format!("and {} more", rows - shown))]));
        lines
    }

    pub fn paint(&self, screen: &mut Buffer, mut area: Area, rows: usize, cursor: &Cursor) {
        area.stack(screen, vec![self.titles()]);
        cursor.area.set(area.0);
        let top = cursor.window(rows, area.height());
        area.paint(screen, (top..rows).map(|row| self.row(row, row == cursor.at())));
        area.scrollbar(screen, top, rows);
    }

    /// The line above the titles: the caption, then each group's name over its columns.
    pub fn groups(&self, caption: Line) -> Line {
        let groups = self.columns.chunk_by(|a, b| a.group == b.group);
        let mut caption = Some(caption);
        let parts = groups.map(|columns| {
            let width = columns.iter().map(|c| c.width + self.gap).sum::<usize>() - self.gap;
            match &columns[0].group[..] {
                "" => left(caption.take().unwrap_or_default(), width),
                name => {
                    let rule = width.saturating_sub(name.width() + 2);
                    let side = |length| tint("─".repeat(length), RULE);
                    let name = dim(if rule > 0 { format!(" {name} ") } else { name.into() });
                    right(row![side(rule - rule / 2), name, side(rule / 2)], width)
                }
            }
        });
        join(parts, blank(self.gap))
    }

    fn titles(&self) -> Line {
        let titles = self.columns.iter().map(|column| {
            let title = if column.sorted {
                strong(&column.title, ACCENT).patch_style(Modifier::UNDERLINED)
            } else {
                dim(&column.title)
            };
            Self::align(column, row![title])
        });
        join(titles, blank(self.gap))
    }

    fn row(&self, row: usize, selected: bool) -> Line {
        let cells = self.columns.iter().enumerate().map(|(index, column)| {
            let mut cell = Self::align(column, (column.cell)(row, column.width));
            // Only the first cell is inverted: an inverted bar would read as its complement.
            for span in cell.spans.iter_mut().filter(|_| selected) {
                span.style = match index {
                    0 => Style::new().fg(ACCENT).add_modifier(Modifier::REVERSED | Modifier::BOLD),
                    _ => Style::new().fg(ACCENT).add_modifier(Modifier::BOLD).patch(span.style),
                };
            }
            cell
        });
        join(cells, blank(self.gap))
    }

    fn align(column: &Column, cell: Line) -> Line {
        if column.right { right(cell, column.width) } else { left(cell, column.width) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ui::theme::plain;

    #[test]
    fn columns_go_by_priority_and_the_rest_take_the_room() {
        let titles = |width| {
            let columns = vec![
                Column::text("NAME", 4..8, |_, _| Line::default()),
                Column::number("A", 3, |_| plain("")).priority(2),
                Column::number("B", 3, |_| plain("")).priority(3),
            ];
            Table::new(columns, width).titles().to_string()
        };
        assert_eq!(titles(30), "NAME        A    B");
        assert_eq!(titles(12), "NAME   A   B");
        assert_eq!(titles(11), "NAME      B");
        assert_eq!(titles(2), "NAME");
    }
}
