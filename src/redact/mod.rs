//! Takes secrets out of text before it is stored or sent.

mod names;
mod scan;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::env;
use std::sync::{LazyLock, OnceLock};

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

pub use self::names::MARK;
use crate::error::Failure;
use crate::protocol::{Compilation, Event};

/// The shortest known secret to redact. A shorter value would also match ordinary text.
const SHORTEST_KNOWN: usize = 6;

static OWN: LazyLock<Redactor> = LazyLock::new(|| {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = env::vars_os().map(|(name, value)| (text(name), text(value)));
    let (of_job, mut arguments) = JOINED.get().cloned().unwrap_or_default();
    arguments.extend(env::args_os().map(text));
    Redactor::new(variables.chain(of_job), &arguments)
});

/// The variables and the arguments of a job that this process did not start.
static JOINED: OnceLock<(BTreeMap<String, String>, Vec<String>)> = OnceLock::new();

static COLOURS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[[0-9;]*m").expect("it is valid"));

struct Redactor {
    /// Values that are secret wherever they appear.
    known: Vec<String>,
}

/// Call this before anything is redacted.
pub fn learn_secrets_of(variables: &BTreeMap<String, String>, arguments: &[String]) {
    let _ = JOINED.set((variables.clone(), arguments.into()));
}

/// Another process's arguments, without the secrets that they or its variables hold.
pub fn words_of(variables: &BTreeMap<String, String>, arguments: &[String]) -> Vec<String> {
    let redactor = Redactor::new(variables.clone().into_iter(), arguments);
    arguments.iter().map(|word| redactor.text(word).into()).collect()
}

/// Redacts every string in a value.
pub fn json(value: &mut Value) {
    OWN.json("", value);
}

/// The secrets in this process's environment and arguments.
pub fn known_secrets() -> &'static [String] {
    &OWN.known
}

pub fn text(text: &str) -> Cow<'_, str> {
    OWN.text(text)
}

/// Redacts the lines of one stream, in which a private key may span many.
#[derive(Default)]
pub struct Lines {
    in_private_key: bool,
}

impl Lines {
    pub fn redact<'a>(&mut self, line: &'a str) -> Cow<'a, str> {
        let content = line.trim_end();
        // A logger may put a prefix before each line of the key.
        let last_word = content.rsplit(' ').next().unwrap_or_default();
        let is_base64 = last_word.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c));
        if self.in_private_key && is_base64 && !last_word.is_empty() {
            let before = text(&content[..content.len() - last_word.len()]);
            return format!("{before}{MARK}{}", &line[content.len()..]).into();
        }
        if !content.is_empty() {
            self.in_private_key = content.contains("-----BEGIN")
                && !content.contains("-----END")
                && content.ends_with("PRIVATE KEY-----");
        }
        text(line)
    }
}

pub fn failure(failure: &mut Failure) {
    OWN.in_place(&mut failure.message);
}

/// Redacts every recorded field that holds free text.
pub fn event(event: &mut Event) {
    match event {
        Event::Log(line) => OWN.in_place(line),
        Event::Failed(cause) => failure(cause),
        Event::Progress(progress) => OWN.in_place(&mut progress.label),
        // Facts are redacted as JSON, so that a new kind of fact needs no code here.
        Event::Fact(fact) => {
            let mut value = serde_json::json!(fact);
            OWN.json("", &mut value);
            let as_text = |_| Event::Log(value.to_string());
            *event = Deserialize::deserialize(&value).map_or_else(as_text, Event::Fact);
        }
        Event::Compilation(Compilation { graphs, breaks, .. }) => {
            breaks.iter_mut().for_each(|it| OWN.in_place(&mut it.reason));
            let sources = breaks.iter_mut().filter_map(|it| it.source.as_mut());
            let frames = graphs.iter_mut().map(|it| &mut it.function).chain(sources);
            frames.for_each(|frame| OWN.in_place(&mut frame.file));
        }
        Event::Scalars(scalars) => scalars.iter_mut().for_each(|it| OWN.in_place(&mut it.name)),
        Event::Kernels(kernels) => kernels.unavailable.iter_mut().for_each(|it| OWN.in_place(it)),
        Event::Run(run) => {
            let origins = run.origins.iter_mut().flat_map(|origins| origins.values_mut());
            origins
                .chain(&mut run.model)
                .chain(&mut run.command)
                .for_each(|text| OWN.in_place(text));
            run.config.iter_mut().for_each(|config| OWN.json("", config));
        }
        _ => {}
    }
}

impl Redactor {
    fn new(variables: impl Iterator<Item = (String, String)>, arguments: &[String]) -> Self {
        let mut known = Vec::new();
        let found_in = |text: &str| -> Vec<String> {
            scan::secrets(text).into_iter().map(|range| text[range].to_owned()).collect()
        };
        for (name, value) in variables {
            if names::secrecy_of_variable(&name).is_some_and(|secrecy| secrecy.covers(&value)) {
                // Output is redacted line by line.
                known.extend(value.lines().map(|line| line.trim().to_owned()));
            }
            known.extend(found_in(&value));
        }
        for (place, argument) in arguments.iter().enumerate() {
            let next = arguments.get(place + 1).filter(|next| !next.starts_with('-'));
            let flag = next.filter(|_| argument.starts_with("--")).map(|v| (&**argument, &**v));
            if let Some((name, value)) = argument.split_once('=').or(flag)
                && !name.contains(' ')
                && names::secrecy(name).is_some_and(|secrecy| secrecy.covers(value))
            {
                known.push(value.to_owned());
            }
            known.extend(found_in(argument));
        }
        known.retain(|secret| secret.len() >= SHORTEST_KNOWN && !MARK.contains(secret.as_str()));
        known.sort();
        known.dedup();
        Self { known }
    }

    /// Redacts text. Colour codes can split a name from its value, so they may be removed too.
    fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let redacted = self.without_secrets(text);
        if redacted.contains('\x1b') {
            let plain = COLOURS.replace_all(&redacted, "");
            if let Cow::Owned(again) = self.without_secrets(&plain)
                && again != plain
            {
                return again.into();
            }
        }
        redacted
    }

    fn without_secrets<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut ranges = scan::secrets(text);
        for secret in self.known.iter().filter(|secret| text.contains(secret.as_str())) {
            ranges.extend(text.match_indices(secret.as_str()).map(|(at, _)| at..at + secret.len()));
        }
        if ranges.is_empty() {
            return text.into();
        }
        ranges.sort_by_key(|range| range.start);
        let (mut redacted, mut done) = (String::new(), 0);
        for range in ranges {
            if range.start >= done {
                redacted.extend([&text[done..range.start], MARK]);
            }
            done = done.max(range.end);
        }
        (redacted + &text[done..]).into()
    }

    fn in_place(&self, text: &mut String) {
        if let Cow::Owned(redacted) = self.text(text) {
            *text = redacted;
        }
    }

    fn json(&self, key: &str, value: &mut Value) {
        match value {
            Value::String(text) if names::secrecy(key).is_some_and(|it| it.covers(text)) => {
                *text = MARK.into();
            }
            Value::String(text) => self.in_place(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(key, item)),
            Value::Object(table) => table.iter_mut().for_each(|(key, item)| self.json(key, item)),
            _ => {}
        }
    }
}
