//! A new run's name, and its folder under `dstop-runs`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use super::registry::{self, Claim, Registry};
use crate::failure::Failure;

const RUNS: &str = "dstop-runs";

pub struct Home {
    pub claim: Claim,
    pub dir: PathBuf,
}

impl Home {
    /// A name that the user chose stays, even where its folder needs a number; a default name
    /// takes the number too.
    pub fn make(chosen: Option<&str>, default: &str) -> Result<(Self, UnixListener), Failure> {
        let registry = Registry::open()?;
        let runs = std::path::absolute(RUNS).map_err(cannot_make)?;
        if let Some(name) = chosen {
            let (claim, listener) = registry.claim(name)?.ok_or_else(|| {
                Failure::usage(format!(
                    "a live run is already named `{name}`; choose another --name, or end that \
                     one with `dstop ctl {name} stop`"
                ))
            })?;
            let dir = numbered(name).find_map(|name| new_folder(&runs, &name).transpose());
            return Ok((Self { claim, dir: dir.expect("the numbers do not end")? }, listener));
        }
        let default = registry::name_like(default);
        for name in numbered(&default).filter(|name| !runs.join(name).exists()) {
            if let Some((claim, listener)) = registry.claim(&name)?
                && let Some(dir) = new_folder(&runs, &name)?
            {
                return Ok((Self { claim, dir }, listener));
            }
        }
        unreachable!("the numbers do not end")
    }

    /// For a run that was refused before it began, and so has nothing worth keeping.
    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.dir);
        let _ = self.dir.parent().map(fs::remove_dir);
    }
}

fn numbered(name: &str) -> impl Iterator<Item = String> {
    (1..).map(move |number| if number == 1 { name.into() } else { format!("{name}-{number}") })
}

/// `None` if it exists already.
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
