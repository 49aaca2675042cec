//! `dstop ls`, and bare `dstop`'s live list: this user's runs on this host, and the jobs to join.

use std::os::unix::process::CommandExt;
use std::process::Command;

use super::output::{print, table};
use super::viewer;
use crate::client::connection::Client;
use crate::error::Failure;
use crate::export::plain::step_of;
use crate::text::say;
use crate::transport::registry::Registry;
use crate::transport::wire::Summary;
use crate::ui::run_list::{self, Entry, Target};
use crate::units;

#[derive(clap::Args)]
pub struct Args {
    /// List the PyTorch jobs that no run watches, for `dstop run --pid`
    #[arg(long)]
    joinable: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let runs = live_runs()?;
    let (text, is_empty, nothing) = if args.joinable {
        let row = |it: Entry| [it.pid.to_string(), it.ranks, it.what];
        let rows: Vec<_> = joinable(&runs).into_iter().map(row).collect();
        let is_empty = rows.is_empty();
        (table([">PID", ">RANKS", "COMMAND"], rows), is_empty, "no PyTorch job to join")
    } else {
        let titles = ["NAME", "STATE", ">STEP", ">RANKS", ">PID", "MODEL", "FOLDER"];
        (table(titles, runs.iter().map(row).collect()), runs.is_empty(), "no live runs")
    };
    if is_empty {
        say(nothing);
        return Ok(());
    }
    print(&text)
}

/// A run's name, and its summary or else why it gives none, with its process id if that is known.
type Run = (String, Result<Summary, (&'static str, Option<u32>)>);

fn live_runs() -> Result<Vec<Run>, Failure> {
    let ask = |name: String| {
        let answer = match Client::suspended_pid(&name) {
            Some(pid) => Err(("suspended", Some(pid))),
            // A run that cannot be reached has just ended.
            None => Client::connect(&name).ok()?.summary().or(Err(("not answering", None))),
        };
        Some((name, answer))
    };
    Ok(Registry::open()?.names()?.into_iter().filter_map(ask).collect())
}

pub fn run_that_watches(pid: u32) -> Option<String> {
    Some(live_runs().ok()?.into_iter().find(|run| watches(run, pid))?.0)
}

fn watches((_, answer): &Run, pid: u32) -> bool {
    answer.as_ref().is_ok_and(|run| run.watched.contains(&pid))
}

fn row((name, answer): &Run) -> [String; 7] {
    let known = |text: Option<String>| text.unwrap_or("–".into());
    let run = answer.as_ref().ok();
    [
        name.clone(),
        answer
            .as_ref()
            .map_or_else(|it| it.0.into(), |it| format!("{:?}", it.state).to_lowercase()),
        known(run.map(|run| step_of(run.step, run.total_steps))),
        known(run.map(|run| run.ranks.to_string())),
        known(answer.as_ref().map_or_else(|it| it.1, |it| Some(it.pid)).map(|it| it.to_string())),
        known(run.and_then(|run| run.model.clone())),
        known(run.and_then(|run| run.dir.clone())),
    ]
}

#[cfg(target_os = "linux")]
fn joinable(runs: &[Run]) -> Vec<Entry> {
    use crate::host::running::{Job, jobs};

    let is_free =
        |job: &Job| !job.ranks.values().any(|it| runs.iter().any(|run| watches(run, it.pid)));
    let entry = |job: Job| {
        let first = job.first();
        let mut words = crate::redact::words_of(&first.environment, &first.command);
        words
            .iter_mut()
            .take(1)
            .for_each(|it| *it = it.rsplit('/').next().unwrap_or_default().into());
        Entry {
            pid: first.pid,
            ranks: job.ranks.len().to_string(),
            what: words.join(" "),
            ..Entry::default()
        }
    };
    jobs().into_iter().filter(is_free).map(entry).collect()
}

#[cfg(not(target_os = "linux"))]
fn joinable(_runs: &[Run]) -> Vec<Entry> {
    Vec::new()
}

pub fn entries() -> Vec<Entry> {
    let runs = live_runs().unwrap_or_default();
    let entry = |run: &Run| {
        let ([name, state, step, ranks, pid, what, _], summary) = (row(run), run.1.as_ref().ok());
        Entry {
            name: Some(name),
            pid: pid.parse().unwrap_or(0),
            state,
            step,
            ranks,
            loss: summary.and_then(|it| it.loss).map(|loss| units::real(loss.0)),
            step_time: summary.and_then(|it| it.step_ns).map(units::duration),
            finding: summary.and_then(|it| it.finding.clone()),
            what,
        }
    };
    runs.iter().map(entry).chain(joinable(&runs)).collect()
}

pub fn choose() -> Result<(), Failure> {
    match run_list::run(entries)? {
        None => Ok(()),
        Some(Target::Run(name)) => viewer::attach(&name),
        // A run behind a screen starts its supervisor with its own arguments.
        Some(Target::Process(pid)) => {
            let start =
                |program| Command::new(program).args(["run", "--pid", &pid.to_string()]).exec();
            let error = std::env::current_exe().map_or_else(|error| error, start);
            Err(Failure::run(format!("cannot start `dstop run --pid {pid}`: {error}")))
        }
    }
}
