//! What became of each rank, and which of them is to blame when a run fails.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGKILL;
use signal_hook::low_level::signal_name;

use crate::error::{Failure, RunResult};
use crate::protocol::{Activity, Event, State};

/// How a rank's message starts when another rank is the cause.
const PEER_LOST: &str = "lost contact with another rank";
/// How long after the first sign of trouble the other ranks may still give their account.
const GRACE_PERIOD: Duration = Duration::from_millis(1500);
const BLAME_PEER_LOST: u8 = 3;
const LAST_LINES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// SIGKILL, at a time when the kernel killed a process for want of memory.
    OutOfMemory,
    /// Its host has stopped answering.
    Unreachable,
}

pub struct ExitAnalysis {
    ranks: Vec<RankStatus>,
    /// What to change when memory runs out.
    memory_remedy: String,
    trouble_since: Option<Instant>,
}

#[derive(Clone, Default)]
struct RankStatus {
    host: Option<String>,
    connected: bool,
    heard: Option<Instant>,
    state: State,
    done: bool,
    activity: Activity,
    output: VecDeque<String>,
    failure: Option<Failure>,
    exit: Option<Exit>,
}

impl ExitAnalysis {
    pub fn new(ranks: u32, memory_remedy: String) -> Self {
        Self {
            ranks: vec![RankStatus::default(); ranks as usize],
            memory_remedy,
            trouble_since: None,
        }
    }

    pub fn observe(&mut self, rank: u32, event: &Event) {
        let Some(rank_status) = self.ranks.get_mut(rank as usize) else { return };
        rank_status.heard = Some(Instant::now());
        match event {
            Event::Hello(hello) => {
                (rank_status.connected, rank_status.host) = (true, Some(hello.host.clone()))
            }
            Event::Status(status) => rank_status.state = status.state,
            Event::Activity(activity) => {
                let step = activity.step.max(rank_status.activity.step);
                rank_status.activity = Activity { step, ..activity.clone() };
            }
            Event::Report(report) => {
                // Heartbeats lag behind steps that are quicker than they are.
                if let Some(last) =
                    report.steps.last().filter(|s| s.step >= rank_status.activity.step)
                {
                    rank_status.activity.step = last.step.saturating_add(1);
                    rank_status.output.clear();
                }
            }
            Event::Log(line) => {
                if rank_status.output.len() == LAST_LINES {
                    rank_status.output.pop_front();
                }
                rank_status.output.push_back(line.clone());
            }
            Event::Failed(failure) => {
                rank_status.failure.get_or_insert_with(|| failure.clone());
            }
            Event::Done => rank_status.done = true,
            _ => {}
        }
    }

    pub fn disconnected(&mut self, rank: u32) {
        if let Some(rank_status) = self.ranks.get_mut(rank as usize) {
            rank_status.connected = false;
        }
    }

    pub fn exited(&mut self, rank: u32, exit: Exit) {
        if let Some(rank_status) = self.ranks.get_mut(rank as usize) {
            rank_status.exit.get_or_insert(exit);
        }
    }

    /// Whether any rank has got past loading, and so may have something to save.
    pub fn loaded(&self) -> bool {
        self.ranks.iter().any(|rank_status| rank_status.state != State::Loading)
    }

    pub fn result(&mut self, now: Instant) -> Option<RunResult> {
        let over = self
            .ranks
            .iter()
            .all(|rank_status| rank_status.exit.is_some() && !rank_status.connected);
        let ranked = self.ranks.iter().enumerate();
        let Some((blame, rank)) =
            ranked.filter_map(|(rank, rank_status)| Some((rank_status.blame()?, rank))).min()
        else {
            self.trouble_since = None;
            return over.then_some(Ok(()));
        };
        // One that never connected may have its last words on their way still.
        let all_heard = over && self.ranks.iter().all(|rank_status| rank_status.host.is_some());
        let since = *self.trouble_since.get_or_insert(now);
        let rank =
            if blame == BLAME_PEER_LOST { self.silent_rank(now).unwrap_or(rank) } else { rank };
        (all_heard || now - since >= GRACE_PERIOD).then(|| Err(self.explain(rank)))
    }

    /// On another host a rank can die together with the process that would have reported it.
    fn silent_rank(&self, now: Instant) -> Option<usize> {
        let silent = |rank_status: &RankStatus| {
            rank_status.heard.filter(|heard| now - *heard > GRACE_PERIOD * 2 / 3)
        };
        let unexplained = self.ranks.iter().enumerate().filter(|(_, rank_status)| {
            rank_status.exit.is_none() && rank_status.failure.is_none() && !rank_status.done
        });
        unexplained
            .filter_map(|(rank, rank_status)| Some((silent(rank_status)?, rank)))
            .min()
            .map(|(_, rank)| rank)
    }

    fn explain(&self, rank: usize) -> Failure {
        let rank_status = &self.ranks[rank];
        if let Some(failure) = rank_status.failure.as_ref().filter(|failure| failure.code == 2) {
            return failure.clone();
        }
        let several_hosts =
            self.ranks.iter().any(|f| f.host.is_some() && f.host != rank_status.host);
        let who = match &rank_status.host {
            Some(host) if several_hosts => format!("rank {rank} on {host}"),
            _ => format!("rank {rank}"),
        };
        let (location, remedy) = (rank_status.location(), &self.memory_remedy);
        let output: String = rank_status.output.iter().map(|line| format!("\n  {line}")).collect();
        let output = if output.is_empty() { output } else { format!("; its last output:{output}") };
        let message = match (&rank_status.failure, rank_status.exit) {
            (Some(failure), _) => format!("{who} failed {location}: {failure}"),
            (_, Some(Exit::OutOfMemory)) => {
                format!("{who} ran out of memory {location}, and the kernel killed it (SIGKILL)")
            }
            (_, Some(Exit::Signal(SIGKILL))) => format!(
                "{who} was killed by SIGKILL {location}\nIf nobody sent that, a memory limit is the \
                 usual cause: {remedy}"
            ),
            (_, Some(Exit::Signal(signal))) => {
                let name = signal_name(signal).map_or(format!("signal {signal}"), String::from);
                format!("{who} was killed by {name} {location}{output}")
            }
            (_, Some(Exit::Code(code))) => {
                format!("{who} exited with code {code} {location}{output}")
            }
            (_, Some(Exit::Unreachable) | None) => {
                format!("{who} stopped answering {location}: it was killed, or its host is cut off")
            }
        };
        if tells_of_memory(&message) && !message.contains("micro_batch") {
            return Failure::run(format!("{message}\nTo need less memory, {remedy}"));
        }
        Failure::run(message)
    }
}

impl RankStatus {
    /// Lower is likelier to be the cause; `None` is no trouble at all.
    fn blame(&self) -> Option<u8> {
        match (&self.failure, self.exit) {
            (Some(failure), _) if failure.message.starts_with(PEER_LOST) => Some(BLAME_PEER_LOST),
            (Some(_), _) => Some(1),
            // A clean exit is judged once everything that the rank sent has been read.
            (None, Some(Exit::Code(0))) if self.done || self.connected => None,
            (None, Some(Exit::Code(_))) => Some(2),
            (None, Some(_)) => Some(0),
            (None, None) => None,
        }
    }

    fn location(&self) -> String {
        let Activity { step, module, waiting } = &self.activity;
        let completed = step.saturating_sub(1);
        let when = match self.state {
            _ if self.done => return "after its last step".into(),
            State::Loading => return "while loading".into(),
            State::Paused => return format!("while paused after step {completed}"),
            State::Saving => return format!("while saving after step {completed}"),
            State::Generating => format!("while generating after step {completed}"),
            _ => format!("in step {}", completed + 1),
        };
        match (module.as_deref(), waiting) {
            (Some(""), _) => format!("{when}, last seen in the root module"),
            (Some(module), _) => format!("{when}, last seen in module {module}"),
            (None, Some(operation)) => format!("{when}, last seen between modules, in {operation}"),
            (None, None) => format!("{when}, last seen between modules"),
        }
    }
}

fn tells_of_memory(message: &str) -> bool {
    let message = message.to_lowercase();
    ["out of memory", "allocate memory", "not enough memory", "bad_alloc", "memory allocation of"]
        .iter()
        .any(|sign| message.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Status;

    fn training() -> ExitAnalysis {
        let mut exits = ExitAnalysis::new(3, "lower train.micro_batch".into());
        for rank in 0..3 {
            let activity = Activity { step: 7, module: Some("h.1.mlp".into()), waiting: None };
            exits.observe(
                rank,
                &Event::Status(Status { state: State::Training, ..Status::default() }),
            );
            exits.observe(rank, &Event::Activity(activity));
        }
        exits
    }

    fn fail(exits: &mut ExitAnalysis, rank: u32, failure: Failure) {
        exits.observe(rank, &Event::Failed(failure));
        exits.exited(rank, Exit::Code(1));
    }

    fn failure(mut exits: ExitAnalysis) -> Failure {
        let now = Instant::now();
        exits.result(now).or_else(|| exits.result(now + GRACE_PERIOD)).unwrap().unwrap_err()
    }

    #[test]
    fn the_cause_is_blamed_even_when_a_peer_speaks_first() {
        let mut exits = training();
        fail(&mut exits, 0, Failure::run(format!("{PEER_LOST}: reset")));
        assert_eq!(exits.result(Instant::now()), None);
        exits.exited(2, Exit::Signal(11));
        let expected = "rank 2 was killed by SIGSEGV in step 7, last seen in module h.1.mlp";
        assert_eq!(failure(exits), Failure::run(expected));
    }

    #[test]
    fn every_way_of_running_out_of_memory_gets_the_remedy() {
        let ways: [fn(&mut ExitAnalysis); 4] = [
            |exits| exits.exited(1, Exit::OutOfMemory),
            |exits| exits.exited(1, Exit::Signal(SIGKILL)),
            |exits| fail(exits, 1, Failure::run("CUDA out of memory. Tried to allocate 2 GiB")),
            |exits| {
                exits.observe(1, &Event::Log("memory allocation of 800 bytes failed".into()));
                exits.exited(1, Exit::Signal(6));
            },
        ];
        for way in ways {
            let mut exits = training();
            way(&mut exits);
            let message = failure(exits).message;
            assert!(message.starts_with("rank 1 ") && message.ends_with("train.micro_batch"));
        }
    }

    #[test]
    fn a_usage_error_stays_as_it_is() {
        let mut exits = training();
        fail(&mut exits, 1, Failure::usage("train.toml:3: no such module"));
        assert_eq!(failure(exits), Failure::usage("train.toml:3: no such module"));
    }

    #[test]
    fn a_run_ends_well_only_if_every_rank_said_so() {
        for (said, well) in [(3, true), (2, false)] {
            let mut exits = training();
            (0..said).for_each(|rank| exits.observe(rank, &Event::Done));
            (0..3).for_each(|rank| exits.exited(rank, Exit::Code(0)));
            let now = Instant::now();
            let result = exits.result(now).or_else(|| exits.result(now + GRACE_PERIOD));
            assert_eq!(result.unwrap().is_ok(), well);
        }
    }
}
