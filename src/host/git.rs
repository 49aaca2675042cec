//! The commit of the code that a run trains with.

use std::path::Path;
use std::process::{Command, Stdio};

/// The commit that is checked out in a folder, with `-dirty` if tracked files differ from it.
pub fn commit(folder: &Path) -> Option<String> {
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        // Without this flag, `status` would take the lock that the user's own git may need.
        git.arg("--no-optional-locks").args(arguments).current_dir(folder).stdin(Stdio::null());
        let output = git.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let commit = git(&["rev-parse", "--short=12", "HEAD"])?;
    let changes = git(&["status", "--porcelain", "--untracked-files=no"])?;
    Some(if changes.is_empty() { commit } else { commit + "-dirty" })
}
