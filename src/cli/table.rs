//! Plain tables whose columns line up, whatever the cells hold.

use unicode_width::UnicodeWidthStr;

use crate::text::printable;

/// A heading that starts with `>` is that of a right-aligned column.
pub fn render<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let rows: Vec<_> = [headings.map(|heading| heading.trim_start_matches('>').to_owned())]
        .into_iter()
        .chain(rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned())))
        .collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: [String; N] = std::array::from_fn(|column| {
            let (cell, gap) = (&row[column], " ".repeat(widths[column] - row[column].width()));
            if headings[column].starts_with('>') { gap + cell } else { format!("{cell}{gap}") }
        });
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn wide_characters_and_escape_codes_stay_in_line() {
        let rows = vec![["注意".into(), "1".into()], ["\x1b[2J".into(), "200".into()]];
        assert_eq!(super::render(["A", ">B"], rows), "A          B\n注意       1\n\\x1b[2J  200\n");
    }
}
