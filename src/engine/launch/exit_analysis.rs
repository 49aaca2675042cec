//! What became of each rank, and which of them is to blame when a run fails.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGKILL;
use signal_hook::low_level::signal_name;

use crate::error::{Ending, Failure};
use crate::protocol::{Activity, Event, State};

/// How a rank's message starts when another rank is the cause.
const SECOND_HAND: &str = "lost contact with another rank";
/// How long after the first sign of trouble the other ranks may still give their account.
const HEARING: Duration = Duration::from_millis(1500);
const BYSTANDER: u8 = 3;
const LAST_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// SIGKILL, at a time when the kernel killed a process for want of memory.
    OutOfMemory,
    /// Its host has stopped answering.
    Unreachable,
}

pub struct Fates {
    ranks: Vec<Fate>,
    /// What to change when memory runs out.
    memory_remedy: String,
    trouble_since: Option<Instant>,
}

#[derive(Clone, Default)]
struct Fate {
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

impl Fates {
    pub fn new(ranks: u32, memory_remedy: String) -> Self {
        Self { ranks: vec![Fate::default(); ranks as usize], memory_remedy, trouble_since: None }
    }

    pub fn observe(&mut self, rank: u32, event: &Event) {
        let Some(fate) = self.ranks.get_mut(rank as usize) else { return };
        fate.heard = Some(Instant::now());
        match event {
            Event::Hello(hello) => (fate.connected, fate.host) = (true, Some(hello.host.clone())),
            Event::Status(status) => fate.state = status.state,
            Event::Activity(activity) => {
                let step = activity.step.max(fate.activity.step);
                fate.activity = Activity { step, ..activity.clone() };
            }
            Event::Report(report) => {
                // Heartbeats lag behind steps that are quicker than they are.
                if let Some(last) = report.steps.last().filter(|s| s.step >= fate.activity.step) {
                    fate.activity.step = last.step.saturating_add(1);
                    fate.output.clear();
                }
            }
            Event::Log(line) => {
                if fate.output.len() == LAST_WORDS {
                    fate.output.pop_front();
                }
                fate.output.push_back(line.clone());
            }
            Event::Failed(failure) => drop(fate.failure.get_or_insert_with(|| failure.clone())),
            Event::Done => fate.done = true,
            _ => {}
        }
    }

    pub fn disconnected(&mut self, rank: u32) {
        if let Some(fate) = self.ranks.get_mut(rank as usize) {
            fate.connected = false;
        }
    }

    pub fn exited(&mut self, rank: u32, exit: Exit) {
        if let Some(fate) = self.ranks.get_mut(rank as usize) {
            fate.exit.get_or_insert(exit);
        }
    }

    /// Whether any rank has got past loading, and so may have something to save.
    pub fn loaded(&self) -> bool {
        self.ranks.iter().any(|fate| fate.state != State::Loading)
    }

    pub fn verdict(&mut self, now: Instant) -> Option<Ending> {
        let over = self.ranks.iter().all(|fate| fate.exit.is_some() && !fate.connected);
        let ranked = self.ranks.iter().enumerate();
        let Some((blame, rank)) =
            ranked.filter_map(|(rank, fate)| Some((fate.blame()?, rank))).min()
        else {
            self.trouble_since = None;
            return over.then_some(Ok(()));
        };
        // One that never connected may have its last words on their way still.
        let all_heard = over && self.ranks.iter().all(|fate| fate.host.is_some());
        let since = *self.trouble_since.get_or_insert(now);
        let rank = if blame == BYSTANDER { self.vanished(now).unwrap_or(rank) } else { rank };
        (all_heard || now - since >= HEARING).then(|| Err(self.account(rank)))
    }

    /// On another host a rank can die together with the process that would have reported it.
    fn vanished(&self, now: Instant) -> Option<usize> {
        let silent = |fate: &Fate| fate.heard.filter(|heard| now - *heard > HEARING * 2 / 3);
        let unexplained = self
            .ranks
            .iter()
            .enumerate()
            .filter(|(_, fate)| fate.exit.is_none() && fate.failure.is_none() && !fate.done);
        unexplained
            .filter_map(|(rank, fate)| Some((silent(fate)?, rank)))
            .min()
            .map(|(_, rank)| rank)
    }

    fn account(&self, rank: usize) -> Failure {
        let fate = &self.ranks[rank];
        if let Some(failure) = fate.failure.as_ref().filter(|failure| failure.code == 2) {
            return failure.clone();
        }
        let several_hosts = self.ranks.iter().any(|f| f.host.is_some() && f.host != fate.host);
        let who = match &fate.host {
            Some(host) if several_hosts => format!("rank {rank} on {host}"),
            _ => format!("rank {rank}"),
        };
        let (place, remedy) = (fate.place(), &self.memory_remedy);
        let output: String = fate.output.iter().map(|line| format!("\n  {line}")).collect();
        let output = if output.is_empty() { output } else { format!("; its last output:{output}") };
        let message = match (&fate.failure, fate.exit) {
            (Some(failure), _) => format!("{who} failed {place}: {failure}"),
            (_, Some(Exit::OutOfMemory)) => {
                format!("{who} ran out of memory {place}, and the kernel killed it (SIGKILL)")
            }
            (_, Some(Exit::Signal(SIGKILL))) => format!(
                "{who} was killed by SIGKILL {place}\nIf nobody sent that, a memory limit is the \
                 usual cause: {remedy}"
            ),
            (_, Some(Exit::Signal(signal))) => {
                let name = signal_name(signal).map_or(format!("signal {signal}"), String::from);
                format!("{who} was killed by {name} {place}{output}")
            }
            (_, Some(Exit::Code(code))) => format!("{who} exited with code {code} {place}{output}"),
            (_, Some(Exit::Unreachable) | None) => {
                format!("{who} stopped answering {place}: it was killed, or its host is cut off")
            }
        };
        if tells_of_memory(&message) && !message.contains("micro_batch") {
            return Failure::run(format!("{message}\nTo need less memory, {remedy}"));
        }
        Failure::run(message)
    }
}

impl Fate {
    /// Lower is likelier to be the cause; `None` is no trouble at all.
    fn blame(&self) -> Option<u8> {
        match (&self.failure, self.exit) {
            (Some(failure), _) if failure.message.starts_with(SECOND_HAND) => Some(BYSTANDER),
            (Some(_), _) => Some(1),
            // A clean exit is judged once everything that the rank sent has been read.
            (None, Some(Exit::Code(0))) if self.done || self.connected => None,
            (None, Some(Exit::Code(_))) => Some(2),
            (None, Some(_)) => Some(0),
            (None, None) => None,
        }
    }

    fn place(&self) -> String {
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

    fn training() -> Fates {
        let mut fates = Fates::new(3, "lower train.micro_batch".into());
        for rank in 0..3 {
            let activity = Activity { step: 7, module: Some("h.1.mlp".into()), waiting: None };
            fates.observe(
                rank,
                &Event::Status(Status { state: State::Training, ..Status::default() }),
            );
            fates.observe(rank, &Event::Activity(activity));
        }
        fates
    }

    fn fail(fates: &mut Fates, rank: u32, failure: Failure) {
        fates.observe(rank, &Event::Failed(failure));
        fates.exited(rank, Exit::Code(1));
    }

    fn failure(mut fates: Fates) -> Failure {
        let now = Instant::now();
        fates.verdict(now).or_else(|| fates.verdict(now + HEARING)).unwrap().unwrap_err()
    }

    #[test]
    fn the_cause_is_blamed_even_when_a_peer_speaks_first() {
        let mut fates = training();
        fail(&mut fates, 0, Failure::run(format!("{SECOND_HAND}: reset")));
        assert_eq!(fates.verdict(Instant::now()), None);
        fates.exited(2, Exit::Signal(11));
        let expected = "rank 2 was killed by SIGSEGV in step 7, last seen in module h.1.mlp";
        assert_eq!(failure(fates), Failure::run(expected));
    }

    #[test]
    fn every_way_of_running_out_of_memory_gets_the_remedy() {
        let ways: [fn(&mut Fates); 4] = [
            |fates| fates.exited(1, Exit::OutOfMemory),
            |fates| fates.exited(1, Exit::Signal(SIGKILL)),
            |fates| fail(fates, 1, Failure::run("CUDA out of memory. Tried to allocate 2 GiB")),
            |fates| {
                fates.observe(1, &Event::Log("memory allocation of 800 bytes failed".into()));
                fates.exited(1, Exit::Signal(6));
            },
        ];
        for way in ways {
            let mut fates = training();
            way(&mut fates);
            let message = failure(fates).message;
            assert!(message.starts_with("rank 1 ") && message.ends_with("train.micro_batch"));
        }
    }

    #[test]
    fn a_usage_error_stays_as_it_is() {
        let mut fates = training();
        fail(&mut fates, 1, Failure::usage("train.toml:3: no such module"));
        assert_eq!(failure(fates), Failure::usage("train.toml:3: no such module"));
    }

    #[test]
    fn a_run_ends_well_only_if_every_rank_said_so() {
        for (said, well) in [(3, true), (2, false)] {
            let mut fates = training();
            (0..said).for_each(|rank| fates.observe(rank, &Event::Done));
            (0..3).for_each(|rank| fates.exited(rank, Exit::Code(0)));
            let now = Instant::now();
            let verdict = fates.verdict(now).or_else(|| fates.verdict(now + HEARING));
            assert_eq!(verdict.unwrap().is_ok(), well);
        }
    }
}
