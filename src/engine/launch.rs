//! What a supervisor hands to each rank process.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::inputs::Inputs;
use super::storage::identity::ModelIdentity;
use crate::config::Config;

/// A process that finds this variable set is a rank; it names a file that holds a `Launch`.
pub const LAUNCH_VARIABLE: &str = "DSTOP_LAUNCH";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// Where the rank sends its events and reads its orders.
    pub socket: PathBuf,
    pub rank: u32,
    /// Its place among the ranks of its host.
    pub local_rank: u32,
    pub local_ranks: u32,
    /// How many ranks may run on this one's cores, itself included.
    pub core_sharers: u32,
    pub rendezvous: Rendezvous,
    pub job: Job,
    pub prepared: Prepared,
}

/// What the user asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub config: Config,
    /// The absolute path by which `--resume` knows the config's earlier runs.
    pub config_file: PathBuf,
    /// That of `--name`.
    pub name: Option<String>,
    /// An absolute path.
    pub export: Option<PathBuf>,
    pub overwrite: bool,
    pub resume: bool,
    /// In a job on several hosts, the ranks that are known to share this one.
    pub neighbours: Option<std::ops::Range<u32>>,
    /// Nobody is there to look, so endless non-finite steps end the run instead of pausing it.
    pub headless: bool,
    /// The run's folder, on rank 0's host. The supervisor fills it in.
    pub run_dir: PathBuf,
}

/// What `prepare` found; the supervisor passes it on unread.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prepared {
    pub(super) inputs: Option<Inputs>,
    pub(super) checkpoint: Option<PathBuf>,
    pub(super) identity: ModelIdentity,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rendezvous {
    /// One host: a file that does not exist yet, in the private folder. All traffic is on loopback.
    File(PathBuf),
    /// Several hosts: a c10d store that is already listening.
    /// `attempt` keeps this start's keys apart: torchrun keeps its store over restarts.
    Tcp { host: String, port: u16, attempt: String },
}
