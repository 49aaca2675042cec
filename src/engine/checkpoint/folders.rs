//! Where checkpoints are kept: finding the one to resume from, and adding and pruning them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::check_writable;
use super::manifest::{self, Manifest};
use crate::config::Config;
use crate::engine::job::Job;
use crate::error::Failure;

/// The checkpoints' folder within a run's.
const IN_RUN: &str = "checkpoints";
/// How many a run's own folder keeps: the latest, and one to fall back on.
const KEEP_IN_RUN: u32 = 2;
/// A checkpoint that holds a file of this name is never pruned.
const PINNED: &str = "pinned";

/// The folder that a run saves in.
pub struct Destination {
    pub dir: PathBuf,
    keep: u32,
    /// Where `dstop export` looks for the run's checkpoints.
    in_run: PathBuf,
}

impl Destination {
    pub fn of(job: &Job) -> Self {
        let in_run = job.run_dir.join(IN_RUN);
        match job.config.checkpoint_table() {
            Some(table) => Self { dir: table.dir.clone(), keep: table.keep, in_run },
            None => Self { dir: in_run.clone(), keep: KEEP_IN_RUN, in_run },
        }
    }

    pub fn folder(&self, step: u64) -> PathBuf {
        self.dir.join(format!("step-{step}"))
    }

    /// Moves a whole checkpoint into place, and then prunes the old ones.
    pub(super) fn publish(&self, partial: &Path, step: u64, pinned: bool) -> io::Result<()> {
        let finished = self.folder(step);
        // Old ones are renamed before they are removed, so no half of one is ever taken for whole.
        let discarded = self.dir.join(".dstop-discarded");
        let set_aside = |folder: &Path| {
            let _ = fs::remove_dir_all(&discarded);
            fs::rename(folder, &discarded)
        };
        if pinned || is_pinned(&finished) {
            fs::write(partial.join(PINNED), "")?;
        }
        fs::File::open(partial)?.sync_all()?;
        // A step may be saved twice. Network file systems cannot swap the two in one move.
        if renameat_with(CWD, partial, CWD, &finished, RenameFlags::EXCHANGE).is_err() {
            if finished.exists() {
                set_aside(&finished)?;
            }
            fs::rename(partial, &finished)?;
        }
        fs::File::open(&self.dir)?.sync_all()?;
        let unpinned = list(&self.dir).into_iter().rev().filter(|folder| !is_pinned(folder));
        for old in unpinned.skip(self.keep.max(1) as usize) {
            set_aside(&old)?;
        }
        let _ = fs::remove_dir_all(&discarded);
        // This fails where the link or the folder itself is there already.
        let _ = std::os::unix::fs::symlink(&self.dir, &self.in_run);
        Ok(())
    }
}

fn is_pinned(checkpoint: &Path) -> bool {
    checkpoint.join(PINNED).exists()
}

/// The whole checkpoints in a folder, oldest first.
fn list(dir: &Path) -> Vec<PathBuf> {
    let numbered = |entry: fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse::<u64>().ok()?;
        entry.path().join(manifest::FILE).exists().then(|| (step, entry.path()))
    };
    let mut found: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().flatten().filter_map(numbered).collect();
    found.sort_unstable();
    found.into_iter().map(|(_, folder)| folder).collect()
}

/// The latest checkpoint of a run's folder or of a folder of checkpoints, or the checkpoint itself.
pub fn latest_in(folder: &Path) -> Option<PathBuf> {
    if folder.join(manifest::FILE).exists() {
        return Some(folder.into());
    }
    list(folder).pop().or_else(|| list(&folder.join(IN_RUN)).pop())
}

/// The checkpoint that a run starts from. A new run never mixes its own with an old one's.
pub fn choose(job: &Job, log: impl Fn(String)) -> Result<Option<PathBuf>, Failure> {
    let Some(table) = &job.config.checkpoint else {
        return job.resume.then(|| newest_of_config(job, log)).transpose();
    };
    let refuse = |problem: &str| {
        Err(job.config.error("checkpoint.dir", format!("{} {problem}", table.dir.display())))
    };
    match (list(&table.dir).pop(), job.resume) {
        (None, true) => {
            refuse("holds no checkpoint; leave out --resume to start from the beginning")
        }
        (latest, resume) if !job.config.train.save => Ok(latest.filter(|_| resume)),
        (Some(_), false) => refuse(
            "holds checkpoints of an earlier run; add --resume to go on with it, or choose another folder",
        ),
        (latest, _) => match check_writable(&table.dir) {
            Ok(()) => Ok(latest),
            Err(error) => refuse(&format!("cannot be written: {error}; choose another folder")),
        },
    }
}

/// Searches the folders of earlier runs: those started here, and those started beside the config.
/// Runs of the same `--name` come first, so that the runs of a sweep each resume their own.
fn newest_of_config(job: &Job, log: impl Fn(String)) -> Result<PathBuf, Failure> {
    let here = job.run_dir.parent().unwrap_or(&job.run_dir);
    let beside = job.config_file.with_file_name(here.file_name().unwrap_or_default());
    let roots = [here.to_owned()].into_iter().chain(Some(beside).filter(|beside| beside != here));
    let candidate = |run: fs::DirEntry| {
        let checkpoint = list(&run.path().join(IN_RUN)).pop()?;
        let passed_over = |failure: &Failure| log(format!("passed over {failure}"));
        let saved_by = Manifest::read(&checkpoint).inspect_err(passed_over).ok()?.run?;
        let same_config = started_in(&run.path()).join(saved_by.config) == job.config_file;
        let same_name = job.name.as_ref().is_some_and(|name| {
            let folder = run.file_name().to_string_lossy().into_owned();
            let numbered = folder.rsplit_once('-').filter(|it| it.1.parse::<u32>().is_ok());
            folder == *name || numbered.is_some_and(|it| it.0 == name)
        });
        same_config.then_some((same_name, saved_by.saved_at_ns, checkpoint))
    };
    let runs = roots.flat_map(fs::read_dir).flatten().flatten();
    runs.filter_map(candidate).max().map(|found| found.2).ok_or_else(|| {
        Failure::usage(format!(
            "--resume: no run of {} has left a checkpoint in {}; start dstop in the folder where \
             that run was started, name its checkpoints with --set checkpoint.dir=FOLDER, or leave \
             out --resume",
            job.config_file.display(),
            here.display()
        ))
    })
}

/// The config's path as a checkpoint records it: relative if it can be, so that projects may move.
pub fn recorded_config(job: &Job) -> PathBuf {
    job.config_file.strip_prefix(started_in(&job.run_dir)).unwrap_or(&job.config_file).into()
}

/// The folder that holds dstop-runs.
fn started_in(run_dir: &Path) -> &Path {
    run_dir.ancestors().nth(2).unwrap_or(run_dir)
}

/// Keeps other runs out of `checkpoint.dir` while the file is open, where the file system has locks.
pub fn claim(config: &Config) -> Result<Option<fs::File>, Failure> {
    let Some(dir) = config.checkpoint_table().map(|table| &table.dir) else {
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
