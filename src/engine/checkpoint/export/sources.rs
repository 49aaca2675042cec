//! Streams the weights of a run or of a checkpoint into an export.

use std::path::Path;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::adapter::{Adapter, Shapes, is_factor};
use super::target::{Target, files_in};
use crate::config::ExportDtype;
use crate::engine::checkpoint::manifest::Manifest;
use crate::engine::checkpoint::pieces::{self, Pieces};
use crate::engine::checkpoint::save::MODEL_FOLDER;
use crate::engine::checkpoint::tensor_file::{chunks, elements, spellings};
use crate::engine::checkpoint::{Companions, Pretrained, RankState};
use crate::engine::data::ADAPTER_SETTINGS;
use crate::error::Failure;
use crate::plan::shards::piece;

/// Exports a live run: every rank sends its shares to rank 0, which writes them as they arrive.
/// Returns the folders in words. The outer error is for lost ranks only.
pub fn from_ranks(
    target: &Target,
    manifest: &Manifest,
    companions: &Companions,
    state: RankState,
) -> Result<Result<String, Failure>> {
    let RankState { tree, zero, grid, world, .. } = state;
    let share = |id: usize| {
        let weight = &zero.weights[&id];
        weight.share_of(&weight.master).to_device(Device::Cpu).to_kind(Kind::Float)
    };
    let mut ids: Vec<_> = (0..tree.parameters.len()).filter(|&id| state.saves(id)).collect();
    ids.sort_by_key(|&id| place(tree.parameters[id].name()));
    let entries = ids.iter().map(|&id| (id, &zero.plan.entries[id]));
    let mut written = Ok(String::new());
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
        written = write(target, manifest, companions, &mut values);
        // Receive the remaining shares even if writing failed, since their senders are blocked.
        values.try_for_each(|unwritten| unwritten.map(drop))?;
    } else {
        for (id, _) in entries.filter(|(_, entry)| entry.stages[0] == grid.stage) {
            drop(world.send(&share(id), 0)?.finish()?);
        }
    }
    state.agree(written, |rank| format!("rank {rank} could not write the export"))
}

/// Returns the checkpoint's step, and the folders in words.
pub fn from_checkpoint(
    checkpoint: &Path,
    target: &Target,
    dtype: Option<ExportDtype>,
) -> Result<(u64, String), Failure> {
    let companions = Companions::read(&files_in(&checkpoint.join(MODEL_FOLDER)))?;
    target.check(companions.json(ADAPTER_SETTINGS).is_some())?;
    let mut manifest = Manifest::read(checkpoint)?;
    manifest.export_dtype = dtype.unwrap_or(manifest.export_dtype);
    let pieces = &Pieces::open(checkpoint, &manifest)?;
    pieces::verify(checkpoint, &manifest, 0, 1)?;
    let mut values = shapes(&manifest).into_iter().flat_map(|(name, shape)| {
        chunks(elements(&shape)).map(move |range| {
            let chunk =
                Tensor::empty([(range.end - range.start) as i64], (Kind::Float, Device::Cpu));
            pieces.read(&format!("weight/{name}"), &range, &chunk)?;
            Ok(chunk)
        })
    });
    let folders = write(target, &manifest, &companions, &mut values)?;
    let lacks = if companions.0.is_empty() {
        "; the checkpoint holds no config.json or tokenizer"
    } else {
        ""
    };
    Ok((manifest.counters.step, folders + lacks))
}

/// Orders the saved tensors. An adapter comes first, since it is needed for the weights after it.
fn place(name: &str) -> (bool, &str) {
    (!is_factor(name), name)
}

fn shapes(manifest: &Manifest) -> Vec<(String, Vec<i64>)> {
    let mut shapes: Vec<_> =
        manifest.parameters.iter().map(|(name, it)| (name.clone(), it.shape.clone())).collect();
    shapes.sort_by(|one, other| place(&one.0).cmp(&place(&other.0)));
    shapes
}

/// `values` are those of the manifest's parameters, in the order of `place`.
fn write(
    target: &Target,
    manifest: &Manifest,
    companions: &Companions,
    values: &mut impl Iterator<Item = Result<Tensor>>,
) -> Result<String, Failure> {
    let (shapes, dtype, run) = (shapes(manifest), manifest.export_dtype, manifest.run_id());
    let (of_model, dir) = (of_model(companions, dtype), target.dir.display());
    let Some(settings) = companions.json(ADAPTER_SETTINGS) else {
        return target.write(dtype, &shapes, values, &of_model, run).and(Ok(dir.to_string()));
    };
    let base_files = manifest.base.iter().flat_map(|base| &base.files);
    target.check_not_among(base_files.filter_map(|file| file.parent()))?;
    target.check(true)?;
    let (factors, others) = shapes.split_at(shapes.partition_point(|it| is_factor(&it.0)));
    let (adapter, beside) = (Adapter::read(&settings, factors, values)?, target.of_adapter());
    let mut of_adapter = companions.clone();
    of_adapter.0.retain(|(name, _)| name != "config.json" && name != "generation_config.json");
    beside.write(ExportDtype::Fp32, &adapter.shapes(), adapter.values(), &of_adapter, run)?;
    let merge = |shapes: &Shapes, values: &mut dyn Iterator<Item = Result<Tensor>>| {
        target.write(dtype, shapes, adapter.merge(shapes, values), &of_model, run)
    };
    let beside = beside.dir.display();
    let merged = match &manifest.base {
        None => merge(others, values),
        Some(base) => Pretrained::reopen(base).and_then(|base| {
            let shapes: Vec<_> =
                base.parameters().map(|(name, it)| (name.into(), it.shape.clone())).collect();
            let mut values = base.parameters().flat_map(|(_, stored)| {
                chunks(stored.elements()).map(|range| Ok(stored.values(range)?))
            });
            merge(&shapes, &mut values)
        }),
    };
    merged.map_err(|why| {
        Failure::run(format!("the adapter is in {beside}, but cannot be merged: {why}"))
    })?;
    Ok(format!("{dir}, and the adapter alone to {beside}"))
}

/// The files that go beside a whole model's weights.
fn of_model(companions: &Companions, dtype: ExportDtype) -> Companions {
    let mut files = companions.clone();
    files.0.retain(|(name, _)| name != ADAPTER_SETTINGS);
    if let Some(mut config) = companions.json("config.json") {
        let name = spellings(dtype).2;
        config["dtype"] = name.into();
        config.get_mut("torch_dtype").into_iter().for_each(|older| *older = name.into());
        files.set("config.json", &config);
    }
    files
}
