//! Arguments and plain output. A command is a file here, a variant below and an arm in `dispatch`.

mod attach;
mod ctl;
mod detach;
mod diff;
mod doctor;
mod export;
mod flags;
mod init;
mod ls;
mod manual;
mod output;
#[cfg(feature = "engine")]
mod plan;
mod report;
mod run;
mod show;
mod start;
#[cfg(test)]
mod tests;
#[cfg(feature = "engine")]
mod train;
mod viewer;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, ValueHint};

use self::flags::{PlanArgs, RankArgs, TrainFlags};
use self::output::{has_terminal, print};
use crate::config::Workload;
use crate::error::Failure;
use crate::text::say;
use crate::transport::registry::Registry;

/// Commands for the built-in models, which a program with its own model does not offer.
const BUILT_IN_ONLY: [&str; 4] = ["demo", "init", "plan", "doctor"];

const SHORT_HELP: &str = "\
dstop: top for model training

  dstop demo                     train a built-in model and watch it
  dstop train.toml               train your own (`dstop init` writes a config)
  dstop run -- python train.py   watch an unmodified PyTorch job
  dstop run --pid PID            join one that is already running
  dstop ls, dstop attach NAME    find a live run and open its screen

`dstop --help` lists everything.
";

/// top for model training: a live module tree with exact FLOPs, time, memory and every hook
#[derive(Parser)]
#[command(name = "dstop", version, args_conflicts_with_subcommands = true)]
#[command(
    after_help = "Exit codes: 0 success, 1 the run or request failed, 2 bad usage, config or pattern."
)]
struct Cli {
    /// Train by this config and show the live screen
    #[arg(value_name = "TRAIN.TOML", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: TrainFlags,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Train a built-in model on built-in text: 2 stages × 2 replicas, ZeRO-3, no download
    Demo(TrainFlags),

    /// Watch an unmodified PyTorch or DeepSpeed job, and exit with its code
    Run(run::Args),

    /// Be one rank of a job on several hosts, under `torchrun --no-python` or Slurm
    Rank(RankArgs),

    /// List this user's live runs
    Ls(ls::Args),

    /// Open a live run's screen
    Attach(attach::Args),

    /// Control a live run from a script
    Ctl(ctl::Args),

    /// Write the latest weights of a run or a checkpoint as a folder that `transformers` loads
    Export(export::Args),

    /// Open a snapshot or a recording on the screen; print a table when piped
    Show(show::Args),

    /// Write one page about a run, in HTML or Markdown, to attach to a bug or send on
    Report(report::Args),

    /// Compare two snapshots by phase, loss, module and setting
    Diff(diff::Args),

    /// Predict FLOPs, memory, traffic and the bubble, on this layout and others, without training
    Plan(PlanArgs),

    /// Write a commented train.toml that runs
    Init(init::Args),

    /// Test this machine: train a little in each way that it offers, and compare the results
    Doctor,

    /// Print a script that completes dstop's arguments in a shell
    Completions { shell: clap_complete::Shell },

    /// Print the manual page, as in `dstop man | man -l -`
    Man,
}

fn dispatch(command: Command, workload: Workload) -> Result<(), Failure> {
    match command {
        #[cfg(feature = "engine")]
        Command::Demo(flags) => train::run_demo(&flags),
        #[cfg(feature = "engine")]
        Command::Rank(args) => train::run_rank(&args, workload),
        #[cfg(feature = "engine")]
        Command::Plan(args) => plan::run(&args),
        #[cfg(not(feature = "engine"))]
        Command::Demo(_) | Command::Rank(_) | Command::Plan(_) => Err(output::no_engine()),
        Command::Run(args) => run::run(args),
        Command::Ls(args) => ls::run(args),
        Command::Attach(args) => attach::run(args),
        Command::Ctl(args) => ctl::run(args),
        Command::Export(args) => export::run(&args),
        Command::Show(args) => show::run(args),
        Command::Report(args) => report::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Init(args) => init::run(args),
        Command::Doctor => doctor::run(),
        Command::Completions { shell } => manual::completions(shell, definition(workload)),
        Command::Man => manual::man(definition(workload)),
    }
}

pub fn main(workload: Workload) -> ExitCode {
    let Err(failure) = run(workload) else { return ExitCode::SUCCESS };
    // A failure with no message only sets the exit code.
    if !failure.message.is_empty() {
        say(&format!("error: {failure}"));
    }
    ExitCode::from(failure.code)
}

fn definition(workload: Workload) -> clap::Command {
    Cli::command().mut_subcommands(|command| {
        let is_built_in = BUILT_IN_ONLY.contains(&command.get_name());
        command.hide(workload == Workload::Custom && is_built_in)
    })
}

fn parse(workload: Workload) -> Result<clap::ArgMatches, Failure> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let first = words.get(1).cloned().unwrap_or_default();
    if first == "ctl" {
        ctl::shield_name(&mut words[2..]);
    }
    let error = match definition(workload).try_get_matches_from(words) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    let is_flag = first.as_encoded_bytes().starts_with(b"-");
    if !is_flag && first != "help" && Cli::command().find_subcommand(&first).is_none() {
        refuse_mistaken_command(first.as_ref())?;
    }
    error.exit()
}

fn run(workload: Workload) -> Result<(), Failure> {
    #[cfg(feature = "engine")]
    crate::engine::launch::run_if_rank()?;
    let matches = parse(workload)?;
    if let Some(name) = matches.subcommand_name().filter(|name| BUILT_IN_ONLY.contains(name))
        && workload == Workload::Custom
    {
        return Err(Failure::usage(format!(
            "this program trains a model of its own; for the built-in ones, use `dstop {name}`"
        )));
    }
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match (cli.command, cli.config.as_deref()) {
        (Some(command), _) => dispatch(command, workload),
        (None, None) if workload == Workload::Configured => bare(&cli.flags),
        (None, file) => {
            file.map_or(Ok(()), refuse_mistaken_command)?;
            #[cfg(not(feature = "engine"))]
            return Err(output::no_engine());
            #[cfg(feature = "engine")]
            train::run(file, workload, &cli.flags)
        }
    }
}

fn bare(flags: &TrainFlags) -> Result<(), Failure> {
    if *flags != TrainFlags::default() {
        return Err(Failure::usage("name a config to train by, as in `dstop train.toml`"));
    }
    match Registry::open().and_then(|registry| registry.names()).unwrap_or_default().as_slice() {
        [only] if has_terminal() => viewer::attach(only),
        names if has_terminal() && (names.len() > 1 || !ls::entries().is_empty()) => ls::choose(),
        [] => print(SHORT_HELP),
        names => print(&format!("{SHORT_HELP}Live runs: {}\n", names.join(", "))),
    }
}

/// Reports a mistyped command, since any unknown first word is otherwise taken for a config file.
fn refuse_mistaken_command(file: &Path) -> Result<(), Failure> {
    let word = file.to_string_lossy();
    let instead = |command: String| {
        Err(Failure::usage(format!("`{word}` is no config; did you mean `{command}`?")))
    };
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("py") => return instead(format!("dstop run -- python {word}")),
        Some("jsonl") => return instead(format!("dstop show {word}")),
        _ if word == "train" && !file.is_file() => return instead("dstop train.toml".into()),
        _ if file.exists() || word.contains(['.', '/']) => return Ok(()),
        _ => {}
    }

    let command = Cli::command();
    let names = command.get_subcommands().map(clap::Command::get_name);
    let remedy = match names.min_by_key(|name| strsim::damerau_levenshtein(&word, name)) {
        Some(name) if name == word => {
            return Err(Failure::usage(format!("flags go after the command: `dstop {name} …`")));
        }
        Some(name) if strsim::damerau_levenshtein(&word, name) <= 2 => {
            format!("did you mean `{name}`?")
        }
        _ => "`dstop --help` lists the commands".into(),
    };
    Err(Failure::usage(format!("`{word}` is neither a command nor a config file; {remedy}")))
}
