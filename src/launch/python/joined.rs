//! Joins a job that is already running. Its stacks are read from outside at once, and the agent is
//! sent into each rank that is seen to move.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::agent::SOCKET_VARIABLE;
use super::watcher::{Watcher, describe};
use super::{exit, signals};
use crate::error::{Failure, RunResult};
use crate::host::running::{self, Job};
use crate::host::unix_ns;
use crate::profile::Profile;
use crate::protocol::{Event, Exit, RunInfo};
use crate::redact;
use crate::supervisor::launcher::{Launcher, RunContext, Stop};

/// The agents of several ranks start at the first backward pass that ends this long after the join.
/// By then all have loaded, so they start in the same step.
const RANKS_START_AFTER: Duration = Duration::from_secs(4);
/// Loaders start new workers in each epoch.
const LOOK_FOR_WORKERS_EVERY: Duration = Duration::from_secs(5);

pub struct JoinedJob {
    job: Job,
    /// The process itself loads the agent, from a line that this one prints.
    is_from_inside: bool,
    watcher: Option<Watcher>,
    /// The ranks that have no agent yet, each with its main thread's processor time at the join.
    waiting: BTreeMap<u32, Option<u64>>,
    injections: Vec<(u32, JoinHandle<anyhow::Result<()>>)>,
    not_before_ns: u64,
    looked_for_workers: Instant,
    is_leaving: bool,
    is_ending_job: bool,
}

impl JoinedJob {
    /// `watched_by` names the live run that watches a process, if there is one.
    pub fn new(
        pid: u32,
        is_from_inside: bool,
        watched_by: impl Fn(u32) -> Option<String>,
    ) -> Result<Self, Failure> {
        if !is_from_inside {
            running::check_access(pid)?;
            running::become_owner(pid)?;
        }
        let job = if is_from_inside { Job::of_one(pid)? } else { Job::of(pid)? };
        redact::learn_secrets_of(&job.first().environment, &job.first().command);
        for rank in job.ranks.values().filter(|_| !is_from_inside) {
            running::check_access(rank.pid)?;
            if let Some(name) = watched_by(rank.pid) {
                let pid = rank.pid;
                return Err(Failure::usage(format!(
                    "process {pid} is watched already; `dstop attach {name}` shows it"
                )));
            }
        }
        let several = job.ranks.len() > 1;
        Ok(Self {
            job,
            is_from_inside,
            watcher: None,
            waiting: BTreeMap::new(),
            injections: Vec::new(),
            not_before_ns: unix_ns() + u64::from(several) * RANKS_START_AFTER.as_nanos() as u64,
            looked_for_workers: Instant::now(),
            is_leaving: false,
            is_ending_job: false,
        })
    }

    /// A rank that stands still is left untouched: it could not run the agent anyway.
    fn send_agents(&mut self, watcher: &mut Watcher) {
        let has_moved = |pid: &u32, ticks: &mut Option<u64>| {
            let now = running::main_thread_ticks(*pid);
            now.zip(std::mem::replace(ticks, now)).is_some_and(|(now, before)| now > before)
        };
        for (pid, _) in self.waiting.extract_if(.., has_moved) {
            let code = entry_code(watcher, self.not_before_ns);
            // A thread in an uninterruptible wait is slow to stop.
            self.injections.push((pid, thread::spawn(move || running::run_python(pid, &code))));
        }
        for (pid, injection) in self.injections.extract_if(.., |it| it.1.is_finished()) {
            match injection.join().unwrap_or_else(|_| Err(anyhow::anyhow!("of an internal error")))
            {
                Ok(()) => watcher.monitor.processes.await_agent(pid),
                Err(error)
                    if error.downcast_ref().map(io::Error::kind)
                        == Some(io::ErrorKind::TimedOut) =>
                {
                    self.waiting.extend((!self.is_leaving).then_some((pid, None)));
                }
                Err(error) => watcher.log(only_stacks(pid, &format!("{error:#}"))),
            }
        }
    }

    fn ending(&mut self, watcher: &mut Watcher) -> Option<RunResult> {
        for process in self.job.ranks.values().chain(&self.job.workers) {
            if !process.is_alive() {
                // Its last lines come before the news of its end.
                watcher.receive();
                watcher.monitor.note_gone(process.pid);
            }
        }
        // A rank must not be left in the middle of a call.
        if !self.injections.is_empty() {
            return None;
        }
        if self.is_leaving {
            watcher.leave();
            return Some(Ok(()));
        }
        if self.job.ranks.values().any(|rank| rank.is_alive()) || watcher.awaits_other_hosts() {
            return None;
        }
        let failed = watcher.monitor.processes.failed_rank().filter(|_| !self.is_ending_job);
        watcher.monitor.job_ended(failed.is_none());
        Some(match failed {
            Some((rank, Some(Exit::Unreachable) | None)) => {
                Err(Failure::run(format!("rank {rank} failed")))
            }
            Some((rank, Some(exit))) => Err(exit::failure_of(&format!("rank {rank}"), exit)),
            None if watcher.monitor.processes.has_any_agent() => Ok(()),
            None => Err(Failure::run(
                "the job has ended before the agent could enter it, so how is unknown",
            )),
        })
    }
}

impl Launcher for JoinedJob {
    fn info(&self) -> RunInfo {
        RunInfo { joined: Some(true), ..describe(&self.job.first().command).0 }
    }

    fn code_folder(&self) -> PathBuf {
        let first = self.job.first();
        first.folder.clone().unwrap_or_default().join(describe(&first.command).1)
    }

    fn pids(&self) -> Vec<u32> {
        self.job.ranks.values().map(|rank| rank.pid).collect()
    }

    fn start(&mut self, context: RunContext) -> Result<(), Failure> {
        let watcher = self.watcher.insert(Watcher::new(context)?);
        for (&rank, process) in &self.job.ranks {
            watcher.monitor.processes.add_joined(process.pid, process.parent, Some(rank));
            if process.environment.contains_key(SOCKET_VARIABLE) && !self.is_from_inside {
                watcher.log(only_stacks(process.pid, "it holds the agent of a run that has gone"));
            } else if !running::shares_files(process.pid, &watcher.agent) {
                let why = "it is in another container, or has its own /tmp; run dstop in there";
                watcher.log(only_stacks(process.pid, why));
            } else if !self.is_from_inside {
                self.waiting.insert(process.pid, running::main_thread_ticks(process.pid));
            }
        }
        for worker in &self.job.workers {
            watcher.monitor.processes.add_joined(worker.pid, worker.parent, None);
        }
        let pids = Vec::from_iter(self.job.ranks.values().map(|it| it.pid.to_string())).join(", ");
        let noun = if self.job.ranks.len() == 1 { "process" } else { "processes" };
        watcher.log(format!("joined {noun} {pids}; figures begin with the next whole step"));
        if self.is_from_inside {
            let Watcher { context, socket, agent, .. } = &watcher;
            let pid = std::process::id().to_string();
            let line = json!({"name": context.name, "pid": pid, "socket": socket, "agent": agent});
            writeln!(io::stdout(), "{line}").map_err(|_| Failure::run("the job has gone"))?;
        }
        Ok(())
    }

    fn signals(&self) -> Vec<i32> {
        signals::passed_on()
            .into_iter()
            .filter(|it| [SIGINT, SIGTERM, SIGHUP].contains(it))
            .collect()
    }

    /// Only `--fail-on` ends the job. Every other way of stopping leaves it running.
    fn stop(&mut self, why: Stop) -> bool {
        let Some(watcher) = &mut self.watcher else { return true };
        self.is_ending_job |= why == Stop::Finding;
        self.is_leaving = !self.is_ending_job;
        self.waiting.clear();
        if self.is_ending_job {
            watcher.stop_other_hosts(why);
            watcher.monitor.processes.is_stopping = true;
            let signal = if why == Stop::Abort { Signal::KILL } else { Signal::TERM };
            let all = self
                .job
                .ranks
                .values()
                .chain(self.job.workers.iter().filter(|_| why == Stop::Abort));
            let pids = all.filter(|it| it.is_alive()).filter_map(|it| Pid::from_raw(it.pid as i32));
            pids.for_each(|pid| _ = kill_process(pid, signal));
        }
        true
    }

    fn observe(&mut self, rank: u32, event: &Event) {
        self.watcher.iter_mut().for_each(|watcher| watcher.observe(rank, event));
    }

    fn take_events(&mut self) -> Vec<(Option<u32>, Event)> {
        self.watcher.as_mut().map_or(Vec::new(), Watcher::take_events)
    }

    fn is_led(&self) -> bool {
        self.watcher.as_ref().is_some_and(Watcher::is_led)
    }

    /// From inside, the lines go into the job's own output, perhaps a notebook's cell.
    fn prints_steps(&self) -> bool {
        !self.is_from_inside
    }

    fn is_job_over(&self) -> bool {
        !self.is_leaving
    }

    fn poll(&mut self, profile: &Profile) -> Option<RunResult> {
        let pids = self.pids();
        if let Some(why) = self.watcher.as_mut()?.poll(&pids, profile) {
            self.stop(why);
        }
        if self.watcher.as_ref()?.has_leader_left() {
            self.stop(Stop::Verb);
        }
        let mut watcher = self.watcher.take()?;
        let is_in_loader = profile.health.standstill().iter().any(|it| it.is_in_loader());
        if is_in_loader && self.looked_for_workers.elapsed() > LOOK_FOR_WORKERS_EVERY {
            self.looked_for_workers = Instant::now();
            self.job.workers = Job::of(pids[0]).map_or(Vec::new(), |job| job.workers);
            let processes = &mut watcher.monitor.processes;
            self.job.workers.iter().for_each(|it| processes.add_joined(it.pid, it.parent, None));
        }
        self.send_agents(&mut watcher);
        let ending = self.ending(&mut watcher);
        self.watcher = Some(watcher);
        ending
    }
}

fn only_stacks(pid: u32, why: &str) -> String {
    format!("the agent cannot enter process {pid}, so only its stacks are shown: {why}")
}

/// The code that the job's main thread runs. It only starts a thread, since the job may be anywhere,
/// and it must not raise. A JSON string is a Python string too, as long as it escapes only ASCII.
fn entry_code(watcher: &Watcher, not_before_ns: u64) -> String {
    let [folder, socket] = [&watcher.agent, &watcher.socket].map(|it| json!(it.to_string_lossy()));
    let body = json!(format!(
        "try:\n    file, names = {folder} + '/enter.py', {{}}\n    \
         with open(file, 'rb') as source:\n        code = compile(source.read(), file, 'exec')\n    \
         exec(code, names)\n    names['enter']({folder}, {socket}, {not_before_ns})\n\
         except OSError:\n    pass\n"
    ));
    format!(
        "try:\n    __import__('_thread').start_new_thread(exec, ({body}, {{}}))\nexcept:\n    pass\n"
    )
}
