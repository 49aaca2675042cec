//! Programs that train a model of their own: the examples, and the models in tests/engine/cases.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use serde_json::Value;

use super::{DSTOP, Sandbox, finish};

/// Plain SGD without clipping, which hides no wrongly scaled gradient.
const CASE_CONFIG: &str = r#"
[train]
steps = 3
global_batch = 8
micro_batch = 2
clip = 0
device = "cpu"
threads = 1

[optimizer]
type = "sgd"
lr = 0.1
"#;

/// `cargo test` builds the examples, but not when it is told which test to run.
pub fn example(name: &str) -> PathBuf {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(["build", "--quiet", "--examples"]);
        // A build script that reads what cargo sets for tests would be run again.
        for (name, _) in std::env::vars().filter(|(name, _)| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
        assert!(
            cargo
                .args((!cfg!(debug_assertions)).then_some("--release"))
                .status()
                .unwrap()
                .success()
        );
    });
    Path::new(DSTOP).with_file_name("examples").join(name)
}

impl Sandbox {
    /// The command that trains one of the cases.
    pub fn case(&self, case: &str, args: &[&str]) -> Command {
        self.write("case.toml", CASE_CONFIG);
        let mut command = self.program(example("cases"));
        command.env("CASE", case).arg("case.toml").args(args);
        command
    }

    /// Trains a case to the end, and returns the last snapshot.
    #[track_caller]
    pub fn train_case(&self, case: &str, args: &[&str]) -> Value {
        finish(self.case(case, &[args, &["--snapshot", "end.json"]].concat())).ok();
        self.json("end.json")
    }
}
