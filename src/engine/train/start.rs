//! Brings a rank to its first step.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::prepare::{first_hooks, lay_out};
use super::reporter::Reporter;
use super::{Launch, Saving, Trainer};
use crate::config::HookKind;
use crate::engine::checkpoint::manifest::{Best, Manifest};
use crate::engine::checkpoint::pieces::{self, Pieces};
use crate::engine::checkpoint::{Pretrained, fill_at_random, resume};
use crate::engine::data::{Corpus, Loader, Needs};
use crate::engine::ffi::memory;
use crate::engine::models::corpus_data;
use crate::engine::nn::Role;
use crate::engine::parallel::{Groups, Hardware, RankGrid, Zero};
use crate::engine::partition::layer_schedule;
use crate::engine::probes::Probes;
use crate::error::Failure;
use crate::plan::schedule::instructions;
use crate::protocol::{Event, Progress, RunInfo};

impl<'a> Trainer<'a> {
    pub(super) fn start(launch: &'a Launch, reporter: &'a Reporter) -> Result<Self> {
        let (config, prepared) = (&launch.job.config, &launch.prepared);
        let grid = RankGrid::new(launch.rank, config);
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
        let groups = Rc::new(Groups::join(&launch.rendezvous, grid, &plan, &mut hardware)?);
        reporter.send(Event::Device(hardware.describe()?));
        let probes =
            Probes::new(partition.clone(), hardware.gpu.as_ref(), reporter.activity.clone());
        let level = config.parallel.zero;
        let zero =
            Zero::new(&partition, plan, level, grid, &hardware, groups.clone(), probes.clone())?;
        let counters = manifest.as_ref().map(|manifest| manifest.counters);
        let loader = |data, corpus: Option<&Corpus>| {
            let (inputs, labels) = (grid.stage == 0, grid.stage + 1 == grid.stages);
            let lengths = corpus.and_then(Corpus::chats).is_some();
            Loader::new(data, (hardware.kind, hardware.device), Needs { inputs, labels, lengths })
        };
        let held_out = prepared.inputs.as_ref().and_then(|inputs| inputs.validation.as_ref());
        let is_comparable = |best: &Best| Some(best.data) == held_out.map(Corpus::fingerprint);
        let mut trainer = Self {
            launch,
            config,
            reporter,
            grid,
            loader: loader(data, prepared.inputs.as_ref().map(|inputs| &inputs.corpus)),
            held_out: held_out.map(|corpus| loader(corpus_data(corpus.clone()), Some(corpus))),
            best: manifest.as_ref().and_then(|manifest| manifest.best).filter(is_comparable),
            hardware,
            groups,
            probes,
            codec: None,
            layer_schedule: Vec::new(),
            first_backward_layer: 0,
            counters: counters.unwrap_or_default(),
            resumed_from: counters.map(|counters| counters.step),
            saving: Saving::new(launch, manifest.as_ref(), tree, zero.plan.digest())?,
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
        let model = model.unwrap_or_else(|| trainer.partition.tree.nodes[0].type_name.clone());
        trainer.send_once(Event::Run(RunInfo { model: Some(model), ..RunInfo::default() }));
        trainer.log_layout();
        trainer.link_earlier_best();
        let checkpoint = prepared.checkpoint.as_ref().zip(manifest.as_ref());
        trainer.load(checkpoint.map(|(dir, manifest)| trainer.open(dir, manifest)).transpose()?)?;
        trainer.zero.start()?;
        trainer.follow_plan()?;
        for (kind, nodes) in first_hooks(config, &trainer.partition)? {
            trainer.set_user_hooks(kind, &nodes, true);
        }
        trainer.hooks_changed()?;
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
        let stages = self.partition.stages.iter().filter(|_| self.grid.stages > 1);
        for (stage, layers) in stages.enumerate() {
            let ends = uses(layers.start).next().zip(uses(layers.end - 1).next_back());
            lines.extend(ends.map(|(first, last)| format!("stage {stage} runs {first} to {last}")));
        }
        lines.into_iter().for_each(|line| self.send_once(Event::Log(line)));
    }

    /// Opens a checkpoint, once its files are checked and every host has found the same one.
    fn open(&self, dir: &Path, manifest: &Manifest) -> Result<Pieces> {
        let steps = self.groups.world.exchange(manifest.counters.step as f64)?;
        if let Some(rank) = steps.iter().position(|&step| step != steps[0]) {
            bail!(Failure::usage(format!(
                "rank 0 resumes from step {} and rank {rank} from step {}; copy the latest \
                 checkpoint to every host, or keep checkpoints on a disk that they share",
                steps[0], steps[rank]
            )));
        }
        pieces::verify(dir, manifest, self.grid.rank(), self.config.ranks())?;
        let settings = resume::settings(self.config, self.launch.prepared.inputs.as_ref());
        manifest.changes(&settings).into_iter().for_each(|line| self.send_once(Event::Log(line)));
        Ok(Pieces::open(dir, manifest)?)
    }

    fn load(&mut self, pieces: Option<Pieces>) -> Result<(), Failure> {
        let (config, tree) = (self.config, &self.partition.tree);
        let (model, has_base) = (
            self.launch.prepared.inputs.as_ref().map(|it| &it.model),
            self.launch.prepared.base.is_some(),
        );
        let files = model
            .map(|it| &it.weights)
            .filter(|it| !it.is_empty() && (pieces.is_none() || has_base));
        let pretrained = files.map(|files| Pretrained::open(files, tree)).transpose()?;
        let adapter = model.and_then(|it| it.spec.lora.as_ref()?.weights.as_ref());
        let adapter = adapter.map(|file| Pretrained::open_adapter(file, tree)).transpose()?;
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
            let parameter = &tree.parameters[id];
            let pieces = pieces.as_ref().filter(|_| parameter.role.is_saved(has_base));
            match (pieces, if parameter.role == Role::Adapter { &adapter } else { &pretrained }) {
                (Some(pieces), _) => pieces.fill(parameter, &config.optimizer, weight)?,
                (None, Some(files)) => files.fill(parameter, weight)?,
                (None, None) => fill_at_random(parameter, config.train.seed, weight),
            }
            done += 4 * weight.master.numel() as u64;
            let due = shown.unwrap_or(began).elapsed() > Duration::from_millis(100);
            if self.grid.rank() == 0 && (due || done == total && shown.is_some()) {
                shown = Some(Instant::now());
                let (label, total) = ("loading weights".into(), Some(total));
                self.reporter.send(Event::Progress(Progress { label, done, total }));
            }
        }
        Ok(())
    }

    /// Rebuilds all that follows from the shard plan, once every rank is known to have the same.
    pub(super) fn follow_plan(&mut self) -> Result<()> {
        let (plan, parallel, grid) = (&self.zero.plan, &self.config.parallel, self.grid);
        // The top 52 bits fit a float exactly.
        let digests = self.groups.world.exchange((plan.digest() >> 12) as f64)?;
        if let Some(rank) = digests.iter().position(|&digest| digest != digests[0]) {
            let remedy = "give every host the same config and model";
            bail!("ranks 0 and {rank} have different shard plans; {remedy}");
        }
        self.first_backward_layer = self.partition.first_backward_layer(plan);
        let layers = self.partition.stages[grid.stage as usize].clone();
        let backward = layers.start.max(self.first_backward_layer)..layers.end;
        let micro_batches = self.config.micro_batches();
        let list = instructions(parallel.schedule, grid.stage, grid.stages, micro_batches);
        self.layer_schedule =
            layer_schedule(&list, layers.clone(), backward, &self.zero.units, plan, parallel);

        let edge = |layer: usize| self.partition.layers[layer].uses[0];
        let (first, last) = (edge(layers.start), edge(layers.end - 1));
        let (has_previous, has_next) = (grid.stage > 0, grid.stage + 1 < grid.stages);
        let wanted = [
            (first, HookKind::Receive, has_previous),
            (last, HookKind::Send, has_next),
            (last, HookKind::Receive, has_next && self.first_backward_layer < layers.end),
            (first, HookKind::Send, has_previous && self.first_backward_layer < layers.start),
        ];
        for (node, kind, _) in wanted {
            self.probes.recorder().hooks.set(node, kind, wanted.contains(&(node, kind, true)));
        }
        self.reporter.send(Event::Modules(self.partition.module_infos(plan)));
        Ok(())
    }
}
