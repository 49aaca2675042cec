//! When a run saves a checkpoint or exports its weights.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use super::{Launch, Saving, Trainer};
use crate::config::{ExportDtype, Init};
use crate::engine::checkpoint::export::{self, Target};
use crate::engine::checkpoint::folders::{self, Destination, Retention};
use crate::engine::checkpoint::manifest::{self, Manifest, SavedBy, SavedParameter};
use crate::engine::checkpoint::{Companions, RankState, resume, save};
use crate::engine::data::ADAPTER_SETTINGS;
use crate::engine::nn::Tree;
use crate::engine::parallel::moment_count;
use crate::error::Failure;
use crate::host::unix_ns;
use crate::protocol::{Event, Fact, State};

impl Saving {
    /// `resumed` is the checkpoint that the run starts from.
    pub(super) fn new(
        launch: &Launch,
        resumed: Option<&Manifest>,
        tree: &Tree,
        plan: u64,
    ) -> Result<Self, Failure> {
        let model =
            launch.prepared.inputs.as_ref().filter(|_| launch.rank == 0).map(|it| &it.model);
        let mut companions = model.map(Companions::of).transpose()?.unwrap_or_default();
        if let Some(lora) = model.and_then(|model| model.spec.lora.as_ref()) {
            let given = &launch.job.config.model;
            let base = given.source.as_deref().filter(|_| given.init == Init::Pretrained);
            companions.set(ADAPTER_SETTINGS, &export::adapter_settings(lora, tree, base));
        }
        let new_id = || format!("{:016x}", RandomState::new().hash_one(unix_ns()));
        Ok(Self {
            run_id: resumed.and_then(Manifest::run_id).map_or_else(new_id, Into::into),
            overdue: false,
            destination: Destination::of(&launch.job),
            companions,
            last: resumed.map(|manifest| (manifest.counters, plan)),
            last_attempt: Instant::now(),
        })
    }
}

impl Trainer<'_> {
    /// Whether a failure now would lose training that the run is meant to keep.
    pub(super) fn has_unsaved_updates(&self) -> bool {
        let saved = self.saving.last.map_or(0, |(counters, _)| counters.updates);
        self.config.train.save && self.counters.updates > saved
    }

    pub(super) fn last_save_is_old(&self) -> bool {
        let (train, age) = (&self.config.train, self.saving.last_attempt.elapsed());
        train.save && train.save_minutes > 0.0 && age.as_secs_f64() >= 60.0 * train.save_minutes
    }

    /// Saves a periodic checkpoint. A failure is only reported, since a later save may succeed.
    pub(super) fn save_if_due(&mut self) -> Result<()> {
        let step = self.counters.step;
        let counted =
            self.config.checkpoint_table().is_some_and(|it| step.is_multiple_of(it.every));
        if !(counted || self.saving.overdue) || !self.has_unsaved_updates() {
            return Ok(());
        }
        self.save_between_steps(self.retention())
    }

    pub(super) fn save_between_steps(&mut self, retention: Retention) -> Result<()> {
        if let Err(failure) = self.save(retention)? {
            let step = self.counters.step;
            self.send_once(Event::Fact(Fact::Checkpoint { step, error: Some(failure.message) }));
        }
        self.send_status(State::Training);
        self.probes.recorder().restart_clock();
        Ok(())
    }

    pub(super) fn save_at_end(&mut self) -> Result<Result<(), Failure>> {
        let wanted = if self.aborted { self.has_unsaved_updates() } else { self.config.train.save };
        if !wanted || self.saving.last == Some((self.counters, self.zero.plan.digest())) {
            return Ok(Ok(()));
        }
        Ok(self.save(self.retention())?.map(drop))
    }

    fn retention(&self) -> Retention {
        let suspect = self.aborted || self.gradient_checks.skips_in_a_row > 0;
        if suspect { Retention::Suspect } else { Retention::Ordinary }
    }

    pub(super) fn save(&mut self, retention: Retention) -> Result<Result<PathBuf, Failure>> {
        self.catch_up()?;
        self.send_status(State::Saving);
        let Saving { destination, companions, .. } = &self.saving;
        let outcome = save(destination, self.manifest(), companions, retention, self.rank_state())?;
        self.saving.last_attempt = Instant::now();
        if let Ok(folder) = &outcome {
            self.saving.last = Some((self.counters, self.zero.plan.digest()));
            self.send_once(Event::Log(format!("saved {}", folder.display())));
            self.send_once(Event::Fact(Fact::Checkpoint { step: self.counters.step, error: None }));
        }
        Ok(outcome)
    }

    /// Exports the weights, and returns a line that tells the user so.
    pub(super) fn export(
        &self,
        target: &Target,
        dtype: Option<ExportDtype>,
    ) -> Result<Result<String, Failure>> {
        self.send_status(State::Saving);
        let (mut manifest, step) = (self.manifest(), self.counters.step);
        manifest.export_dtype = dtype.unwrap_or(manifest.export_dtype);
        let outcome =
            export::from_ranks(target, &manifest, &self.saving.companions, self.rank_state())?;
        Ok(outcome.map(|folders| format!("exported the weights of step {step} to {folders}")))
    }

    fn rank_state(&self) -> RankState<'_> {
        let (tree, world) = (&self.partition.tree, &self.groups.world);
        RankState {
            tree,
            zero: &self.zero,
            grid: self.grid,
            world,
            base: self.launch.prepared.base.as_ref(),
        }
    }

    fn manifest(&self) -> Manifest {
        let prepared = &self.launch.prepared;
        let parameters = self.partition.tree.parameters.iter().zip(&self.zero.plan.entries);
        let saved = parameters.enumerate().filter(|&(id, _)| self.rank_state().saves(id));
        let parameters = saved.map(|(_, (parameter, entry))| {
            let (shape, trainable) = (parameter.shape.clone(), entry.trainable);
            (parameter.name().into(), SavedParameter { shape, trainable })
        });
        Manifest {
            format: manifest::FORMAT.into(),
            counters: self.counters,
            ranks: self.config.ranks(),
            moments: moment_count(&self.config.optimizer),
            run: Some(SavedBy {
                id: self.saving.run_id.clone(),
                config: folders::recorded_config(&self.launch.job),
                name: self.launch.job.name.clone(),
                saved_at_ns: unix_ns(),
            }),
            model: Some(prepared.identity.clone()),
            settings: resume::settings(self.config, prepared.inputs.as_ref()),
            checksums: Default::default(),
            parameters: parameters.collect(),
            export_dtype: prepared.export_dtype,
            best: self.best,
            base: prepared.base.clone(),
        }
    }
}
