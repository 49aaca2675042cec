//! `dstop train.toml`, `dstop demo` and `dstop rank`.

use std::path::{Path, PathBuf};

use super::flags::{RankArgs, RunFlags, TrainFlags};
use super::start::start;
use crate::config::{self, Config, Workload};
use crate::engine::job::Job;
use crate::engine::launch::Ranks;
use crate::engine::launch::multi_host::{RankEnvironment, member};
use crate::error::{Failure, RunResult};
use crate::supervisor::launcher::RunKind;

pub fn run(file: Option<&Path>, workload: Workload, flags: &TrainFlags) -> RunResult {
    start(&flags.run, RunKind::Ranks, || {
        Ok(Ranks::new(load_job(file, workload, flags)?, default_name(file), None))
    })
}

pub fn run_demo(flags: &TrainFlags) -> RunResult {
    start(&flags.run, RunKind::Ranks, || {
        let job = job(config::demo(&overrides(flags))?, "demo".as_ref(), flags)?;
        Ok(Ranks::new(job, "demo".into(), None))
    })
}

pub fn run_rank(RankArgs { config: file, flags }: &RankArgs, workload: Workload) -> RunResult {
    if file.is_none() && workload == Workload::Configured {
        return Err(Failure::usage("name a config to train by, as in `dstop rank train.toml`"));
    }
    let environment = RankEnvironment::from_environment()?;
    let mut job = load_job(file.as_deref(), workload, flags)?;
    environment.check(&job.config)?;
    let first = environment.rank.saturating_sub(environment.local_rank);
    let count = environment.local_ranks.unwrap_or(environment.local_rank + 1);
    job.neighbours = Some(first..environment.world.min(first + count));
    if environment.rank > 0 {
        return member::run(environment, job);
    }
    // The launcher owns this process and its output; `dstop attach` gives the screen.
    let flags = RunFlags { headless: true, ..flags.run.clone() };
    let name = default_name(file.as_deref());
    start(&flags, RunKind::Ranks, || Ok(Ranks::new(job, name, Some(environment))))
}

fn overrides(flags: &TrainFlags) -> Vec<String> {
    let steps = flags.steps.map(|steps| format!("train.steps={steps}"));
    flags.set.iter().cloned().chain(steps).collect()
}

/// A run with no config file is known by its name, as a file in the current folder.
fn load_job(file: Option<&Path>, workload: Workload, flags: &TrainFlags) -> Result<Job, Failure> {
    let config = config::load(file, &overrides(flags), workload)?;
    job(config, file.unwrap_or(default_name(None).as_ref()), flags)
}

fn job(mut config: Config, file: &Path, flags: &TrainFlags) -> Result<Job, Failure> {
    if flags.steps.is_some() {
        config.origins.insert("train.steps".into(), "--steps".into());
    }
    // A link to the file is not followed, since what it points to may change between runs.
    let file = config::current_dir()?.join(file);
    let folder = file.parent().and_then(|folder| folder.canonicalize().ok());
    let resolved = folder.zip(file.file_name()).map(|(folder, name)| folder.join(name));
    let export = flags.export.as_deref().map(std::path::absolute).transpose();
    Ok(Job {
        config,
        config_file: resolved.unwrap_or(file),
        name: flags.run.name.clone(),
        export: export.map_err(|error| Failure::usage(format!("--export: {error}")))?,
        overwrite: flags.overwrite,
        resume: flags.resume,
        neighbours: None,
        headless: true,
        run_dir: PathBuf::new(),
    })
}

/// The config's name, or the program's if there is no config.
fn default_name(file: Option<&Path>) -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    file.unwrap_or(&program).file_stem().unwrap_or_default().to_string_lossy().into()
}
