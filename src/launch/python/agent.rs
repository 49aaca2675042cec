//! The Python agent, which travels inside the binary and is unpacked for each run.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use include_dir::{Dir, include_dir};

use crate::protocol::Frame;

/// Tells the agent where the supervisor listens, and so marks every process of the job.
pub const SOCKET_VARIABLE: &str = "DSTOP_AGENT_SOCKET";

static AGENT: Dir = include_dir!("$CARGO_MANIFEST_DIR/assets/agent");

pub fn unpack(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    AGENT.extract(folder)
}

/// Has every Python that `command` starts find the agent in `folder`.
pub fn install(folder: &Path, socket: &Path, command: &mut Command) -> io::Result<()> {
    let mut path = env::join_paths([folder]).map_err(io::Error::other)?;
    if let Some(theirs) = env::var_os("PYTHONPATH").filter(|theirs| !theirs.is_empty()) {
        path.extend([OsString::from(":"), theirs]);
    }
    command.env("PYTHONPATH", path).env(SOCKET_VARIABLE, socket);
    Ok(())
}

/// Leaves the agent's own frames out of a stack that was not made by the agent.
pub fn without_agent(frames: impl IntoIterator<Item = Frame>) -> Vec<Frame> {
    frames.into_iter().filter(|frame| !frame.file.contains("/dstop_agent/")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_speaks_this_version_of_the_protocol() {
        let line = format!("\nPROTOCOL_VERSION = {}\n", crate::protocol::VERSION);
        let file = AGENT.get_file("dstop_agent/probes/host.py").unwrap();
        assert!(file.contents_utf8().unwrap().contains(&line));
    }
}
