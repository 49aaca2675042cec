//! Plain tables whose columns line up, whatever the cells hold.

use crate::export::grid;

/// A heading that starts with `>` is that of a right-aligned column.
pub fn render<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let align = headings.map(|heading| if heading.starts_with('>') { "r" } else { "l" }).concat();
    let headings = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    grid(&align, &[headings].into_iter().chain(rows).map(Vec::from).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn wide_characters_and_escape_codes_stay_in_line() {
        let rows = vec![["注意".into(), "1".into()], ["\x1b[2J".into(), "200".into()]];
        assert_eq!(super::render(["A", ">B"], rows), "A          B\n注意       1\n\\x1b[2J  200\n");
    }
}
