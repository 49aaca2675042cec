//! `dstop rank`: a job on several hosts. Rank 0's process leads: it is the supervisor. Every other
//! process is a member: it starts its rank as a child, and passes events and commands over the
//! relay, whose invitation it finds in c10d's store.

mod environment;
pub mod leader;
pub mod member;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use environment::RankEnvironment;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::job::Job;
use crate::error::RunResult;
use crate::host::network::host_name;
use crate::host::resources;
use crate::protocol::{Event, RankCommand};

const INVITATION_KEY: &str = "dstop/invitation";
/// A host silent for this long is unreachable. A shorter silence is a stall, which may pass.
const PATIENCE: Duration = Duration::from_secs(300);

/// A member's first message.
#[derive(Serialize, Deserialize)]
struct Join {
    rank: u32,
    host: String,
    cpu_mask: Vec<u32>,
    settings: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Up {
    Join(Join),
    /// An event from the rank's socket.
    FromSource(Event),
    /// An event from the member itself: the rank's output and exit, or why it could not be started.
    About(Event),
    Closed,
    Stop {
        at_once: bool,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Down {
    JobInfo(JobInfo),
    RankCommand(RankCommand),
    End(RunResult),
}

/// What rank 0 tells each member once all have joined and their settings agree.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobInfo {
    /// How many ranks have the same host name as this rank.
    pub neighbours: u32,
    /// How many of those ranks share a CPU with this rank. Slurm often binds each to its own CPUs.
    pub core_sharers: u32,
    run_dir: PathBuf,
    /// A token that is different each time the job starts.
    attempt: String,
}

impl Join {
    fn new(rank: u32, job: &Job) -> Self {
        Self {
            cpu_mask: resources::cpu_mask(),
            rank,
            host: host_name(),
            settings: shared_settings(job),
        }
    }
}

/// Counts the ranks of a host whose CPU masks overlap `own`.
fn core_sharers<'a>(own: &[u32], all: impl Iterator<Item = &'a [u32]>) -> u32 {
    all.filter(|other| own.iter().zip(*other).any(|(own, other)| own & other != 0)).count() as u32
}

/// The settings that must be the same on every host. Paths and the number of threads may differ.
fn shared_settings(job: &Job) -> BTreeMap<String, Value> {
    const OWN: [&str; 9] = [
        "lora.source",
        "data.chat_template",
        "validation.path",
        "model.source",
        "data.path",
        "data.tokenizer",
        "train.threads",
        "checkpoint.dir",
        "profile.table",
    ];
    let mut settings = BTreeMap::from([
        ("the version of dstop".into(), json!(env!("CARGO_PKG_VERSION"))),
        ("--resume".into(), json!(job.resume)),
        ("--export".into(), json!(job.export.is_some())),
    ]);
    let config = job.config.resolved();
    for (table, keys) in config.as_object().into_iter().flatten() {
        for (key, value) in keys.as_object().into_iter().flatten() {
            settings.insert(format!("{table}.{key}"), value.clone());
        }
    }
    settings.retain(|key, _| !OWN.contains(&key.as_str()));
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_divided_only_among_ranks_that_may_run_on_them() {
        let sharers =
            |masks: [[u32; 2]; 4]| core_sharers(&masks[0], masks.iter().map(|it| &it[..]));
        assert_eq!(sharers([[0xf, 0xf]; 4]), 4);
        assert_eq!(sharers([[0, 0xf], [0, 0xf], [0xf, 0], [0xf, 0]]), 2);
        assert_eq!(sharers([[0, 0x3], [0, 0xc], [0x3, 0], [0xc, 0]]), 1);
    }
}
