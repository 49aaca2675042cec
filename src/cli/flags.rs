//! The flags that every kind of run takes.

use std::path::{Path, PathBuf};

use clap::ValueHint;

use crate::error::Failure;
use crate::supervisor::RunOptions;
use crate::transport::registry;

#[derive(clap::Args, Debug, Default, PartialEq)]
pub struct RunFlags {
    /// Print plain progress lines and stay in the foreground (implied when output is no terminal)
    #[arg(long)]
    pub headless: bool,
    /// The run's name, for `ctl`, `attach` and its folder in dstop-runs
    #[arg(long, value_parser = registry::parse_name)]
    pub name: Option<String>,
    /// Write a snapshot to this file at the end
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub snapshot: Option<PathBuf>,
}

impl RunFlags {
    pub fn options(&self) -> Result<RunOptions, Failure> {
        Ok(RunOptions {
            name: self.name.clone(),
            headless: self.headless,
            snapshot: self.snapshot.as_deref().map(output_file).transpose()?,
        })
    }
}

/// The absolute path of a file to be written later. Fails now if the write is bound to fail.
pub fn output_file(file: &Path) -> Result<PathBuf, Failure> {
    let refuse = |why: String| Failure::usage(format!("cannot write {}: {why}", file.display()));
    let path = std::path::absolute(file).map_err(|error| refuse(error.to_string()))?;
    if path.is_dir() || file.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(refuse("it is a folder; name a file in it".into()));
    }
    // Only root may write in /dev, but anybody may write to /dev/stdout.
    if crate::fs::is_stream(&path) {
        let open = path.exists();
        return open.then_some(path).ok_or_else(|| refuse("that descriptor is not open".into()));
    }
    let folder = path.parent().unwrap_or(&path);
    if !folder.is_dir() {
        return Err(refuse(format!("there is no folder {}; make it first", folder.display())));
    }
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)
        .map_err(|error| refuse(format!("{error}; choose another folder")))?;
    Ok(path)
}
