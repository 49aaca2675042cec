//! Lists the files under a folder or a glob, entering no folder twice.

use std::collections::{HashSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::Pattern;
use rustix::io::Errno;

use super::names::{self, Reason};
use crate::error::{Failure, bad_input, unreadable};

const MAX_FILES: usize = 1_000_000;
const MAX_DEPTH: usize = 32;

/// The device and inode, which all links to a file share.
pub type FileId = (u64, u64);

/// The relative paths that are left out, each with the reason.
pub type LeftOut = Vec<(Reason, PathBuf)>;

pub struct Found {
    /// The path relative to the root.
    pub path: PathBuf,
    /// The file's id; `None` for a broken link, which is an error only if the file is taken.
    pub id: Option<FileId>,
    pub is_empty: bool,
}

/// The components of a glob below its root. Without any, it matches everything.
#[derive(Default)]
pub struct Glob(Vec<Pattern>);

impl Glob {
    /// Splits a pattern into its deepest existing folder and the glob below that. Brackets in the
    /// name of an existing folder are therefore literal.
    pub fn split(pattern: &Path) -> Result<(&Path, Self), glob::PatternError> {
        let root = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new("/"));
        let rest = pattern.strip_prefix(root).unwrap_or(pattern);
        let parts = rest.iter().map(|part| Pattern::new(&part.to_string_lossy()));
        Ok((root, Self(parts.collect::<Result<_, _>>()?)))
    }

    /// Adds the states reached when `**` matches no folder. A state counts the matched components.
    fn with_skips(&self, states: impl Iterator<Item = usize>) -> Vec<usize> {
        let skips = |state: usize| self.0[state..].iter().take_while(|it| it.as_str() == "**");
        let mut states: Vec<_> = states.flat_map(|at| at..=at + skips(at).count()).collect();
        states.sort_unstable();
        states.dedup();
        states
    }

    fn after(&self, states: &[usize], name: &str) -> Vec<usize> {
        self.with_skips(states.iter().filter_map(|&state| match self.0.get(state) {
            Some(part) if part.as_str() != "**" => part.matches(name).then_some(state + 1),
            _ => Some(state),
        }))
    }

    /// Whether the glob spells out this name, or the dot that hides it, as `.d*` does for `.data`.
    fn asks_for(&self, states: &[usize], name: &str) -> bool {
        let mut parts = states.iter().filter_map(|state| self.0.get(*state));
        parts.any(|part| {
            part.as_str() == name || (part.as_str().starts_with('.') && part.matches(name))
        })
    }
}

/// Lists the matching files. Those reached without a link come first, so they win over links.
pub fn walk(root: &Path, glob: &Glob, left_out: &mut LeftOut) -> Result<Vec<Found>, Failure> {
    let (mut found, mut entered) = (Vec::new(), HashSet::new());
    let mut queue = VecDeque::from([(PathBuf::new(), glob.with_skips([0].into_iter()))]);
    while let Some((relative, states)) = queue.pop_front() {
        let path = root.join(&relative);
        if relative.iter().count() > MAX_DEPTH || found.len() + queue.len() > MAX_FILES {
            let limits = format!("{MAX_FILES} files or {MAX_DEPTH} levels of folders");
            let problem = format!("is past the limit of {limits}; narrow data.path");
            return Err(bad_input(&path, problem));
        }
        match path.metadata() {
            Ok(folder) if folder.is_dir() => {
                if leads_back(root, &relative) || !entered.insert((id(&folder), states.clone())) {
                    left_out.push((Reason::Link, relative));
                    continue;
                }
                for (name, is_link, is_file) in entries(&path)? {
                    let (child, name) = (relative.join(&name), name.to_string_lossy());
                    let next = glob.after(&states, &name);
                    if next.is_empty() || (is_file && !next.contains(&glob.0.len())) {
                        continue;
                    }
                    match names::reason_to_skip(&name).filter(|_| !glob.asks_for(&states, &name)) {
                        Some(reason) => left_out.push((reason, child)),
                        None if is_link => queue.push_back((child, next)),
                        None => queue.push_front((child, next)),
                    }
                }
            }
            _ if !states.contains(&glob.0.len()) => {}
            Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => {
                left_out.push((Reason::Link, relative));
            }
            file => {
                let is_empty = file.as_ref().is_ok_and(|file| file.is_file() && file.len() == 0);
                found.push(Found { path: relative, id: file.ok().as_ref().map(id), is_empty });
            }
        }
    }
    Ok(found)
}

fn id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

/// Whether this path is a link to one of its own ancestors, or to an ancestor of the root.
fn leads_back(root: &Path, relative: &Path) -> bool {
    let path = root.join(relative);
    let Some(parent) = relative.parent().filter(|_| path.is_symlink()) else { return false };
    let Ok(target) = path.canonicalize() else { return false };
    let is_inside = |folder: &Path| folder.canonicalize().is_ok_and(|it| it.starts_with(&target));
    is_inside(root) || is_inside(&root.join(parent))
}

/// Lists a folder as (name, is a link, is a file). The list is sorted, so that every host chooses
/// the same of two links.
fn entries(folder: &Path) -> Result<Vec<(std::ffi::OsString, bool, bool)>, Failure> {
    let describe = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry?;
        entry.file_type().map(|kind| (entry.file_name(), kind.is_symlink(), kind.is_file()))
    };
    let entries = folder.read_dir().and_then(|entries| entries.map(describe).collect());
    let mut entries: Vec<_> = entries.map_err(|error| unreadable(folder, error))?;
    entries.sort();
    Ok(entries)
}
