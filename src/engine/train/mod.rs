//! A rank's training loop. All ranks alternate in lockstep between a step and the same commands.

mod cause;
mod commands;
mod forward_only;
mod generate;
mod gradient_checks;
mod launch_spec;
mod prepare;
mod rank;
mod report;
mod reporter;
mod sampling;
mod saving;
mod start;
mod step;
mod validation;

use std::rc::Rc;
use std::time::Instant;

pub use cause::out_of_memory;
pub use launch_spec::{LAUNCH_VARIABLE, Launch, Prepared};
pub use prepare::{prepare, use_custom_model};
pub use rank::run_rank;

use self::reporter::Reporter;
use super::checkpoint::Companions;
use super::checkpoint::folders::Destination;
use super::checkpoint::manifest::{Best, Counters};
use super::data::{Codec, Loader};
use super::parallel::{Groups, Hardware, PassFailure, RankGrid, Zero};
use super::partition::{LayerSchedule, Partition};
use super::probes::Probes;
use crate::config::Config;
use crate::protocol::Event;

/// The state of a rank. Each file of this folder adds the methods for one of its jobs.
struct Trainer<'a> {
    launch: &'a Launch,
    config: &'a Config,
    reporter: &'a Reporter,
    grid: RankGrid,
    hardware: Hardware,
    partition: Rc<Partition>,
    groups: Rc<Groups>,
    probes: Probes,
    zero: Zero,
    loader: Loader,
    /// The loader of the held-out data, if there is any.
    held_out: Option<Loader>,
    best: Option<Best>,
    /// The tokenizer, loaded at the first `generate`.
    codec: Option<Codec>,
    /// `follow_plan` derives this and `first_backward_layer` from the shard plan.
    layer_schedule: LayerSchedule,
    first_backward_layer: usize,
    counters: Counters,
    resumed_from: Option<u64>,
    saving: Saving,
    /// Whether an update is under way, so that weights and counters disagree and must not be saved.
    updating: bool,
    /// Some rank has failed with the weights intact, and all ranks know it.
    aborted: bool,
    /// This rank's own failure, if it had one.
    failure: Option<PassFailure>,
    sampling: sampling::Sampling,
    commands: CommandQueue,
    gradient_checks: GradientChecks,
}

#[derive(Default)]
struct CommandQueue {
    handled: u64,
    /// How many commands must have been handled before the next step.
    due: u64,
    paused: bool,
    stopping: bool,
    /// The id of a `step` command, which is answered after the next step.
    stepping: Option<u64>,
    /// Each `trace` under way, with the steps that it still wants.
    traces: Vec<(u64, u32)>,
}

struct Saving {
    /// The run's id. Each rank draws its own, but only rank 0's is written anywhere.
    run_id: String,
    /// The ranks have agreed that the last checkpoint is too old.
    overdue: bool,
    destination: Destination,
    companions: Companions,
    /// The counters and the plan's digest of the checkpoint last saved, or resumed from.
    last: Option<(Counters, u64)>,
    last_attempt: Instant,
}

#[derive(Default)]
struct GradientChecks {
    skips_in_a_row: u64,
    /// By parameter: the steps since its last gradient, and whether it has had one.
    idle: Vec<(u64, bool)>,
    reported_idle: Vec<usize>,
}

impl Trainer<'_> {
    /// Ends training. Every rank must call it at the same step.
    fn abort(&mut self, error: anyhow::Error) {
        self.failure.get_or_insert(PassFailure { error, node: self.reporter.activity.module() });
        self.aborted = true;
    }

    /// Sends an event from rank 0 only, for things that every rank knows.
    fn send_once(&self, event: Event) {
        if self.grid.rank() == 0 {
            self.reporter.send(event);
        }
    }
}
