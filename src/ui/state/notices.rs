//! What became of the user's commands: pending, then done or refused.

use crate::protocol::Outcome;

/// How many ticks a success stays on screen. A refusal stays until the next key.
const LIFE: u32 = 32;

pub enum Notice<'a> {
    Pending(&'a str),
    Done(&'a str),
    Refused(&'a str),
}

/// One key's commands, which are answered one by one and reported together.
#[derive(Default)]
struct PendingAction {
    label: String,
    tickets: Vec<u64>,
    /// Whether the screen does the action itself, so that the run's end cannot cut it short.
    local: bool,
    answers: Vec<String>,
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Notices {
    issued: u64,
    pending: Vec<PendingAction>,
    last: Option<Result<String, String>>,
    life: u32,
}

impl Notices {
    /// Gives a ticket for each of the requests that the label stands for.
    pub fn open(&mut self, label: String, requests: usize, local: bool) -> Vec<u64> {
        let tickets: Vec<_> = (self.issued..).take(requests).collect();
        self.issued += requests as u64;
        let action = PendingAction { label, tickets: tickets.clone(), local, ..Default::default() };
        self.pending.push(action);
        tickets
    }

    /// The tickets that the run has yet to answer.
    pub fn sent(&self) -> Vec<u64> {
        let sent = self.pending.iter().filter(|action| !action.local);
        sent.flat_map(|action| action.tickets.clone()).collect()
    }

    /// `shown` says that the answer's text has a place of its own on screen.
    pub fn answer(&mut self, ticket: u64, outcome: Outcome, shown: bool) {
        let Some(index) = self.pending.iter().position(|e| e.tickets.contains(&ticket)) else {
            return;
        };
        let action = &mut self.pending[index];
        action.tickets.retain(|&waiting| waiting != ticket);
        match outcome {
            Ok(answer) if shown || answer.text.is_empty() => {}
            Ok(answer) => action.answers.push(answer.text),
            Err(failure) => _ = action.refusal.get_or_insert(failure.message),
        }
        if action.tickets.is_empty() {
            let PendingAction { label, answers, refusal, .. } = self.pending.remove(index);
            self.say(match refusal {
                Some(refusal) => Err(format!("{label}: {refusal}")),
                None if answers.is_empty() => Ok(label),
                None => Ok(answers.join("; ")),
            });
        }
    }

    /// A success does not hide a refusal that the user may not have read.
    pub fn say(&mut self, message: Result<String, String>) {
        if message.is_err() || !matches!(self.last, Some(Err(_))) {
            (self.last, self.life) = (Some(message), LIFE);
        }
    }

    pub fn dismiss(&mut self) {
        self.last = None;
    }

    pub fn is_ageing(&self) -> bool {
        matches!(self.last, Some(Ok(_)))
    }

    /// Returns whether a notice has gone.
    pub fn age(&mut self) -> bool {
        self.life = self.life.saturating_sub(1);
        self.last.take_if(|last| last.is_ok() && self.life == 0).is_some()
    }

    pub fn current(&self) -> impl Iterator<Item = Notice<'_>> {
        let last = self.last.iter().map(|last| match last {
            Ok(text) => Notice::Done(text),
            Err(text) => Notice::Refused(text),
        });
        last.chain(self.pending.last().map(|action| Notice::Pending(&action.label)))
    }
}
