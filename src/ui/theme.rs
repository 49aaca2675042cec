//! Colours and styled text. Only the terminal's own palette is used, so light themes work too.

use ratatui::style::{Color, Modifier, Style};
use ratatui::text::Span;

use crate::protocol::{Owner, Phase};
use crate::text::printable;

pub const ACCENT: Color = Color::Cyan;
pub const GOOD: Color = Color::Green;
pub const WARNING: Color = Color::Yellow;
pub const BAD: Color = Color::Red;
pub const RULE: Color = Color::DarkGray;

/// Every span on screen is made here, so none can carry an escape code.
pub fn styled(text: impl AsRef<str>, style: Style) -> Span<'static> {
    Span::styled(printable(text.as_ref()).into_owned(), style)
}

pub fn plain(text: impl AsRef<str>) -> Span<'static> {
    styled(text, Style::new())
}

pub fn bold(text: impl AsRef<str>) -> Span<'static> {
    styled(text, Style::new().add_modifier(Modifier::BOLD))
}

pub fn dim(text: impl AsRef<str>) -> Span<'static> {
    styled(text, Style::new().add_modifier(Modifier::DIM))
}

pub fn tint(text: impl AsRef<str>, colour: Color) -> Span<'static> {
    styled(text, Style::new().fg(colour))
}

pub fn strong(text: impl AsRef<str>, colour: Color) -> Span<'static> {
    styled(text, Style::new().fg(colour).add_modifier(Modifier::BOLD))
}

pub fn inverse(text: impl AsRef<str>, colour: Color) -> Span<'static> {
    styled(text, Style::new().fg(colour).add_modifier(Modifier::REVERSED))
}

pub fn phase_colour(phase: Phase) -> Color {
    match phase {
        Phase::Data => Color::LightRed,
        Phase::Forward => Color::Cyan,
        Phase::Backward => Color::Blue,
        Phase::Recompute => Color::LightMagenta,
        Phase::Optimizer => Color::Green,
        Phase::Gather => Color::Yellow,
        Phase::Reduce => Color::Magenta,
        Phase::AllToAll => Color::Red,
        Phase::Evaluation => Color::LightGreen,
        Phase::Checkpoint => Color::LightYellow,
        Phase::Compile => Color::Gray,
        Phase::Idle | Phase::Other => Color::Reset,
    }
}

pub fn owner(owner: Owner) -> (&'static str, Color) {
    match owner {
        Owner::User => ("user", GOOD),
        Owner::Zero => ("zero", Color::Magenta),
        Owner::Pipeline => ("pipeline", Color::Blue),
        Owner::Foreign => ("foreign", WARNING),
    }
}
