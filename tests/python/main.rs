//! `dstop run`. The agent's tests are in Python: see conftest.py.

mod launcher;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::{Command, Stdio};

/// The tests of one call share a process, and so the seconds that importing torch takes.
fn pytest(files: &[&str]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python");
    let mut set_up = Command::new("python3");
    set_up.arg(folder.join("environment.py")).stderr(Stdio::inherit());
    let made = set_up.output().expect("these tests need python3");
    assert!(made.status.success(), "the tests' Python environment could not be made");
    let environment = String::from_utf8(made.stdout).unwrap();

    let mut pytest = Command::new(Path::new(environment.trim_end()).join("bin/python"));
    pytest.args(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]).args(files);
    pytest.current_dir(folder).env("DSTOP", support::DSTOP).stdin(Stdio::null());
    if cfg!(not(feature = "engine")) {
        pytest.env("DSTOP_WITHOUT_ENGINE", "1");
    }
    let done = pytest.output().unwrap();
    let said = [done.stdout, done.stderr].concat();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn the_agent() {
    pytest(&["agent"]);
}

#[test]
fn with_transformers_and_deepspeed() {
    pytest(&["libraries"]);
}
