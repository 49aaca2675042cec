//! What commands print: plain text, and tables whose columns line up.

use std::io::{self, ErrorKind, IsTerminal, Write};

use crate::error::Failure;
use crate::export::grid;
use crate::text::printable;

/// A heading that starts with `>` is that of a right-aligned column.
pub fn table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let align = headings.map(|heading| if heading.starts_with('>') { "r" } else { "l" }).concat();
    let headings = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    grid(&align, &[headings].into_iter().chain(rows).map(Vec::from).collect::<Vec<_>>())
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<(), Failure> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::run(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

#[cfg(not(feature = "engine"))]
pub fn no_engine() -> Failure {
    Failure::usage(
        "this build of dstop has no training engine; build one with `cargo install`, \
         or watch a Python job with `dstop run -- python train.py`",
    )
}

pub fn has_terminal() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Prints one line of a list of checks.
pub fn print_check_line(mark: &str, subject: &str, text: &str) -> Result<(), Failure> {
    print(&format!("{mark:<5} {subject:<36} {}\n", printable(text)))
}

/// Prints a check's outcome, and returns 1 if it is a failure.
pub fn print_check(subject: &str, outcome: Result<String, Failure>) -> Result<usize, Failure> {
    match outcome {
        Ok(text) => print_check_line("ok", subject, &text).and(Ok(0)),
        Err(failure) => print_check_line("FAIL", subject, &failure.message).and(Ok(1)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn wide_characters_and_escape_codes_stay_in_line() {
        let rows = vec![["注意".into(), "1".into()], ["\x1b[2J".into(), "200".into()]];
        assert_eq!(super::table(["A", ">B"], rows), "A          B\n注意       1\n\\x1b[2J  200\n");
    }
}
