//! Small text files, as editors on any system save them.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::Failure;

pub const CONFIG_BYTES: u64 = 1 << 20;
pub const CONFIG_DEPTH: usize = 32;
pub const LFS_MARK: &[u8] = b"version https://git-lfs";
pub const LFS_PROBLEM: &str =
    "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Utf8,
    Utf16 { big_endian: bool },
}

impl Encoding {
    /// The encoding of text that starts with `head`, and the length of its byte-order mark.
    pub fn of(head: &[u8]) -> Result<(Self, usize), &'static str> {
        let zeros = |from| head.iter().skip(from).step_by(2).filter(|byte| **byte == 0).count();
        match head {
            [0xef, 0xbb, 0xbf, ..] => Ok((Self::Utf8, 3)),
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Err("is UTF-32; save it as UTF-8"),
            [0xff, 0xfe, ..] => Ok((Self::Utf16 { big_endian: false }, 2)),
            [0xfe, 0xff, ..] => Ok((Self::Utf16 { big_endian: true }, 2)),
            _ if zeros(0).abs_diff(zeros(1)) > head.len() / 8 + 1 => {
                Err("looks like UTF-16 without a byte-order mark; save it as UTF-8")
            }
            _ => Ok((Self::Utf8, 0)),
        }
    }
}

pub fn utf16_units(bytes: &[u8], big_endian: bool) -> impl Iterator<Item = u16> {
    let unit = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
    bytes.as_chunks().0.iter().map(move |pair| unit(*pair))
}

/// From 1.
pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// A file's text with `\n` for every line end, if it has at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, Failure> {
    let name = path.display();
    let refusal = |problem: &str| Failure::usage(format!("{name}: {problem}"));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| refusal(&format!("cannot be read: {error}; check the path")))?;
    if bytes.len() as u64 > limit {
        let problem = format!("is over the limit of {} MiB; is it the right file?", limit >> 20);
        return Err(refusal(&problem));
    }
    if bytes.starts_with(LFS_MARK) {
        return Err(refusal(LFS_PROBLEM));
    }
    let (encoding, mark) = Encoding::of(&bytes[..bytes.len().min(4096)]).map_err(refusal)?;
    let bytes = bytes.split_off(mark);
    let text = match encoding {
        Encoding::Utf8 => String::from_utf8(bytes).map_err(|error| {
            let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            Failure::usage(format!("{name}:{line}: is not UTF-8; save the file as UTF-8"))
        })?,
        Encoding::Utf16 { big_endian } => char::decode_utf16(utf16_units(&bytes, big_endian))
            .collect::<Result<_, _>>()
            .map_err(|_| refusal("is broken UTF-16; save it as UTF-8"))?,
    };
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// JSON, or what Python writes for it: a bare `NaN` or `Infinity` is read as null.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
        .or_else(|error| serde_json::from_str(&non_finite_to_null(text)).map_err(|_| error))
}

/// Replaces each `NaN`, `Infinity` and `-Infinity` outside strings with `null`.
pub fn non_finite_to_null(json: &str) -> String {
    let (mut strict, mut copied) = (String::with_capacity(json.len()), 0);
    let (mut in_string, mut escaped) = (false, false);
    for (at, byte) in json.bytes().enumerate() {
        if !in_string && at >= copied && matches!(byte, b'N' | b'I' | b'-') {
            let mut words = ["NaN", "Infinity", "-Infinity"].into_iter();
            if let Some(word) = words.find(|word| json[at..].starts_with(word)) {
                strict.extend([&json[copied..at], "null"]);
                copied = at + word.len();
            }
        }
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
    }
    strict + &json[copied..]
}
