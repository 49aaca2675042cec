//! Reads the lines that Python's `faulthandler` writes as a fatal signal arrives.

use std::sync::LazyLock;

use regex::Regex;
use signal_hook::consts::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};

use crate::protocol::Frame;

const SIGNALS: [(&str, i32); 5] = [
    ("Aborted", SIGABRT),
    ("Segmentation", SIGSEGV),
    ("Bus", SIGBUS),
    ("Illegal", SIGILL),
    ("Floating", SIGFPE),
];

static FRAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"^  File "(.+)", line (\d+) in (.+)$"#).expect("it is valid"));

pub fn signal(line: &str) -> Option<i32> {
    let name = line.strip_prefix("Fatal Python error: ")?;
    SIGNALS.iter().find(|(word, _)| name.starts_with(word)).map(|&(_, signal)| signal)
}

/// The frames come innermost first.
pub fn frame(line: &str) -> Option<Frame> {
    let (_, [file, number, function]) = FRAME.captures(line)?.extract();
    Some(Frame { file: file.into(), line: number.parse().ok()?, function: function.into() })
}
