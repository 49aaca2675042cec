//! A model's files, from a folder, from the hub or from `[model.config]` alone.

mod adapter;
mod architecture;
mod common;
mod fields;
mod hub;
mod integrity;
mod llama;
mod rotary;
pub mod weights;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

pub use self::adapter::{ADAPTER_PREFIX, ADAPTER_SETTINGS, ADAPTER_WEIGHTS};
use self::fields::Fields;
pub use self::fields::read_object;
use self::hub::Hub;
use super::{LoraSpec, ModelFiles, OnEvent};
use crate::config::{Config, Lora, text};
use crate::error::{Failure, bad_input};

const INDEX: &str = "model.safetensors.index.json";
const INDEX_BYTES: u64 = 64 << 20;

/// Where a model's files are.
pub struct ModelSource<'a> {
    config: &'a Config,
    /// The setting that names the files, and its value.
    key: &'static str,
    source: Option<&'a str>,
    on_event: OnEvent,
    location: Location,
}

enum Location {
    Nowhere,
    Folder(PathBuf),
    Hub(Box<Hub>),
}

impl<'a> ModelSource<'a> {
    pub fn new(config: &'a Config, on_event: OnEvent) -> Result<Self, Failure> {
        Self::named_by("model.source", config.model.source.as_deref(), config, on_event)
    }

    fn named_by(
        key: &'static str,
        source: Option<&'a str>,
        config: &'a Config,
        on_event: OnEvent,
    ) -> Result<Self, Failure> {
        let refusal = |problem| config.error(key, problem);
        let location = match source {
            None => Location::Nowhere,
            Some(id) if !id.starts_with('/') => {
                Location::Hub(Box::new(Hub::new(id, on_event.clone()).map_err(refusal)?))
            }
            Some(path) if Path::new(path).is_dir() => Location::Folder(path.into()),
            Some(path) => {
                let problem = match Path::new(path).exists() {
                    true => "is a file; name the folder that holds config.json",
                    false => {
                        "does not exist; name a folder, or a hub id such as distilbert/distilgpt2"
                    }
                };
                return Err(refusal(format!("{path} {problem}")));
            }
        };
        Ok(Self { config, key, source, on_event, location })
    }

    /// The file, downloaded if need be; `None` if the model has none of that name.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Failure> {
        match &self.location {
            Location::Nowhere => Ok(None),
            Location::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Location::Hub(hub) => hub.file(name).map_err(|failure| Failure {
                code: failure.code,
                ..self.config.error(self.key, failure)
            }),
        }
    }

    /// The error for a model that has no file called `name`.
    pub fn lacks(&self, key: &str, name: &str, remedy: &str) -> Failure {
        let problem =
            if let Location::Hub(hub) = &self.location { hub.absence(name) } else { None };
        let source = self.source.unwrap_or_default();
        self.config.error(key, problem.unwrap_or(format!("{source} has no {name}; {remedy}")))
    }

    /// The architecture, for which no file is needed but config.json and an adapter's.
    pub fn describe(&self) -> Result<ModelFiles, Failure> {
        let source = self.source;
        let mut fields = match (self.file("config.json")?, source) {
            (Some(path), _) => Fields::read(&path, self.config)?,
            (None, None) => Fields::empty(self.config),
            (None, Some(_)) => {
                let remedy = "name a folder that `save_pretrained` or `--export` wrote";
                return Err(self.lacks("model.source", "config.json", remedy));
            }
        };
        let mut spec = architecture::spec(&mut fields)?;
        spec.lora = self.config.lora.as_ref().map(|lora| self.adapter(lora)).transpose()?;
        let config_json = fields.json;
        let name = source.and_then(|source| source.rsplit('/').next());
        let name = name.or(config_json["model_type"].as_str()).unwrap_or_default().to_owned();
        Ok(ModelFiles { name, config_json, spec, weights: Vec::new(), companions: Vec::new() })
    }

    fn adapter(&self, lora: &Lora) -> Result<LoraSpec, Failure> {
        let Some(source) = lora.source.as_deref() else { return Ok(adapter::new(lora)) };
        let files =
            ModelSource::named_by("lora.source", Some(source), self.config, self.on_event.clone())?;
        let file = |name| {
            let remedy = "name a folder that PEFT's `save_pretrained` or `--export` wrote";
            files.file(name)?.ok_or_else(|| files.lacks(files.key, name, remedy))
        };
        adapter::read(lora, &file(ADAPTER_SETTINGS)?, file(ADAPTER_WEIGHTS)?)
    }

    pub fn weights(&self) -> Result<Vec<PathBuf>, Failure> {
        let files = self.weight_files()?;
        files.iter().try_for_each(|file| weights::read_header(file).map(drop))?;
        Ok(files)
    }

    fn weight_files(&self) -> Result<Vec<PathBuf>, Failure> {
        if let Some(single) = self.file("model.safetensors")? {
            return Ok(vec![single]);
        }
        let Some(index) = self.file(INDEX)? else {
            let remedy = "dstop does not read pickled weights such as pytorch_model.bin: load them \
                with transformers and call `save_pretrained`, or set model.init = \"random\"";
            return Err(self.lacks("model.source", "model.safetensors", remedy));
        };
        let remedy = format!("{INDEX} names it, so fetch the whole model again");
        let shard = |name: &String| {
            self.file(name)?.ok_or_else(|| self.lacks("model.source", name, &remedy))
        };
        shard_names(&index)?.iter().map(shard).collect()
    }
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>, Failure> {
    let json = read_object(index, &text::read(index, INDEX_BYTES)?)?;
    let inside =
        |name: &&str| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
    let names = json.get("weight_map").and_then(Value::as_object).and_then(|map| {
        map.values().map(|name| name.as_str().filter(inside).map(str::to_owned)).collect()
    });
    let problem =
        "weight_map must map each weight to a file in the model's folder; fetch the model again";
    names.filter(|names: &BTreeSet<_>| !names.is_empty()).ok_or_else(|| bad_input(index, problem))
}
