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
    pytest
        .args(["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"])
        .args(files);
    // Bytecode in assets/agent would be embedded in the next build.
    pytest.env("PYTHONDONTWRITEBYTECODE", "1");
    pytest.current_dir(folder).env("DSTOP", support::DSTOP).stdin(Stdio::null());
    if cfg!(not(feature = "engine")) {
        pytest.arg("--ignore-glob=libraries/test_engine*").env("DSTOP_WITHOUT_ENGINE", "1");
    }
    let done = pytest.output().unwrap();
    let said = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
    assert!(done.status.success() && !said.contains("SKIPPED"), "{said}");
}

#[test]
fn the_agent() {
    pytest(&["agent"]);
}

#[test]
fn diagnosis() {
    pytest(&["diagnosis"]);
}

#[test]
fn running_jobs_hosts_and_the_wheel() {
    let hosts = support::opted_out_of("namespaces").then_some("--ignore=anywhere/test_hosts.py");
    pytest(&Vec::from_iter(["anywhere"].into_iter().chain(hosts)));
}

#[test]
fn with_transformers_and_deepspeed() {
    pytest(&["libraries"]);
}
