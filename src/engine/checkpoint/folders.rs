//! Where checkpoints are kept: finding the one to resume from, and adding and pruning them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::check_writable;
use super::manifest::{self, Manifest, SavedBy};
use crate::config::Config;
use crate::engine::job::Job;
use crate::error::Failure;

/// The checkpoints' folder within a run's.
const IN_RUN: &str = "checkpoints";
/// How many checkpoints a run's own folder keeps: the latest, and one to fall back on.
const KEEP_IN_RUN: u32 = 2;
/// A checkpoint that holds a file of this name is never pruned.
const PINNED: &str = "pinned";
/// A link to the checkpoint with the lowest validation loss, which is not pruned either.
const BEST: &str = "best";

/// What a new checkpoint means for pruning.
#[derive(Clone, Copy, PartialEq)]
pub enum Retention {
    Ordinary,
    /// The user asked for this checkpoint, so it is never pruned.
    Pinned,
    /// It has the lowest validation loss so far, and is kept until another has a lower one.
    Best,
    /// The run is failing or diverging, so earlier checkpoints may be better and are all kept.
    Suspect,
}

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

    pub fn best(&self) -> PathBuf {
        self.dir.join(BEST)
    }

    /// Makes the best checkpoint of an earlier run's folder this one's too.
    pub fn inherit_best(&self, resumed: &Path) -> io::Result<()> {
        let best = resumed.with_file_name(BEST).canonicalize()?;
        fs::create_dir_all(&self.dir).and_then(|()| std::os::unix::fs::symlink(best, self.best()))
    }

    /// Moves a whole checkpoint into place, and then prunes the old ones.
    pub(super) fn publish(
        &self,
        partial: &Path,
        step: u64,
        retention: Retention,
    ) -> io::Result<()> {
        let finished = self.folder(step);
        // Rename a checkpoint before removing it, so that a half-deleted one never looks complete.
        let discarded = self.dir.join(".dstop-discarded");
        let set_aside = |folder: &Path| {
            let _ = fs::remove_dir_all(&discarded);
            fs::rename(folder, &discarded)
        };
        if retention == Retention::Pinned || is_pinned(&finished) {
            fs::write(partial.join(PINNED), "")?;
        }
        fs::File::open(partial)?.sync_all()?;
        // A step may be saved twice. Network file systems cannot swap two folders atomically.
        if renameat_with(CWD, partial, CWD, &finished, RenameFlags::EXCHANGE).is_err() {
            if finished.exists() {
                set_aside(&finished)?;
            }
            fs::rename(partial, &finished)?;
        }
        fs::File::open(&self.dir)?.sync_all()?;
        let unpinned = list(&self.dir).into_iter().rev().filter(|folder| !is_pinned(folder));
        if retention == Retention::Best {
            let draft = self.dir.join(".dstop-best");
            let _ = fs::remove_file(&draft);
            std::os::unix::fs::symlink(finished.file_name().unwrap_or_default(), &draft)?;
            fs::rename(draft, self.best())?;
        }
        let best = fs::read_link(self.best()).ok().map(|name| self.dir.join(name));
        if retention != Retention::Suspect {
            let mut old = unpinned.skip(self.keep as usize).filter(|it| Some(it) != best.as_ref());
            old.try_for_each(|folder| set_aside(&folder))?;
        }
        let _ = fs::remove_dir_all(&discarded);
        // Link the run's folder to the checkpoints. An error means that the path exists already.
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

/// Picks the checkpoint to resume from, if any. Refuses a new run in an old run's `checkpoint.dir`.
pub fn choose(job: &Job, log: impl Fn(String)) -> Result<Option<PathBuf>, Failure> {
    let table = job.config.checkpoint.as_ref();
    let latest = table.and_then(|table| list(&table.dir).pop());
    if let Some(table) = job.config.checkpoint_table() {
        let refuse = |problem: &str| {
            job.config.error("checkpoint.dir", format!("{} {problem}", table.dir.display()))
        };
        if latest.is_some() && !job.resume {
            return Err(refuse(
                "holds checkpoints of an earlier run; add --resume to go on with it, or choose \
                 another folder",
            ));
        }
        check_writable(&table.dir).map_err(|error| {
            refuse(&format!("cannot be written: {error}; choose another folder"))
        })?;
    }
    if !job.resume {
        return Ok(None);
    }
    latest.or_else(|| newest_of_config(job, log)).map(Some).ok_or_else(|| {
        let own = table.map(|table| format!("{} holds no checkpoint, and ", table.dir.display()));
        Failure::usage(format!(
            "--resume: {}no run of {} has left a checkpoint in {}; start dstop in the folder where \
             that run was started, name its checkpoints with --set checkpoint.dir=FOLDER, or leave \
             out --resume",
            own.unwrap_or_default(),
            job.config_file.display(),
            job.run_dir.parent().unwrap_or(&job.run_dir).display()
        ))
    })
}

/// The latest checkpoint in one run's folder.
struct Latest {
    folder: PathBuf,
    step: u64,
    saved_by: SavedBy,
    /// The absolute path of the run's config file.
    config: PathBuf,
}

/// Reads the latest checkpoint of each run in a `dstop-runs` folder.
fn latest_of_each_run(runs: &Path, log: &impl Fn(String)) -> Vec<Latest> {
    let read = |run: fs::DirEntry| {
        let folder = list(&run.path().join(IN_RUN)).pop()?;
        let passed_over = |failure: &Failure| log(format!("passed over {failure}"));
        let manifest = Manifest::read(&folder).inspect_err(passed_over).ok()?;
        let (step, saved_by) = (manifest.counters.step, manifest.run?);
        let config = started_in(&run.path()).join(&saved_by.config);
        Some(Latest { folder, step, saved_by, config })
    };
    fs::read_dir(runs).into_iter().flatten().flatten().filter_map(read).collect()
}

/// Finds this config's newest checkpoint, among runs started here or beside the config file. Runs
/// of the same `--name` come first, so that the runs of a sweep each resume their own.
fn newest_of_config(job: &Job, log: impl Fn(String)) -> Option<PathBuf> {
    let here = job.run_dir.parent()?;
    let beside = job.config_file.with_file_name(here.file_name()?);
    let mut found = latest_of_each_run(here, &log);
    if beside != here {
        found.extend(latest_of_each_run(&beside, &log));
    }
    found.retain(|latest| latest.config == job.config_file);
    if let Some(name) = job.name.as_ref().filter(|_| !found.is_empty()) {
        if found.iter().any(|latest| latest.saved_by.name == job.name) {
            found.retain(|latest| latest.saved_by.name == job.name);
        } else {
            log(format!("no run named {name} has left a checkpoint, so another run's is resumed"));
        }
    }
    let newest = found.iter().max_by_key(|latest| latest.saved_by.saved_at_ns)?;
    if let Some(further) = found.iter().filter(|it| it.step > newest.step).max_by_key(|it| it.step)
    {
        log(format!(
            "{} is older but further on; to resume that one, add --set checkpoint.dir={}",
            further.folder.display(),
            further.folder.parent()?.display()
        ));
    }
    Some(newest.folder.clone())
}

/// The furthest checkpoint of the runs that were resumed from this checkpoint's run.
pub fn continuation(checkpoint: &Path) -> Option<PathBuf> {
    let manifest = Manifest::read(checkpoint).ok()?;
    let all = latest_of_each_run(checkpoint.ancestors().nth(3)?, &drop);
    let is_later = |latest: &Latest| {
        Some(latest.saved_by.id.as_str()) == manifest.run_id()
            && latest.step > manifest.counters.step
    };
    all.into_iter().filter(is_later).max_by_key(|latest| latest.step).map(|latest| latest.folder)
}

/// The config's path as a checkpoint records it: relative if it can be, so that projects may move.
pub fn recorded_config(job: &Job) -> PathBuf {
    job.config_file.strip_prefix(started_in(&job.run_dir)).unwrap_or(&job.config_file).into()
}

/// The folder that holds dstop-runs.
fn started_in(run_dir: &Path) -> &Path {
    run_dir.ancestors().nth(2).unwrap_or(run_dir)
}

/// Locks other runs out of `checkpoint.dir` while the file is open, if the file system has locks.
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
