//! Folds a finished step's segments into the figures that are reported.

use std::time::Instant;

use super::hooks::{Cadence, cadence};
use super::{FinishedStep, ParameterNorms, Recorder, timeline};
use crate::config::HookKind;
use crate::protocol::{
    Bytes, ModuleDetail, ModuleSample, Moment, Passes, Sample, TraceSpan, Traffic,
};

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
        finished.tensor_probes.iter_mut().for_each(|(_, probe)| probe.settle());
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
            collectives: Vec::new(),
        }
    }

    pub fn trace(&self, step: u64, finished: &FinishedStep) -> Vec<TraceSpan> {
        timeline::trace(&finished.timeline, &self.partition.tree, step)
    }

    pub fn details(&mut self) -> Vec<ModuleDetail> {
        let mut details = self.op_details.take();
        // With no `flops` hook the counter is off, and every operation would seem to cost nothing.
        if !self.hooks.any(HookKind::Flops) {
            details.iter_mut().for_each(|detail| detail.ops.clear());
        }
        details
    }

    fn inclusive(&self, finished: &FinishedStep) -> Vec<Inclusive> {
        let nodes = &self.partition.tree.nodes;
        let mut totals = vec![Inclusive::default(); nodes.len()];
        for segment in &finished.timeline.segments {
            let Some(node) = segment.attribution.module else { continue };
            let own = &mut totals[node];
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
        let row = |(node, totals): (usize, Inclusive)| {
            let has = |kind| self.hooks.has(node, kind);
            let (hooked, calls) =
                (HookKind::USER.iter().copied().any(has), finished.counts[node].calls);
            let traffic = Some(totals.traffic).filter(|traffic| *traffic != Traffic::default());
            let is_container = calls == 0 && !self.partition.tree.nodes[node].has_forward;
            let mut row = (hooked || traffic.is_some()).then(|| ModuleSample {
                module: node as u32,
                calls: (hooked && !is_container).then_some(calls),
                flops: has(HookKind::Flops).then_some(totals.flops),
                time_ns: has(HookKind::Time).then_some(totals.time_ns),
                memory: finished.memory.get(node).copied().filter(|_| has(HookKind::Memory)),
                traffic,
                ..ModuleSample::default()
            })?;
            for (_, probe) in finished.tensor_probes.iter().filter(|(kind, _)| has(*kind)) {
                probe.report(&mut row, gradient_scale, norms(node));
            }
            Some(row)
        };
        self.inclusive(finished).into_iter().enumerate().filter_map(row).collect()
    }

    /// Charges the hooks with what they have cost since the last sample.
    fn charge_hooks(&mut self) {
        let mut counting_elsewhere_ns = 0;
        for node in 0..self.overheads.len() {
            let spent = std::mem::take(&mut self.overheads[node]);
            let mut shared_ns = spent.switching_ns;
            for &kind in HookKind::USER {
                let calls = match cadence(kind) {
                    Cadence::EveryStep => spent.fired,
                    Cadence::SampledSteps => spent.fired_when_sampled,
                    // Such a hook counts one call as each of its steps begins.
                    Cadence::ProfiledSteps => 0,
                };
                let cost_ns = spent.by_kind_ns[kind as usize];
                match kind {
                    _ if self.hooks.has(node, kind) => {
                        self.hooks.charge(node, kind, calls, cost_ns)
                    }
                    HookKind::Flops => counting_elsewhere_ns += cost_ns,
                    _ => shared_ns += cost_ns,
                }
            }
            self.hooks.share(node..node + 1, HookKind::USER, shared_ns);
        }
        let counts =
            if self.hooks.any(HookKind::Flops) { HookKind::Flops } else { HookKind::Kernels };
        self.hooks.share_among_all(counts, counting_elsewhere_ns);
        let common_ns = std::mem::take(&mut self.common_ns);
        self.hooks.share(0..self.overheads.len(), HookKind::USER, common_ns);
    }
}
