//! A whole frame: the header, the view, the footer and any dialog.

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Color;

use super::{detail, dialogs, footer, header, modules};
use crate::ui::state::App;
use crate::ui::widgets::paint::Area;

pub fn draw(app: &App, screen: &mut Buffer, colour: bool) {
    let whole = Area(screen.area);
    let mut body = Area(screen.area.inner(Margin::new(1, 0)));
    let footer = footer::lines(app, body.width());
    body.cut_bottom(footer.len()).paint(screen, footer);
    let over_body = Area(Rect { height: body.0.height, ..whole.0 });
    body.stack(screen, header::lines(app, body.width(), whole.height()));
    let draw_body = if app.detail { detail::draw } else { app.view.draw };
    draw_body(app, screen, body);
    dialogs::draw(app, screen, over_body);
    if !colour {
        screen.content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
    }
}

/// How many modules a screen of this size lists.
pub fn tree_rows(screen: Rect) -> usize {
    let (width, height) = (screen.width.saturating_sub(2).into(), screen.height.into());
    let body = usize::saturating_sub(height, header::height(width, height) + footer::HEIGHT);
    modules::rows_in(width, body)
}
