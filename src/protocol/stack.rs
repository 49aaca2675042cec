//! Python stacks, and the lines of source that they point to.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const LIBRARY_FOLDERS: [&str; 4] =
    ["/site-packages/", "/dist-packages/", "/lib/python3", "/torchinductor_"];

/// One call in a stack. Stacks list their frames outermost first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

impl Frame {
    /// Whether the frame is in the user's own code, and not in a library's or in generated code.
    pub fn is_users(&self) -> bool {
        (self.file.ends_with(".py") || matches!(&self.file[..], "<string>" | "<stdin>"))
            && !LIBRARY_FOLDERS.iter().any(|folder| self.file.contains(folder))
    }

    /// The innermost frame in the user's own code, or else the innermost of all.
    pub fn source_in(stack: &[Self]) -> Option<&Self> {
        stack.iter().rfind(|frame| frame.is_users()).or(stack.last())
    }

    /// `train.py:12`, without the folder.
    pub fn short(&self) -> String {
        format!("{}:{}", self.file.rsplit('/').next().unwrap_or_default(), self.line)
    }
}

/// Writes `FILE:LINE`.
impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

/// A line of source with its neighbours, as the file was while the job ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Excerpt {
    /// The number of the first of `lines`, and that of the line that is meant.
    pub first_line: u32,
    pub line: u32,
    pub lines: Vec<String>,
}

impl Excerpt {
    pub fn text(&self) -> Option<&str> {
        Some(self.lines.get(self.line.checked_sub(self.first_line)? as usize)?.trim())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_files_are_those_of_the_test_vectors() {
        let cases: Vec<(String, bool)> =
            serde_json::from_str(include_str!("../../tests/vectors/user_files.json")).unwrap();
        for (file, expected) in cases {
            let frame = Frame { file, line: 1, function: String::new() };
            assert_eq!(frame.is_users(), expected, "{frame}");
        }
    }
}
