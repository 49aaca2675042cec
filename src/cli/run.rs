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
    /// Join a job that is already running, given any of its processes. It goes on when dstop ends
    #[arg(long, conflicts_with = "command", value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    pid: Option<u32>,
    /// For `dstop.watch()`, which loads the agent itself.
    #[arg(long, hide = true, requires = "pid")]
    from_inside: bool,
    /// The job, as in `python train.py` or `torchrun --nproc-per-node 2 train.py`
    #[arg(required_unless_present = "pid", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(Args { mut flags, pid, from_inside, command }: Args) -> Result<(), Failure> {
    if run_if_log_writer() {
        return Ok(());
    }
    // The tasks of `srun` and the ranks that call `watch()` all have the same flags, but a name and
    // a port can be taken only once on a host.
    let number = |variable| std::env::var(variable).ok()?.parse::<u32>().ok();
    let local_rank = number("LOCAL_RANK").filter(|_| from_inside);
    if let Some(task @ 1..) = local_rank.or(number("SLURM_LOCALID")) {
        flags.name = flags.name.map(|name| format!("{name}-task{task}"));
        flags.prometheus = None;
    }
    match pid {
        None => start(&flags, RunKind::Job, || Ok(PythonJob::new(command))),
        #[cfg(target_os = "linux")]
        Some(pid) => start(&flags, RunKind::Job, || {
            crate::launch::python::JoinedJob::new(pid, from_inside, super::ls::run_that_watches)
        }),
        #[cfg(not(target_os = "linux"))]
        Some(_) => Err(Failure::usage("joining a running job works only on Linux")),
    }
}
