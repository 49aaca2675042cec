//! Brings a rank to its first step.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::prepare::{first_hooks, lay_out};
use super::reporter::Reporter;
use super::saving::{Saved, Saving};
use super::{Launch, Trainer};
use crate::engine::checkpoint::load::{Pretrained, fill_at_random};
use crate::engine::checkpoint::manifest::Manifest;
use crate::engine::checkpoint::pieces::{self, Pieces};
use crate::engine::checkpoint::resume;
use crate::engine::data::loader::Loader;
use crate::engine::ffi::memory;
use crate::engine::parallel::comm::{Groups, RankCoords};
use crate::engine::parallel::device::Hardware;
use crate::engine::parallel::zero::Zero;
use crate::engine::partition::layer_schedule::layer_schedule;
use crate::engine::probes::Probes;
use crate::engine::probes::hooks::Kind;
use crate::error::Failure;
use crate::plan::schedule::instructions;
use crate::protocol::{Event, Progress, RunInfo};

impl<'a> Trainer<'a> {
    pub fn start(launch: &'a Launch, reporter: &'a Reporter) -> Result<Self> {
        let (config, prepared) = (&launch.job.config, &launch.prepared);
        let coords = RankCoords::new(launch.rank, config);
        let mut hardware = Hardware::open(config, launch.local)?;
        // A program's own data source may draw from libtorch's generator as it is made.
        tch::manual_seed(config.train.seed as i64);
        let (partition, data) = lay_out(config, prepared.inputs.as_ref())?;
        let partition = Rc::new(partition);
        let tree = &partition.tree;
        reporter.activity.name_modules(tree.nodes.iter().map(|node| node.path.clone()).collect());

        let mut plan = partition.shard_plan(config)?;
        let manifest = prepared.checkpoint.as_deref().map(Manifest::read).transpose()?;
        manifest.iter().for_each(|manifest| manifest.restore_trainable(config, tree, &mut plan));
        let groups = Rc::new(Groups::join(&launch.rendezvous, coords, &plan, &mut hardware)?);
        reporter.send(Event::Device(hardware.describe()?));
        let probes = Probes::new(partition.clone(), hardware.gpu(), reporter.activity.clone());
        let zero = Zero::new(
            &partition,
            plan,
            config.parallel.zero,
            coords,
            &hardware,
            groups.clone(),
            probes.clone(),
        )?;
        let counters = manifest.as_ref().map(|manifest| manifest.counters);
        let resumed = counters.map(|counters| Saved { counters, plan_digest: zero.plan.digest() });
        let mut trainer = Self {
            launch,
            config,
            reporter,
            coords,
            loader: Loader::new(data, (hardware.kind, hardware.device), coords.stage == 0),
            hardware,
            groups,
            probes,
            codec: None,
            layer_schedule: Vec::new(),
            first_backward_layer: 0,
            counters: counters.unwrap_or_default(),
            resumed_from: counters.map(|counters| counters.step),
            saving: Saving::new(launch, manifest.as_ref().and_then(Manifest::run_id), resumed)?,
            updating: false,
            aborted: false,
            failure: None,
            sampling: Default::default(),
            commands: Default::default(),
            gradient_checks: Default::default(),
            zero,
            partition,
        };
        let model = prepared.inputs.as_ref().map(|inputs| inputs.model.name.clone());
        let model = model.unwrap_or_else(|| trainer.partition.tree.nodes[0].type_name().into());
        trainer.send_once(Event::Run(RunInfo { model: Some(model), ..RunInfo::default() }));
        trainer.log_layout();
        manifest.iter().try_for_each(|manifest| trainer.verify(manifest))?;
        trainer.load(manifest)?;
        trainer.zero.start()?;
        trainer.follow_plan()?;
        trainer.attach_first_hooks()?;
        memory::release_unused();
        // A barrier, so that the first step's time does not include the slowest rank's loading.
        trainer.groups.world.sum(&[0.0])?;
        Ok(trainer)
    }

    /// Logs the choices that the config left to the engine.
    fn log_layout(&self) {
        let resumed = self.launch.prepared.checkpoint.as_ref();
        let mut lines = Vec::from_iter(self.hardware.backend_correction(&self.launch.job));
        lines.extend(resumed.map(|dir| format!("resuming from {}", dir.display())));
        let uses = |layer: usize| {
            self.partition.layers[layer].uses.iter().map(|&node| self.partition.path(node))
        };
        for (stage, layers) in
            self.partition.stages.iter().enumerate().filter(|_| self.coords.stages > 1)
        {
            let ends = uses(layers.start).next().zip(uses(layers.end - 1).next_back());
            lines.extend(ends.map(|(first, last)| format!("stage {stage} runs {first} to {last}")));
        }
        lines.into_iter().for_each(|line| self.send_once(Event::Log(line)));
    }

    /// Checks the checkpoint's files, and that every host has found the same checkpoint.
    fn verify(&self, manifest: &Manifest) -> Result<()> {
        let Some(dir) = &self.launch.prepared.checkpoint else { return Ok(()) };
        let steps = self.groups.world.exchange(manifest.counters.step as f64)?;
        if let Some(rank) = steps.iter().position(|&step| step != steps[0]) {
            return Err(Failure::usage(format!(
                "rank 0 resumes from step {} and rank {rank} from step {}; copy the latest \
                 checkpoint to every host, or keep checkpoints on a disk that they share",
                steps[0], steps[rank]
            ))
            .into());
        }
        Ok(pieces::verify(dir, manifest, self.coords.rank(), self.config.ranks())?)
    }

    fn load(&mut self, manifest: Option<Manifest>) -> Result<(), Failure> {
        let (prepared, tree) = (&self.launch.prepared, &self.partition.tree);
        let pieces = prepared
            .checkpoint
            .as_ref()
            .zip(manifest.as_ref())
            .map(|(dir, manifest)| Pieces::open(dir, manifest))
            .transpose()?;
        let files = prepared
            .inputs
            .as_ref()
            .map(|inputs| &inputs.model.weights)
            .filter(|files| !files.is_empty() && pieces.is_none());
        let pretrained = files.map(|files| Pretrained::open(files, tree)).transpose()?;
        let settings = resume::settings(self.config, prepared.inputs.as_ref());
        for change in manifest.iter().flat_map(|manifest| manifest.changes(&settings)) {
            self.send_once(Event::Log(change));
        }
        let unused = pretrained.as_ref().map(|files| files.unused(tree)).unwrap_or_default();
        if let Some(first) = unused.first() {
            self.send_once(Event::Log(format!(
                "the model has no place for {} stored tensors, such as `{first}`",
                unused.len()
            )));
        }
        let total = self.zero.weights.values().map(|weight| 4 * weight.master.numel() as u64).sum();
        let (mut done, mut shown) = (0, None::<Instant>);
        let began = Instant::now();
        for (&id, weight) in &mut self.zero.weights {
            match (&pieces, &pretrained) {
                (Some(pieces), _) => {
                    pieces.fill(&tree.parameters[id], &self.config.optimizer, weight)?
                }
                (None, Some(pretrained)) => pretrained.fill(id, weight)?,
                (None, None) => {
                    fill_at_random(&tree.parameters[id], self.config.train.seed, weight)
                }
            }
            done += 4 * weight.master.numel() as u64;
            let due = shown.unwrap_or(began).elapsed() > Duration::from_millis(100);
            if self.coords.rank() == 0 && (due || done == total && shown.is_some()) {
                shown = Some(Instant::now());
                self.reporter.send(Event::Progress(Progress {
                    label: "loading weights".into(),
                    done,
                    total: Some(total),
                }));
            }
        }
        Ok(())
    }

    /// Rebuilds all that follows from the shard plan, once every rank is known to have the same.
    pub(super) fn follow_plan(&mut self) -> Result<()> {
        let (plan, parallel, coords) = (&self.zero.plan, &self.config.parallel, self.coords);
        // The top 52 bits fit a float exactly.
        let digests = self.groups.world.exchange((plan.digest() >> 12) as f64)?;
        if let Some(rank) = digests.iter().position(|&digest| digest != digests[0]) {
            let problem = format!(
                "ranks 0 and {rank} have different shard plans; give every host the same config and model"
            );
            return Err(Failure::run(problem).into());
        }
        self.first_backward_layer = self.partition.first_backward_layer(plan);
        let layers = self.partition.stages[coords.stage as usize].clone();
        let backward = layers.start.max(self.first_backward_layer)..layers.end;
        let list = instructions(
            parallel.schedule,
            coords.stage,
            coords.stages,
            self.config.micro_batches(),
        );
        self.layer_schedule =
            layer_schedule(&list, layers.clone(), backward, &self.zero.units, plan, parallel);

        let edge = |layer: usize| self.partition.layers[layer].uses[0];
        let (first, last) = (edge(layers.start), edge(layers.end - 1));
        let (has_previous, has_next) = (coords.stage > 0, coords.stage + 1 < coords.stages);
        let wanted = [
            (first, Kind::Receive, has_previous),
            (last, Kind::Send, has_next),
            (last, Kind::Receive, has_next && self.first_backward_layer < layers.end),
            (first, Kind::Send, has_previous && self.first_backward_layer < layers.start),
        ];
        for (node, kind, _) in wanted {
            self.probes.recorder().hooks.set(node, kind, wanted.contains(&(node, kind, true)));
        }
        self.reporter.send(Event::Modules(self.partition.module_infos(plan)));
        Ok(())
    }

    fn attach_first_hooks(&mut self) -> Result<()> {
        for (kind, nodes) in first_hooks(self.config, &self.partition)? {
            self.set_user_hooks(kind, &nodes, true);
        }
        self.hooks_changed()
    }
}
