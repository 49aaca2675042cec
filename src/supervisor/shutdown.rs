//! The last moments of a run: its last events, its files, and a word to everybody who waits.

use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::launcher::{Kind, Link};
use super::run_dir::Home;
use super::{INBOX, Inbound, Supervisor};
use crate::error::{Ending, Failure};
use crate::protocol::{Answer, Event};
use crate::redact;
use crate::store::write_snapshot;
use crate::text::printable;

/// How long the end of a run waits on a quiet stream, which a stray grandchild may be holding open.
const DRAIN: Duration = Duration::from_secs(1);
const LINES_QUOTED: usize = 20;

impl Supervisor<'_> {
    /// Takes in what the sources sent before they ended.
    pub(super) fn drain(&mut self, inbox: &Receiver<Inbound>, link: &Link) {
        let began = Instant::now();
        let mut deadline = began + DRAIN;
        while (link.is_reading() || !inbox.is_empty()) && began.elapsed() < DRAIN * 10 {
            let Ok(message) = inbox.recv_deadline(deadline) else { break };
            if matches!(message, Inbound::Said { event: Event::Report(_), .. }) {
                deadline = Instant::now() + DRAIN;
            }
            self.handle(message);
        }
    }

    pub(super) fn finish(
        mut self,
        mut ending: Ending,
        home: Home,
        snapshot_file: Option<PathBuf>,
        inbox: &Receiver<Inbound>,
    ) -> Ending {
        self.answer();
        let mut how_it_ended = String::new();
        if let Err(failure) = &mut ending {
            redact::failure(failure);
            how_it_ended = format!("; {failure}");
            if self.kind == Kind::Job && self.console.is_none() {
                failure.message += &self.last_output();
            }
        }
        self.record(None, ending.clone().map_or_else(Event::Failed, |()| Event::Done));
        if let Some(complaint) = self.journal.finish() {
            self.record(None, Event::Log(complaint));
        }
        let snapshot = self.journal.snapshot();
        let refused = self.kind == Kind::Ranks
            && snapshot.steps.is_empty()
            && !home.holds_checkpoints()
            && ending.as_ref().is_err_and(|failure| failure.code == 2);
        if refused {
            home.discard();
        } else {
            let own = write_snapshot(&home.dir.join("snapshot.json"), &snapshot);
            let asked = snapshot_file.map(|file| write_snapshot(&file, &snapshot));
            let own = own.map_err(|failure| match self.kind {
                // A file that nobody asked for is reported, but does not change a job's exit code.
                Kind::Job => {
                    Failure { code: 0, message: format!("{failure}; the job is unharmed") }
                }
                Kind::Ranks => failure,
            });
            ending = both(both(ending, asked.unwrap_or(Ok(()))), own);
        }
        let printer = self.console.map(|console| console.close(&snapshot, ending.is_ok()));
        // The name is free before anybody hears of the end, so a script can start the next run.
        drop(home);
        inbox.try_iter().take(INBOX).for_each(|message| {
            if let Inbound::Client { peer, tells, writer } = message {
                self.clients.add(peer, tells, writer);
            }
        });
        let stopped = match &ending {
            Err(failure) if self.kind == Kind::Ranks => Err(failure.clone()),
            _ => Ok(Answer::new(format!("stopped at step {}{how_it_ended}", snapshot.step))),
        };
        for asker in self.stoppers {
            self.clients.reply(asker, stopped.clone(), &mut self.journal);
        }
        for asker in self.sources.abandon() {
            let failure = Failure::run("the run ended before the command could take effect");
            self.clients.reply(asker, Err(failure), &mut self.journal);
        }
        self.clients.close(&ending, &mut self.journal);
        let _ = printer.map(JoinHandle::join);
        ending
    }

    /// What a job said last, for a terminal that the screen has kept it from.
    fn last_output(&self) -> String {
        let log = self.journal.profile().log();
        let last = log.range(log.len().saturating_sub(LINES_QUOTED)..);
        last.map(|line| format!("\n  {}", printable(&line.text))).collect()
    }
}

/// The first failure's code, and both messages.
fn both(first: Ending, second: Ending) -> Ending {
    match (first, second) {
        (Err(first), Err(second)) => {
            Err(Failure { message: format!("{first}\n{second}").trim().into(), ..first })
        }
        (Ok(()), Err(second)) => Err(second),
        (first, Ok(())) => first,
    }
}
