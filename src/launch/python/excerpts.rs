//! Reads the lines of source that facts point to, so that findings can show them anywhere later.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::Value;

use crate::protocol::{Event, Excerpt, Fact, Frame};
use crate::redact;

const LINES_AROUND: u32 = 2;
const LONGEST_LINE: usize = 200;
const LARGEST_FILE: u64 = 4 << 20;
const MOST_EXCERPTS: usize = 1000;

/// The lines that have been read.
#[derive(Default)]
pub struct Excerpts(HashSet<String>);

impl Excerpts {
    /// The events for the lines in this fact that have not been read before.
    pub fn of(&mut self, fact: &Fact) -> Vec<Event> {
        let mut frames = Vec::new();
        // Facts are searched as JSON, so that a new kind of fact needs no code here.
        sources_in(&serde_json::json!(fact), &mut frames);
        frames.retain(|frame| self.0.len() < MOST_EXCERPTS && self.0.insert(frame.to_string()));
        let event = |frame: Frame| {
            Some(Event::Excerpt { excerpt: read(&frame)?, source: frame.to_string() })
        };
        frames.into_iter().filter_map(event).collect()
    }
}

fn sources_in(value: &Value, found: &mut Vec<Frame>) {
    if let Ok(stack) = Vec::<Frame>::deserialize(value) {
        return found.extend(Frame::source_in(&stack).cloned());
    }
    match value {
        Value::Object(_) if let Ok(frame) = Frame::deserialize(value) => found.push(frame),
        Value::Object(fields) => fields.values().for_each(|it| sources_in(it, found)),
        Value::Array(items) => items.iter().for_each(|it| sources_in(it, found)),
        _ => {}
    }
}

fn read(frame: &Frame) -> Option<Excerpt> {
    // Opening a pipe that stands in for a script would wait.
    std::fs::metadata(&frame.file).ok().filter(|it| it.is_file())?;
    let mut bytes = Vec::new();
    File::open(&frame.file).ok()?.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
    let first_line = frame.line.saturating_sub(LINES_AROUND).max(1);
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().skip(first_line as usize - 1).take(2 * LINES_AROUND as usize + 1);
    // A line is redacted before it is cut, since a part of a secret is not recognised.
    let lines = lines.map(|line| without_secrets(line).chars().take(LONGEST_LINE).collect());
    Some(Excerpt { first_line, line: frame.line, lines: lines.collect() })
}

/// A key may stand in source under any name, so every long literal with a digit is left out.
fn without_secrets(line: &str) -> String {
    static LITERAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"["'][\w+/=.-]{20,}["']"#).expect("it is valid"));
    let mask = |found: &Captures| match found[0].contains(|it: char| it.is_ascii_digit()) {
        true => format!("\"{}\"", redact::MARK),
        false => found[0].to_owned(),
    };
    LITERAL.replace_all(&redact::text(line), mask).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_key_is_left_out_whatever_its_name() {
        let line =
            format!("login(key='{}', name='an_ordinary_name_that_is_long')", "a1".repeat(20));
        let expected = r#"login(key="[redacted]", name='an_ordinary_name_that_is_long')"#;
        assert_eq!(super::without_secrets(&line), expected);
    }
}
