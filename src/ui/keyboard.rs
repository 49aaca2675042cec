//! Bytes from the terminal, as keys. crossterm's decoder comes only with its reader, which spins
//! for ever on a terminal that has gone.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

const ESCAPE: u8 = 0x1b;
const LONGEST_SEQUENCE: usize = 32;

#[derive(Default)]
pub struct Decoder {
    /// The start of a key whose end has not arrived.
    unfinished: Vec<u8>,
}

impl Decoder {
    pub fn keys(&mut self, bytes: &[u8]) -> Vec<KeyEvent> {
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
fn first_key(bytes: &[u8]) -> Option<(usize, Option<KeyEvent>)> {
    let code = match *bytes {
        [] => return None,
        [ESCAPE, b'[' | b'O', ref rest @ ..] => {
            let Some(end) = rest.iter().position(|byte| !(0x20..0x40).contains(byte)) else {
                return (rest.len() > LONGEST_SEQUENCE).then_some((bytes.len(), None));
            };
            // A control byte is no part of the sequence: Ctrl-C must always get through.
            let length = 2 + end + usize::from(rest[end] >= 0x40);
            return Some((length, sequence(&rest[..end], rest[end]).map(KeyEvent::from)));
        }
        [ESCAPE, ..] => KeyCode::Esc,
        [b'\r' | b'\n', ..] => KeyCode::Enter,
        [b'\t', ..] => KeyCode::Tab,
        [0x08 | 0x7f, ..] => KeyCode::Backspace,
        [control @ ..0x20, ..] => {
            let letter = KeyCode::Char((control | 0x60).into());
            return Some((1, Some(KeyEvent::new(letter, KeyModifiers::CONTROL))));
        }
        _ => return character(&bytes[..bytes.len().min(4)]),
    };
    Some((1, Some(code.into())))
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

fn character(bytes: &[u8]) -> Option<(usize, Option<KeyEvent>)> {
    match bytes.utf8_chunks().next()?.valid().chars().next() {
        Some(character) => Some((character.len_utf8(), Some(KeyCode::Char(character).into()))),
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
        let codes: Vec<_> = keys.iter().map(|key| key.code).collect();
        assert_eq!(codes, [Char('j'), PageDown, Up, Char('é'), Esc, Esc, Char('2'), Char('c')]);
        assert_eq!(keys[7].modifiers, KeyModifiers::CONTROL);
    }
}
