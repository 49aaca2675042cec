//! `dstop run`: watches an unmodified Python job.

use std::ffi::OsString;

use clap::ValueHint;

use super::flags::RunFlags;
use super::start::start;
use crate::error::Failure;
use crate::launch::python::{PythonJob, run_if_log_writer};
use crate::supervisor::launcher::RunKind;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: RunFlags,
    /// The job, as in `python train.py` or `torchrun --nproc-per-node 2 train.py`
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if run_if_log_writer() {
        return Ok(());
    }
    start(&args.flags, RunKind::Job, || Ok(PythonJob::new(args.command)))
}
