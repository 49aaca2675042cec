//! Drives the dstop binary as a user would. Include it with
//! `#[path = "../support/mod.rs"] mod support;`.

// Each test binary uses only some of these helpers.
#![allow(dead_code)]

pub mod custom;
pub mod terminal;

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;

pub const DSTOP: &str = env!("CARGO_BIN_EXE_dstop");
/// Only a failing test waits this long, so it can allow for a very busy machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// A four-block GPT-2 on bytes that takes a few milliseconds a step. Vary it with `--set`.
pub const TINY_CONFIG: &str = r#"
[model]
init = "random"

[model.config]
model_type = "gpt2"
vocab_size = 256
n_positions = 32
n_embd = 16
n_layer = 4
n_head = 2
attn_pdrop = 0.0
embd_pdrop = 0.0
resid_pdrop = 0.0

[data]
path = "corpus.txt"
tokenizer = "bytes"
seq_len = 16
shuffle = false

[train]
steps = 4
global_batch = 8
micro_batch = 2
device = "cpu"
threads = 1
"#;

/// Arguments for a run that goes on until it is stopped, or for minutes if its test is killed.
pub const ENDLESS: [&str; 3] = ["train.toml", "--steps", "500000"];
/// Arguments for 2 stages × 2 replicas with ZeRO-3.
pub const GRID: [&str; 3] =
    ["--set=parallel.data=2", "--set=parallel.pipeline=2", "--set=parallel.zero=3"];

/// A temporary folder with a list of live runs of its own.
pub struct Sandbox {
    folder: tempfile::TempDir,
    /// The folder for sockets. It is separate because a socket's path must be short.
    runtime: tempfile::TempDir,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts success and returns standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts the exit code and returns standard error.
    #[track_caller]
    pub fn fails(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

impl Sandbox {
    pub fn new() -> Self {
        stop_passing_on_ignored_signals();
        Self {
            folder: tempfile::tempdir().unwrap(),
            runtime: tempfile::tempdir_in("/tmp").unwrap(),
        }
    }

    /// A sandbox with `TINY_CONFIG` as train.toml, and its corpus.
    pub fn tiny() -> Self {
        let sandbox = Self::new();
        let line = |n: u32| format!("{n} times {} is {}.\n", n % 7, n * (n % 7));
        sandbox.write("corpus.txt", (0..500).map(line).collect::<String>());
        sandbox.write("train.toml", TINY_CONFIG);
        sandbox
    }

    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir().join(file)
    }

    pub fn runtime_dir(&self) -> PathBuf {
        self.runtime.path().join("r")
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
    }

    #[track_caller]
    pub fn json(&self, file: &str) -> Value {
        serde_json::from_str(&self.read(file)).unwrap()
    }

    /// Any program, set up to run in this sandbox.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir()).env("DSTOP_RUNTIME_DIR", self.runtime_dir());
        command.stdin(Stdio::null());
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(DSTOP);
        command.args(args);
        command
    }

    /// Runs dstop to its end.
    pub fn dstop(&self, args: &[&str]) -> Output {
        finish(self.command(args))
    }

    /// Trains by train.toml to the end, and returns the last snapshot.
    #[track_caller]
    pub fn train(&self, args: &[&str]) -> Value {
        self.dstop(&[&["train.toml", "--snapshot", "end.json"], args].concat()).ok();
        self.json("end.json")
    }

    /// Starts `dstop ARGS` headless under this name, and waits for its first inventory.
    #[track_caller]
    pub fn start(&self, name: &str, args: &[&str]) -> Run<'_> {
        let (head, tail) =
            args.split_at(args.iter().position(|a| *a == "--").unwrap_or(args.len()));
        let mut run = self.spawn(name, self.command(&[head, &["--name", name], tail].concat()));
        run.wait_until_ready();
        run
    }

    /// Starts a command in a process group of its own, and does not wait.
    pub fn spawn(&self, name: &str, mut command: Command) -> Run<'_> {
        let log = tempfile::NamedTempFile::new().unwrap();
        let stream = || File::options().append(true).open(log.path()).unwrap();
        let process = command.stdout(stream()).stderr(stream()).process_group(0).spawn().unwrap();
        Run { remote: self.remote(name), process, log }
    }

    /// Controls a run that was started in some other way.
    pub fn remote(&self, name: &str) -> Remote<'_> {
        Remote { sandbox: self, name: name.into() }
    }

    /// The name and the supervisor's process id of each live run that answers.
    pub fn live_runs(&self) -> Vec<(String, u32)> {
        let row = |line: &str| {
            let cells: Vec<_> = line.split_whitespace().collect();
            Some((cells.first()?.to_string(), cells.get(4)?.parse().ok()?))
        };
        self.dstop(&["ls"]).stdout.lines().filter_map(row).collect()
    }
}

impl Drop for Sandbox {
    /// Ends the live runs, since one behind a screen is in none of the test's process groups.
    fn drop(&mut self) {
        if fs::read_dir(self.runtime_dir()).is_ok_and(|mut runs| runs.next().is_some()) {
            self.live_runs().into_iter().for_each(|(_, pid)| signal(pid, Signal::KILL));
        }
    }
}

/// `dstop ctl` for one run.
pub struct Remote<'a> {
    sandbox: &'a Sandbox,
    pub name: String,
}

impl Remote<'_> {
    pub fn ctl(&self, args: &[&str]) -> Output {
        self.sandbox.dstop(&[&["ctl", &self.name], args].concat())
    }

    #[track_caller]
    pub fn snapshot(&self) -> Value {
        let file = format!("{}-live.json", self.name);
        self.ctl(&["snapshot", &file]).ok();
        self.sandbox.json(&file)
    }

    /// The first snapshot that passes the test.
    #[track_caller]
    pub fn snapshot_when(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || Some(self.snapshot()).filter(&test))
    }

    #[track_caller]
    pub fn after_steps(&self, count: u64) -> Value {
        let goal = self.snapshot()["step"].as_u64().unwrap() + count;
        self.snapshot_when("more steps", |snapshot| snapshot["step"].as_u64().unwrap() >= goal)
    }

    /// Owner, kind and module of every hook, sorted.
    #[track_caller]
    pub fn hooks(&self) -> Vec<[String; 3]> {
        let rows: Vec<Value> = serde_json::from_str(&self.ctl(&["hooks", "--json"]).ok()).unwrap();
        let key =
            |row: &Value| ["owner", "kind", "module"].map(|k| row[k].as_str().unwrap().into());
        let mut hooks: Vec<[String; 3]> = rows.iter().map(key).collect();
        hooks.sort();
        hooks
    }
}

/// A headless run, killed with its whole process group when dropped.
pub struct Run<'a> {
    remote: Remote<'a>,
    process: Child,
    log: tempfile::NamedTempFile,
}

impl<'a> std::ops::Deref for Run<'a> {
    type Target = Remote<'a>;

    fn deref(&self) -> &Remote<'a> {
        &self.remote
    }
}

impl Run<'_> {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        self.wait_until_it_answers(&["hooks"]);
    }

    #[track_caller]
    pub fn wait_until_it_answers(&mut self, verb: &[&str]) {
        wait_for("the run's first answer", || {
            assert!(self.process.try_wait().unwrap().is_none(), "the run ended:\n{}", self.log());
            (self.ctl(verb).code == Some(0)).then_some(())
        });
    }

    /// Waits for the end, and returns the exit code.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        wait_for("the run's end", || self.process.try_wait().unwrap()).code()
    }

    /// Signals every process of the run, as a terminal does for Ctrl-C.
    pub fn signal_group(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.process), signal);
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the output of {} ---\n{}", self.name, self.log());
        }
        if matches!(self.process.try_wait(), Ok(None)) {
            self.signal_group(Signal::KILL);
            let _ = self.process.wait();
        }
    }
}

/// Under `nohup` or `&` the tests inherit ignored signals, and so would every job that they start.
/// A handler that does nothing keeps them harmless here, and children start with the default.
fn stop_passing_on_ignored_signals() {
    let ignored = procfs::process::Process::myself().unwrap().status().unwrap().sigign;
    for signal in [Signal::HUP, Signal::INT, Signal::QUIT].map(Signal::as_raw) {
        if ignored >> (signal - 1) & 1 == 1 {
            signal_hook::flag::register(signal, Arc::<AtomicBool>::default()).unwrap();
        }
    }
}

/// A test that cannot run fails, unless DSTOP_SKIP_TESTS lists what it needs.
pub fn opted_out_of(need: &str) -> bool {
    std::env::var("DSTOP_SKIP_TESTS").is_ok_and(|list| list.split(',').any(|it| it.trim() == need))
}

/// A Python that has torch and the tests' other packages, which are installed on first use.
pub fn python() -> PathBuf {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/environment.py");
    let made = Command::new("python3").arg(script).stderr(Stdio::inherit()).output();
    let made = made.expect("these tests need python3");
    assert!(made.status.success(), "the tests' Python environment could not be made");
    Path::new(String::from_utf8(made.stdout).unwrap().trim_end()).join("bin/python")
}

/// Runs a command to its end, or kills it after a long wait.
pub fn finish(command: Command) -> Output {
    let output = assert_cmd::Command::from_std(command).timeout(PATIENCE * 2).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// A snapshot's row for a module.
#[track_caller]
pub fn module<'a>(snapshot: &'a Value, path: &str) -> &'a Value {
    let mut rows = snapshot["modules"].as_array().unwrap().iter();
    rows.find(|row| row["path"] == path).unwrap_or_else(|| panic!("no module `{path}`"))
}

pub fn findings<'a>(snapshot: &'a Value, kind: &str) -> Vec<&'a Value> {
    snapshot["findings"].as_array().unwrap().iter().filter(|row| row["kind"] == kind).collect()
}

/// The process ids of a snapshot's ranks, in order.
pub fn rank_pids(snapshot: &Value) -> Vec<u32> {
    let ranks = snapshot["ranks"].as_array().unwrap();
    ranks.iter().map(|rank| rank["pid"].as_u64().unwrap() as u32).collect()
}

pub fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

/// Whether a process runs. A zombie counts as dead, since a container may never reap it.
pub fn alive(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

#[track_caller]
pub fn wait_until_dead(pids: &[u32]) {
    wait_for("the processes to end", || (!pids.iter().any(|pid| alive(*pid))).then_some(()));
}
