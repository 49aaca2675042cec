//! Reading within a limit, and writing all or nothing.

mod stream;

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub use self::stream::{is_stderr, is_stdout, is_stream};
use crate::error::Failure;
use crate::text::printable;
use crate::units;

/// The most that a snapshot or a recording may hold.
const MAX_FILE_BYTES: u64 = 1 << 30;

/// The whole of a file or pipe, without a byte-order mark.
pub fn read_within_limit(path: &Path) -> Result<Vec<u8>, Failure> {
    let name = path.display();
    let unreadable = |error: io::Error| Failure::usage(format!("cannot read {name}: {error}"));
    let file = File::open(path).map_err(unreadable)?;
    let stated = file.metadata().map_err(unreadable)?.len();
    let mut bytes = Vec::new();
    if stated <= MAX_FILE_BYTES {
        bytes.reserve(stated as usize);
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    }
    if stated.max(bytes.len() as u64) > MAX_FILE_BYTES {
        let limit = units::bytes(MAX_FILE_BYTES);
        return Err(Failure::usage(format!(
            "{name} is larger than {limit}, the limit for snapshots and recordings; \
             check that it is the right file"
        )));
    }
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..'\u{feff}'.len_utf8());
    }
    Ok(bytes)
}

/// The error for an unusable file. `problem` follows the file's name, and may quote the file.
pub fn bad_file(path: &Path, problem: &str) -> Failure {
    Failure::usage(printable(&format!("{} {problem}", path.display())))
}

/// Writes a file so that after a crash or a full disk it is either the old one or the whole new
/// one. A stream, such as `/dev/stdout`, is appended to instead.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    replace(path, write)
        .map_err(|error| Failure::run(format!("cannot write {}: {error}", path.display())))
}

/// Like `write_atomically`, for a caller that words the error itself.
pub fn replace(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &mut dyn Write| {
        let mut writer = BufWriter::with_capacity(1 << 16, file);
        write(&mut writer)?;
        writer.flush()
    };
    if stream::is_stream(path) {
        return fill(&mut stream::open(path)?);
    }
    let old = fs::metadata(path).ok();
    // Renaming over a link would replace it, not write to it.
    let path = stream::links(path).last().ok_or(io::ErrorKind::NotFound)?;
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let draft =
        tempfile::Builder::new().prefix(".dstop-").permissions(permissions).tempfile_in(folder)?;
    fill(&mut draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new folder/file");
        write_atomically(&path, |file| file.write_all(b"old")).unwrap();
        let failure = write_atomically(&path, |file| {
            file.write_all(&[0; 1 << 17])?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(failure.unwrap_err().message.contains("new folder/file"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_is_written_through() {
        let folder = tempfile::tempdir().unwrap();
        let (target, link) = (folder.path().join("target"), folder.path().join("link"));
        std::os::unix::fs::symlink("target", &link).unwrap();
        for text in ["while it leads nowhere", "and after"] {
            write_atomically(&link, |file| file.write_all(text.as_bytes())).unwrap();
            assert!(link.is_symlink());
            assert_eq!(fs::read_to_string(&target).unwrap(), text);
        }
    }

    #[test]
    fn a_file_past_the_limit_is_refused_unread() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
        let failure = read_within_limit(file.path()).unwrap_err();
        assert!(failure.code == 2 && failure.message.contains("larger than 1.00 GiB"), "{failure}");
    }
}
