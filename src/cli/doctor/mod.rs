//! `dstop doctor`: trains the demo for a few steps in each way that this machine offers.

#[cfg(feature = "engine")]
mod training;

use std::process::{Command, Stdio};

use super::output::{print, print_check, print_check_line};
use crate::error::Failure;
use crate::transport::registry::Registry;

pub fn run() -> Result<(), Failure> {
    print(&format!("dstop {}\n", env!("CARGO_PKG_VERSION")))?;
    let runs = Registry::open().and_then(|registry| registry.names());
    let failures = print_check("live runs", runs.map(|names| format!("{} found", names.len())))?;
    print_check_line("–", "Python", &python())?;
    #[cfg(feature = "engine")]
    let failures = failures + training::check_training()?;
    #[cfg(not(feature = "engine"))]
    print_check_line("–", "training", "this build has no engine")?;
    match failures {
        0 => Ok(()),
        count => Err(Failure::run(format!("{count} of the checks failed"))),
    }
}

/// Says whether `python3` has torch. This check cannot fail, since a job may bring its own Python.
fn python() -> String {
    let script = "import importlib.metadata as m; print(m.version('torch'))";
    match Command::new("python3").args(["-c", script]).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => {
            format!("python3 has torch {}", String::from_utf8_lossy(&output.stdout).trim())
        }
        Ok(_) => {
            "python3 has no torch; `dstop run` takes any Python with torch 2.4 or later".into()
        }
        Err(_) => "there is no python3; only `dstop run` and building need one".into(),
    }
}
