//! A rank's training loop. Every rank takes the same turns: a step, then the same commands.

mod commands;
mod generate;
mod report;
mod start;
mod step;
mod vigil;

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;

use super::Launch;
use super::blueprint::Blueprint;
use super::comm::{Groups, Seat};
use super::device::Hardware;
use super::inputs::Codec;
use super::itinerary::Itinerary;
use super::nn::Data;
use super::probes::Probes;
use super::reporter::Reporter;
use super::storage::manifest::{Counters, Manifest};
use super::storage::{checkpoint, export};
use super::zero::Zero;
use crate::config::{Checkpoint, Config};
use crate::failure::Failure;
use crate::protocol::{Event, Finding, State};

pub struct Trainer<'a> {
    launch: &'a Launch,
    config: &'a Config,
    reporter: &'a Reporter,
    seat: Seat,
    hardware: Hardware,
    blueprint: Rc<Blueprint>,
    groups: Rc<Groups>,
    probes: Probes,
    zero: Zero,
    data: Data,
    /// Loaded for the first `generate`.
    codec: Option<Codec>,
    /// These two follow the shard plan.
    itinerary: Itinerary,
    first_backward_layer: usize,
    counters: Counters,
    resumed_from: Option<u64>,
    /// The step and the plan's digest of the last checkpoint.
    saved: Option<(u64, u64)>,
    sampling: report::Sampling,
    orders: commands::Orders,
    vigil: vigil::Vigil,
}

impl Trainer<'_> {
    pub fn run(mut self) -> Result<()> {
        self.announce(State::Training);
        self.probes.recorder().restart_clock();
        while self.counters.step < self.config.train.steps && !self.orders.stopping {
            self.step()?;
            self.save_if_due()?;
            if self.counters.step < self.config.train.steps {
                self.obey()?;
            }
        }
        self.finish()
    }

    /// A full disk must not end a run that could be saved later.
    fn save_if_due(&mut self) -> Result<()> {
        let (step, config) = (self.counters.step, self.config);
        let due = |settings: &&Checkpoint| {
            step.is_multiple_of(settings.every) && step < config.train.steps
        };
        let Some(settings) = config.checkpoint.as_ref().filter(due) else { return Ok(()) };
        let outcome = self.save(settings)?;
        self.announce(State::Training);
        self.probes.recorder().restart_clock();
        let kind = String::from("checkpoint_failed");
        self.tell(match outcome {
            Ok(_) => Event::Cleared { kind },
            Err(failure) => Event::Finding(Finding {
                kind,
                module: None,
                rank: None,
                message: format!(
                    "Step {step} was not saved: {failure}. The earlier checkpoints are whole."
                ),
                remedy: Some("Make room, then ask for a `checkpoint`.".into()),
            }),
        });
        Ok(())
    }

    fn save(&mut self, settings: &Checkpoint) -> Result<Result<PathBuf, Failure>> {
        let state = (self.counters.step, self.zero.plan.digest());
        if self.saved == Some(state) {
            return Ok(Ok(super::storage::manifest::folder(&settings.dir, state.0)));
        }
        self.announce(State::Saving);
        let tree = &self.blueprint.tree;
        let manifest = Manifest::new(self.counters, self.config, tree, &self.zero.plan);
        let outcome =
            checkpoint::save(settings, &manifest, tree, &self.zero, self.seat, &self.groups.world)?;
        if let Ok(folder) = &outcome {
            self.saved = Some(state);
            self.tell(Event::Log(format!("saved {}", folder.display())));
        }
        Ok(outcome)
    }

    fn finish(mut self) -> Result<()> {
        self.flush_steps(None);
        self.answer_the_waiting();
        let saved =
            self.config.checkpoint.as_ref().map(|settings| self.save(settings)).transpose()?;
        if let Some(dir) = &self.launch.job.export {
            self.announce(State::Saving);
            let model = self.launch.prepared.inputs.as_ref().map(|inputs| &inputs.model);
            export::export(
                dir,
                model,
                &self.blueprint.tree,
                &self.zero,
                self.seat,
                &self.groups.world,
            )?;
            self.tell(Event::Log(format!("exported the weights to {}", dir.display())));
        }
        // A rank's exit breaks what its peers still have open. None leaves before all are past
        // the first of these, so only the second can break.
        self.groups.world.sum(&[0.0])?;
        let _ = self.groups.world.sum(&[0.0]);
        Ok(saved.transpose().map(drop)?)
    }

    /// Sends what all ranks know, once.
    fn tell(&self, event: Event) {
        if self.seat.rank() == 0 {
            self.reporter.send(event);
        }
    }
}
