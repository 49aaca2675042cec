//! Exports weights as a folder that `transformers` loads, from a run's ranks or a checkpoint.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use crc32c::Crc32cWriter;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::manifest::Manifest;
use super::pieces::{self, Pieces};
use super::save::MODEL_FOLDER;
use super::tensor_file::{self, CHUNK, write_header, write_values};
use super::{Companions, RankState, check_writable};
use crate::config::{Config, Init};
use crate::engine::data::COMPANIONS;
use crate::error::Failure;
use crate::fs::write_atomically;
use crate::plan::shards::piece;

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
    pub dir: &'a Path,
    pub overwrite: bool,
    /// The id of a run whose own earlier export may be replaced without `overwrite`.
    pub own_run: Option<&'a str>,
}

impl Target<'_> {
    /// Refuses a folder that cannot be written, or in which a model would be lost.
    pub fn check(&self) -> Result<(), Failure> {
        self.check_with(|| self.own_export().is_some())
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
        check_writable(self.dir).map_err(|error| self.refusal(format!("{error};")))
    }

    /// Refuses to overwrite the source model, without which the run cannot be resumed or repeated.
    pub fn check_not_source(&self, config: &Config) -> Result<(), Failure> {
        let source = config.model.source.as_ref().filter(|_| config.model.init == Init::Pretrained);
        let source = source.and_then(|source| fs::canonicalize(source).ok());
        if source.is_some() && source == self.dir.canonicalize().ok() {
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
            && tensor_file::checksum(&self.dir.join(WEIGHTS)).ok()? == found.checksum;
        own.then_some(found)
    }

    fn files(&self, patterns: &[&str]) -> Vec<PathBuf> {
        let patterns: Vec<_> = patterns.iter().copied().flat_map(glob::Pattern::new).collect();
        let is_model_file = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            patterns.iter().any(|pattern| pattern.matches(&name)) && !path.is_dir()
        };
        files_in(self.dir).into_iter().filter(is_model_file).collect()
    }

    /// Writes the export. Every file is complete on disk before any old file is replaced.
    fn write<'a>(
        &self,
        shapes: impl Iterator<Item = (&'a str, Vec<i64>)>,
        mut values: impl Iterator<Item = Result<Tensor>>,
        companions: &Companions,
        run_id: Option<&str>,
    ) -> Result<(), Failure> {
        // Check again, since another model may have been put in the folder since the run began.
        let own = self.own_export();
        self.check_with(|| own.is_some())?;
        let failed = |error| Failure::run(format!("cannot write {}: {error}", self.dir.display()));
        fs::create_dir_all(self.dir).map_err(failed)?;
        let draft = tempfile::TempDir::with_prefix_in(".dstop-", self.dir).map_err(failed)?;
        let names = companions.0.iter().map(|(name, _)| name.clone()).collect();
        let mut provenance =
            Provenance { run: run_id.map(Into::into), checksum: 0, companions: names };
        write_atomically(&draft.path().join(WEIGHTS), |out| {
            let mut out = Crc32cWriter::new(out);
            write_header(&mut out, shapes)?;
            values.try_for_each(|flat| write_values(&mut out, &flat.map_err(io::Error::other)?))?;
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

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort();
    files
}

/// Exports a live run: every rank sends its shares to rank 0, which writes them as they arrive. The
/// outer error is for lost ranks only.
pub fn from_ranks(
    target: &Target,
    companions: &Companions,
    run_id: &str,
    state: RankState,
) -> Result<Result<(), Failure>> {
    let RankState { tree, zero, grid, world } = state;
    let share =
        |id: usize| zero.weights[&id].share_of(&zero.weights[&id].master).to_device(Device::Cpu);
    // Sort by name, as a checkpoint's manifest does, so that both exports give the same file.
    let mut ids: Vec<_> = (0..tree.parameters.len()).collect();
    ids.sort_by_key(|&id| tree.parameters[id].name());
    let entries = ids.iter().map(|&id| (id, &zero.plan.entries[id]));
    let mut written = Ok(());
    if grid.rank() == 0 {
        let shares = entries.flat_map(|entry| (0..grid.replicas).map(move |it| (entry, it)));
        let mut values = shares.map(|((id, entry), replica)| {
            let holder = grid.rank_at(entry.stages[0], replica) as usize;
            if holder == 0 {
                return Ok(share(id));
            }
            let range = piece(entry.elements, grid.replicas, replica);
            let empty =
                Tensor::empty([(range.end - range.start) as i64], (Kind::Float, Device::Cpu));
            world.receive(&empty, holder)?.finish()
        });
        let shapes =
            ids.iter().map(|&id| (tree.parameters[id].name(), tree.parameters[id].shape.clone()));
        written = target.write(shapes, &mut values, companions, Some(run_id));
        // Receive the remaining shares even if writing failed, since their senders are blocked.
        values.try_for_each(|unwritten| unwritten.map(drop))?;
    } else {
        for (id, _) in entries.filter(|(_, entry)| entry.stages[0] == grid.stage) {
            drop(world.send(&share(id), 0)?.finish()?);
        }
    }
    state.agree(written, |rank| format!("rank {rank} could not write the export"))
}

/// Returns the checkpoint's step, and whether it had a config.json to go with the weights.
pub fn from_checkpoint(checkpoint: &Path, target: &Target) -> Result<(u64, bool), Failure> {
    target.check()?;
    let manifest = Manifest::read(checkpoint)?;
    let pieces = &Pieces::open(checkpoint, &manifest)?;
    pieces::verify(checkpoint, &manifest, 0, 1)?;
    let companions = Companions::read(&files_in(&checkpoint.join(MODEL_FOLDER)))?;
    let shapes = || manifest.parameters.iter().map(|(name, it)| (name.as_str(), it.shape.clone()));
    let values = shapes().flat_map(|(name, shape)| {
        let elements = shape.iter().fold(1_u64, |all, &size| all.saturating_mul(size as u64));
        (0..elements).step_by(CHUNK as usize).map(move |start| {
            let range = start..elements.min(start + CHUNK);
            let chunk = Tensor::empty([(range.end - start) as i64], (Kind::Float, Device::Cpu));
            pieces.read(&format!("weight/{name}"), &range, &chunk)?;
            Ok(chunk)
        })
    });
    target.write(shapes(), values, &companions, manifest.run_id())?;
    Ok((manifest.counters.step, !companions.0.is_empty()))
}
