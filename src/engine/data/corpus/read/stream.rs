//! A text file's bytes as UTF-8, whatever it was compressed with or encoded in.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::config::text::{ZERO_BYTES, decoded};
use crate::error::{Failure, bad_input, unreadable};

pub struct Stream {
    pub bytes: BufReader<Box<dyn Read>>,
    /// A handle for reading the position, which shares its offset with the one that `bytes` reads.
    file: File,
    /// The offset at which the text starts, if the file is uncompressed UTF-8 and so can be read
    /// from any offset.
    pub plain_start: Option<u64>,
}

impl Stream {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        let mut head = Vec::new();
        let (rest, is_compressed) = decompress(&file)
            .and_then(|mut it| it.0.by_ref().take(4096).read_to_end(&mut head).and(Ok(it)))
            .map_err(|error| unreadable(path, error))?;
        let (encoding, mark) = Encoding::for_bom(&head).unwrap_or((UTF_8, 0));
        let mut text_head = Vec::new();
        decoded(&head[..]).read_to_end(&mut text_head).map_err(|error| unreadable(path, error))?;
        if text_head.contains(&0) {
            let remedy =
                "unpack it if it is an archive, or name it .bin or .npy if it holds tokens";
            return Err(bad_input(path, format!("{ZERO_BYTES}, {remedy}")));
        }
        let bytes: Box<dyn Read> = Box::new(decoded(Cursor::new(head).chain(rest)));
        let plain_start = (encoding == UTF_8 && !is_compressed).then_some(mark as u64);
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

/// Returns a reader of the decompressed content, and whether the file was compressed.
fn decompress(file: &File) -> io::Result<(Box<dyn Read>, bool)> {
    let mut file = BufReader::new(file.try_clone()?);
    let decoder: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        // zstd. The second pattern is a skippable frame, with which parallel compressors start.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        // bzip2. The level is followed by the first block's mark, or by an empty stream's end mark.
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..]
        | [b'B', b'Z', b'h', b'1'..=b'9', 0x17, 0x72, 0x45, ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(file))
        }
        _ => return Ok((Box::new(file), false)),
    };
    Ok((decoder, true))
}
