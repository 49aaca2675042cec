//! Other people's text, made safe to print: module names, log lines, messages, samples.

use std::borrow::Cow;
use std::io::{self, Write};

/// Prints to standard error, which may have gone away with the terminal.
pub fn say(text: &str) {
    let _ = text.lines().try_for_each(|line| writeln!(io::stderr(), "{}", printable(line)));
}

/// Spells out whatever a terminal would obey or would reorder the line by: `\x1b`, `\n`, `\u{202e}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_command) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        match character {
            '\t' => safe.push_str("    "),
            '\n' => safe.push_str("\\n"),
            '\r' => safe.push_str("\\r"),
            _ if character.is_control() => safe.push_str(&format!("\\x{:02x}", character as u32)),
            _ if is_command(character) => safe.extend(character.escape_unicode()),
            _ => safe.push(character),
        }
    }
    safe.into()
}

/// `1 stage`, `2 stages`.
pub fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `rank 3`, or `ranks 0-2, 5`. The numbers are in ascending order.
pub fn rank_list(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranks = Vec::from_iter(ranks);
    let runs = ranks.chunk_by(|&a, &b| a.checked_add(1) == Some(b)).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => Vec::from_iter(run.iter().map(u32::to_string)).join(", "),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", Vec::from_iter(runs).join(", "))
}

/// `SIGKILL`, or `signal 40`.
pub fn signal_name(number: i32) -> String {
    signal_hook::low_level::signal_name(number).map_or(format!("signal {number}"), String::from)
}

fn is_command(character: char) -> bool {
    let line_break_or_direction = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || line_break_or_direction
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_become_text_and_the_rest_stays() {
        assert_eq!(printable("\x1b[2Ja\nb\u{9b}\u{202e}"), r"\x1b[2Ja\nb\x9b\u{202e}");
        assert_eq!(printable("注意 é 🙂"), "注意 é 🙂");
    }
}
