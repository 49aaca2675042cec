//! Follows a step from module to module, in both passes, and starts a new segment at each change.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use strum::EnumCount;
use tch::Tensor;

use super::Activity;
use super::allocations::Allocations;
use super::hooks::{Cadence, Registry, cadence, tensor_probe};
use super::kernels::Profiling;
use super::nonfinite_origin::{NonFiniteSearch, Origin, is_bad};
use super::op_details::{OpDetails, describe};
use super::segments::{Attribution, Timeline};
use super::tensor_probe::TensorProbe;
use crate::config::HookKind;
use crate::engine::ffi::autograd::{self, FlopCounter, Observer};
use crate::engine::ffi::cuda::Gpu;
use crate::engine::partition::{Layer, Partition};
use crate::protocol::{Memory, Op, Pass, Phase};

/// How closely a step is watched. FLOPs and times are taken in every step.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Depth {
    /// The step will be reported, so `memory` and `numerics` hooks run.
    pub sampled: bool,
    /// Whether shapes and single operations are recorded too.
    pub op_details: bool,
    /// Whether every module gets segments of its own, hooked or not.
    pub every_module: bool,
}

/// One module's calls and traffic in one step.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub calls: u64,
    pub bytes_moved: u64,
}

/// The calls and costs of one module's user hooks since the last sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Overhead {
    pub fired: u64,
    pub fired_when_sampled: u64,
    pub switching_ns: u64,
    pub by_kind_ns: [u64; HookKind::COUNT],
}

type TensorProbes = Vec<(HookKind, Box<dyn TensorProbe>)>;

/// What was recorded of one step. On a GPU its figures can be read only after a later wait.
pub struct FinishedStep {
    pub(super) timeline: Timeline,
    pub(super) counts: Vec<Counts>,
    pub(super) tensor_probes: TensorProbes,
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

pub struct Recorder {
    pub hooks: Registry,
    pub(super) partition: Rc<Partition>,
    activity: Arc<Activity>,
    /// Each node's owner: the nearest node at or above it whose figures are wanted.
    owners: Vec<Option<usize>>,
    /// Whether any node has an owner.
    watching: bool,
    pub(super) depth: Depth,
    pub(super) attribution: Attribution,
    stack: Vec<usize>,
    /// Pairs of an autograd sequence number and the owner of the autograd nodes made from then on.
    makers: Vec<(u64, Option<usize>)>,
    counter: FlopCounter,
    timeline: Timeline,
    /// The timelines of reported steps, kept to reuse their memory and their CUDA events.
    spare_timelines: Vec<Timeline>,
    pub(super) counts: Vec<Counts>,
    pub(super) overheads: Vec<Overhead>,
    /// What all user hooks have cost together since the last sample.
    pub(super) common_ns: u64,
    allocations: Allocations,
    /// The probes of this step, which has none unless it is sampled.
    tensor_probes: TensorProbes,
    pub(super) op_details: OpDetails,
    nonfinite_search: Option<NonFiniteSearch>,
    pub(super) steps_since_sample: u64,
    pub(super) gpu: Option<Rc<Gpu>>,
    pub(super) profiling: Profiling,
    pub(super) has_kernels_hooks: bool,
    /// Whether any hook is attached that runs only in sampled steps.
    pub has_sampled_hooks: bool,
}

impl Recorder {
    pub fn new(partition: Rc<Partition>, gpu: Option<&Rc<Gpu>>, activity: Arc<Activity>) -> Self {
        let nodes = partition.tree.nodes.len();
        Self {
            hooks: Registry::new(nodes),
            partition,
            activity,
            owners: vec![None; nodes],
            watching: false,
            depth: Depth::default(),
            attribution: Attribution::new(Phase::Other, None, None),
            stack: Vec::new(),
            makers: Vec::new(),
            counter: autograd::flop_counter(),
            timeline: Timeline::new(gpu.cloned()),
            spare_timelines: Vec::new(),
            counts: vec![Counts::default(); nodes],
            overheads: vec![Overhead::default(); nodes],
            common_ns: 0,
            allocations: Allocations::default(),
            tensor_probes: Vec::new(),
            op_details: OpDetails::default(),
            nonfinite_search: None,
            steps_since_sample: 0,
            gpu: gpu.cloned(),
            profiling: Profiling::default(),
            has_kernels_hooks: false,
            has_sampled_hooks: false,
        }
    }

    /// Applies the registry's hooks. With no user hook, no callback or counter runs in libtorch.
    pub fn arm(&mut self) -> Result<()> {
        for (id, node) in self.partition.tree.nodes.iter().enumerate() {
            let hooked = HookKind::USER.iter().any(|&kind| self.hooks.has(id, kind));
            let inherited = node.parent.and_then(|parent| self.owners[parent]);
            self.owners[id] = if hooked || self.depth.every_module { Some(id) } else { inherited };
        }
        let is_sampled =
            |&kind: &HookKind| cadence(kind) == Cadence::SampledSteps && self.hooks.any(kind);
        self.has_sampled_hooks = HookKind::USER.iter().any(is_sampled);
        self.watching = self.owners.iter().any(Option::is_some);
        self.has_kernels_hooks = self.hooks.any(HookKind::Kernels);
        autograd::count_flops(self.hooks.any(HookKind::Flops) || self.has_kernels_hooks)
    }

    /// Restarts the clock, so that time since the last step, such as a pause, is not counted.
    pub fn restart_clock(&mut self) {
        self.attribution = Attribution::new(Phase::Other, None, None);
        self.counter = autograd::flop_counter();
        crate::engine::ffi::memory::take_peak();
        self.timeline.restart(Instant::now());
    }

    pub fn begin_step(&mut self, depth: Depth) -> Result<()> {
        let rearm = depth.every_module != self.depth.every_module;
        self.depth = depth;
        if rearm {
            self.arm()?;
        }
        self.depth.op_details &= self.watching;
        self.makers.clear();
        self.counts.fill(Counts::default());
        self.allocations.begin_step(depth.sampled && self.hooks.any(HookKind::Memory));
        let kinds = HookKind::USER.iter().filter(|&&kind| depth.sampled && self.hooks.any(kind));
        self.tensor_probes = kinds.filter_map(|&kind| Some((kind, tensor_probe(kind)?))).collect();
        autograd::watch_ops(self.depth.op_details);
        Ok(())
    }

    /// Ends the step and starts the next timeline at once, so that reporting time is counted too.
    pub fn end_step(&mut self) -> FinishedStep {
        autograd::watch_ops(false);
        self.activity.set_module(None);
        self.tensor_probes.iter_mut().for_each(|(_, probe)| probe.end_step());
        let now = Instant::now();
        self.cut(now);
        self.attribution = Attribution::new(Phase::Other, None, None);
        self.profiling.session.iter_mut().for_each(|session| session.end_step(self.attribution));
        let next = self.spare_timelines.pop().unwrap_or_else(|| Timeline::new(self.gpu.clone()));
        let timeline = std::mem::replace(&mut self.timeline, next);
        self.timeline.restart(now);
        self.steps_since_sample += 1;
        FinishedStep {
            timeline,
            counts: self.counts.clone(),
            tensor_probes: std::mem::take(&mut self.tensor_probes),
            memory: std::mem::take(&mut self.allocations.figures),
        }
    }

    pub fn recycle(&mut self, finished: FinishedStep) {
        self.spare_timelines.push(finished.timeline);
    }

    /// The FLOPs counted so far in this step.
    pub fn step_flops(&self) -> u64 {
        self.timeline.segments.iter().map(|segment| segment.flops).sum()
    }

    /// Watches a replay of a step for its first non-finite value, until `end_nonfinite_search`.
    pub fn begin_nonfinite_search(&mut self) -> Result<()> {
        self.nonfinite_search = Some(NonFiniteSearch::default());
        self.begin_step(Depth { every_module: true, ..Depth::default() })
    }

    pub fn end_nonfinite_search(&mut self) -> Option<Origin> {
        self.nonfinite_search.take()?.first
    }

    /// Blames a module, or the data, if these tensors are the first to be non-finite.
    pub fn inspect(&mut self, module: Option<usize>, tensors: &[Tensor]) {
        if let Some(nonfinite_search) = &mut self.nonfinite_search {
            nonfinite_search.blame_if(self.attribution, module, || tensors.iter().any(is_bad));
        }
    }

    pub fn begin_forward(&mut self) {
        self.allocations.open();
    }

    /// What is still allocated now is what the micro-batch holds for backward.
    pub fn end_forward(&mut self) {
        if self.allocations.is_open {
            let start = Instant::now();
            self.allocations.close(self.attribution, &self.partition.tree);
            self.hooks.share_among_all(HookKind::Memory, start.elapsed().as_nanos() as u64);
        }
    }

    pub fn enter_layer(&mut self, layer: &Layer, phase: Phase, micro_batch: u32) {
        self.stack.clear();
        self.stack.push(layer.scope);
        self.activity.set_module(Some(layer.uses[0]));
        if phase != Phase::Backward {
            for container in self.partition.tree.lineage(layer.uses[0]).skip(1) {
                self.overheads[container].fired += 1;
                self.overheads[container].fired_when_sampled += u64::from(self.depth.sampled);
            }
        }
        self.switch(Attribution::new(phase, Some(micro_batch), self.owners[layer.scope]));
    }

    /// Follows the backward pass from these outputs, node by node.
    pub fn watch_backward(&mut self, outputs: &[Tensor]) -> Result<()> {
        if self.watching {
            let start = Instant::now();
            autograd::watch_graph(outputs, self.nonfinite_search.is_some())?;
            self.common_ns += start.elapsed().as_nanos() as u64;
        }
        Ok(())
    }

    /// Returns to the root module, which is charged with the loss and the work between layers.
    pub fn leave_layer(&mut self) {
        self.activity.set_module(None);
        self.attribute_to(0);
    }

    pub(super) fn enter(&mut self, node: usize, inputs: &[Tensor]) {
        // Inputs that are already non-finite come from the caller's own operations.
        self.inspect(self.stack.last().copied(), inputs);
        self.stack.push(node);
        self.activity.set_module(Some(node));
        self.counts[node].calls += u64::from(self.attribution.phase == Phase::Forward);
        self.overheads[node].fired += 1;
        self.overheads[node].fired_when_sampled += u64::from(self.depth.sampled);
        if self.depth.op_details && self.owners[node] == Some(node) {
            self.op_details.of(node).inputs = inputs.iter().map(describe).collect();
        }
        self.attribute_to(node);
    }

    pub(super) fn exit(&mut self, node: usize, outputs: &[Tensor]) {
        self.inspect(Some(node), outputs);
        if self.depth.op_details && self.owners[node] == Some(node) {
            self.op_details.of(node).outputs = outputs.iter().map(describe).collect();
        }
        if self.tensor_probes.iter().any(|(kind, _)| self.hooks.has(node, *kind))
            && let Some(output) = outputs.iter().find(|output| output.is_floating_point())
        {
            // A recomputed output is watched only for its gradient.
            if self.attribution.phase == Phase::Forward {
                self.run_tensor_probes(node, |probe| probe.output(node, output));
            }
            // If this fails the gradient stays unknown, and training goes on.
            let _ = autograd::watch_gradient(output, node as u32);
        }
        self.stack.pop();
        let caller = self.stack.last().copied().unwrap_or(0);
        self.activity.set_module(Some(caller));
        self.attribute_to(caller);
    }

    /// Runs the probes that are hooked on a module, outside that module's time.
    fn run_tensor_probes(&mut self, node: usize, work: impl Fn(&mut dyn TensorProbe)) {
        let attribution = self.attribution;
        for index in 0..self.tensor_probes.len() {
            let (kind, start) = (self.tensor_probes[index].0, Instant::now());
            if self.hooks.has(node, kind) {
                self.switch(Attribution { overhead: true, ..attribution });
                work(&mut *self.tensor_probes[index].1);
                self.switch(attribution);
                self.overheads[node].by_kind_ns[kind as usize] += start.elapsed().as_nanos() as u64;
            }
        }
    }

    fn attribute_to(&mut self, node: usize) {
        self.switch(Attribution { module: self.owners[node], ..self.attribution });
    }

    pub(super) fn switch(&mut self, attribution: Attribution) {
        if attribution == self.attribution {
            return;
        }
        let now = Instant::now();
        self.cut(now);
        if matches!(attribution.pass(), Some(Pass::Forward | Pass::Recompute)) {
            self.makers.push((autograd::next_sequence(), attribution.module));
        }
        self.attribution = attribution;
        self.profiling.session.iter_mut().for_each(|session| session.mark(attribution));
        if let Some(owner) = attribution.module.filter(|_| attribution.pass().is_some()) {
            let overhead = if self.allocations.is_open {
                &mut self.overheads[owner].by_kind_ns[HookKind::Memory as usize]
            } else {
                &mut self.overheads[owner].switching_ns
            };
            *overhead += now.elapsed().as_nanos() as u64;
        }
    }

    fn cut(&mut self, now: Instant) {
        let before = std::mem::replace(&mut self.counter, autograd::flop_counter());
        self.timeline.cut(self.attribution, self.counter.flops - before.flops, now);
        let overhead = &mut self.overheads[self.attribution.module.unwrap_or(0)];
        overhead.by_kind_ns[HookKind::Flops as usize] += self.counter.cost_ns - before.cost_ns;
        self.allocations.absorb(self.attribution);
    }

    /// The owner of the module whose forward made an autograd node.
    fn maker(&self, sequence: u64) -> Option<usize> {
        let later = self.makers.partition_point(|maker| maker.0 <= sequence);
        self.makers.get(later.checked_sub(1)?)?.1
    }
}

impl Observer for Recorder {
    fn node(&mut self, sequence: u64) {
        if self.attribution.phase == Phase::Backward {
            self.switch(Attribution { module: self.maker(sequence), ..self.attribution });
        }
    }

    fn op(&mut self, name: &str, flops: Option<u64>, time_ns: u64) {
        if let (Some(module), Some(pass)) = (self.attribution.module, self.attribution.pass()) {
            let start = Instant::now();
            // On a GPU, `time_ns` is only the time to queue the operation, so it is left out.
            let time_ns = self.gpu.is_none().then_some(time_ns);
            let op = Op { name: name.into(), pass, calls: 1, flops, time_ns };
            Op::add_all(&mut self.op_details.of(module).ops, &[op]);
            self.overheads[module].switching_ns += start.elapsed().as_nanos() as u64;
        }
    }

    fn gradient(&mut self, module: u32, gradient: &Tensor) {
        self.run_tensor_probes(module as usize, |probe| probe.gradient(module as usize, gradient));
    }

    fn bad_node(&mut self, sequence: u64) {
        let module = self.maker(sequence);
        if let Some(nonfinite_search) = &mut self.nonfinite_search {
            nonfinite_search.blame_if(self.attribution, module, || true);
        }
    }
}
