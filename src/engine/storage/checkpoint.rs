//! A checkpoint's tensors. Each rank writes flat pieces named `KIND/PARAMETER@FIRST_ELEMENT`, so
//! any layout can read the ranges that it owns.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tch::Tensor;

use super::manifest::{self, Manifest};
use super::tensor_file::{self, Stored, write_header, write_values};
use crate::config::{Checkpoint, Optimizer};
use crate::engine::comm::{Group, Seat};
use crate::engine::nn::{Parameter, Tree};
use crate::engine::zero::{OptimizerState, Weight, Zero};
use crate::export::write_atomically;
use crate::failure::Failure;

fn rank_file(checkpoint: &Path, rank: u32) -> PathBuf {
    checkpoint.join(format!("rank-{rank}.safetensors"))
}

/// Saves on all ranks together. A save that fails leaves the earlier ones whole and the ranks in
/// step; the outer error is for lost ranks only.
pub fn save(
    settings: &Checkpoint,
    manifest: &Manifest,
    tree: &Tree,
    zero: &Zero,
    seat: Seat,
    world: &Group,
) -> Result<Result<PathBuf, Failure>> {
    let partial = settings.dir.join(".dstop-partial");
    let failed = |error: io::Error| {
        Failure::run(format!("cannot write in {}: {error}", settings.dir.display()))
    };
    let leads = seat.rank() == 0;
    if leads {
        let _ = fs::remove_dir_all(&partial);
    }
    world.sum(&[0.0])?;
    let written = fs::create_dir_all(&partial)
        .map_err(failed)
        .and_then(|()| write_shares(&partial, tree, zero, seat));
    let mut outcome = agree(written, world)?;
    let finished = manifest::folder(&settings.dir, manifest.counters.step);
    if leads {
        outcome = outcome
            .and_then(|()| seal(&partial, manifest))
            .and_then(|()| publish(&partial, &finished, settings).map_err(failed));
        let _ = fs::remove_dir_all(&partial);
    }
    let own = outcome.clone();
    Ok(agree(outcome, world)?.map_err(|other| own.err().unwrap_or(other)).map(|()| finished))
}

fn agree(own: Result<(), Failure>, world: &Group) -> Result<Result<(), Failure>> {
    let first = world.exchange(f64::from(own.is_err()))?.iter().position(|&failed| failed > 0.0);
    let elsewhere = |rank| {
        Err(Failure::run(format!(
            "rank {rank} could not write its part of the checkpoint; is its disk full?"
        )))
    };
    Ok(own.and(first.map_or(Ok(()), elsewhere)))
}

fn write_shares(dir: &Path, tree: &Tree, zero: &Zero, seat: Seat) -> Result<(), Failure> {
    let mut pieces = Vec::new();
    // A weight that is tied across stages is saved by the first of them.
    for (&id, weight) in
        zero.weights.iter().filter(|(id, _)| zero.plan.entries[**id].stages[0] == seat.stage)
    {
        let name = tree.parameters[id].name();
        let mut add =
            |kind: &str, first, tensor| pieces.push((format!("{kind}/{name}@{first}"), tensor));
        if weight.share.is_empty() {
            continue;
        }
        add("weight", weight.share.start, weight.share_of(&weight.master));
        let Some(state) = &weight.state else { continue };
        for (index, moment) in state.moments.iter().enumerate() {
            add(&format!("moment{index}"), weight.share.start, weight.share_of(moment));
        }
        if seat.replica == 0 {
            add("updates", 0, state.updates.view([1]));
        }
    }
    write_atomically(&rank_file(dir, seat.rank()), |out| {
        write_header(out, pieces.iter().map(|(name, tensor)| (name.as_str(), tensor.size())))?;
        pieces.iter().try_for_each(|(_, tensor)| write_values(out, tensor))
    })
}

fn seal(dir: &Path, manifest: &Manifest) -> Result<(), Failure> {
    if let Some(rank) = (0..manifest.ranks).find(|&rank| !rank_file(dir, rank).exists()) {
        return Err(Failure::run(format!(
            "rank 0 cannot see rank {rank}'s file; put checkpoint.dir on a disk that all hosts share"
        )));
    }
    write_atomically(&dir.join(manifest::FILE), |out| {
        Ok(serde_json::to_writer_pretty(out, manifest)?)
    })
}

fn publish(partial: &Path, finished: &Path, settings: &Checkpoint) -> io::Result<()> {
    // Old ones are renamed before they are removed, so no half of one is ever taken for whole.
    let discarded = settings.dir.join(".dstop-discarded");
    let set_aside = |folder: &Path| {
        let _ = fs::remove_dir_all(&discarded);
        fs::rename(folder, &discarded)
    };
    fs::File::open(partial)?.sync_all()?;
    // A step may be saved twice. Network file systems cannot swap the two in one move.
    if renameat_with(CWD, partial, CWD, finished, RenameFlags::EXCHANGE).is_err() {
        if finished.exists() {
            set_aside(finished)?;
        }
        fs::rename(partial, finished)?;
    }
    fs::File::open(&settings.dir)?.sync_all()?;
    for old in manifest::list(&settings.dir).iter().rev().skip(settings.keep.max(1) as usize) {
        set_aside(old)?;
    }
    let _ = fs::remove_dir_all(&discarded);
    Ok(())
}

/// The pieces of a checkpoint by `KIND/PARAMETER`, each with its first element, in order.
pub struct Pieces {
    dir: PathBuf,
    pieces: HashMap<String, Vec<(u64, Stored)>>,
}

impl Pieces {
    pub fn open(dir: &Path, manifest: &Manifest) -> Result<Self, Failure> {
        let mut pieces = HashMap::<_, Vec<_>>::new();
        for rank in 0..manifest.ranks {
            for (name, stored) in tensor_file::index(&[rank_file(dir, rank)])? {
                if let Some((name, Ok(first))) =
                    name.rsplit_once('@').map(|(name, first)| (name, first.parse()))
                {
                    pieces.entry(name.to_owned()).or_default().push((first, stored));
                }
            }
        }
        pieces.values_mut().for_each(|list| list.sort_by_key(|piece| piece.0));
        Ok(Self { dir: dir.into(), pieces })
    }

    pub fn fill(
        &self,
        parameter: &Parameter,
        optimizer: &Optimizer,
        weight: &mut Weight,
    ) -> Result<(), Failure> {
        let name = parameter.name();
        self.read(&format!("weight/{name}"), &weight.owned, &weight.master)?;
        let updates = format!("updates/{name}");
        if weight.leaf.requires_grad() && self.pieces.contains_key(&updates) {
            let state = OptimizerState::new(&weight.master, optimizer);
            self.read(&updates, &(0..1), &state.updates.view([1]))?;
            for (index, moment) in state.moments.iter().enumerate() {
                self.read(&format!("moment{index}/{name}"), &weight.owned, moment)?;
            }
            weight.state = Some(state);
        }
        Ok(())
    }

    fn read(&self, name: &str, range: &Range<u64>, into: &Tensor) -> Result<(), Failure> {
        let mut next = range.start;
        for (first, stored) in self.pieces.get(name).into_iter().flatten() {
            let end = range.end.min(first.saturating_add(stored.elements()));
            if (*first..end).contains(&next) {
                stored.read(
                    next - first..end - first,
                    &into.narrow(0, (next - range.start) as i64, (end - next) as i64),
                )?;
                next = end;
            }
        }
        if next < range.end {
            let dir = self.dir.display();
            return Err(Failure::usage(format!(
                "{dir}: lacks a part of `{name}`; move it away to resume from the one before"
            )));
        }
        Ok(())
    }
}
