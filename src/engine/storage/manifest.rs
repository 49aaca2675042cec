//! checkpoint.json: what a checkpoint holds besides tensors, and whether a run can resume from it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::Config;
use crate::engine::nn::Tree;
use crate::engine::zero::moment_count;
use crate::export::read_within_limit;
use crate::failure::Failure;
use crate::plan::shards::ShardPlan;

pub const FILE: &str = "checkpoint.json";
const FORMAT: &str = "dstop.checkpoint/1";

/// How far a run has come. With the seed it is also the random state, since every draw is keyed
/// by the position of its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// Completed, skipped ones included.
    pub step: u64,
    /// Steps that were not skipped: the learning-rate schedule's position.
    pub updates: u64,
    /// Used so far: the data's position.
    pub samples: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    #[serde(flatten)]
    pub counters: Counters,
    pub ranks: u32,
    /// The tensors that the optimizer keeps for each parameter.
    moments: usize,
    /// Those on which a continuation depends, by `table.key`.
    settings: BTreeMap<String, Value>,
    parameters: BTreeMap<String, Described>,
}

#[derive(Serialize, Deserialize)]
struct Described {
    shape: Vec<i64>,
    trainable: bool,
}

fn settings(config: &Config) -> BTreeMap<String, Value> {
    let data = config.data.as_ref();
    BTreeMap::from([
        ("train.seed".into(), config.train.seed.into()),
        ("train.global_batch".into(), config.train.global_batch.into()),
        ("optimizer.lr".into(), config.optimizer.lr.into()),
        // By name only, so that the folder may move.
        ("data.path".into(), data.and_then(|data| data.path.file_name()?.to_str()).into()),
        ("data.seq_len".into(), data.map(|data| data.seq_len).into()),
        ("data.shuffle".into(), data.map(|data| data.shuffle).into()),
        ("model.freeze".into(), config.model.freeze.clone().into()),
    ])
}

impl Manifest {
    pub fn new(counters: Counters, config: &Config, tree: &Tree, plan: &ShardPlan) -> Self {
        let parameters = tree.parameters.iter().zip(&plan.entries).map(|(parameter, entry)| {
            (
                parameter.name().into(),
                Described { shape: parameter.shape.clone(), trainable: entry.trainable },
            )
        });
        Self {
            format: FORMAT.into(),
            counters,
            ranks: config.ranks(),
            moments: moment_count(&config.optimizer),
            settings: settings(config),
            parameters: parameters.collect(),
        }
    }

    /// Reads it, and refuses a checkpoint of another model or optimizer.
    pub fn read(checkpoint: &Path, config: &Config, tree: &Tree) -> Result<Self, Failure> {
        let path = checkpoint.join(FILE);
        let refuse = |problem: String| Failure::usage(format!("{}: {problem}", path.display()));
        let damaged = |error| {
            refuse(format!(
                "is damaged: {error}; move its folder away to resume from the one before"
            ))
        };
        let json: Value = serde_json::from_slice(&read_within_limit(&path)?).map_err(damaged)?;
        if let Some(format) = json["format"].as_str().filter(|&format| format != FORMAT) {
            return Err(refuse(format!(
                "has the format `{format}`, and this dstop reads `{FORMAT}`; install a newer dstop"
            )));
        }
        let manifest: Self = serde_json::from_value(json).map_err(damaged)?;
        let other_model = |problem| {
            refuse(format!(
                "{problem}; resume with the model that made it, or change checkpoint.dir"
            ))
        };
        for parameter in &tree.parameters {
            let (name, shape) = (parameter.name(), &parameter.shape);
            match manifest.parameters.get(name).map(|stored| &stored.shape) {
                None => return Err(other_model(format!("has no `{name}`"))),
                Some(stored) if stored != shape => {
                    return Err(other_model(format!("`{name}` is {stored:?}, not {shape:?}")));
                }
                Some(_) => {}
            }
        }
        let (stored, wanted) = (manifest.parameters.len(), tree.parameters.len());
        if stored != wanted {
            return Err(other_model(format!("has {stored} parameter tensors, not {wanted}")));
        }
        if manifest.moments != moment_count(&config.optimizer) {
            let made_by = ["SGD without momentum", "SGD with momentum"]
                .get(manifest.moments)
                .unwrap_or(&"Adam or AdamW");
            return Err(refuse(format!(
                "holds the state of {made_by}; resume with that optimizer"
            )));
        }
        Ok(manifest)
    }

    /// A line for each setting that the config has changed since.
    pub fn changes(&self, config: &Config) -> Vec<String> {
        let changed = |(key, now): (String, Value)| {
            let before = self.settings.get(&key).filter(|&before| *before != now)?;
            Some(format!(
                "{key} was {before} at the checkpoint and is {now} now, so the run will not continue as it would have"
            ))
        };
        settings(config).into_iter().filter_map(changed).collect()
    }

    /// What was frozen by hand stays so, unless the config's own list has changed.
    pub fn restore_trainable(&self, config: &Config, tree: &Tree, plan: &mut ShardPlan) {
        if self.settings.get("model.freeze") == settings(config).get("model.freeze") {
            for (parameter, entry) in tree.parameters.iter().zip(&mut plan.entries) {
                entry.trainable = self.parameters[parameter.name()].trainable;
            }
        }
    }
}

pub fn folder(dir: &Path, step: u64) -> PathBuf {
    dir.join(format!("step-{step}"))
}

/// The whole checkpoints in a folder, oldest first.
pub fn list(dir: &Path) -> Vec<PathBuf> {
    let step = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix("step-")?.parse::<u64>().ok()
    };
    let mut steps: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().flatten().filter_map(step).collect();
    steps.sort_unstable();
    steps
        .into_iter()
        .map(|step| folder(dir, step))
        .filter(|folder| folder.join(FILE).exists())
        .collect()
}

/// The checkpoint that a run starts from. It never lets a new run mix with an old one's.
pub fn choose(config: &Config, resume: bool) -> Result<Option<PathBuf>, Failure> {
    let Some(checkpoint) = &config.checkpoint else {
        let problem = "--resume needs checkpoints; add a [checkpoint] table with their `dir`";
        return if resume { Err(Failure::usage(problem)) } else { Ok(None) };
    };
    let refuse = |problem: &str| {
        Err(config.error("checkpoint.dir", format!("{} {problem}", checkpoint.dir.display())))
    };
    match (list(&checkpoint.dir).pop(), resume) {
        (None, true) => {
            refuse("holds no checkpoint; leave out --resume to start from the beginning")
        }
        (Some(_), false) => refuse(
            "holds checkpoints of an earlier run; add --resume to go on with it, or choose another folder",
        ),
        (latest, _) => {
            let existing = checkpoint
                .dir
                .ancestors()
                .find(|folder| folder.exists())
                .unwrap_or(&checkpoint.dir);
            match tempfile::tempfile_in(existing) {
                Ok(_) => Ok(latest),
                Err(error) => refuse(&format!("cannot be written: {error}; choose another folder")),
            }
        }
    }
}

/// Keeps other runs out of the folder while the file is open, where the file system has locks.
pub fn claim(config: &Config) -> Result<Option<fs::File>, Failure> {
    let Some(dir) = config.checkpoint.as_ref().map(|checkpoint| &checkpoint.dir) else {
        return Ok(None);
    };
    let refuse = |problem: String| {
        config.error("checkpoint.dir", format!("{} {problem} another folder", dir.display()))
    };
    let opened = fs::create_dir_all(dir).and_then(|()| fs::File::open(dir));
    let folder = opened.map_err(|error| refuse(format!("cannot be made: {error}; choose")))?;
    match folder.try_lock() {
        Err(fs::TryLockError::WouldBlock) => {
            Err(refuse("is in use by a live run; stop that run, or choose".into()))
        }
        _ => Ok(Some(folder)),
    }
}
