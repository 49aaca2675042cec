//! Writes a checkpoint: a tensor file from each rank, the model's other files, and the manifest.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use crc32c::Crc32cWriter;

use super::folders::{Destination, Retention};
use super::manifest::{self, Manifest};
use super::pieces::rank_file;
use super::tensor_file::{write_header, write_values};
use super::transfer::{Sender, receive_blocks};
use super::{Companions, RankState};
use crate::config::ExportDtype;
use crate::error::Failure;
use crate::fs::write_atomically;
use crate::host::unix_ns;

/// The checkpoint's subfolder for config.json and the tokenizer's files.
pub(super) const MODEL_FOLDER: &str = "model";

/// Saves on all ranks together; `manifest` and `companions` are rank 0's. A save that fails leaves
/// the earlier ones whole and the ranks in step, so the outer error is for lost ranks only.
pub fn save(
    destination: &Destination,
    mut manifest: Manifest,
    companions: &Companions,
    retention: Retention,
    state: RankState,
) -> Result<Result<PathBuf, Failure>> {
    let partial = destination.dir.join(".dstop-partial");
    let leads = state.grid.rank() == 0;
    let mut outcome = write_rank_files(&partial, state)?.map(|checksums| {
        manifest.checksums.extend((0..).map(rank_file).zip(checksums));
    });
    let step = manifest.counters.step;
    if leads {
        outcome = outcome.and_then(|()| seal(&partial, manifest, companions)).and_then(|()| {
            destination.publish(&partial, step, retention).map_err(cannot_write(&destination.dir))
        });
        let _ = fs::remove_dir_all(&partial);
    }
    Ok(state.agree(outcome, other_rank_failed)?.map(|()| destination.folder(step)))
}

/// Returns each file's checksum. A rank on a host that does not share rank 0's disk sends its file
/// to rank 0, so that the checkpoint is whole in one place.
fn write_rank_files(partial: &Path, state: RankState) -> Result<Result<Vec<u32>, Failure>> {
    let (world, rank) = (state.world, state.grid.rank());
    // A rank that sees the marker shares rank 0's disk. The name is new for each save, so that a
    // stale folder on another host cannot match.
    let marker = partial.join(format!(".{}", world.exchange((unix_ns() >> 12) as f64)?[0]));
    let mut made = Ok(());
    if rank == 0 {
        let _ = fs::remove_dir_all(partial);
        made = fs::create_dir_all(partial).and_then(|()| fs::write(&marker, ""));
    }
    if let Err(failure) = state.agree(made.map_err(cannot_write(partial)), other_rank_failed)? {
        return Ok(Err(failure));
    }
    let remote = world.exchange(f64::from(!marker.exists()))?;
    let is_remote = |rank: u32| rank > 0 && remote[rank as usize] > 0.0;

    let (mut checksum, mut outcome) = (0, Ok(()));
    if is_remote(rank) {
        let mut out = BufWriter::with_capacity(1 << 22, Sender(world));
        checksum = write_shares(&mut out, state)?;
        out.flush()?;
        out.get_ref().send(&[])?;
    } else {
        outcome = write_atomically(&partial.join(rank_file(rank)), |out| {
            write_shares(out, state).map(|sum| checksum = sum)
        });
    }
    if rank == 0 {
        let _ = fs::remove_file(&marker);
        for sender in (0..world.size as u32).filter(|&sender| is_remote(sender)) {
            let mut blocks = receive_blocks(world, sender as usize);
            let copy = |out: &mut dyn Write| {
                blocks.try_for_each(|block| out.write_all(&block.map_err(io::Error::other)?))
            };
            outcome =
                outcome.and_then(|()| write_atomically(&partial.join(rank_file(sender)), copy));
            // Drain the stream even if writing failed, since the sender is blocked until then.
            blocks.try_for_each(|block| block.map(drop))?;
        }
    }
    let checksums = world.exchange(checksum.into())?.into_iter().map(|sum| sum as u32).collect();
    Ok(state.agree(outcome, other_rank_failed)?.map(|()| checksums))
}

/// Writes this rank's shares as a safetensors file, and returns the file's checksum.
fn write_shares(out: &mut dyn Write, state: RankState) -> io::Result<u32> {
    let RankState { tree, zero, grid, .. } = state;
    let mut pieces = Vec::new();
    // A weight that is tied across stages is saved by the first of them.
    let is_saved_here =
        |id: usize| zero.plan.entries[id].stages[0] == grid.stage && state.saves(id);
    for (&id, weight) in
        zero.weights.iter().filter(|(id, it)| is_saved_here(**id) && !it.share.is_empty())
    {
        let name = tree.parameters[id].name();
        let mut add =
            |kind: &str, first, tensor| pieces.push((format!("{kind}/{name}@{first}"), tensor));
        add("weight", weight.share.start, weight.share_of(&weight.master));
        let Some(state) = &weight.state else { continue };
        for (index, moment) in state.moments.iter().enumerate() {
            add(&format!("moment{index}"), weight.share.start, weight.share_of(moment));
        }
        if grid.replica == 0 {
            add("updates", 0, state.updates.view([1]));
        }
    }
    let mut out = Crc32cWriter::new(out);
    let shapes = pieces.iter().map(|(name, tensor)| (name.as_str(), tensor.size()));
    write_header(&mut out, ExportDtype::Fp32, shapes)?;
    pieces.iter().try_for_each(|(_, tensor)| write_values(&mut out, ExportDtype::Fp32, tensor))?;
    Ok(out.crc32c())
}

fn seal(dir: &Path, mut manifest: Manifest, companions: &Companions) -> Result<(), Failure> {
    for (name, content) in &companions.0 {
        let name = format!("{MODEL_FOLDER}/{name}");
        write_atomically(&dir.join(&name), |out| out.write_all(content))?;
        manifest.checksums.insert(name, crc32c::crc32c(content));
    }
    write_atomically(&dir.join(manifest::FILE), |out| {
        Ok(serde_json::to_writer_pretty(out, &manifest)?)
    })
}

fn cannot_write(dir: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::run(format!("cannot write in {}: {error}", dir.display()))
}

fn other_rank_failed(rank: usize) -> String {
    format!("rank {rank} could not write its part of the checkpoint; is its disk full?")
}
