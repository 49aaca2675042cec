//! Whether a file in the hub's cache is the one that the hub published.
//!
//! The cache links each file to a blob that is named after its hash: Git's SHA-1 for a small file,
//! and SHA-256 for a large one.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use sha1::{Digest as _, Sha1};
use sha2::{Digest as _, Sha256};

use super::weights;

/// Larger files are hashed only when they are downloaded, since that takes seconds.
const ALWAYS_HASHED_BYTES: u64 = 32 << 20;

/// What a request to the hub has shown about a file.
#[derive(Clone, Copy, Default)]
pub struct Transfer {
    pub size: Option<u64>,
    /// Whether the file has just been downloaded.
    pub is_new: bool,
}

/// Checks a cached file. An unreadable file passes, so that its reader reports the real error and
/// nothing is removed.
pub fn is_intact(path: &Path, transfer: Transfer) -> bool {
    let Ok(size) = File::open(path).and_then(|file| file.metadata()).map(|it| it.len()) else {
        return true;
    };
    let has_announced_size = transfer.size.is_none_or(|announced| announced == size);
    if size > ALWAYS_HASHED_BYTES && !transfer.is_new {
        let is_weights = path.extension().is_some_and(|extension| extension == "safetensors");
        return has_announced_size && (!is_weights || weights::read_header(path).is_ok());
    }
    // Fall back on the size: some mirrors do not name blobs by hash, and copied caches lack links.
    matches_hash(path, size).ok().flatten().unwrap_or(has_announced_size)
}

/// Removes the link and its blob, so that every client downloads the file again.
pub fn remove(path: &Path) -> io::Result<()> {
    blob(path).map_or(Ok(()), fs::remove_file)?;
    fs::remove_file(path)
}

fn blob(path: &Path) -> Option<PathBuf> {
    let blob = path.parent()?.join(path.read_link().ok()?);
    blob.parent()?.ends_with("blobs").then_some(blob)
}

/// Whether the content matches the hash in its blob's name; `None` if that name is not a hash.
fn matches_hash(path: &Path, size: u64) -> io::Result<Option<bool>> {
    let blob = blob(path).unwrap_or_default();
    let name = blob.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_name =
        |hash: &[u8]| hash.iter().map(|byte| format!("{byte:02x}")).collect::<String>() == name;
    Ok(match name.len() {
        _ if !name.bytes().all(|digit| digit.is_ascii_hexdigit()) => None,
        40 => {
            let mut hashes = [Sha1::new_with_prefix(format!("blob {size}\0")), Sha1::new()];
            for_each_chunk(path, |chunk| hashes.iter_mut().for_each(|hash| hash.update(chunk)))?;
            Some(hashes.into_iter().any(|hash| is_name(&hash.finalize())))
        }
        64 => {
            let mut hash = Sha256::new();
            for_each_chunk(path, |chunk| hash.update(chunk))?;
            Some(is_name(&hash.finalize()))
        }
        _ => None,
    })
}

fn for_each_chunk(path: &Path, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    while let chunk @ [_, ..] = file.fill_buf()? {
        let length = chunk.len();
        take(chunk);
        file.consume(length);
    }
    Ok(())
}
