//! The folder that an export goes to, and which files in it may be replaced.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use crc32c::Crc32cWriter;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::config::{Config, ExportDtype, Init};
use crate::engine::checkpoint::tensor_file::{self, write_header, write_values};
use crate::engine::checkpoint::{Companions, check_writable};
use crate::engine::data::{ADAPTER_WEIGHTS, COMPANIONS};
use crate::error::Failure;
use crate::fs::write_atomically;

const WEIGHTS: &str = "model.safetensors";
/// The file that holds a `Provenance`. It is separate so that equal weights give equal files.
const PROVENANCE: &str = ".dstop-export.json";
/// A model's weight files. Any left from another model would be loaded with the new weights.
const WEIGHT_FILES: [&str; 11] = [
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_config.json",
    "tf_model.h5",
    "flax_model.msgpack",
];
/// The files that go with a model's weights, besides the tokenizer's `COMPANIONS`.
const MODEL_FILES: [&str; 5] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "chat_template.json",
];

/// Which run an export came from.
#[derive(Serialize, Deserialize)]
struct Provenance {
    run: Option<String>,
    /// The checksum of the weights file, which shows whether it has been replaced since.
    checksum: u32,
    /// The files that were written beside the weights.
    companions: Vec<String>,
}

/// Where to export to, and which model there may be replaced.
pub struct Target<'a> {
    pub dir: PathBuf,
    overwrite: bool,
    /// The id of a run whose own earlier export may be replaced without `overwrite`.
    own_run: Option<&'a str>,
    /// The name of the weights' file.
    weights: &'static str,
}

impl<'a> Target<'a> {
    pub fn new(dir: &Path, overwrite: bool, own_run: Option<&'a str>) -> Self {
        Self { dir: dir.components().collect(), overwrite, own_run, weights: WEIGHTS }
    }

    /// The folder beside this one, which gets the adapter alone.
    pub fn of_adapter(&self) -> Self {
        let mut dir = self.dir.clone().into_os_string();
        dir.push("-adapter");
        Self { dir: dir.into(), weights: ADAPTER_WEIGHTS, ..*self }
    }

    /// Refuses a folder that cannot be written, or in which a model would be lost.
    pub fn check(&self, with_adapter: bool) -> Result<(), Failure> {
        self.check_with(|| self.own_export().is_some())?;
        if with_adapter { self.of_adapter().check(false) } else { Ok(()) }
    }

    /// `holds_own_export` is asked only if it matters, since it may read all the weights.
    fn check_with(&self, holds_own_export: impl FnOnce() -> bool) -> Result<(), Failure> {
        let found = self.files(&[&WEIGHT_FILES[..], &MODEL_FILES, &COMPANIONS].concat());
        if let Some(file) = found.first().filter(|_| !self.overwrite && !holds_own_export()) {
            let name = file.file_name().unwrap_or_default().display();
            return Err(self.refusal(format!(
                "it holds a model already ({name}); add --overwrite to replace that, or"
            )));
        }
        check_writable(&self.dir).map_err(|error| self.refusal(format!("{error};")))
    }

    /// Refuses to overwrite the source model, without which the run cannot be resumed or repeated.
    pub fn check_not_source(&self, config: &Config) -> Result<(), Failure> {
        let source = config.model.source.as_ref().filter(|_| config.model.init == Init::Pretrained);
        let sources = source.into_iter().chain(config.lora.iter().flat_map(|lora| &lora.source));
        let check = |target: &Self| target.check_not_among(sources.clone().map(Path::new));
        check(self).and_then(|()| config.lora.iter().try_for_each(|_| check(&self.of_adapter())))
    }

    pub(super) fn check_not_among<'b>(
        &self,
        sources: impl Iterator<Item = &'b Path>,
    ) -> Result<(), Failure> {
        let own = self.dir.canonicalize().ok();
        if sources.flat_map(fs::canonicalize).any(|source| Some(source) == own) {
            return Err(self.refusal("that would overwrite the weights that the run starts from;"));
        }
        Ok(())
    }

    fn refusal(&self, problem: impl std::fmt::Display) -> Failure {
        let dir = self.dir.display();
        Failure::usage(format!("cannot export to {dir}: {problem} choose another folder"))
    }

    fn own_export(&self) -> Option<Provenance> {
        let found: Provenance =
            serde_json::from_slice(&fs::read(self.dir.join(PROVENANCE)).ok()?).ok()?;
        let own = found.run.as_deref() == Some(self.own_run?)
            && tensor_file::checksum(&self.dir.join(self.weights)).ok()? == found.checksum;
        own.then_some(found)
    }

    fn files(&self, patterns: &[&str]) -> Vec<PathBuf> {
        let patterns: Vec<_> = patterns.iter().copied().flat_map(glob::Pattern::new).collect();
        let is_model_file = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            patterns.iter().any(|pattern| pattern.matches(&name)) && !path.is_dir()
        };
        files_in(&self.dir).into_iter().filter(is_model_file).collect()
    }

    /// Writes the export. Every file is complete on disk before any old file is replaced.
    pub(super) fn write(
        &self,
        dtype: ExportDtype,
        shapes: &[(String, Vec<i64>)],
        mut values: impl Iterator<Item = Result<Tensor>>,
        companions: &Companions,
        run_id: Option<&str>,
    ) -> Result<(), Failure> {
        // Check again, since another model may have been put in the folder since the run began.
        let own = self.own_export();
        self.check_with(|| own.is_some())?;
        let failed = |error| Failure::run(format!("cannot write {}: {error}", self.dir.display()));
        fs::create_dir_all(&self.dir).map_err(failed)?;
        let draft = tempfile::TempDir::with_prefix_in(".dstop-", &self.dir).map_err(failed)?;
        let names = companions.0.iter().map(|(name, _)| name.clone()).collect();
        let mut provenance =
            Provenance { run: run_id.map(Into::into), checksum: 0, companions: names };
        write_atomically(&draft.path().join(self.weights), |out| {
            let mut out = Crc32cWriter::new(out);
            write_header(
                &mut out,
                dtype,
                shapes.iter().map(|(name, shape)| (name.as_str(), shape.clone())),
            )?;
            values.try_for_each(|flat| {
                write_values(&mut out, dtype, &flat.map_err(io::Error::other)?)
            })?;
            provenance.checksum = out.crc32c();
            Ok(())
        })?;
        write_atomically(&draft.path().join(PROVENANCE), |out| {
            Ok(serde_json::to_writer(out, &provenance)?)
        })?;
        for (name, content) in &companions.0 {
            write_atomically(&draft.path().join(name), |out| out.write_all(content))?;
        }
        // Files that the user has put beside this run's weights, or beside bare weights, stay.
        let mut replaced = self.files(&[&MODEL_FILES[..], &COMPANIONS].concat());
        if let Some(own) = own {
            replaced.retain(|file| own.companions.iter().any(|name| file.ends_with(name)));
        } else {
            replaced.retain(|_| !companions.0.is_empty());
            replaced.extend(self.files(&WEIGHT_FILES));
        }
        for file in files_in(draft.path()) {
            let path = self.dir.join(file.file_name().unwrap_or_default());
            fs::rename(&file, &path).map_err(failed)?;
            replaced.retain(|old| *old != path);
        }
        replaced.iter().try_for_each(fs::remove_file).map_err(failed)
    }
}

pub(super) fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort();
    files
}
