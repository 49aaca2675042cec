//! Folds a finished step's segments into the figures that are reported.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use super::hooks::Kind;
use super::numerics::StatisticsByModule;
use super::recorder::Counts;
use super::segments::Timeline;
use super::{Recorder, timeline};
use crate::protocol::{
    Bytes, Memory, ModuleDetail, ModuleSample, Moment, Numerics, Passes, Phase, Real, Sample,
    TraceSpan, Traffic,
};

/// What was recorded of one step. On a GPU its figures can be read only after a later wait.
pub struct FinishedStep {
    pub(super) timeline: Timeline,
    pub(super) counts: Vec<Counts>,
    pub(super) numerics: StatisticsByModule,
    /// The memory figures by node; empty if no `memory` hook ran.
    pub(super) memory: Vec<Memory>,
}

impl FinishedStep {
    /// The step's time, and the phases that add up to it. Must come before `Recorder::sample`.
    pub fn settle(&mut self, sampled: bool) -> Result<(u64, BTreeMap<Phase, u64>)> {
        self.timeline.settle(sampled)?;
        Ok((self.timeline.time_ns(), self.timeline.phases()))
    }
}

/// Sums of squares over this rank's share of a module's parameters.
#[derive(Clone, Copy, Default)]
pub struct ParameterNorms {
    pub gradient: Option<f64>,
    pub weight: Option<f64>,
    pub update: Option<f64>,
}

#[derive(Clone, Copy, Default)]
struct Inclusive {
    flops: Passes,
    time_ns: Passes,
    traffic: Traffic,
}

impl Recorder {
    /// Builds a step's sample. `gradient_scale` converts gradients to those of the mean loss.
    pub fn sample(
        &mut self,
        step: u64,
        finished: &mut FinishedStep,
        bytes: Bytes,
        gradient_scale: f64,
        norms: impl Fn(usize) -> ParameterNorms,
    ) -> Sample {
        let start = Instant::now();
        finished.numerics.settle();
        let modules = self.modules(finished, gradient_scale, norms);
        self.common_ns += start.elapsed().as_nanos() as u64;
        self.charge_hooks();

        let timeline = &finished.timeline;
        let highest = timeline.segments.iter().rev().max_by_key(|segment| segment.peak);
        Sample {
            step,
            start_ns: timeline.start_unix_ns,
            time_ns: timeline.time_ns(),
            phases: timeline.phases(),
            spans: timeline::lane(timeline),
            modules,
            hooks: self.hooks.costs(std::mem::take(&mut self.steps_since_sample)),
            bytes: Bytes { peak: highest.map(|segment| segment.peak), ..bytes },
            peak_at: highest.map(|segment| Moment {
                phase: segment.attribution.phase,
                micro_batch: segment.attribution.micro_batch,
                module: segment.attribution.module.map(|node| self.partition.path(node).into()),
            }),
        }
    }

    pub fn trace(&self, step: u64, finished: &FinishedStep) -> Vec<TraceSpan> {
        timeline::trace(&finished.timeline, &self.partition.tree, step)
    }

    pub fn details(&mut self) -> Vec<ModuleDetail> {
        let mut details = self.op_details.take();
        // With no `flops` hook the counter is off, and every operation would seem to cost nothing.
        if !self.hooks.any(Kind::Flops) {
            details.iter_mut().for_each(|detail| detail.ops.clear());
        }
        details
    }

    fn inclusive(&self, finished: &FinishedStep) -> Vec<Inclusive> {
        let nodes = &self.partition.tree.nodes;
        let mut totals = vec![Inclusive::default(); nodes.len()];
        for segment in &finished.timeline.segments {
            let Some(own) = segment.attribution.module.map(|node| &mut totals[node]) else {
                continue;
            };
            if let Some(pass) = segment.attribution.pass() {
                *own.flops.of(pass) += segment.flops;
                *own.time_ns.of(pass) += segment.time_ns;
            } else if !segment.attribution.overhead {
                own.traffic.blocked_ns += segment.time_ns;
            }
        }
        for (id, node) in nodes.iter().enumerate().rev() {
            totals[id].traffic.bytes += finished.counts[id].bytes_moved;
            let child = totals[id];
            if let Some(parent) = node.parent.map(|parent| &mut totals[parent]) {
                parent.flops += child.flops;
                parent.time_ns += child.time_ns;
                parent.traffic.bytes += child.traffic.bytes;
                parent.traffic.blocked_ns += child.traffic.blocked_ns;
            }
        }
        totals
    }

    fn modules(
        &self,
        finished: &FinishedStep,
        gradient_scale: f64,
        norms: impl Fn(usize) -> ParameterNorms,
    ) -> Vec<ModuleSample> {
        let numerics = |node| {
            let (norms, root) = (norms(node), |squares: f64| Real(squares.sqrt()));
            Box::new(Numerics {
                output: finished.numerics.output(node),
                gradient: finished.numerics.gradient(node, gradient_scale),
                grad_norm: norms.gradient.map(|squares| root(squares * gradient_scale.powi(2))),
                weight_norm: norms.weight.map(root),
                update_norm: norms.update.map(root),
            })
        };
        let row = |(node, totals): (usize, Inclusive)| {
            let has = |kind| self.hooks.has(node, kind);
            let (hooked, calls) = (Kind::USER.into_iter().any(has), finished.counts[node].calls);
            let traffic = Some(totals.traffic).filter(|traffic| *traffic != Traffic::default());
            let is_container = calls == 0 && !self.partition.tree.nodes[node].has_forward();
            (hooked || traffic.is_some()).then(|| ModuleSample {
                module: node as u32,
                calls: (hooked && !is_container).then_some(calls),
                flops: has(Kind::Flops).then_some(totals.flops),
                time_ns: has(Kind::Time).then_some(totals.time_ns),
                memory: finished.memory.get(node).copied().filter(|_| has(Kind::Memory)),
                numerics: has(Kind::Numerics).then(|| numerics(node)),
                traffic,
            })
        };
        self.inclusive(finished).into_iter().enumerate().filter_map(row).collect()
    }

    /// Charges the hooks with what they have cost since the last sample.
    fn charge_hooks(&mut self) {
        let mut counting_elsewhere_ns = 0;
        for node in 0..self.overheads.len() {
            let spent = std::mem::take(&mut self.overheads[node]);
            let has_memory = self.hooks.has(node, Kind::Memory);
            for (kind, calls, cost_ns) in [
                (Kind::Flops, spent.fired, spent.counting_ns),
                (Kind::Time, spent.fired, 0),
                (Kind::Memory, spent.fired_in_depth, spent.memory_ns),
                (Kind::Numerics, spent.fired_in_depth, spent.numerics_ns),
            ] {
                match self.hooks.get(node, kind) {
                    Some(hook) => {
                        (hook.calls, hook.cost_ns) = (hook.calls + calls, hook.cost_ns + cost_ns)
                    }
                    None if kind == Kind::Flops => counting_elsewhere_ns += cost_ns,
                    None => {}
                }
            }
            let shared_ns = spent.switching_ns + if has_memory { 0 } else { spent.memory_ns };
            self.hooks.share(node..node + 1, &Kind::USER, shared_ns);
        }
        self.hooks.share_among_all(Kind::Flops, counting_elsewhere_ns);
        self.hooks.share(0..self.overheads.len(), &Kind::USER, std::mem::take(&mut self.common_ns));
    }
}
