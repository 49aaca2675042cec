//! Files of tokens, read in place: .bin, .npy and the cache.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use serde::{Deserialize, Serialize};

use super::files::{DataFile, Format};
use crate::error::{Failure, bad_input, unreadable};

const OPEN_FILES: usize = 64;
/// The magic numbers that start the 256-integer header of llm.c's token files, with their types.
const LLMC_MARKS: [(u32, &str); 2] = [(20240520, "uint16"), (20240801, "uint32")];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dtype {
    pub width: usize,
    signed: bool,
    big_endian: bool,
}

impl Dtype {
    pub fn unsigned(width: usize) -> Self {
        Self { width, signed: false, big_endian: false }
    }

    /// Parses a name such as `uint16` or `int64`.
    fn named(name: &str) -> Option<Self> {
        let bits: usize = name.trim_start_matches('u').strip_prefix("int")?.parse().ok()?;
        Some(Self { signed: !name.starts_with('u'), ..Self::unsigned(bits / 8) })
    }

    fn of_npy(dtype: &DType) -> Option<Self> {
        let DType::Plain(plain) = dtype else { return None };
        let signed = plain.type_char() == TypeChar::Int;
        (signed || plain.type_char() == TypeChar::Uint).then_some(Self {
            width: plain.size_field() as usize,
            signed,
            big_endian: plain.endianness() == Endianness::Big,
        })
    }

    fn decode(self, bytes: &[u8], tokens: &mut Vec<i64>) {
        match self.width {
            1 => self.decode_as::<1>(bytes, tokens),
            2 => self.decode_as::<2>(bytes, tokens),
            4 => self.decode_as::<4>(bytes, tokens),
            _ => self.decode_as::<8>(bytes, tokens),
        }
    }

    fn decode_as<const WIDTH: usize>(self, bytes: &[u8], tokens: &mut Vec<i64>) {
        let spare = 64 - 8 * WIDTH;
        tokens.extend(bytes.as_chunks::<WIDTH>().0.iter().map(|token| {
            let mut wide = [0; 8];
            wide[..WIDTH].copy_from_slice(token);
            let high = match self.big_endian {
                true => u64::from_be_bytes(wide),
                false => u64::from_le_bytes(wide) << spare,
            };
            if self.signed { high as i64 >> spare } else { (high >> spare) as i64 }
        }));
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenFile {
    pub path: PathBuf,
    pub dtype: Dtype,
    /// The length of the header, in bytes.
    pub header: u64,
    pub tokens: u64,
}

impl TokenFile {
    pub fn describe(file: &DataFile, dtype: &str, vocab: u64) -> Result<Self, Failure> {
        let path = &file.path;
        let mut head = Vec::new();
        let length = File::open(path)
            .and_then(|file| (&file).take(1 << 14).read_to_end(&mut head).and(file.metadata()))
            .map_err(|error| unreadable(path, error))?
            .len();
        let layout = match file.format {
            Format::Npy => npy_layout(&head),
            _ => bin_layout(&head, length, dtype, vocab),
        };
        let (dtype, header, tokens) = layout.map_err(|problem| bad_input(path, problem))?;
        let stated = tokens.saturating_mul(dtype.width as u64).saturating_add(header);
        if stated != length {
            let what = if length < stated { "is truncated" } else { "is too long" };
            let problem = format!("{what}: it has {length} bytes, but its header says {stated}");
            return Err(bad_input(path, format!("{problem}; write or copy it again")));
        }
        Ok(Self { path: path.clone(), dtype, header, tokens })
    }
}

/// The type, the header's length and the number of tokens.
type Layout = (Dtype, u64, u64);

fn bin_layout(head: &[u8], length: u64, dtype: &str, vocab: u64) -> Result<Layout, String> {
    let words = head.as_chunks().0;
    let word = |index: usize| words.get(index).map(|word| u32::from_le_bytes(*word));
    let marked = LLMC_MARKS.iter().find(|(mark, _)| word(0) == Some(*mark));
    if let Some((dtype, tokens)) = marked.and_then(|(_, name)| Dtype::named(name)).zip(word(2)) {
        return Ok((dtype, 1024, tokens.into()));
    }
    let guess = Dtype::unsigned(if vocab <= 1 << 16 { 2 } else { 4 });
    let chosen = Dtype::named(dtype);
    let width = chosen.unwrap_or(guess).width;
    // Detect wide tokens read as narrow ones. They stay in range, so no other check would notice.
    let mut pairs = head.chunks_exact(2 * width);
    let padded = pairs.len() >= 4 && pairs.all(|pair| pair[width..].iter().all(|byte| *byte == 0));
    if chosen.is_none() && padded {
        return Err(format!(
            "read as uint{}, every second token is 0, so the tokens are probably wider; \
             set data.dtype to \"uint32\" or \"int64\"",
            8 * width
        ));
    }
    if !length.is_multiple_of(width as u64) {
        return Err(format!(
            "its {length} bytes are no whole number of {width}-byte tokens; \
             check that it is not truncated, and set data.dtype"
        ));
    }
    Ok((chosen.unwrap_or(guess), 0, length / width as u64))
}

fn npy_layout(head: &[u8]) -> Result<Layout, String> {
    // The header of an array of integers is short, and the parser's work grows with its length.
    let head = &head[..head.len().min(1024)];
    let mut rest = head;
    let header = NpyHeader::from_reader(&mut rest)
        .map_err(|_| "has no whole .npy header; write it again with numpy.save")?;
    let dtype = Dtype::of_npy(&header.dtype()).ok_or_else(|| {
        let held = header.dtype().descr();
        format!("holds {held}, not integers; save the tokens with astype(numpy.uint32)")
    })?;
    let axes = header.shape().iter().filter(|size| **size > 1).count();
    if header.order() == Order::Fortran && axes > 1 {
        return Err("is stored by columns; save numpy.ascontiguousarray(tokens) instead".into());
    }
    Ok((dtype, (head.len() - rest.len()) as u64, header.len()))
}

/// Reads several token files as one stream.
pub struct TokenReader {
    files: Vec<TokenFile>,
    /// Where each file ends in the stream.
    ends: Vec<u64>,
    open: HashMap<usize, File>,
    vocab: u64,
    bytes: Vec<u8>,
}

impl TokenReader {
    pub fn new(files: Vec<TokenFile>, vocab: u64) -> Self {
        let ends = files.iter().scan(0, |end, file| {
            *end += file.tokens;
            Some(*end)
        });
        Self { ends: ends.collect(), files, open: HashMap::new(), vocab, bytes: Vec::new() }
    }

    pub fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Appends `count` tokens from `start` on, which must lie within the stream.
    pub fn read(&mut self, mut start: u64, count: u64, out: &mut Vec<i64>) -> Result<(), Failure> {
        let end = start + count;
        while start < end {
            let index = self.ends.partition_point(|end| *end <= start);
            let (file, stop) = (&self.files[index], end.min(self.ends[index]));
            let first = file.tokens - (self.ends[index] - start);
            self.bytes.resize((stop - start) as usize * file.dtype.width, 0);
            let offset = file.header + first * file.dtype.width as u64;
            let failed = |error| unreadable(&file.path, error);
            if !self.open.contains_key(&index) {
                if self.open.len() >= OPEN_FILES {
                    self.open.clear();
                }
                self.open.insert(index, File::open(&file.path).map_err(failed)?);
            }
            self.open[&index].read_exact_at(&mut self.bytes, offset).map_err(failed)?;
            let before = out.len();
            file.dtype.decode(&self.bytes, out);
            if let Some(at) = out[before..].iter().position(|token| *token as u64 >= self.vocab) {
                let problem = format!(
                    "token {} at index {} is beyond the model's vocabulary of {}; \
                     check data.dtype, and that the model's own tokenizer made the file",
                    out[before + at],
                    first + at as u64,
                    self.vocab
                );
                return Err(bad_input(&file.path, problem));
            }
            start = stop;
        }
        Ok(())
    }
}
