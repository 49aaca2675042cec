//! Weights on disk: the model's files, checkpoints and exports. Each rank touches only its share.

pub mod export;
pub mod folders;
mod identity;
mod load;
pub mod manifest;
pub mod pieces;
pub mod resume;
mod save;
mod tensor_file;
mod transfer;

use std::fs;
use std::path::Path;

use serde_json::Value;

pub use self::identity::ModelIdentity;
pub use self::load::{BaseWeights, Pretrained, fill_at_random};
pub use self::save::save;
use super::data::ModelFiles;
use super::nn::Tree;
use super::parallel::{Group, RankGrid, Zero};
use crate::error::Failure;

/// One rank's part of the training state, and the group of all ranks that hold the rest.
#[derive(Clone, Copy)]
pub struct RankState<'a> {
    pub tree: &'a Tree,
    pub zero: &'a Zero,
    pub grid: RankGrid,
    pub world: &'a Group,
    pub base: Option<&'a BaseWeights>,
}

impl RankState<'_> {
    pub fn saves(&self, parameter: usize) -> bool {
        self.tree.parameters[parameter].role.is_saved(self.base.is_some())
    }

    /// Makes all ranks fail if any did. A rank keeps its own error, or names the first that failed.
    fn agree<T>(
        &self,
        own: Result<T, Failure>,
        elsewhere: impl FnOnce(usize) -> String,
    ) -> anyhow::Result<Result<T, Failure>> {
        let failed = self.world.exchange(f64::from(own.is_err()))?;
        Ok(match (own, failed.iter().position(|&failed| failed > 0.0)) {
            (Ok(_), Some(rank)) => Err(Failure::run(elsewhere(rank))),
            (own, _) => own,
        })
    }
}

/// The name and content of each file that goes beside the weights: config.json, the tokenizer's
/// and an adapter's settings.
/// They are held in memory so that a save does not depend on the source still being there.
#[derive(Clone, Default)]
pub struct Companions(Vec<(String, Vec<u8>)>);

impl Companions {
    pub fn of(model: &ModelFiles) -> Result<Self, Failure> {
        let mut files = Self::read(&model.companions)?;
        files.set("config.json", &model.config_json.clone().into());
        Ok(files)
    }

    pub fn set(&mut self, name: &str, json: &Value) {
        self.0.retain(|file| file.0 != name);
        self.0.push((name.into(), format!("{json:#}\n").into_bytes()));
    }

    fn json(&self, name: &str) -> Option<Value> {
        serde_json::from_slice(&self.0.iter().find(|file| file.0 == name)?.1).ok()
    }

    fn read(paths: &[impl AsRef<Path>]) -> Result<Self, Failure> {
        let read = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into();
            Ok((name, fs::read(path).map_err(|error| tensor_file::damaged(path, error))?))
        };
        paths.iter().map(|path| read(path.as_ref())).collect::<Result<_, _>>().map(Self)
    }
}

/// Fails if a file could not be made in this folder, once the folder itself is made.
fn check_writable(dir: &Path) -> std::io::Result<()> {
    tempfile::tempfile_in(dir.ancestors().find(|folder| folder.exists()).unwrap_or(dir)).map(drop)
}
