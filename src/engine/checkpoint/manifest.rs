//! checkpoint.json: what a checkpoint holds besides tensors.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::identity::ModelIdentity;
use super::load::BaseWeights;
use crate::config::ExportDtype;
use crate::error::{Failure, bad_input};
use crate::fs::read_within_limit;

pub const FILE: &str = "checkpoint.json";
pub const FORMAT: &str = "dstop.checkpoint/2";
/// The first format, which lacks `run`, `model` and `checksums`.
pub const FORMAT_1: &str = "dstop.checkpoint/1";

/// How far a run has come. With the seed, these counters are also the random state, since every
/// draw is keyed by the position of its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// The steps completed, including skipped steps.
    pub step: u64,
    /// Steps that were not skipped: the learning-rate schedule's position.
    pub updates: u64,
    /// The samples used so far, which is the position in the data.
    pub samples: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: String,
    #[serde(flatten)]
    pub counters: Counters,
    pub ranks: u32,
    /// How many state tensors the optimizer keeps for each parameter.
    pub moments: usize,
    pub run: Option<SavedBy>,
    pub model: Option<ModelIdentity>,
    /// The settings that affect how training continues, by `table.key`.
    pub settings: BTreeMap<String, Value>,
    /// The CRC-32C of every other file, by its path within the checkpoint.
    #[serde(default)]
    pub checksums: BTreeMap<String, u32>,
    pub parameters: BTreeMap<String, SavedParameter>,
    /// The type that an export has unless told otherwise.
    #[serde(default)]
    pub export_dtype: ExportDtype,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    /// Under an adapter: the weights that are not among `parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<BaseWeights>,
}

/// The lowest validation loss so far.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub loss: f64,
    /// The fingerprint of the held-out samples, since a loss on others cannot be compared.
    pub data: u32,
}

/// The run that saved a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedBy {
    /// The run's id, which a resumed run keeps and an export records.
    pub id: String,
    /// The config file, relative to the folder that holds dstop-runs if it is below that.
    pub config: PathBuf,
    /// The value of `--name`.
    pub name: Option<String>,
    /// The time of the save, in nanoseconds since the Unix epoch.
    pub saved_at_ns: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SavedParameter {
    pub shape: Vec<i64>,
    pub trainable: bool,
}

impl Manifest {
    pub fn read(checkpoint: &Path) -> Result<Self, Failure> {
        let path = checkpoint.join(FILE);
        let json: Value = serde_json::from_slice(&read_within_limit(&path)?)
            .map_err(|error| damaged(&path, error))?;
        if let Some(format) = json["format"].as_str().filter(|it| ![FORMAT_1, FORMAT].contains(it))
        {
            let problem =
                format!("has the format `{format}`, and this dstop reads up to `{FORMAT}`");
            return Err(bad_input(&path, problem + "; install a newer dstop"));
        }
        let manifest: Self = serde_json::from_value(json).map_err(|error| damaged(&path, error))?;
        if manifest.format == FORMAT && manifest.checksums.len() < manifest.ranks as usize {
            return Err(damaged(&path, "checksums are missing"));
        }
        Ok(manifest)
    }

    pub fn run_id(&self) -> Option<&str> {
        self.run.as_ref().map(|run| run.id.as_str())
    }
}

/// The error for any file of a checkpoint that is not as it was written.
pub fn damaged(file: &Path, how: impl std::fmt::Display) -> Failure {
    let remedy = "copy it again, or move its checkpoint away to use the one before";
    bad_input(file, format!("is damaged: {how}; {remedy}"))
}
