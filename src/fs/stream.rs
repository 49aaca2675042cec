//! Output paths that must be written to rather than replaced: `/dev/stdout`, pipes and devices.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The most symbolic links to follow, which is Linux's own limit.
const MOST_LINKS: usize = 40;

pub fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| !file.is_file())
        || links(path).any(|link| is_descriptor(&link))
        || is_stdout(path)
        || is_stderr(path)
}

pub fn is_stdout(path: &Path) -> bool {
    is_same_file(path, io::stdout())
}

pub fn is_stderr(path: &Path) -> bool {
    is_same_file(path, io::stderr())
}

/// Opens the stream for appending.
pub(super) fn open(path: &Path) -> io::Result<Box<dyn Write>> {
    // Reopening stdout or stderr would give a separate offset, and later lines would overwrite.
    Ok(if is_stdout(path) {
        Box::new(io::stdout().lock())
    } else if is_stderr(path) {
        Box::new(io::stderr().lock())
    } else {
        Box::new(File::options().append(true).open(path)?)
    })
}

/// The path, then where each link leads, whether or not the last exists.
pub(super) fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(std::path::absolute(path).ok(), follow).take(MOST_LINKS)
}

/// Whether the path names an open descriptor, as `/dev/fd/3` does.
fn is_descriptor(path: &Path) -> bool {
    let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
    folder.is_some_and(|folder| {
        folder.ends_with("fd") && (folder.starts_with("/proc") || folder.starts_with("/dev"))
    })
}

fn is_same_file(path: &Path, stream: impl AsFd) -> bool {
    let open = stream.as_fd().try_clone_to_owned().and_then(|own| File::from(own).metadata());
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    open.is_ok_and(|open| fs::metadata(path).is_ok_and(|named| identity(named) == identity(open)))
}
