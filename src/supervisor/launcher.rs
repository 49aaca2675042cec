//! The `Launcher` trait, by which a supervisor starts, stops and watches the sources of its events.

use std::path::PathBuf;

pub use super::link::{Stop, SupervisorLink};
use crate::error::{Failure, RunResult};
use crate::profile::Profile;
use crate::protocol::{Event, RunInfo};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunKind {
    /// dstop's own ranks: all of them connect, and the screen opens once they have loaded.
    Ranks,
    /// The user's own command, which keeps standard output and may never connect.
    Job,
}

/// Starts and stops a job. Methods run on the supervisor's one thread, so none may block for long.
pub trait Launcher {
    /// What is known of the run beforehand. Its `name` is the default for `--name`.
    fn info(&self) -> RunInfo;

    /// The folder whose git commit is the run's. It may be relative to the current one.
    fn code_folder(&self) -> PathBuf {
        PathBuf::new()
    }

    /// The Python processes that are watched on this host.
    fn pids(&self) -> Vec<u32> {
        Vec::new()
    }

    /// Whether another host's supervisor speaks for the job, so that this one keeps quiet.
    fn is_led(&self) -> bool {
        false
    }

    /// Whether a headless run prints a line of figures now and then, beside its findings.
    fn prints_steps(&self) -> bool {
        true
    }

    /// Whether the run's end is the job's too, so that the ranks' last events are worth a wait.
    fn is_job_over(&self) -> bool {
        true
    }

    fn start(&mut self, context: RunContext) -> Result<(), Failure>;

    /// The signals that reach `stop` instead of ending the supervisor.
    fn signals(&self) -> Vec<i32>;

    /// Stops the job, or returns false to have the supervisor send the sources a `stop` command.
    fn stop(&mut self, why: Stop) -> bool;

    /// Sees each event of a source before the profile does. The last is `Disconnected`.
    fn observe(&mut self, rank: u32, event: &Event);

    /// The launcher's own observations since the last call, each with its rank.
    fn take_events(&mut self) -> Vec<(Option<u32>, Event)> {
        Vec::new()
    }

    /// Called five times a second, when a child process ends, and after `SupervisorLink::wake`.
    fn poll(&mut self, profile: &Profile) -> Option<RunResult>;
}

/// Where a run lives.
#[derive(Clone)]
pub struct RunContext {
    pub name: String,
    /// Sources connect here and open with a hello.
    pub socket: PathBuf,
    /// A folder that only this user can enter, removed when the run ends.
    pub private: PathBuf,
    /// `dstop-runs/NAME`, as an absolute path.
    pub dir: PathBuf,
    /// If false, the supervisor has no terminal, and children must not inherit its streams. Its
    /// standard output then holds what a job is to read.
    pub headless: bool,
    pub link: SupervisorLink,
}
