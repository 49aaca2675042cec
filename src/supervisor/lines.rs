//! Cuts a process's output into lines of bounded length, with its secrets redacted.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use crate::redact;

/// A longer line is delivered in pieces.
const LONGEST_PIECE: usize = 4096;
/// A line is redacted before it is cut, so that no cut hides a secret. This bounds the memory.
const LONGEST_LINE: usize = 1 << 20;

/// Delivers each line with its end. A carriage return ends a line too, so that a progress bar does
/// not grow into one long line. So does a read that times out.
pub fn for_each_raw_line(stream: impl Read, mut deliver: impl FnMut(&str)) {
    let (mut stream, mut line) = (BufReader::with_capacity(1 << 16, stream), Vec::new());
    let mut secrets = redact::Lines::default();
    let mut flush = |line: &mut Vec<u8>| {
        if !line.is_empty() {
            deliver(&secrets.redact(&String::from_utf8_lossy(line)));
            line.clear();
        }
    };
    loop {
        let bytes = match stream.fill_buf() {
            Ok([]) => break,
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                flush(&mut line);
                continue;
            }
            Err(_) => break,
        };
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            line.extend_from_slice(piece);
            if matches!(piece.last(), Some(b'\n' | b'\r')) || line.len() >= LONGEST_LINE {
                flush(&mut line);
            }
        }
        let length = bytes.len();
        stream.consume(length);
    }
    flush(&mut line);
}

/// The line without its end, in pieces that a log takes. An empty line has none.
pub fn pieces(line: &str) -> impl Iterator<Item = &str> {
    let mut rest = line.trim_end_matches(['\n', '\r']);
    std::iter::from_fn(move || {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(LONGEST_PIECE));
        (!piece.is_empty()).then_some(piece)
    })
}

pub fn for_each_line(stream: impl Read, mut deliver: impl FnMut(String)) {
    for_each_raw_line(stream, |line| pieces(line).for_each(|piece| deliver(piece.into())));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(text: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for_each_line(text.as_bytes(), |line| lines.push(line));
        lines
    }

    #[test]
    fn output_becomes_bounded_lines_of_whole_characters() {
        let lines = lines_of(&format!("one\r\n10%\r20%\n{}", "注".repeat(5000)));
        assert_eq!(lines[..3], ["one", "10%", "20%"]);
        assert_eq!(lines[3..].concat(), "注".repeat(5000));
        assert!(lines.iter().all(|line| line.len() <= LONGEST_PIECE));
    }

    #[test]
    fn a_private_key_is_redacted_over_all_its_lines() {
        let (begin, end) = ("-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----");
        let lines = lines_of(&format!("{begin}\r\nMIIEow+/AB\n[rank 0] kq==\n{end}\ndone"));
        assert_eq!(lines, [begin, "[redacted]", "[rank 0] [redacted]", end, "done"]);
    }

    #[test]
    fn a_secret_is_redacted_where_a_line_is_cut() {
        let start = " ".repeat(LONGEST_PIECE - 10);
        let lines = lines_of(&format!("{start}hf_{} end", "aB3".repeat(12)));
        assert_eq!(lines.concat(), format!("{start}[redacted] end"));
    }
}
