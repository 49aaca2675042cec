//! `dstop train.toml`, `dstop demo` and `dstop rank`.

use std::path::{Path, PathBuf};

use clap::ValueHint;

use super::flags::RunFlags;
#[cfg(feature = "engine")]
use super::start;
use crate::config::Workload;
#[cfg(feature = "engine")]
use crate::engine::launch::Ranks;
#[cfg(feature = "engine")]
use crate::engine::launch::multi_host::{RankEnvironment, member};
use crate::error::Failure;
#[cfg(feature = "engine")]
use crate::supervisor::RunOptions;
#[cfg(feature = "engine")]
use crate::supervisor::launcher::RunKind;

#[derive(clap::Args, Debug, Default, PartialEq)]
pub struct Flags {
    #[command(flatten)]
    run: RunFlags,
    /// Train until this step, whatever the config says
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Override one setting; may be repeated
    #[arg(long, value_name = "TABLE.KEY=VALUE")]
    set: Vec<String>,
    /// Write the final weights as a folder that `transformers` loads
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    export: Option<PathBuf>,
    /// Let --export replace a model that is in its folder
    #[arg(long, requires = "export")]
    overwrite: bool,
    /// Continue from the latest checkpoint of this config
    #[arg(long)]
    resume: bool,
}

#[derive(clap::Args)]
pub struct RankArgs {
    /// The config, with the same settings on every host
    #[arg(value_name = "TRAIN.TOML", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

/// Where the settings come from.
#[derive(Clone, Copy)]
pub enum Settings<'a> {
    File(Option<&'a Path>, Workload),
    Demo,
}

#[cfg(not(feature = "engine"))]
pub fn run(_settings: Settings, _flags: &Flags) -> Result<(), Failure> {
    Err(super::no_engine())
}

#[cfg(feature = "engine")]
pub fn run(settings: Settings, flags: &Flags) -> Result<(), Failure> {
    start::start(&flags.run.options()?, RunKind::Ranks, || {
        Ok(Ranks::new(flags.job(settings)?, &settings.default_name()))
    })
}

#[cfg(not(feature = "engine"))]
pub fn run_rank(_args: &RankArgs, _workload: Workload) -> Result<(), Failure> {
    Err(super::no_engine())
}

#[cfg(feature = "engine")]
pub fn run_rank(args: &RankArgs, workload: Workload) -> Result<(), Failure> {
    if args.config.is_none() && workload == Workload::Configured {
        return Err(Failure::usage("name a config to train by, as in `dstop rank train.toml`"));
    }
    let environment = RankEnvironment::from_environment()?;
    let settings = Settings::File(args.config.as_deref(), workload);
    let mut job = args.flags.job(settings)?;
    environment.check(&job.config)?;
    let first = environment.rank.saturating_sub(environment.local_rank);
    job.neighbours = Some(
        first
            ..environment
                .world
                .min(first + environment.local_ranks.unwrap_or(environment.local_rank + 1)),
    );
    if environment.rank > 0 {
        return member::run(environment, job);
    }
    // The launcher owns this process and its output; `dstop attach` gives the screen.
    let options = RunOptions { headless: true, ..args.flags.run.options()? };
    start::start(&options, RunKind::Ranks, || {
        Ok(Ranks::new(job, &settings.default_name()).leading(environment))
    })
}

#[cfg(feature = "engine")]
impl Flags {
    fn job(&self, settings: Settings) -> Result<crate::engine::job::Job, Failure> {
        let steps = self.steps.map(|steps| format!("train.steps={steps}"));
        let sets: Vec<_> = self.set.iter().cloned().chain(steps).collect();
        let mut config = match settings {
            Settings::File(file, workload) => crate::config::load(file, &sets, workload)?,
            Settings::Demo => crate::config::demo(&sets)?,
        };
        if self.steps.is_some() {
            config.origins.insert("train.steps".into(), "--steps".into());
        }
        let export = self.export.as_deref().map(std::path::absolute).transpose();
        let export = export.map_err(|error| Failure::usage(format!("--export: {error}")))?;
        Ok(crate::engine::job::Job {
            config,
            config_file: settings.config_file()?,
            name: self.run.name.clone(),
            export,
            overwrite: self.overwrite,
            resume: self.resume,
            neighbours: None,
            headless: true,
            run_dir: PathBuf::new(),
        })
    }
}

#[cfg(feature = "engine")]
impl Settings<'_> {
    /// The config's path. Settings with no file use their name, as a file in the current folder.
    fn config_file(self) -> Result<PathBuf, Failure> {
        let here = crate::config::current_dir()?;
        let Self::File(Some(file), _) = self else { return Ok(here.join(self.default_name())) };
        // A link to the file is not followed, since what it points to may change between runs.
        let file = here.join(file);
        let folder = file.parent().and_then(|folder| folder.canonicalize().ok());
        Ok(folder.zip(file.file_name()).map_or(file.clone(), |(folder, name)| folder.join(name)))
    }

    fn default_name(self) -> String {
        match self {
            Self::Demo => "demo".into(),
            Self::File(Some(file), _) => {
                file.file_stem().unwrap_or_default().to_string_lossy().into()
            }
            Self::File(None, _) => super::program_name(),
        }
    }
}
