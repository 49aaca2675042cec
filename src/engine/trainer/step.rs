//! One training step.

use anyhow::Result;
use tch::{Kind as Type, Tensor};

use super::Trainer;
use crate::engine::executor::{Executor, Totals};
use crate::engine::hooks::Kind;
use crate::engine::reporter::Wait;
use crate::protocol::{Phase, Real, Step};

/// What the ranks add up at the end of the passes: the step's only all-reduce over all of them.
/// Every later decision follows from it, and so is the same everywhere.
struct Tally {
    loss: f64,
    labels: f64,
    squares: f64,
    /// Those that rank 0 has received.
    orders: u64,
    sample_next: bool,
    census_next: bool,
    flops_changed: bool,
    /// Some rank has hooks that run only in sampled steps.
    looks_deep: bool,
    /// By parameter: it got a gradient.
    touched: Vec<bool>,
}

impl Trainer<'_> {
    pub(super) fn step(&mut self) -> Result<()> {
        let (config, step) = (self.config, self.counters.step + 1);
        self.reporter.activity.set_step(step);
        let depth = self.sampling.depth(step == config.train.steps, self.orders.is_tracing());
        self.probes.recorder().begin_step(depth)?;
        let totals = self.run_passes()?;

        self.probes.phase(Phase::Optimizer, None);
        let tally = self.tally(&totals, depth.sampled)?;
        // The number of labels is known only now, so backward has used a stand-in.
        let scale = 1.0 / (self.loss_scale() * tally.labels);
        let (loss, norm) = (tally.loss / tally.labels, tally.squares.sqrt() * scale);
        let skipped = !(loss.is_finite() && norm.is_finite());
        let lr = config.optimizer.lr_at(self.counters.updates, config.train.steps);
        let clip = if config.train.clip > 0.0 {
            (config.train.clip / (norm + 1e-6)).min(1.0)
        } else {
            1.0
        };
        let updated: Vec<_> = tally.touched.iter().map(|&touched| touched && !skipped).collect();
        let watched = if depth.sampled { self.watched_parameters() } else { Vec::new() };
        self.zero.update(&config.optimizer, lr, 1.0 / (scale * clip), &updated, &watched)?;
        // With or without hooks: the step's time is that of its work, not of queueing it.
        self.finish_gpu_work()?;

        let time_ns = self.probes.recorder().end_step();
        self.sampling.steps.push_back(Step {
            step,
            loss: Some(Real(loss)),
            grad_norm: Some(Real(norm)),
            lr: Some(Real(lr)),
            skipped,
            time_ns,
            samples: Some(config.train.global_batch.into()),
            tokens: config.data.is_some().then_some(tally.labels as u64),
            phases: Default::default(),
        });
        // A command may pause the run, so the screen must first be brought up to date. If hooks
        // sat this step out, the report and the command both wait for the next.
        let wanted = tally.flops_changed || tally.orders > self.orders.handled;
        let reported = depth.sampled || (wanted && !tally.looks_deep);
        if reported {
            self.orders.due = tally.orders;
            let gradient_scale = if scale.is_finite() { scale } else { 1.0 };
            self.report_sample(step, depth, totals.activations, gradient_scale)?;
        }
        self.sampling.plan_next(tally.sample_next || (wanted && !reported), tally.census_next);
        self.keep_vigil(step, skipped, tally.labels, &tally.touched)?;

        self.counters.step = step;
        self.counters.updates += u64::from(!skipped);
        self.counters.samples += u64::from(config.train.global_batch);
        Ok(())
    }

    /// One over the number of labels, if every sample has all of its own.
    fn loss_scale(&self) -> f64 {
        let per_sample = self.config.data.as_ref().map_or(1, |data| data.seq_len);
        (f64::from(self.config.train.global_batch) * f64::from(per_sample)).recip()
    }

    pub(super) fn run_passes(&mut self) -> Result<Totals> {
        let executor = Executor {
            loss_scale: self.loss_scale(),
            blueprint: &self.blueprint,
            config: self.config,
            seat: self.seat,
            options: (self.hardware.kind, self.hardware.device),
            groups: &self.groups,
            zero: &mut self.zero,
            data: &mut self.data,
            probes: &self.probes,
            step: self.counters.step + 1,
            position: self.counters.samples,
            first_backward_layer: self.first_backward_layer,
        };
        executor.run(&self.itinerary)
    }

    fn finish_gpu_work(&self) -> Result<()> {
        let Some(gpu) = self.hardware.gpu() else { return Ok(()) };
        self.reporter.activity.set_waiting((self.groups.world.size > 1).then_some(Wait::Gpu));
        gpu.finish()?;
        self.reporter.activity.set_waiting(None);
        Ok(())
    }

    fn tally(&mut self, totals: &Totals, sampled: bool) -> Result<Tally> {
        if self.groups.world.size > 1 {
            // Reading the norm would wait just as long, but unseen.
            self.finish_gpu_work()?;
        }
        let squares = self.zero.gradient_squares();
        let mut values = match totals.losses.as_slice() {
            [] => vec![0.0; 2],
            losses => Vec::try_from(Tensor::stack(losses, 0).view([-1, 2]).sum_dim_intlist(
                0,
                false,
                Type::Double,
            ))?,
        };
        let leads = self.seat.rank() == 0;
        let orders =
            if leads { self.orders.handled + self.reporter.orders.len() as u64 } else { 0 };
        let (sample_next, census_next) = self.sampling.wishes(sampled);
        let flops_changed = self.sampling.flops_changed(self.probes.recorder().step_flops());
        values.extend([squares, orders as f64]);
        let looks_deep = self.probes.recorder().has_deep_hooks();
        values.extend(
            [leads && sample_next, leads && census_next, flops_changed, looks_deep].map(f64::from),
        );
        let touched = |id| self.zero.weights.get(&id).is_some_and(|weight| weight.touched);
        values.extend((0..self.zero.plan.entries.len()).map(|id| f64::from(touched(id))));

        // Under a pipeline, this is where later stages wait for the first to finish.
        let phase = if self.seat.stages > 1 { Phase::Idle } else { Phase::Reduce };
        let sums = match self.groups.world.size {
            1 => values,
            _ => self.probes.wait(Wait::StepEnd, phase, None, || self.groups.world.sum(&values))?,
        };
        Ok(Tally {
            loss: sums[0],
            labels: sums[1],
            squares: sums[2],
            orders: sums[3] as u64,
            sample_next: sums[4] > 0.0,
            census_next: sums[5] > 0.0,
            flops_changed: sums[6] > 0.0,
            looks_deep: sums[7] > 0.0,
            touched: sums[8..].iter().map(|&ranks| ranks > 0.0).collect(),
        })
    }

    /// By parameter: it is below a `numerics` hook. Empty if none is.
    fn watched_parameters(&self) -> Vec<bool> {
        let tree = &self.blueprint.tree;
        if !self.probes.recorder().hooks.any(Kind::Numerics) {
            return Vec::new();
        }
        let hooked =
            |&node: &usize| tree.lineage(node).any(|above| self.probes.has(above, Kind::Numerics));
        tree.parameters.iter().map(|parameter| parameter.nodes.iter().any(hooked)).collect()
    }
}
