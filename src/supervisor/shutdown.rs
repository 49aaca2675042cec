//! Ends a run: takes in its last events, writes its files, and answers the clients that wait.

use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::event_loop::{INBOX, Supervisor};
use super::launcher::{RunKind, SupervisorLink};
use super::link::Inbound;
use super::run_dir::RunDir;
use crate::error::{Failure, RunResult};
use crate::export::verdict;
use crate::protocol::{Answer, Event};
use crate::redact;
use crate::store::write_snapshot;
use crate::text::printable;

/// How long the end of a run waits on a quiet stream, which a stray grandchild may be holding open.
const DRAIN: Duration = Duration::from_secs(1);
const LINES_QUOTED: usize = 20;

impl Supervisor<'_> {
    /// Takes in what the sources sent before they ended.
    pub(super) fn drain(&mut self, inbox: &Receiver<Inbound>, link: &SupervisorLink) {
        let began = Instant::now();
        let mut deadline = began + DRAIN;
        let awaits_ranks = self.launcher.is_job_over();
        while ((awaits_ranks && link.is_reading()) || !inbox.is_empty())
            && began.elapsed() < DRAIN * 10
        {
            let Ok(message) = inbox.recv_deadline(deadline) else { break };
            if matches!(message, Inbound::FromSource { event: Event::Report(_), .. }) {
                deadline = Instant::now() + DRAIN;
            }
            self.handle(message);
        }
    }

    pub(super) fn finish(
        mut self,
        mut ending: RunResult,
        run_dir: RunDir,
        snapshot_file: Option<PathBuf>,
        inbox: &Receiver<Inbound>,
    ) -> RunResult {
        self.record_launchers_events();
        self.answer();
        let is_led = self.launcher.is_led();
        if let Some(failure) = self.alerts.failure() {
            ending = Err(failure);
        }
        let mut how_it_ended = String::new();
        if let Err(failure) = &mut ending {
            redact::failure(failure);
            how_it_ended = format!("; {failure}");
            if self.kind == RunKind::Job && self.console.is_none() {
                failure.message += &self.last_output();
            }
        }
        self.record(None, ending.clone().map_or_else(Event::Failed, |()| Event::Done));
        if let Some(complaint) = self.journal.finish() {
            self.record(None, Event::Log(complaint));
        }
        let snapshot = self.journal.snapshot();
        let was_ended = self.alerts.failure().is_some();
        let (failure, complaints) =
            if is_led && !was_ended { Default::default() } else { self.alerts.finish(&snapshot) };
        complaints.into_iter().for_each(|line| self.record(None, Event::Log(line)));
        match (failure, &mut ending) {
            (Some(failure), Ok(())) => ending = Err(failure),
            (Some(_), Err(own)) => own.code = 1,
            (None, _) => {}
        }
        if let (Err(failure), Some(cause), RunKind::Job, false) =
            (&mut ending, verdict::cause(&snapshot), self.kind, was_ended)
        {
            // The job's own output ends with its launcher's noise, so the cause goes below it.
            failure.message += &format!("\nfirst cause: {}", verdict::in_full(cause).join("\n"));
        }
        let refused = self.kind == RunKind::Ranks
            && snapshot.steps.is_empty()
            && !run_dir.holds_checkpoints()
            && ending.as_ref().is_err_and(|failure| failure.code == 2);
        if refused {
            run_dir.discard();
        } else {
            let own = write_snapshot(&run_dir.dir.join("snapshot.json"), &snapshot);
            // Hosts often share a disk, and then the first host's snapshot must be the one that stays.
            let asked =
                snapshot_file.filter(|_| !is_led).map(|file| write_snapshot(&file, &snapshot));
            let own = own.map_err(|failure| match self.kind {
                // A failure to write an unrequested file does not change a job's exit code.
                RunKind::Job => {
                    Failure { code: 0, message: format!("{failure}; the job is unharmed") }
                }
                RunKind::Ranks => failure,
            });
            ending = both(both(ending, asked.unwrap_or(Ok(()))), own);
        }
        let printer = self.console.map(|console| match is_led {
            true => console.close_quietly(),
            false => console.close(&snapshot, ending.is_ok()),
        });
        // The name is free before anybody hears of the end, so a script can start the next run.
        drop(run_dir);
        inbox.try_iter().take(INBOX).for_each(|message| {
            if let Inbound::Client { peer, responses, writer } = message {
                self.clients.add(peer, responses, writer);
            }
        });
        let stopped = match &ending {
            Err(failure) if self.kind == RunKind::Ranks => Err(failure.clone()),
            _ if !self.launcher.is_job_over() => {
                Ok(Answer::new(format!("left the job at step {}; it goes on", snapshot.step)))
            }
            _ => Ok(Answer::new(format!("stopped at step {}{how_it_ended}", snapshot.step))),
        };
        for requester in self.stoppers {
            self.clients.reply(requester, stopped.clone(), &mut self.journal);
        }
        for requester in self.sources.abandon() {
            let failure = Failure::run("the run ended before the command could take effect");
            self.clients.reply(requester, Err(failure), &mut self.journal);
        }
        self.clients.close(&ending, &mut self.journal);
        let _ = printer.map(JoinHandle::join);
        ending
    }

    /// The job's last lines of output, to print on the terminal once the screen has closed.
    fn last_output(&self) -> String {
        let log = &self.journal.profile.log;
        let last = log.range(log.len().saturating_sub(LINES_QUOTED)..);
        last.map(|line| format!("\n  {}", printable(&line.text))).collect()
    }
}

/// The first failure's code, and both messages.
fn both(first: RunResult, second: RunResult) -> RunResult {
    match (first, second) {
        (Err(first), Err(second)) => {
            Err(Failure { message: format!("{first}\n{second}").trim().into(), ..first })
        }
        (Ok(()), Err(second)) => Err(second),
        (first, Ok(())) => first,
    }
}
