//! Follows a step from module to module, forward and backward, and cuts the tape as it goes.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tch::Tensor;

use super::Activity;
use super::allocations::Ledger;
use super::hooks::{Kind, Registry};
use super::nonfinite_origin::{Hunt, Origin};
use super::numerics::Tallies;
use super::op_details::Census;
use super::sample::FinishedStep;
use super::segments::{Place, Tape};
use crate::engine::ffi::autograd::{self, FlopCounter, Observer};
use crate::engine::ffi::cuda::Gpu;
use crate::engine::partition::{Blueprint, Layer};
use crate::protocol::{Pass, Phase};

/// How closely a step is watched. FLOPs and times are taken in every step.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Depth {
    /// The step will be reported, so `memory` and `numerics` hooks run.
    pub sampled: bool,
    /// Shapes and single operations too.
    pub census: bool,
    /// Every module is told apart, hooked or not.
    pub every_module: bool,
}

/// Of one module in one step.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub calls: u64,
    pub bytes_moved: u64,
}

/// Of one module's user hooks since the last sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Expenses {
    pub fired: u64,
    pub fired_in_depth: u64,
    pub switching_ns: u64,
    pub counting_ns: u64,
    pub memory_ns: u64,
    pub numerics_ns: u64,
}

pub struct Recorder {
    pub hooks: Registry,
    pub(super) blueprint: Rc<Blueprint>,
    activity: Arc<Activity>,
    /// For each node, the nearest one at or above it whose figures are wanted.
    owners: Vec<Option<usize>>,
    /// Some node has an owner.
    watching: bool,
    depth: Depth,
    pub(super) place: Place,
    stack: Vec<usize>,
    /// From each autograd sequence number on, the owner of the nodes that were made.
    makers: Vec<(u64, Option<usize>)>,
    counter: FlopCounter,
    tape: Tape,
    /// Those of reported steps, kept for their memory and their CUDA events.
    spare_tapes: Vec<Tape>,
    pub(super) counts: Vec<Counts>,
    pub(super) expenses: Vec<Expenses>,
    /// What all user hooks have cost together since the last sample.
    pub(super) common_ns: u64,
    ledger: Ledger,
    tallies: Tallies,
    pub(super) census: Census,
    hunt: Option<Hunt>,
    pub(super) steps_since_sample: u64,
    gpu: Option<Rc<Gpu>>,
    deep_hooks: bool,
}

impl Recorder {
    pub fn new(blueprint: Rc<Blueprint>, gpu: Option<&Rc<Gpu>>, activity: Arc<Activity>) -> Self {
        let nodes = blueprint.tree.nodes.len();
        Self {
            hooks: Registry::new(nodes),
            blueprint,
            activity,
            owners: vec![None; nodes],
            watching: false,
            depth: Depth::default(),
            place: Place::new(Phase::Other, None, None),
            stack: Vec::new(),
            makers: Vec::new(),
            counter: autograd::flop_counter(),
            tape: Tape::new(gpu.cloned()),
            spare_tapes: Vec::new(),
            counts: vec![Counts::default(); nodes],
            expenses: vec![Expenses::default(); nodes],
            common_ns: 0,
            ledger: Ledger::default(),
            tallies: Tallies::default(),
            census: Census::default(),
            hunt: None,
            steps_since_sample: 0,
            gpu: gpu.cloned(),
            deep_hooks: false,
        }
    }

    /// Makes dispatch follow the registry. With no user hook, libtorch holds nothing of ours.
    pub fn arm(&mut self) -> Result<()> {
        for (id, node) in self.blueprint.tree.nodes.iter().enumerate() {
            let hooked = Kind::USER.iter().any(|&kind| self.hooks.has(id, kind));
            let inherited = node.parent.and_then(|parent| self.owners[parent]);
            self.owners[id] = if hooked || self.depth.every_module { Some(id) } else { inherited };
        }
        self.deep_hooks = self.hooks.any(Kind::Memory) || self.hooks.any(Kind::Numerics);
        self.watching = self.owners.iter().any(Option::is_some);
        autograd::count_flops(self.hooks.any(Kind::Flops))
    }

    /// Those that run only in sampled steps.
    pub fn has_deep_hooks(&self) -> bool {
        self.deep_hooks
    }

    /// Leaves what happened since the last step, such as a pause, out of the next.
    pub fn restart_clock(&mut self) {
        self.place = Place::new(Phase::Other, None, None);
        self.counter = autograd::flop_counter();
        crate::engine::ffi::memory::take_peak();
        self.tape.restart(Instant::now());
    }

    pub fn begin_step(&mut self, depth: Depth) -> Result<()> {
        let rearm = depth.every_module != self.depth.every_module;
        self.depth = depth;
        if rearm {
            self.arm()?;
        }
        self.depth.census &= self.watching;
        self.makers.clear();
        self.counts.fill(Counts::default());
        self.ledger.begin_step(depth.sampled && self.hooks.any(Kind::Memory));
        autograd::watch_ops(self.depth.census);
        Ok(())
    }

    /// The next step starts at once, so the time that reporting takes is counted too.
    pub fn end_step(&mut self) -> FinishedStep {
        autograd::watch_ops(false);
        self.activity.set_module(None);
        self.tallies.start_readback();
        let now = Instant::now();
        self.cut(now);
        self.place = Place::new(Phase::Other, None, None);
        let next = self.spare_tapes.pop().unwrap_or_else(|| Tape::new(self.gpu.clone()));
        let tape = std::mem::replace(&mut self.tape, next);
        self.tape.restart(now);
        self.steps_since_sample += 1;
        FinishedStep {
            tape,
            counts: self.counts.clone(),
            tallies: std::mem::take(&mut self.tallies),
            memory: std::mem::take(&mut self.ledger.figures),
        }
    }

    pub fn recycle(&mut self, finished: FinishedStep) {
        self.spare_tapes.push(finished.tape);
    }

    /// Those counted so far in this step.
    pub fn step_flops(&self) -> u64 {
        self.tape.segments.iter().map(|segment| segment.flops).sum()
    }

    /// Watches a replay of a step for its first non-finite value, until `end_hunt`.
    pub fn begin_hunt(&mut self) -> Result<()> {
        self.hunt = Some(Hunt::default());
        self.begin_step(Depth { every_module: true, ..Depth::default() })
    }

    pub fn end_hunt(&mut self) -> Option<Origin> {
        self.hunt.take()?.first
    }

    /// Blames a module, or the data, if these tensors are the first to be non-finite.
    pub fn inspect(&mut self, module: Option<usize>, tensors: &[Tensor]) {
        if let Some(hunt) = &mut self.hunt {
            hunt.inspect(self.place, module, tensors);
        }
    }

    pub fn begin_forward(&mut self) {
        self.ledger.open();
    }

    /// What is still allocated now is what the micro-batch holds for backward.
    pub fn end_forward(&mut self) {
        if self.ledger.is_open() {
            let start = Instant::now();
            self.ledger.close(self.place, &self.blueprint.tree);
            self.hooks.share_among_all(Kind::Memory, start.elapsed().as_nanos() as u64);
        }
    }

    pub fn enter_layer(&mut self, layer: &Layer, phase: Phase, micro_batch: u32) {
        self.stack.clear();
        self.stack.push(layer.scope);
        self.activity.set_module(Some(layer.uses[0]));
        if phase != Phase::Backward {
            for container in self.blueprint.tree.lineage(layer.uses[0]).skip(1) {
                self.expenses[container].fired += 1;
                self.expenses[container].fired_in_depth += u64::from(self.depth.sampled);
            }
        }
        self.switch(Place::new(phase, Some(micro_batch), self.owners[layer.scope]));
    }

    /// Follows the backward pass from these outputs, node by node.
    pub fn watch_backward(&mut self, outputs: &[Tensor]) -> Result<()> {
        if self.watching {
            let start = Instant::now();
            autograd::watch_graph(outputs, self.hunt.is_some())?;
            self.common_ns += start.elapsed().as_nanos() as u64;
        }
        Ok(())
    }

    /// The loss, and the work between layers, are the root's own.
    pub fn leave_layer(&mut self) {
        self.activity.set_module(None);
        self.visit(0);
    }

    pub(super) fn enter(&mut self, node: usize, inputs: &[Tensor]) {
        // Inputs that are already bad come from the caller's own operations.
        self.inspect(self.stack.last().copied(), inputs);
        self.stack.push(node);
        self.activity.set_module(Some(node));
        self.counts[node].calls += u64::from(self.place.phase == Phase::Forward);
        self.expenses[node].fired += 1;
        self.expenses[node].fired_in_depth += u64::from(self.depth.sampled);
        if self.depth.census && self.owners[node] == Some(node) {
            self.census.note_inputs(node, inputs);
        }
        self.visit(node);
    }

    pub(super) fn exit(&mut self, node: usize, outputs: &[Tensor]) {
        self.inspect(Some(node), outputs);
        if self.depth.census && self.owners[node] == Some(node) {
            self.census.note_outputs(node, outputs);
        }
        if self.depth.sampled && self.hooks.has(node, Kind::Numerics) {
            let first_pass = self.place.phase == Phase::Forward;
            self.aside(node, |tallies| tallies.note_outputs(node, outputs, first_pass));
        }
        self.stack.pop();
        let caller = self.stack.last().copied().unwrap_or(0);
        self.activity.set_module(Some(caller));
        self.visit(caller);
    }

    /// Does a `numerics` hook's work outside the module's time.
    fn aside(&mut self, node: usize, work: impl FnOnce(&mut Tallies)) {
        let (place, start) = (self.place, Instant::now());
        self.switch(Place { overhead: true, ..place });
        work(&mut self.tallies);
        self.switch(place);
        self.expenses[node].numerics_ns += start.elapsed().as_nanos() as u64;
    }

    fn visit(&mut self, node: usize) {
        self.switch(Place { module: self.owners[node], ..self.place });
    }

    pub(super) fn switch(&mut self, place: Place) {
        if place == self.place {
            return;
        }
        let now = Instant::now();
        self.cut(now);
        if matches!(place.pass(), Some(Pass::Forward | Pass::Recompute)) {
            self.makers.push((autograd::next_sequence(), place.module));
        }
        self.place = place;
        if let Some(owner) = place.module.filter(|_| place.pass().is_some()) {
            let expense = if self.ledger.is_open() {
                &mut self.expenses[owner].memory_ns
            } else {
                &mut self.expenses[owner].switching_ns
            };
            *expense += now.elapsed().as_nanos() as u64;
        }
    }

    fn cut(&mut self, now: Instant) {
        let before = std::mem::replace(&mut self.counter, autograd::flop_counter());
        self.tape.cut(self.place, self.counter.flops - before.flops, now);
        self.expenses[self.place.module.unwrap_or(0)].counting_ns +=
            self.counter.cost_ns - before.cost_ns;
        self.ledger.absorb(self.place);
    }

    /// The owner of the module whose forward made an autograd node.
    fn maker(&self, sequence: u64) -> Option<usize> {
        let later = self.makers.partition_point(|maker| maker.0 <= sequence);
        self.makers.get(later.checked_sub(1)?)?.1
    }
}

impl Observer for Recorder {
    fn node(&mut self, sequence: u64) {
        if self.place.phase == Phase::Backward {
            self.switch(Place { module: self.maker(sequence), ..self.place });
        }
    }

    fn op(&mut self, name: &str, flops: Option<u64>, time_ns: u64) {
        if let (Some(module), Some(pass)) = (self.place.module, self.place.pass()) {
            let start = Instant::now();
            // On a GPU that is only the time to queue it.
            self.census.note_op(module, pass, name, flops, self.gpu.is_none().then_some(time_ns));
            self.expenses[module].switching_ns += start.elapsed().as_nanos() as u64;
        }
    }

    fn gradient(&mut self, module: u32, gradient: &Tensor) {
        self.aside(module as usize, |tallies| tallies.note_gradient(module as usize, gradient));
    }

    fn bad_node(&mut self, sequence: u64) {
        let module = self.maker(sequence);
        if let Some(hunt) = &mut self.hunt {
            hunt.blame(self.place, module);
        }
    }
}
