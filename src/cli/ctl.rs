//! `dstop ctl`: everything a key can do, from a script.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Subcommand, ValueHint};
use serde_json::json;

use super::flags::output_file;
use super::output::{print, table};
use crate::client::connection::Client;
use crate::error::Failure;
use crate::export::stacks;
use crate::fs::{is_stdout, is_stream, write_atomically};
use crate::profile::{HookRow, Snapshot};
use crate::protocol::{Answer, ClientRequest, Command, Generate, Source, TRACE_STEPS};
use crate::store::write_snapshot;
use crate::text::printable;
use crate::transport::registry::Registry;
use crate::units;

/// A prefix that keeps clap from reading a run's name as a verb. No name holds this character.
const SHIELD: &str = "/";

#[derive(clap::Args)]
#[command(subcommand_value_name = "VERB", subcommand_help_heading = "Verbs")]
#[command(disable_help_subcommand = true)]
pub struct Args {
    /// The run, as `dstop ls` lists it
    name: String,
    #[command(subcommand)]
    verb: Verb,
    /// Print the answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Verb {
    /// List every hook
    Hooks,
    /// Show every rank's Python stack, with equal ones grouped
    Stacks,
    /// Attach a hook to the modules that match
    Attach {
        /// flops, time, memory, numerics or kernels
        kind: String,
        /// Module paths: `*` stays within a segment, `**` spans any number
        pattern: String,
    },
    /// Detach user hooks from the modules that match
    Detach {
        /// A kind, or `all`
        kind: String,
        /// Module paths: `*` stays within a segment, `**` spans any number
        pattern: String,
    },
    /// Write a snapshot
    Snapshot {
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// Write the next few steps as a trace that Perfetto opens
    Trace {
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
        /// How many steps
        #[arg(long, value_name = "N", default_value_t = TRACE_STEPS)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=100))]
        steps: u32,
    },
    /// Pause after this step
    Pause,
    /// Take one step, then pause
    Step,
    /// Go on training
    Resume,
    /// Gather the weights and take ZeRO-3's hooks off
    Unshard,
    /// Shard the weights and put ZeRO-3's hooks back
    Reshard,
    /// Sample from the model as it is now
    Generate {
        prompt: String,
        /// How many new tokens at most
        #[arg(long, value_name = "N", default_value_t = 32)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        tokens: u32,
        /// 0 always takes the likeliest token
        #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = temperature)]
        temperature: f64,
        /// Leave ZeRO-3's hooks on: slow, but needs no room for the whole model
        #[arg(long)]
        sharded: bool,
        /// Take the prompt as a user's message, and put it through the chat template
        #[arg(long)]
        chat: bool,
    },
    /// Stop training the parameters that match
    Freeze { pattern: String },
    /// Train the parameters that match
    Unfreeze { pattern: String },
    /// Save a checkpoint now
    Checkpoint,
    /// Finish the step, save, and end the run
    Stop,
}

pub fn run(Args { name, verb, json }: Args) -> Result<(), Failure> {
    let connect = || Client::connect(name.strip_prefix(SHIELD).unwrap_or(&name));
    let command = match verb {
        Verb::Hooks if json => return print(&format!("{:#}\n", json!(connect()?.hooks()?))),
        Verb::Hooks => return print(&hook_table(connect()?.hooks()?)),
        Verb::Stacks => return print_stacks(&*connect()?.snapshot()?, json),
        Verb::Snapshot { file } => {
            write_snapshot(&output_file(&file)?, &*connect()?.snapshot()?)?;
            return print_written(&file, json);
        }
        Verb::Trace { file, steps } => {
            let path = output_file(&file)?;
            trace(connect()?, &path, steps)?;
            return print_written(&path, json);
        }
        Verb::Attach { kind, pattern } => Command::Attach { kind, pattern },
        Verb::Detach { kind, pattern } => Command::Detach { kind, pattern },
        Verb::Pause => Command::Pause,
        Verb::Step => Command::Step,
        Verb::Resume => Command::Resume,
        Verb::Unshard => Command::Unshard,
        Verb::Reshard => Command::Reshard,
        Verb::Generate { prompt, tokens, temperature, sharded, chat } => {
            Command::Generate(Generate { prompt, tokens, temperature, sharded, chat })
        }
        Verb::Freeze { pattern } => Command::Freeze { pattern },
        Verb::Unfreeze { pattern } => Command::Unfreeze { pattern },
        Verb::Checkpoint => Command::Checkpoint,
        Verb::Stop => Command::Stop,
    };
    print_answer(&connect()?.request(&ClientRequest::Command { ticket: 0, command })?, json)
}

fn print_stacks(snapshot: &Snapshot, json: bool) -> Result<(), Failure> {
    if snapshot.source == Some(Source::Engine) {
        return Err(Failure::run(
            "this run does not offer `stacks`, since its ranks run no Python",
        ));
    }
    let text = match &snapshot.stacks[..] {
        groups if json => return print(&format!("{:#}\n", json!(groups))),
        [] => "no process of the job has imported torch yet".into(),
        groups => {
            Vec::from_iter(stacks::lines(groups).iter().map(|line| printable(line))).join("\n")
        }
    };
    print(&(text + "\n"))
}

fn trace(client: Client, file: &Path, steps: u32) -> Result<(), Failure> {
    let request =
        |file: &Path| client.request(&ClientRequest::Trace { ticket: 0, file: file.into(), steps });
    if !is_stream(file) {
        return request(file).map(drop);
    }
    // Use a temporary file: the supervisor has other streams, and must not wait on a pipe.
    let folder = Registry::open()?.temporary_folder()?;
    let draft = folder.path().join("trace.json");
    request(&draft)?;
    write_atomically(file, |stream| io::copy(&mut File::open(&draft)?, stream).map(drop))
}

/// Reports the file, unless it went to standard output, where a pipe must get the file alone.
fn print_written(file: &Path, json: bool) -> Result<(), Failure> {
    if is_stdout(file) {
        return Ok(());
    }
    print_answer(&Answer::new(format!("wrote {}", file.display())), json)
}

/// Prefixes a run name that is also a verb (as from `resume.toml`), or clap would parse the verb.
pub fn shield_name(words: &mut [OsString]) {
    let is_verb = |word: &OsString| word.to_str().is_some_and(Verb::has_subcommand);
    let mut plain = words.iter_mut().filter(|word| *word != "--json");
    if let (Some(name), Some(verb)) = (plain.next(), plain.next())
        && is_verb(name)
        && is_verb(verb)
    {
        *name = format!("{SHIELD}{}", name.display()).into();
    }
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    let value = text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0);
    value.ok_or("expected a number, 0 or more")
}

fn print_answer(answer: &Answer, json: bool) -> Result<(), Failure> {
    if json {
        return print(&format!("{}\n", json!(answer)));
    }
    print(&answer.text.lines().map(|line| format!("{}\n", printable(line))).collect::<String>())
}

fn hook_table(hooks: Vec<HookRow>) -> String {
    let unknown = || "–".to_owned();
    let row = |hook: HookRow| {
        let info = std::sync::Arc::unwrap_or_clone(hook.info);
        let origin: Vec<_> = [info.function, info.source].into_iter().flatten().collect();
        [
            info.kind,
            if info.module.is_empty() { "(root)".into() } else { info.module },
            format!("{:?}", info.owner).to_lowercase(),
            hook.calls.map_or_else(unknown, |calls| calls.to_string()),
            hook.cost_ns.map_or_else(unknown, units::duration),
            origin.join(" at "),
        ]
    };
    let origin =
        if hooks.iter().any(|hook| hook.info.function.is_some()) { "FUNCTION" } else { "" };
    let headings = ["KIND", "MODULE", "OWNER", ">CALLS", ">COST", origin];
    table(headings, hooks.into_iter().map(row).collect())
}
