//! Reads a checkpoint's tensors. They are flat pieces named `KIND/PARAMETER@FIRST_ELEMENT`, so any
//! layout can read the ranges that it owns.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tch::Tensor;

use super::manifest::{Manifest, damaged};
use super::tensor_file::{self, Stored};
use crate::config::Optimizer;
use crate::engine::nn::Parameter;
use crate::engine::parallel::{OptimizerState, Weight};
use crate::error::Failure;

pub(super) fn rank_file(rank: u32) -> String {
    format!("rank-{rank}.safetensors")
}

/// Compares files with their checksums. `ranks` ranks divide the files among them.
pub fn verify(dir: &Path, manifest: &Manifest, rank: u32, ranks: u32) -> Result<(), Failure> {
    for (name, &expected) in manifest.checksums.iter().skip(rank as usize).step_by(ranks as usize) {
        let path = dir.join(name);
        if tensor_file::checksum(&path).map_err(|error| damaged(&path, error))? != expected {
            return Err(damaged(&path, "its content does not match its checksum"));
        }
    }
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
            for (name, stored) in tensor_file::index(&[dir.join(rank_file(rank))])? {
                let Some((name, first)) = name.rsplit_once('@') else { continue };
                let Ok(first) = first.parse() else { continue };
                pieces.entry(name.to_owned()).or_default().push((first, stored));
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
        if self.pieces.contains_key(&updates) {
            let state = OptimizerState::new(&weight.master, optimizer);
            self.read(&updates, &(0..1), &state.updates.view([1]))?;
            for (index, moment) in state.moments.iter().enumerate() {
                self.read(&format!("moment{index}/{name}"), &weight.owned, moment)?;
            }
            weight.state = Some(state);
        }
        Ok(())
    }

    pub(super) fn read(
        &self,
        name: &str,
        range: &Range<u64>,
        into: &Tensor,
    ) -> Result<(), Failure> {
        let mut next = range.start;
        for (first, stored) in self.pieces.get(name).into_iter().flatten() {
            let end = range.end.min(first.saturating_add(stored.elements()));
            if (*first..end).contains(&next) {
                let target = into.narrow(0, (next - range.start) as i64, (end - next) as i64);
                stored.read(next - first..end - first, &target)?;
                next = end;
            }
        }
        if next < range.end {
            return Err(damaged(&self.dir, format!("it lacks a part of `{name}`")));
        }
        Ok(())
    }
}
