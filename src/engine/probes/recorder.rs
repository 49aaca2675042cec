//! Follows a step from module to module, in both passes, and starts a new segment at each change.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tch::Tensor;

use super::Activity;
use super::allocations::Allocations;
use super::hooks::{Kind, Registry};
use super::nonfinite_origin::{NonFiniteSearch, Origin};
use super::numerics::StatisticsByModule;
use super::op_details::OpDetails;
use super::sample::FinishedStep;
use super::segments::{Attribution, Timeline};
use crate::engine::ffi::autograd::{self, FlopCounter, Observer};
use crate::engine::ffi::cuda::Gpu;
use crate::engine::partition::{Layer, Partition};
use crate::protocol::{Pass, Phase};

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
    pub fired_in_depth: u64,
    pub switching_ns: u64,
    pub counting_ns: u64,
    pub memory_ns: u64,
    pub numerics_ns: u64,
}

pub struct Recorder {
    pub hooks: Registry,
    pub(super) partition: Rc<Partition>,
    activity: Arc<Activity>,
    /// Each node's owner: the nearest node at or above it whose figures are wanted.
    owners: Vec<Option<usize>>,
    /// Whether any node has an owner.
    watching: bool,
    depth: Depth,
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
    numerics: StatisticsByModule,
    pub(super) op_details: OpDetails,
    nonfinite_search: Option<NonFiniteSearch>,
    pub(super) steps_since_sample: u64,
    gpu: Option<Rc<Gpu>>,
    deep_hooks: bool,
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
            numerics: StatisticsByModule::default(),
            op_details: OpDetails::default(),
            nonfinite_search: None,
            steps_since_sample: 0,
            gpu: gpu.cloned(),
            deep_hooks: false,
        }
    }

    /// Applies the registry's hooks. With no user hook, no callback or counter runs in libtorch.
    pub fn arm(&mut self) -> Result<()> {
        for (id, node) in self.partition.tree.nodes.iter().enumerate() {
            let hooked = Kind::USER.iter().any(|&kind| self.hooks.has(id, kind));
            let inherited = node.parent.and_then(|parent| self.owners[parent]);
            self.owners[id] = if hooked || self.depth.every_module { Some(id) } else { inherited };
        }
        self.deep_hooks = self.hooks.any(Kind::Memory) || self.hooks.any(Kind::Numerics);
        self.watching = self.owners.iter().any(Option::is_some);
        autograd::count_flops(self.hooks.any(Kind::Flops))
    }

    /// Whether any `memory` or `numerics` hook is attached. These run only in sampled steps.
    pub fn has_deep_hooks(&self) -> bool {
        self.deep_hooks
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
        self.allocations.begin_step(depth.sampled && self.hooks.any(Kind::Memory));
        autograd::watch_ops(self.depth.op_details);
        Ok(())
    }

    /// Ends the step and starts the next timeline at once, so that reporting time is counted too.
    pub fn end_step(&mut self) -> FinishedStep {
        autograd::watch_ops(false);
        self.activity.set_module(None);
        self.numerics.start_readback();
        let now = Instant::now();
        self.cut(now);
        self.attribution = Attribution::new(Phase::Other, None, None);
        let next = self.spare_timelines.pop().unwrap_or_else(|| Timeline::new(self.gpu.clone()));
        let timeline = std::mem::replace(&mut self.timeline, next);
        self.timeline.restart(now);
        self.steps_since_sample += 1;
        FinishedStep {
            timeline,
            counts: self.counts.clone(),
            numerics: std::mem::take(&mut self.numerics),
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
            nonfinite_search.inspect(self.attribution, module, tensors);
        }
    }

    pub fn begin_forward(&mut self) {
        self.allocations.open();
    }

    /// What is still allocated now is what the micro-batch holds for backward.
    pub fn end_forward(&mut self) {
        if self.allocations.is_open() {
            let start = Instant::now();
            self.allocations.close(self.attribution, &self.partition.tree);
            self.hooks.share_among_all(Kind::Memory, start.elapsed().as_nanos() as u64);
        }
    }

    pub fn enter_layer(&mut self, layer: &Layer, phase: Phase, micro_batch: u32) {
        self.stack.clear();
        self.stack.push(layer.scope);
        self.activity.set_module(Some(layer.uses[0]));
        if phase != Phase::Backward {
            for container in self.partition.tree.lineage(layer.uses[0]).skip(1) {
                self.overheads[container].fired += 1;
                self.overheads[container].fired_in_depth += u64::from(self.depth.sampled);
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
        self.overheads[node].fired_in_depth += u64::from(self.depth.sampled);
        if self.depth.op_details && self.owners[node] == Some(node) {
            self.op_details.note_inputs(node, inputs);
        }
        self.attribute_to(node);
    }

    pub(super) fn exit(&mut self, node: usize, outputs: &[Tensor]) {
        self.inspect(Some(node), outputs);
        if self.depth.op_details && self.owners[node] == Some(node) {
            self.op_details.note_outputs(node, outputs);
        }
        if self.depth.sampled && self.hooks.has(node, Kind::Numerics) {
            let first_pass = self.attribution.phase == Phase::Forward;
            self.outside_module_time(node, |numerics| {
                numerics.note_outputs(node, outputs, first_pass)
            });
        }
        self.stack.pop();
        let caller = self.stack.last().copied().unwrap_or(0);
        self.activity.set_module(Some(caller));
        self.attribute_to(caller);
    }

    /// Does a `numerics` hook's work outside the module's time.
    fn outside_module_time(&mut self, node: usize, work: impl FnOnce(&mut StatisticsByModule)) {
        let (attribution, start) = (self.attribution, Instant::now());
        self.switch(Attribution { overhead: true, ..attribution });
        work(&mut self.numerics);
        self.switch(attribution);
        self.overheads[node].numerics_ns += start.elapsed().as_nanos() as u64;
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
        if let Some(owner) = attribution.module.filter(|_| attribution.pass().is_some()) {
            let overhead = if self.allocations.is_open() {
                &mut self.overheads[owner].memory_ns
            } else {
                &mut self.overheads[owner].switching_ns
            };
            *overhead += now.elapsed().as_nanos() as u64;
        }
    }

    fn cut(&mut self, now: Instant) {
        let before = std::mem::replace(&mut self.counter, autograd::flop_counter());
        self.timeline.cut(self.attribution, self.counter.flops - before.flops, now);
        self.overheads[self.attribution.module.unwrap_or(0)].counting_ns +=
            self.counter.cost_ns - before.cost_ns;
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
            self.op_details.note_op(
                module,
                pass,
                name,
                flops,
                self.gpu.is_none().then_some(time_ns),
            );
            self.overheads[module].switching_ns += start.elapsed().as_nanos() as u64;
        }
    }

    fn gradient(&mut self, module: u32, gradient: &Tensor) {
        self.outside_module_time(module as usize, |numerics| {
            numerics.note_gradient(module as usize, gradient)
        });
    }

    fn bad_node(&mut self, sequence: u64) {
        let module = self.maker(sequence);
        if let Some(nonfinite_search) = &mut self.nonfinite_search {
            nonfinite_search.blame(self.attribution, module);
        }
    }
}
