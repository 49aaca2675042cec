//! What a supervisor hands to each rank process.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::{Config, ExportDtype};
use crate::engine::checkpoint::{BaseWeights, ModelIdentity};
use crate::engine::data::Inputs;
use crate::engine::job::{Job, LocalRank, Rendezvous};

/// A process that finds this variable set is a rank; it names a file that holds a `Launch`.
pub const LAUNCH_VARIABLE: &str = "DSTOP_LAUNCH";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The socket on which the rank sends its events and reads its commands.
    pub socket: PathBuf,
    pub rank: u32,
    pub local: LocalRank,
    pub rendezvous: Rendezvous,
    pub job: Job,
    pub prepared: Prepared,
}

/// What `prepare` found; the supervisor passes it on unread.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prepared {
    /// The job's config, with what has followed from the data.
    pub(super) config: Config,
    pub(super) inputs: Option<Inputs>,
    pub(super) checkpoint: Option<PathBuf>,
    pub(super) identity: ModelIdentity,
    pub(super) base: Option<BaseWeights>,
    pub(super) export_dtype: ExportDtype,
}
