//! Pieces that views are built from. Each gives lines of text, and `paint` puts them on screen.

pub mod bars;
pub mod chart;
pub mod lines;
pub mod paint;
pub mod table;

pub type Line = ratatui::text::Line<'static>;
pub type Span = ratatui::text::Span<'static>;

/// From this width on, things stand side by side.
pub const WIDE: usize = 120;
/// The space between two panels.
pub const GUTTER: usize = 3;

/// A `Line` from spans.
macro_rules! row {
    ($($span:expr),* $(,)?) => { $crate::ui::widgets::Line::from(vec![$($span),*]) };
}
pub(super) use row;
