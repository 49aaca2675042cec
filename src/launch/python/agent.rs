//! The Python agent, which travels inside the binary and is unpacked for each run.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

/// Tells the agent where the supervisor listens, and so marks every process of the job.
pub const SOCKET_VARIABLE: &str = "DSTOP_AGENT_SOCKET";

macro_rules! files {
    ($($name:literal)*) => {
        [$((
            concat!($name, ".py"),
            include_str!(concat!("../../../assets/agent/dstop_agent/", $name, ".py")),
        )),*]
    };
}

const SITECUSTOMIZE: &str = include_str!("../../../assets/agent/sitecustomize.py");
const PACKAGE: &[(&str, &str)] = &files!(
    "__init__" "agent" "backward" "collectives" "cuda_graphs" "devices" "dispatch" "figures"
    "flops" "foreign" "graph" "guard" "host" "imports" "libraries" "link" "memory" "models"
    "numerics" "orders" "patches" "pattern" "replicas" "report" "routine" "sampling" "step"
    "tensors" "timeline" "tracker" "tree" "updates" "wrapping"
);

/// Unpacks the agent into `folder`, where every Python that `command` starts will find it.
pub fn install(folder: &Path, socket: &Path, command: &mut Command) -> io::Result<()> {
    let package = folder.join("dstop_agent");
    fs::create_dir_all(&package)?;
    fs::write(folder.join("sitecustomize.py"), SITECUSTOMIZE)?;
    for (name, text) in PACKAGE {
        fs::write(package.join(name), text)?;
    }
    let mut path = env::join_paths([folder]).map_err(io::Error::other)?;
    if let Some(theirs) = env::var_os("PYTHONPATH").filter(|theirs| !theirs.is_empty()) {
        path.extend([OsString::from(":"), theirs]);
    }
    command.env("PYTHONPATH", path).env(SOCKET_VARIABLE, socket);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_agent_is_embedded() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/agent/dstop_agent");
        let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.filter(|name| name != "__pycache__").collect();
        names.sort();
        assert_eq!(names, PACKAGE.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }

    #[test]
    fn the_agent_speaks_this_version_of_the_protocol() {
        let line = format!("\nPROTOCOL_VERSION = {}\n", crate::protocol::VERSION);
        assert!(PACKAGE.iter().any(|(_, text)| text.contains(&line)));
    }
}
