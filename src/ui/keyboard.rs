//! Bytes from the terminal, as keys and clicks. crossterm's decoder comes only with its reader, which spins
//! for ever on a terminal that has gone.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Position;

const ESCAPE: u8 = 0x1b;
const LONGEST_SEQUENCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mouse {
    Click(Position),
    Wheel { down: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    Key(KeyEvent),
    Mouse(Mouse),
    Resized,
    /// SIGINT or SIGTERM.
    Interrupt,
    HungUp,
}

#[derive(Default)]
pub struct Decoder {
    /// The start of a key whose end has not arrived.
    unfinished: Vec<u8>,
}

impl Decoder {
    pub fn keys(&mut self, bytes: &[u8]) -> Vec<Input> {
        self.unfinished.extend(bytes);
        let (mut keys, mut used) = (Vec::new(), 0);
        while let Some((length, key)) = first_key(&self.unfinished[used..]) {
            used += length;
            keys.extend(key);
        }
        self.unfinished.drain(..used);
        keys
    }
}

/// The length of the first key, and the key unless it is one that the screen has no use for.
fn first_key(bytes: &[u8]) -> Option<(usize, Option<Input>)> {
    let code = match *bytes {
        [] => return None,
        // A terminal without the newer encoding sends three raw bytes, which are no keys.
        [ESCAPE, b'[', b'M', ref rest @ ..] => return (rest.len() >= 3).then_some((6, None)),
        [ESCAPE, b'[' | b'O', ref rest @ ..] => {
            let Some(end) = rest.iter().position(|byte| !(0x20..0x40).contains(byte)) else {
                return (rest.len() > LONGEST_SEQUENCE).then_some((bytes.len(), None));
            };
            // A control byte is no part of the sequence: Ctrl-C must always get through.
            let length = 2 + end + usize::from(rest[end] >= 0x40);
            let key = sequence(&rest[..end], rest[end]).map(|code| Input::Key(code.into()));
            return Some((length, key.or(mouse(&rest[..end], rest[end]).map(Input::Mouse))));
        }
        [ESCAPE, ..] => KeyCode::Esc,
        [b'\r' | b'\n', ..] => KeyCode::Enter,
        [b'\t', ..] => KeyCode::Tab,
        [0x08 | 0x7f, ..] => KeyCode::Backspace,
        [control @ ..0x20, ..] => {
            let letter = KeyCode::Char((control | 0x60).into());
            return Some((1, Some(Input::Key(KeyEvent::new(letter, KeyModifiers::CONTROL)))));
        }
        _ => return character(&bytes[..bytes.len().min(4)]),
    };
    Some((1, Some(Input::Key(code.into()))))
}

fn sequence(parameters: &[u8], last: u8) -> Option<KeyCode> {
    Some(match (parameters, last) {
        (_, b'A') => KeyCode::Up,
        (_, b'B') => KeyCode::Down,
        (_, b'C') => KeyCode::Right,
        (_, b'D') => KeyCode::Left,
        (_, b'H') | (b"1" | b"7", b'~') => KeyCode::Home,
        (_, b'F') | (b"4" | b"8", b'~') => KeyCode::End,
        (_, b'Z') => KeyCode::BackTab,
        (b"3", b'~') => KeyCode::Delete,
        (b"5", b'~') => KeyCode::PageUp,
        (b"6", b'~') => KeyCode::PageDown,
        _ => return None,
    })
}

/// A press is reported as `<BUTTON;COLUMN;ROW` and `M`, counting from 1.
fn mouse(parameters: &[u8], last: u8) -> Option<Mouse> {
    let numbers = str::from_utf8(parameters).ok()?.strip_prefix('<').filter(|_| last == b'M')?;
    match numbers.split(';').map(|it| it.parse().ok()).collect::<Option<Vec<u16>>>()?[..] {
        [0, x, y] => Some(Mouse::Click(Position::new(x.checked_sub(1)?, y.checked_sub(1)?))),
        [button @ (64 | 65), _, _] => Some(Mouse::Wheel { down: button == 65 }),
        _ => None,
    }
}

fn character(bytes: &[u8]) -> Option<(usize, Option<Input>)> {
    match bytes.utf8_chunks().next()?.valid().chars().next() {
        Some(character) => {
            Some((character.len_utf8(), Some(Input::Key(KeyCode::Char(character).into()))))
        }
        None => str::from_utf8(bytes).err()?.error_len().map(|invalid| (invalid, None)),
    }
}

#[cfg(test)]
mod tests {
    use KeyCode::*;

    use super::*;

    #[test]
    fn keys_survive_being_split_and_junk_is_passed_over() {
        let mut decoder = Decoder::default();
        let reads: [&[u8]; 6] =
            [b"j\x1b[", b"6~\x1bOA\xc3", b"\xa9\xff", b"\x1b", b"\x1b[99;2R\x1b2", b"\x1b[1\x03"];
        let keys: Vec<_> = reads.iter().flat_map(|bytes| decoder.keys(bytes)).collect();
        let plain = [Char('j'), PageDown, Up, Char('é'), Esc, Esc, Char('2')].map(KeyEvent::from);
        let expected = plain.into_iter().chain([KeyEvent::new(Char('c'), KeyModifiers::CONTROL)]);
        assert_eq!(keys, Vec::from_iter(expected.map(Input::Key)));
    }

    #[test]
    fn presses_and_the_wheel_are_read_and_releases_are_not() {
        let read = Decoder::default().keys(b"\x1b[<0;5;3M\x1b[<0;5;3m\x1b[M qq\x1b[<65;1;1M");
        let expected = [Mouse::Click(Position::new(4, 2)), Mouse::Wheel { down: true }];
        assert_eq!(read, expected.map(Input::Mouse));
    }
}
