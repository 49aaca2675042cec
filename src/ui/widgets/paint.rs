//! Putting lines on the screen. Everything clips, so no size is too small.

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Style;
use ratatui::widgets::{Block, BorderType, Clear, Widget};

use super::lines::{blank, remark};
use super::{Line, row};
use crate::ui::state::Scroll;
use crate::ui::theme::{ACCENT, RULE, strong};

/// A part of the screen, from whose edges smaller parts are cut.
#[derive(Clone, Copy)]
pub struct Area(pub Rect);

impl Area {
    pub fn width(self) -> usize {
        self.0.width.into()
    }

    pub fn height(self) -> usize {
        self.0.height.into()
    }

    pub fn cut_top(&mut self, rows: usize) -> Self {
        let part = Rect { height: rows.min(self.height()) as u16, ..self.0 };
        self.0.y += part.height;
        self.0.height -= part.height;
        Self(part)
    }

    pub fn cut_bottom(&mut self, rows: usize) -> Self {
        let rest = self.cut_top(self.height().saturating_sub(rows));
        std::mem::replace(self, rest)
    }

    pub fn cut_left(&mut self, columns: usize) -> Self {
        let part = Rect { width: columns.min(self.width()) as u16, ..self.0 };
        self.0.x += part.width;
        self.0.width -= part.width;
        Self(part)
    }

    pub fn paint(self, screen: &mut Buffer, lines: impl IntoIterator<Item = Line>) {
        for (y, line) in (self.0.top()..self.0.bottom()).zip(lines) {
            screen.set_line(self.0.x, y, &line, self.0.width);
        }
    }

    /// Paints the lines at the top and gives up the rows that they take.
    pub fn stack(&mut self, screen: &mut Buffer, lines: Vec<Line>) {
        self.cut_top(lines.len()).paint(screen, lines);
    }

    /// Paints the part of a long text that the scroll position selects.
    pub fn page(self, screen: &mut Buffer, lines: Vec<Line>, scroll: &Scroll) {
        let total = lines.len();
        let top = scroll.window(total, self.height());
        self.paint(screen, lines.into_iter().skip(top));
        self.scrollbar(screen, top, total);
    }

    /// Marks the visible part of `total` rows, in the margin to the right.
    pub fn scrollbar(self, screen: &mut Buffer, top: usize, total: usize) {
        let height = self.height();
        if total <= height || height == 0 {
            return;
        }
        let length = (height * height / total).max(1);
        let start = ((height - length) * top).div_ceil(total - height);
        for row in (start..start + length).take_while(|&row| row < height) {
            if let Some(cell) = screen.cell_mut((self.0.right(), self.0.y + row as u16)) {
                cell.set_symbol("┃").set_fg(RULE);
            }
        }
    }

    /// Says why there is nothing to show, in the middle of the area.
    pub fn explain(mut self, screen: &mut Buffer, text: &str) {
        let lines = remark(text, self.width().min(64));
        self.cut_top(self.height().saturating_sub(lines.len()) / 2);
        let centred = lines.into_iter().map(|mut line| {
            line.spans.insert(0, blank(self.width().saturating_sub(line.width()) / 2));
            line
        });
        self.paint(screen, centred);
    }

    /// Opens a centred box for contents of this size, and gives its inside.
    pub fn dialog(self, screen: &mut Buffer, title: &str, width: usize, height: usize) -> Self {
        let (width, height) = ((width + 4).min(self.width()), (height + 2).min(self.height()));
        let mut place = self;
        place.cut_top((self.height() - height) / 2);
        place.cut_left((self.width() - width) / 2);
        let frame = place.cut_top(height).cut_left(width).0;
        Clear.render(frame, screen);
        Block::bordered()
            .border_type(BorderType::Rounded)
            .border_style(Style::new().fg(ACCENT))
            .title(row![strong(format!(" {title} "), ACCENT)])
            .render(frame, screen);
        Self(frame.inner(Margin::new(2, 1)))
    }
}
