//! The final weights as a folder that `transformers` loads.

use std::fs;
use std::io;
use std::path::Path;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::tensor_file::{write_header, write_values};
use crate::engine::comm::{Group, Seat};
use crate::engine::inputs::ModelFiles;
use crate::engine::nn::Tree;
use crate::engine::zero::Zero;
use crate::export::write_atomically;
use crate::failure::Failure;
use crate::plan::shards::piece;

/// Refuses now what would fail, or do harm, after the last step.
pub fn check(dir: &Path, model: Option<&ModelFiles>) -> Result<(), Failure> {
    let refuse = |problem: String| {
        Failure::usage(format!("--export {}: {problem}; choose another folder", dir.display()))
    };
    let same = |folder: &Path| {
        dir.canonicalize().is_ok_and(|dir| folder.canonicalize().is_ok_and(|folder| folder == dir))
    };
    if model.iter().flat_map(|model| &model.weights).filter_map(|file| file.parent()).any(same) {
        return Err(refuse("that would overwrite the weights that the run starts from".into()));
    }
    let existing = dir.ancestors().find(|folder| folder.exists()).unwrap_or(dir);
    tempfile::tempfile_in(existing)
        .map(drop)
        .map_err(|error| refuse(format!("cannot write in {}: {error}", existing.display())))
}

/// Every rank sends its shares to rank 0, which writes them as they come.
pub fn export(
    dir: &Path,
    model: Option<&ModelFiles>,
    tree: &Tree,
    zero: &Zero,
    seat: Seat,
    world: &Group,
) -> Result<()> {
    let share =
        |id: usize| zero.weights[&id].share_of(&zero.weights[&id].master).to_device(Device::Cpu);
    let entries = || zero.plan.entries.iter().enumerate();
    if seat.rank() != 0 {
        let mut held = entries().filter(|(_, entry)| entry.stages[0] == seat.stage);
        return held.try_for_each(|(id, _)| world.send(&share(id), 0)?.finish().map(drop));
    }
    fs::create_dir_all(dir)
        .map_err(|error| Failure::run(format!("cannot make {}: {error}", dir.display())))?;
    let mut lost = None;
    let written = write_atomically(&dir.join("model.safetensors"), |out| {
        write_header(
            out,
            tree.parameters.iter().map(|parameter| (parameter.name(), parameter.shape.clone())),
        )?;
        for ((id, entry), replica) in
            entries().flat_map(|entry| (0..seat.replicas).map(move |replica| (entry, replica)))
        {
            let (from, range) = (
                seat.rank_at(entry.stages[0], replica),
                piece(entry.elements, seat.replicas, replica),
            );
            let values = match from {
                0 => Ok(share(id)),
                _ => {
                    let empty = Tensor::empty(
                        [(range.end - range.start) as i64],
                        (Kind::Float, Device::Cpu),
                    );
                    world.receive(&empty, from as usize).and_then(|pending| pending.finish())
                }
            };
            write_values(
                out,
                &values.map_err(|error| io::Error::other(lost.insert(error).to_string()))?,
            )?;
        }
        Ok(())
    });
    lost.map_or(Ok(()), Err)?;
    written?;
    Ok(model.map_or(Ok(()), |model| write_companions(dir, model))?)
}

fn write_companions(dir: &Path, model: &ModelFiles) -> Result<(), Failure> {
    let mut config = model.config_json.clone();
    for key in ["dtype", "torch_dtype"] {
        config.entry(key).and_modify(|dtype| *dtype = "float32".into());
    }
    write_atomically(&dir.join("config.json"), |out| {
        Ok(serde_json::to_writer_pretty(out, &config)?)
    })?;
    for (file, name) in model.companions.iter().filter_map(|file| Some((file, file.file_name()?))) {
        write_atomically(&dir.join(name), |out| {
            io::copy(&mut fs::File::open(file)?, out).map(drop)
        })?;
    }
    Ok(())
}
