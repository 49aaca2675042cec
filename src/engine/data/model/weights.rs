//! The header of a safetensors file, which also tells whether the file is whole.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::Metadata;

use crate::config::text::{LFS_MARK, LFS_PROBLEM};
use crate::error::{Failure, bad_input, unreadable};

/// The largest header that the safetensors format allows.
const HEADER_BYTES: u64 = 100_000_000;

/// Returns the header, and the offset at which the tensors start.
pub fn read_header(path: &Path) -> Result<(Metadata, u64), Failure> {
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    let length = file.metadata().map_err(|error| unreadable(path, error))?.len();
    let mut bytes = Vec::new();
    let read_to = |bytes: &mut Vec<u8>, end: u64| {
        let missing = end.saturating_sub(bytes.len() as u64);
        (&file).take(missing).read_to_end(bytes).map_err(|error| unreadable(path, error))
    };
    let foreign = || bad_input(path, "is not a safetensors file; fetch or save the model again");
    let truncated = |needed: u64| {
        let problem = format!("is truncated: it has {length} bytes and needs at least {needed}");
        bad_input(path, format!("{problem}; fetch or copy it again"))
    };
    read_to(&mut bytes, LFS_MARK.len() as u64)?;
    if bytes == LFS_MARK {
        return Err(bad_input(path, LFS_PROBLEM));
    }
    let header = u64::from_le_bytes(*bytes.first_chunk().ok_or_else(|| truncated(8))?);
    if header > HEADER_BYTES {
        return Err(foreign());
    }
    let start = 8 + header;
    read_to(&mut bytes, start)?;
    let header = bytes.get(8..start as usize).ok_or_else(|| truncated(start))?;
    let metadata: Metadata = serde_json::from_slice(header).map_err(|_| foreign())?;
    let needed = start.saturating_add(metadata.data_len() as u64);
    if length < needed { Err(truncated(needed)) } else { Ok((metadata, start)) }
}
