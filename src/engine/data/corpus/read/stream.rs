//! A text file's bytes as UTF-8, whatever it was compressed with or encoded in.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use crate::config::text::{Encoding, utf16_units};
use crate::engine::data::{bad_file, unreadable};
use crate::error::Failure;

pub struct Stream {
    pub bytes: BufReader<Box<dyn Read>>,
    /// Shares its offset with the handle that `bytes` reads.
    file: File,
    /// Where the text starts, if the file holds it as it is.
    plain_start: Option<u64>,
}

impl Stream {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        let mut head = Vec::new();
        let (rest, is_compressed) = decompress(&file)
            .and_then(|mut it| it.0.by_ref().take(4096).read_to_end(&mut head).and(Ok(it)))
            .map_err(|error| unreadable(path, error))?;
        let (encoding, mark) = Encoding::of(&head).map_err(|problem| bad_file(path, problem))?;
        if encoding == Encoding::Utf8 && head.contains(&0) {
            let remedy = "unpack an archive first, and name a file of tokens .bin or .npy";
            return Err(bad_file(path, format!("has zero bytes, so it is not text; {remedy}")));
        }
        let bytes = Cursor::new(head[mark..].to_vec()).chain(rest);
        let bytes: Box<dyn Read> = match encoding {
            Encoding::Utf8 => Box::new(bytes),
            Encoding::Utf16 { big_endian } => {
                Box::new(Utf16 { bytes, big_endian, held: Vec::new(), decoded: Cursor::default() })
            }
        };
        let plain_start = (encoding == Encoding::Utf8 && !is_compressed).then_some(mark as u64);
        Ok(Self { bytes: BufReader::with_capacity(1 << 16, bytes), file, plain_start })
    }

    /// How many bytes of the file itself have been read.
    pub fn position(&self) -> u64 {
        (&self.file).stream_position().unwrap_or(0)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.read(buffer)
    }
}

/// Where a file's text starts, if it is uncompressed UTF-8 and so can be read from any offset.
pub fn plain_start(path: &Path) -> Result<Option<u64>, Failure> {
    Ok(Stream::open(path)?.plain_start)
}

/// The content, and whether the file was compressed.
fn decompress(file: &File) -> io::Result<(Box<dyn Read>, bool)> {
    let mut file = BufReader::new(file.try_clone()?);
    let decoder: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        // The second is a skippable frame, with which parallel compressors start.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        // The first block follows the level, or else the end of an empty stream does.
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..]
        | [b'B', b'Z', b'h', b'1'..=b'9', 0x17, 0x72, 0x45, ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(file))
        }
        _ => return Ok((Box::new(file), false)),
    };
    Ok((decoder, true))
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
