//! Drawing. Everything here reads the state and changes none of it.

mod config;
mod detail;
mod dialogs;
mod findings;
mod footer;
mod header;
mod hooks;
mod log;
mod memory;
mod metrics;
mod modules;
mod names;
mod numerics;
mod phases;
mod timeline;

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Color;

use super::state::{App, View};
use super::widgets::paint::Area;

/// From this width on, things stand side by side.
const WIDE: usize = 120;
/// The space between two panels.
const GUTTER: usize = 3;

pub fn draw(app: &App, screen: &mut Buffer, colour: bool) {
    let whole = Area(screen.area);
    let mut body = Area(screen.area.inner(Margin::new(1, 0)));
    let footer = footer::lines(app, body.width());
    body.cut_bottom(footer.len()).paint(screen, footer);
    let over_body = Area(Rect { height: body.0.height, ..whole.0 });
    body.stack(screen, header::lines(app, body.width(), whole.height()));
    match app.view {
        _ if app.detail => detail::draw(app, screen, body),
        View::Modules => modules::draw(app, screen, body),
        View::Hooks => hooks::draw(app, screen, body),
        View::Timeline => timeline::draw(app, screen, body),
        View::Memory => memory::draw(app, screen, body),
        View::Metrics => metrics::draw(app, screen, body),
        View::Findings => findings::draw(app, screen, body),
        View::Log => log::draw(app, screen, body),
        View::Config => config::draw(app, screen, body),
    }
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
