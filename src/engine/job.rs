//! What the user asked for, and where a rank stands among the others.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::Config;

/// What the user asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub config: Config,
    /// The absolute path by which `--resume` knows the config's earlier runs.
    pub config_file: PathBuf,
    /// The value of `--name`.
    pub name: Option<String>,
    /// The absolute path of the folder that `--export` names.
    pub export: Option<PathBuf>,
    pub overwrite: bool,
    pub resume: bool,
    /// In a job on several hosts, the ranks that are known to run on this host.
    pub neighbours: Option<std::ops::Range<u32>>,
    /// The run has no screen, so a long series of non-finite steps ends it instead of pausing it.
    pub headless: bool,
    /// The run's folder, on rank 0's host. The supervisor fills it in.
    pub run_dir: PathBuf,
}

/// A rank's place among the ranks of its host.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LocalRank {
    pub index: u32,
    pub count: u32,
    /// How many ranks may run on this rank's cores, itself included.
    pub core_sharers: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rendezvous {
    /// One host: a file that does not exist yet, in the private folder. All traffic is on loopback.
    File(PathBuf),
    /// Several hosts: a c10d store that is already listening.
    /// `attempt` keeps this start's keys apart: torchrun keeps its store over restarts.
    Tcp { host: String, port: u16, attempt: String },
}
