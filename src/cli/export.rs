//! `dstop export`: the latest weights of a live run, a run's folder or a checkpoint.

use std::path::{Path, PathBuf};

use clap::ValueHint;

use super::output::print;
use crate::client::connection::Client;
use crate::error::Failure;
use crate::protocol::{ClientRequest, Command};
use crate::text::printable;
use crate::transport::registry::Registry;

#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, a checkpoint, a folder of checkpoints, or the name of a live run
    #[arg(value_hint = ValueHint::DirPath)]
    run: PathBuf,
    /// The folder to write
    #[arg(value_hint = ValueHint::DirPath)]
    dir: PathBuf,
    /// Replace a model that is in DIR
    #[arg(long)]
    overwrite: bool,
    /// The type of the weights; by default that of the config's export.dtype
    #[arg(long, value_parser = ["fp32", "bf16", "fp16"])]
    dtype: Option<String>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let dir = crate::config::current_dir()?.join(&args.dir);
    let said = match live_run(&args.run)? {
        Some(name) => {
            let command =
                Command::Export { dir, overwrite: args.overwrite, dtype: args.dtype.clone() };
            Client::connect(&name)?.request(&ClientRequest::Command { ticket: 0, command })?.text
        }
        None => from_checkpoint(args, &dir)?,
    };
    print(&format!("{}\n", printable(&said)))
}

/// The live run that has this name or this folder. Its weights are newer than its checkpoints.
fn live_run(run: &Path) -> Result<Option<String>, Failure> {
    let names = Registry::open()?.names()?;
    if let Some(name) = names.iter().find(|name| run.as_os_str() == name.as_str()) {
        return Ok(Some(name.clone()));
    }
    let Ok(folder) = run.canonicalize() else { return Ok(None) };
    let folder_of = |name: &String| {
        Path::new(&Client::connect(name).and_then(Client::summary).ok()?.dir?).canonicalize().ok()
    };
    Ok(names.into_iter().find(|name| folder_of(name).is_some_and(|own| own == folder)))
}

#[cfg(not(feature = "engine"))]
fn from_checkpoint(_args: &Args, _dir: &Path) -> Result<String, Failure> {
    Err(super::output::no_engine())
}

#[cfg(feature = "engine")]
fn from_checkpoint(
    Args { run, overwrite, dtype, .. }: &Args,
    dir: &Path,
) -> Result<String, Failure> {
    use crate::engine::checkpoint::{export, folders};

    let checkpoint = folders::latest_in(run).ok_or_else(|| {
        let problem = match run.is_dir() {
            true => "holds no checkpoint (a demo, a Python job and train.save = false leave none)",
            false => "is neither a folder nor a live run",
        };
        let remedy = "name a run's folder, such as dstop-runs/train, or a checkpoint";
        Failure::usage(format!("{} {problem}; {remedy}", run.display()))
    })?;
    let target = export::Target::new(dir, *overwrite, None);
    let dtype = dtype.as_ref().and_then(|name| name.parse().ok());
    let ((step, to), from) =
        (export::from_checkpoint(&checkpoint, &target, dtype)?, checkpoint.display());
    let later = folders::continuation(&checkpoint).filter(|_| checkpoint != *run);
    let later =
        later.map(|it| format!("; the run was resumed since, and has reached {}", it.display()));
    let later = later.unwrap_or_default();
    Ok(format!("exported the weights of step {step} from {from} to {to}{later}"))
}
