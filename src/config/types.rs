//! A run's settings, resolved: every default filled in and every path absolute.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::Failure;

/// The origin of a value that nobody has set.
pub const DEFAULT: &str = "default";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// The DeepSpeed config that has been merged in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deepspeed: Option<PathBuf>,
    pub model: Model,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora: Option<Lora>,
    /// `None` only where a Rust program brings its own model and data.
    pub data: Option<Data>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation: Option<Validation>,
    pub train: Train,
    pub optimizer: Optimizer,
    pub parallel: Parallel,
    pub profile: Profile,
    pub checkpoint: Option<Checkpoint>,
    pub export: Export,
    /// Where each value came from, by `table.key`: `train.toml:12`, `--set` or `default`.
    pub origins: BTreeMap<String, String>,
    /// Things to tell the user once, such as DeepSpeed keys that were passed over.
    pub notes: Vec<String>,
}

impl Config {
    /// A usage error that names the file, line and key. `problem` ends with the remedy.
    pub fn error(&self, key: &str, problem: impl std::fmt::Display) -> Failure {
        let origin = self.origins.get(key).map_or(String::new(), |origin| format!("{origin}: "));
        Failure::usage(format!("{origin}{key}: {problem}"))
    }

    /// Whether the user has left a key as it is.
    pub fn is_default(&self, key: &str) -> bool {
        self.origins.get(key).is_none_or(|origin| origin == DEFAULT)
    }

    /// The steps of the run, unless they have yet to be worked out from `train.epochs`.
    pub fn known_steps(&self) -> Option<u64> {
        Some(self.train.steps).filter(|_| self.origins.contains_key("train.steps"))
    }

    /// Turns `train.epochs` into steps, once the samples of an epoch are known.
    pub fn settle_steps(&mut self, samples: u64) {
        let Some(epochs) = self.train.epochs else { return };
        let steps = (epochs * samples as f64).round() / f64::from(self.train.global_batch);
        let unsettled = self.train.steps;
        self.train.steps = (steps.ceil() as u64).clamp(1, unsettled);
        self.origins.insert("train.steps".into(), "train.epochs".into());
        if let Some(curve) =
            self.optimizer.deepspeed_curve.as_mut().filter(|it| it.steps == unsettled)
        {
            curve.steps = self.train.steps;
        }
    }

    /// The `[checkpoint]` table, if the run saves by it. A profiling run leaves that folder alone.
    pub fn checkpoint_table(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref().filter(|_| self.train.save)
    }

    /// The tokens of a sample, or 1 where a program brings its own data.
    pub fn seq_len(&self) -> u32 {
        self.data.as_ref().map_or(1, |data| data.seq_len)
    }

    pub fn ranks(&self) -> u32 {
        self.parallel.data * self.parallel.pipeline
    }

    /// The number of micro-batches for each replica in a step.
    pub fn micro_batches(&self) -> u32 {
        self.train.global_batch / (self.train.micro_batch * self.parallel.data)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// A hub id, or an absolute path.
    pub source: Option<String>,
    pub init: Init,
    pub freeze: Vec<String>,
    pub recompute: bool,
    pub config: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    Pretrained,
    Random,
}

/// With a `source`, the rank, alpha and targets are that adapter's, and not set here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lora {
    pub rank: Option<u32>,
    pub alpha: Option<f64>,
    pub targets: Vec<String>,
    pub dropout: Option<f64>,
    /// A hub id, or an absolute path.
    pub source: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Validation {
    pub path: Option<PathBuf>,
    pub every: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Export {
    pub dtype: ExportDtype,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ExportDtype {
    Source,
    #[default]
    Fp32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DataFormat {
    Auto,
    Text,
    Chat,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Data {
    pub path: PathBuf,
    /// `model`, `bytes`, or the path of a tokenizer.json.
    pub tokenizer: String,
    pub seq_len: u32,
    pub shuffle: bool,
    /// The field of a record that holds its text.
    pub field: String,
    pub format: DataFormat,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<PathBuf>,
    /// The token type of .bin files, or `auto`.
    pub dtype: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Train {
    /// With `epochs`, the limit on steps until `Config::settle_steps` is called.
    pub steps: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epochs: Option<f64>,
    pub global_batch: u32,
    pub micro_batch: u32,
    pub clip: f64,
    pub seed: u64,
    pub device: DeviceChoice,
    pub precision: Precision,
    /// The threads of each rank; `None` divides the host's cores among its ranks.
    pub threads: Option<u32>,
    /// Whether checkpoints are saved without being asked for.
    pub save: bool,
    pub save_minutes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    Fp32,
    Bf16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Optimizer {
    #[serde(rename = "type")]
    pub kind: OptimizerKind,
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub momentum: f64,
    pub weight_decay: f64,
    pub no_decay: Vec<String>,
    pub schedule: LrSchedule,
    pub warmup_steps: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deepspeed_curve: Option<DeepSpeedCurve>,
}

/// How a DeepSpeed scheduler departs from the plain schedule of the same shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeepSpeedCurve {
    pub log_warmup: bool,
    pub start_lr: f64,
    pub end_lr: f64,
    /// The step at which the decay ends.
    pub steps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    AdamW,
    /// Weight decay enters the gradient.
    Adam,
    Sgd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LrSchedule {
    Constant,
    Linear,
    Cosine,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parallel {
    pub data: u32,
    pub pipeline: u32,
    pub zero: u8,
    pub schedule: PipelineSchedule,
    pub reshard: Reshard,
    /// The first layer of each stage after the first; empty balances the stages by cost.
    pub split: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PipelineSchedule {
    #[serde(rename = "1f1b")]
    OneFOneB,
    #[serde(rename = "gpipe")]
    GPipe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reshard {
    Layer,
    Step,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The hooks to attach, each as `KIND:PATTERN` with a known kind.
    pub hooks: Vec<String>,
    /// What DeepSpeed's `flops_profiler` section asks for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<ModuleTable>,
}

/// The module table, printed once during a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModuleTable {
    /// The step that the table describes, counted from 1.
    pub step: u64,
    /// The levels to show below the root; `None` shows all.
    pub depth: Option<u32>,
    /// The file to write; `None` prints the table with the run's other output.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub dir: PathBuf,
    /// The steps between checkpoints; 0 turns saving by steps off.
    pub every: u64,
    pub keep: u32,
}

/// Who supplies the model and the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// The `[model]` and `[data]` tables name the model and the data.
    Configured,
    /// A Rust program supplies both, so the keys that would name them are refused.
    Custom,
}
