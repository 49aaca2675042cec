//! One training step.

use anyhow::Result;

use super::Trainer;
use super::sampling::Unsettled;
use crate::config::HookKind;
use crate::engine::parallel::{Executor, Totals, samples};
use crate::engine::probes::{Readback, Wait};
use crate::protocol::{Phase, Real, Step};

/// What the ranks add up at the end of the passes: the step's only all-reduce over all of them.
/// Every later decision follows from it, and so is the same everywhere.
struct StepSums {
    loss: f64,
    labels: f64,
    packed_tokens: u64,
    squares: f64,
    /// How many commands rank 0 has received.
    commands: u64,
    sample_next: bool,
    op_details_next: bool,
    flops_changed: bool,
    /// Some rank has hooks that run only in sampled steps.
    has_sampled_hooks: bool,
    /// The data or the model failed on some rank.
    failed: bool,
    /// The last checkpoint is too old, by rank 0's clock.
    save_due: bool,
    /// Whether each parameter got a gradient on some rank.
    touched: Vec<bool>,
}

impl Trainer<'_> {
    pub(super) fn step(&mut self) -> Result<()> {
        let (config, step) = (self.config, self.counters.step + 1);
        self.reporter.activity.set_step(step);
        let is_traced = !self.commands.traces.is_empty();
        let depth = self.sampling.depth(step == config.train.steps, is_traced);
        self.probes.recorder().begin_step(depth)?;
        self.probes.recorder().profile_if_due(step, is_traced, self.grid.replica == 0);
        let totals = self.run_passes(self.has_unsaved_updates())?;

        self.probes.phase(Phase::Optimizer, None);
        let sums = self.sum_over_ranks(&totals, depth.sampled)?;
        if sums.failed {
            self.probes.recorder().end_step();
            self.aborted = true;
            return Ok(());
        }
        self.saving.overdue = sums.save_due;
        // The number of labels is known only now, so correct the estimate that backward used.
        let scale = 1.0 / (self.loss_scale() * sums.labels);
        let (loss, norm) = (sums.loss / sums.labels, sums.squares.sqrt() * scale);
        let skipped = !(loss.is_finite() && norm.is_finite());
        let lr = config.optimizer.lr_at(self.counters.updates, config.train.steps);
        let limit = config.train.clip;
        let clip = if limit > 0.0 { (limit / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let updated: Vec<_> = sums.touched.iter().map(|&touched| touched && !skipped).collect();
        let watched = if depth.sampled { self.watched_parameters() } else { Vec::new() };
        self.updating = true;
        self.zero.update(&config.optimizer, lr, 1.0 / (scale * clip), &updated, &watched)?;
        if !skipped {
            self.zero.keep_buffers()?;
        }

        // A command may pause the run, so report this step first. If `memory` or `numerics` hooks
        // did not run in this step, the report and the command both wait for the next step.
        let wanted = sums.flops_changed || sums.commands > self.commands.handled;
        let reported = depth.sampled || (wanted && !sums.has_sampled_hooks);
        let sample = reported.then(|| {
            self.commands.due = sums.commands;
            let gradient_scale = if scale.is_finite() { scale } else { 1.0 };
            self.begin_sample(depth, totals.activations, gradient_scale)
        });
        let recorded = self.probes.recorder().end_step();
        let samples = self.counters.samples + u64::from(config.train.global_batch);
        let corpus = self.launch.prepared.inputs.as_ref().map(|inputs| &inputs.corpus);
        let figures = Step {
            step,
            loss: Some(Real(loss)),
            grad_norm: Some(Real(norm)),
            lr: Some(Real(lr)),
            skipped,
            samples: Some(config.train.global_batch.into()),
            tokens: corpus.map(|it| it.chats().map_or(sums.labels as u64, |_| sums.packed_tokens)),
            epoch: corpus.and_then(|corpus| Some(Real(samples as f64 / corpus.samples? as f64))),
            ..Step::default()
        };
        self.report(Unsettled { step: figures, recorded, sample })?;
        self.sampling.plan_next(sums.sample_next || (wanted && !reported), sums.op_details_next);
        // A skipped step has changed no weight, so a failure during its replay can still save.
        self.updating = !skipped;
        self.check_gradients(step, skipped, sums.labels, &sums.touched)?;

        self.counters.step = step;
        self.counters.updates += u64::from(!skipped);
        self.counters.samples = samples;
        self.updating = false;
        Ok(())
    }

    /// The reciprocal of the step's number of labels, assuming that no label is ignored.
    fn loss_scale(&self) -> f64 {
        (f64::from(self.config.train.global_batch) * f64::from(self.config.seq_len())).recip()
    }

    /// Runs the passes. With `recover`, a data or model failure is deferred to the step's end.
    pub(super) fn run_passes(&mut self, recover: bool) -> Result<Totals> {
        let executor = Executor {
            loss_scale: self.loss_scale(),
            partition: &self.partition,
            config: self.config,
            grid: self.grid,
            groups: &self.groups,
            zero: &mut self.zero,
            loader: &mut self.loader,
            probes: &self.probes,
            step: self.counters.step + 1,
            position: self.counters.samples,
            first_backward_layer: self.first_backward_layer,
            failure: recover.then_some(&mut self.failure),
            skipping: false,
            in_flight: Default::default(),
        };
        executor.run(&self.layer_schedule)
    }

    /// Reads the next step's first micro-batch while the GPU is still busy with this step. The
    /// later ones need no help, since the host then runs ahead of the GPU.
    fn prefetch(&mut self) {
        let (config, grid) = (self.config, self.grid);
        let reads_data = grid.stage == 0 || grid.stage + 1 == grid.stages;
        if self.hardware.gpu.is_some() && reads_data && self.counters.step + 1 < config.train.steps
        {
            let position = self.counters.samples + u64::from(config.train.global_batch);
            self.probes.phase(Phase::Data, None);
            self.loader.prefetch(samples(config, grid, position, 0));
            self.probes.phase(Phase::Optimizer, None);
        }
    }

    /// Syncs the GPU so that the heartbeat reports the wait; reading a tensor would block silently.
    pub(super) fn wait_for_gpu(&self) -> Result<()> {
        let Some(gpu) = &self.hardware.gpu else { return Ok(()) };
        self.reporter.activity.set_waiting((self.groups.world.size > 1).then_some(Wait::Gpu));
        gpu.finish()?;
        self.reporter.activity.set_waiting(None);
        Ok(())
    }

    fn sum_over_ranks(&mut self, totals: &Totals, sampled: bool) -> Result<StepSums> {
        let (squares, losses) = (self.zero.gradient_squares(), Readback::start(&totals.losses));
        self.prefetch();
        // This is the step's only wait for the GPU.
        self.wait_for_gpu()?;
        if !self.probes.recorder().is_in_profiled_step() {
            self.report_kernels();
        }
        let (squares, losses) = (self.zero.global_squares(squares), losses.finish());
        let column = |first| losses.iter().skip(first).step_by(2).sum::<f64>();
        let leads = self.grid.rank() == 0;
        let commands = self.commands_seen();
        let has_numerics = self.probes.recorder().hooks.any(HookKind::Numerics);
        let (sample_next, op_details_next) = self.sampling.next_sampling(sampled, has_numerics);
        let flops_changed = self.sampling.flops_changed(self.probes.recorder().step_flops());
        let mut values = vec![column(0), column(1), squares, commands as f64];
        let has_sampled_hooks = self.probes.recorder().has_sampled_hooks;
        values.extend([sample_next, op_details_next].map(|wanted| f64::from(leads && wanted)));
        let (failed, save_due) = (self.failure.is_some(), leads && self.last_save_is_old());
        values.extend([flops_changed, has_sampled_hooks, failed, save_due].map(f64::from));
        values.push(totals.packed_tokens as f64);
        let touched = |id| self.zero.weights.get(&id).is_some_and(|weight| weight.touched);
        values.extend((0..self.zero.plan.entries.len()).map(|id| f64::from(touched(id))));

        // Under a pipeline, this is where later stages wait for the first to finish.
        let phase = if self.grid.stages > 1 { Phase::Idle } else { Phase::Reduce };
        let sums = match self.groups.world.size {
            1 => values,
            _ => self.probes.wait(Wait::StepEnd, phase, None, || self.groups.world.sum(&values))?,
        };
        Ok(StepSums {
            loss: sums[0],
            labels: sums[1],
            squares: sums[2],
            commands: sums[3] as u64,
            sample_next: sums[4] > 0.0,
            op_details_next: sums[5] > 0.0,
            flops_changed: sums[6] > 0.0,
            has_sampled_hooks: sums[7] > 0.0,
            failed: sums[8] > 0.0,
            save_due: sums[9] > 0.0,
            packed_tokens: sums[10] as u64,
            touched: sums[11..].iter().map(|&ranks| ranks > 0.0).collect(),
        })
    }

    /// Whether each parameter is below a `numerics` hook. Empty if there is no such hook.
    fn watched_parameters(&self) -> Vec<bool> {
        let tree = &self.partition.tree;
        if !self.probes.recorder().hooks.any(HookKind::Numerics) {
            return Vec::new();
        }
        let hooked = |&node: &usize| {
            tree.lineage(node).any(|above| self.probes.has(above, HookKind::Numerics))
        };
        tree.parameters.iter().map(|parameter| parameter.nodes.iter().any(hooked)).collect()
    }
}
