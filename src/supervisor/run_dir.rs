//! A new run's name, and its folder under `dstop-runs`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use crate::error::Failure;
use crate::transport::registry::{self, Claim, Registry};

const RUNS: &str = "dstop-runs";
/// Runs hold logs and weights, which `git add .` must not pick up.
const GITIGNORE: &str = "# Written by dstop.\n*\n";

pub struct RunDir {
    pub claim: Claim,
    pub dir: PathBuf,
}

impl RunDir {
    /// Claims a name and makes the folder, with the first free number. A default name is numbered
    /// only while a live run holds it, so `dstop ctl train` reaches each run of `train.toml`.
    pub fn make(chosen: Option<&str>, default: &str) -> Result<(Self, UnixListener), Failure> {
        let registry = Registry::open()?;
        let runs = std::path::absolute(RUNS).map_err(cannot_make)?;
        let name = chosen.map_or_else(|| registry::name_like(default), String::from);
        let mut names = numbered(&name).take(if chosen.is_some() { 1 } else { usize::MAX });
        let claimed = names.find_map(|name| registry.claim(&name).transpose()).transpose()?;
        let (claim, listener) = claimed.ok_or_else(|| {
            Failure::usage(format!(
                "a live run is already named `{name}`; choose another --name, or end that one \
                 with `dstop ctl {name} stop`"
            ))
        })?;
        let dir = numbered(&name).find_map(|name| new_folder(&runs, &name).transpose());
        let dir = dir.expect("the numbers do not end")?;
        ignore_in_git(&runs);
        Ok((Self { claim, dir }, listener))
    }

    pub fn holds_checkpoints(&self) -> bool {
        fs::read_dir(self.dir.join("checkpoints")).is_ok_and(|mut files| files.next().is_some())
    }

    /// Removes the folder of a run that was refused before it began.
    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.dir);
        let Some(runs) = self.dir.parent() else { return };
        let ignore = runs.join(".gitignore");
        if fs::read_dir(runs).is_ok_and(|files| files.count() == 1)
            && fs::read_to_string(&ignore).is_ok_and(|text| text == GITIGNORE)
        {
            let _ = fs::remove_file(ignore);
        }
        if fs::remove_dir(runs).is_err() {
            // Another run may have made its folder meanwhile, so restore the .gitignore.
            ignore_in_git(runs);
        }
    }
}

/// Writes the .gitignore, unless one exists, which the user may have edited.
fn ignore_in_git(runs: &Path) {
    let path = runs.join(".gitignore");
    if File::create_new(&path).is_ok_and(|mut file| file.write_all(GITIGNORE.as_bytes()).is_err()) {
        // After a full disk, an empty file would keep the next run from writing it.
        let _ = fs::remove_file(path);
    }
}

fn numbered(name: &str) -> impl Iterator<Item = String> {
    (1..).map(move |number| if number == 1 { name.into() } else { format!("{name}-{number}") })
}

/// Makes a run's folder. Returns `None` if it exists already.
fn new_folder(runs: &Path, name: &str) -> Result<Option<PathBuf>, Failure> {
    let dir = runs.join(name);
    fs::create_dir_all(runs).map_err(cannot_make)?;
    match fs::create_dir(&dir) {
        Ok(()) => Ok(Some(dir)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
        Err(error) => Err(cannot_make(error)),
    }
}

fn cannot_make(error: io::Error) -> Failure {
    Failure::run(format!(
        "cannot make the run's folder in ./{RUNS}: {error}; start dstop in a folder that you can \
         write to"
    ))
}
