//! Plain text in columns.

use unicode_width::UnicodeWidthStr;

use crate::text::printable;

/// Stands for a figure that was not measured.
pub const UNKNOWN: &str = "–";

/// One long name should not push every other row's figures off the screen.
const WIDEST_COLUMN: usize = 80;

/// Lays the rows out in columns. `align` has a letter for each column: `l` or `r`.
pub fn grid(align: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| printable(cell).width()).max().unwrap_or(0).min(WIDEST_COLUMN)
    };
    let widths: Vec<_> = (0..align.len()).map(width).collect();
    let mut text = String::new();
    for row in rows {
        let mut line = String::new();
        for ((cell, width), side) in row.iter().zip(&widths).zip(align.chars()) {
            let cell = printable(cell);
            let gap = " ".repeat(width.saturating_sub(cell.width()));
            line.extend(if side == 'r' { [&gap, &*cell, "  "] } else { [&*cell, &gap, "  "] });
        }
        text.extend([line.trim_end(), "\n"]);
    }
    text
}

pub fn cells<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(String::from).into()
}

pub fn or_unknown<T>(figure: Option<T>, show: impl FnOnce(T) -> String) -> String {
    figure.map_or_else(|| UNKNOWN.into(), show)
}

pub fn module_name(path: &str) -> &str {
    if path.is_empty() { "(root)" } else { path }
}
