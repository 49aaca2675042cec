//! A text file's bytes as UTF-8, whatever it was compressed with or encoded in.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use crate::config::text::{Encoding, utf16_units};
use crate::engine::inputs::{bad_file, unreadable};
use crate::failure::Failure;

pub type Stream = BufReader<Box<dyn Read>>;

pub fn open(path: &Path) -> Result<Stream, Failure> {
    let (head, rest) = split_head(path).map_err(|error| unreadable(path, error))?;
    let (encoding, mark) = Encoding::of(&head).map_err(|problem| bad_file(path, problem))?;
    if encoding == Encoding::Utf8 && head.contains(&0) {
        let remedy = "unpack an archive first, and name a file of tokens .bin or .npy";
        return Err(bad_file(path, format!("has zero bytes, so it is not text; {remedy}")));
    }
    let bytes = Cursor::new(head[mark..].to_vec()).chain(rest);
    Ok(BufReader::new(match encoding {
        Encoding::Utf8 => Box::new(bytes),
        Encoding::Utf16 { big_endian } => {
            Box::new(Utf16 { bytes, big_endian, held: Vec::new(), decoded: Cursor::default() })
        }
    }))
}

/// The first decompressed bytes, and the rest.
fn split_head(path: &Path) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut file = BufReader::new(File::open(path)?);
    let mut rest: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        // The second is a skippable frame, with which parallel compressors start.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        _ => Box::new(file),
    };
    let mut head = Vec::new();
    rest.by_ref().take(4096).read_to_end(&mut head)?;
    Ok((head, rest))
}

struct Utf16<R> {
    bytes: R,
    big_endian: bool,
    /// The first half of a surrogate pair, until the second is read.
    held: Vec<u16>,
    decoded: Cursor<Vec<u8>>,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const BLOCK: usize = 1 << 14;
        if self.decoded.fill_buf()?.is_empty() {
            let mut block = Vec::with_capacity(BLOCK);
            self.bytes.by_ref().take(BLOCK as u64).read_to_end(&mut block)?;
            let mut units = std::mem::take(&mut self.held);
            units.extend(utf16_units(&block, self.big_endian));
            if block.len() == BLOCK {
                self.held.extend(units.pop_if(|unit| (0xd800..0xdc00).contains(unit)));
            }
            let text = String::from_utf16(&units).ok().filter(|_| block.len() % 2 == 0);
            let broken = || io::Error::new(io::ErrorKind::InvalidData, "its UTF-16 is broken");
            self.decoded = Cursor::new(text.ok_or_else(broken)?.into_bytes());
        }
        self.decoded.read(buffer)
    }
}
