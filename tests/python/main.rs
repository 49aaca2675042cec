//! `dstop run`. The agent's tests are in Python: see conftest.py.

mod launcher;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::{Command, Stdio};

/// The tests of one call share a process, and so the seconds that importing torch takes.
fn pytest(files: &[&str]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python");
    let mut pytest = Command::new(support::python());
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
