//! A rank's training loop. All ranks alternate in lockstep between a step and the same commands.

mod cause;
mod commands;
mod generate;
mod gradient_checks;
mod launch_spec;
mod prepare;
mod rank;
mod report;
mod reporter;
mod saving;
mod start;
mod step;

use std::rc::Rc;

use anyhow::Result;
pub use cause::out_of_memory;
pub use launch_spec::{LAUNCH_VARIABLE, Launch, Prepared};
pub use prepare::{prepare, use_custom_model};
pub use rank::run_rank;

use self::reporter::Reporter;
use super::checkpoint::export::Target;
use super::checkpoint::manifest::Counters;
use super::data::Codec;
use super::data::loader::Loader;
use super::ffi::panics::caught;
use super::parallel::comm::{Groups, RankCoords};
use super::parallel::device::Hardware;
use super::parallel::executor::PassFailure;
use super::parallel::zero::Zero;
use super::partition::Partition;
use super::partition::layer_schedule::LayerSchedule;
use super::probes::Probes;
use crate::config::Config;
use crate::protocol::{Event, State};

pub struct Trainer<'a> {
    launch: &'a Launch,
    config: &'a Config,
    reporter: &'a Reporter,
    coords: RankCoords,
    hardware: Hardware,
    partition: Rc<Partition>,
    groups: Rc<Groups>,
    probes: Probes,
    zero: Zero,
    loader: Loader,
    /// The tokenizer, loaded at the first `generate`.
    codec: Option<Codec>,
    /// `follow_plan` derives this and `first_backward_layer` from the shard plan.
    layer_schedule: LayerSchedule,
    first_backward_layer: usize,
    counters: Counters,
    resumed_from: Option<u64>,
    saving: saving::Saving,
    /// Whether an update is under way, so that weights and counters disagree and must not be saved.
    updating: bool,
    /// Some rank has failed with the weights intact, and all ranks know it.
    aborted: bool,
    /// This rank's own failure, if it had one.
    failure: Option<PassFailure>,
    sampling: report::Sampling,
    commands: commands::CommandQueue,
    gradient_checks: gradient_checks::GradientChecks,
}

impl Trainer<'_> {
    pub fn run(mut self) -> Result<()> {
        let outcome = match caught(|| self.train()) {
            // With no other rank to wait for, a save is possible after any error.
            Err(error) if self.groups.world.size == 1 && !self.updating => {
                self.abort(error);
                caught(|| self.finish())
            }
            trained => trained.and_then(|()| caught(|| self.finish())),
        };
        let Some(PassFailure { error, node }) = self.failure.take() else { return outcome };
        // The supervisor locates the failure by the rank's last state and module, so restore both.
        self.send_status(State::Training);
        self.reporter.activity.set_module(node);
        Err(error)
    }

    fn train(&mut self) -> Result<()> {
        self.send_status(State::Training);
        self.probes.recorder().restart_clock();
        while self.counters.step < self.config.train.steps && !self.commands.stopping {
            self.step()?;
            if self.aborted || self.counters.step == self.config.train.steps {
                break;
            }
            self.save_if_due()?;
            self.apply_commands()?;
        }
        Ok(())
    }

    /// Ends training. Every rank must call it at the same step.
    fn abort(&mut self, error: anyhow::Error) {
        self.failure.get_or_insert(PassFailure { error, node: self.reporter.activity.module() });
        self.aborted = true;
    }

    fn finish(&mut self) -> Result<()> {
        self.catch_up()?;
        self.flush_steps(None);
        self.answer_pending_commands();
        let job = &self.launch.job;
        let mut outcomes = vec![self.save_at_end()?];
        if let Some(dir) = job.export.as_ref().filter(|_| !self.aborted) {
            let id = self.saving.run_id.clone();
            let target = Target { dir, overwrite: job.overwrite, own_run: Some(&id) };
            outcomes.push(self.export(&target)?.map(|line| self.send_once(Event::Log(line))));
        }
        // Two barriers: a rank that exits can fail only its peers' second one, so that error is
        // ignored.
        self.groups.world.sum(&[0.0])?;
        let _ = self.groups.world.sum(&[0.0]);
        let problems: Vec<_> =
            outcomes.into_iter().filter_map(Result::err).map(|it| it.message).collect();
        if !problems.is_empty() && self.aborted {
            // The run's error is the failure that ended it, so this one goes to the log.
            self.send_once(Event::Log(problems.join("\n")));
        }
        anyhow::ensure!(problems.is_empty() || self.aborted, problems.join("\n"));
        Ok(())
    }

    /// Sends an event from rank 0 only, for things that every rank knows.
    fn send_once(&self, event: Event) {
        if self.coords.rank() == 0 {
            self.reporter.send(event);
        }
    }
}
