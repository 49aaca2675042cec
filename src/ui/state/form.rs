//! Dialogs that take text and choices.

use crossterm::event::{Event, KeyCode, KeyEvent};
use tui_input::Input;
use tui_input::backend::crossterm::to_input_request;

use super::Scroll;
use crate::protocol::{Generate, Outcome};

const SAMPLES_KEPT: usize = 20;

pub enum Field {
    Text(Input),
    Choice { options: Vec<String>, chosen: usize },
}

impl Field {
    pub fn text(value: &str) -> Self {
        Self::Text(Input::new(value.into()))
    }

    pub fn choice(options: &[impl ToString], chosen: usize) -> Self {
        Self::Choice { options: options.iter().map(ToString::to_string).collect(), chosen }
    }
}

#[derive(Default)]
pub struct Form {
    pub fields: Vec<(&'static str, Field)>,
    pub focus: usize,
}

impl Form {
    pub fn new(fields: Vec<(&'static str, Field)>) -> Self {
        Self { fields, focus: 0 }
    }

    /// The value of a field, or empty if the form has no such field.
    pub fn value(&self, label: &str) -> &str {
        match self.fields.iter().find(|(name, _)| *name == label) {
            Some((_, Field::Text(input))) => input.value(),
            Some((_, Field::Choice { options, chosen })) => &options[*chosen],
            None => "",
        }
    }

    pub fn move_focus(&mut self, forward: bool) {
        self.focus = turn(self.focus, self.fields.len(), forward);
    }

    pub fn edit(&mut self, key: KeyEvent) {
        match (&mut self.fields[self.focus].1, key.code) {
            (Field::Text(input), _) => {
                to_input_request(&Event::Key(key)).map(|request| input.handle(request));
            }
            (Field::Choice { options, chosen }, KeyCode::Left | KeyCode::Char('h')) => {
                *chosen = turn(*chosen, options.len(), false);
            }
            (Field::Choice { options, chosen }, KeyCode::Right | KeyCode::Char('l' | ' ')) => {
                *chosen = turn(*chosen, options.len(), true);
            }
            _ => {}
        }
    }
}

/// The next or previous of `count` places in a ring.
pub fn turn(place: usize, count: usize, forward: bool) -> usize {
    (place + if forward { 1 } else { count - 1 }) % count
}

pub struct Sample {
    pub step: u64,
    pub prompt: String,
    pub outcome: Option<Outcome>,
    ticket: u64,
}

/// The generate panel, which keeps its settings and samples while it is closed.
#[derive(Default)]
pub struct Sampler {
    pub form: Form,
    /// The generated samples, newest first.
    pub samples: Vec<Sample>,
    pub scroll: Scroll,
}

impl Sampler {
    pub fn prepare(&mut self, sharded: bool, trains_on_chats: bool) {
        if self.form.fields.is_empty() {
            self.form = Form::new(vec![
                ("prompt", Field::text("")),
                ("tokens", Field::choice(&[8, 16, 32, 64, 128, 256], 2)),
                ("temperature", Field::choice(&["greedy", "0.5", "0.8", "1.0"], 0)),
            ]);
            let form = ("as", Field::choice(&["chat", "text"], 0));
            self.form.fields.extend(trains_on_chats.then_some(form));
            let weights = ("weights", Field::choice(&["gathered", "sharded"], 0));
            self.form.fields.extend(sharded.then_some(weights));
        }
    }

    pub fn request(&self) -> Generate {
        Generate {
            prompt: self.form.value("prompt").into(),
            tokens: self.form.value("tokens").parse().unwrap_or_default(),
            temperature: self.form.value("temperature").parse().unwrap_or_default(),
            sharded: self.form.value("weights") == "sharded",
            chat: self.form.value("as") == "chat",
        }
    }

    pub fn expect(&mut self, ticket: u64, step: u64) {
        let prompt = self.form.value("prompt").into();
        self.samples.insert(0, Sample { step, prompt, outcome: None, ticket });
        self.samples.truncate(SAMPLES_KEPT);
        self.scroll = Scroll::default();
    }

    /// Takes an answer. Returns whether it was to one of this panel's requests.
    pub fn answer(&mut self, ticket: u64, outcome: &Outcome) -> bool {
        let sample = self.samples.iter_mut().find(|sample| sample.ticket == ticket);
        sample.map(|sample| sample.outcome = Some(outcome.clone())).is_some()
    }
}
