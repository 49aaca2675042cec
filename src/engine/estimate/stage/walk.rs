//! Walks a stage's layer schedule, and counts the bytes that `executor` and `zero` would allocate.

use std::collections::VecDeque;
use std::rc::Rc;

use super::{Sizes, Stage, element_bytes, exchanged};
use crate::engine::partition::{LayerOp, layer_schedule};
use crate::plan::cost::{Allocator, Block};
use crate::plan::schedule::{Instruction, instructions};

impl Stage<'_> {
    /// The peak beyond weights and optimizer state, the most activations, and the traffic.
    pub(super) fn walk(&self, micro_batches: u32) -> [f64; 3] {
        let parallel = &self.config.parallel;
        let list = instructions(parallel.schedule, self.index, parallel.pipeline, micro_batches);
        let backward = self.layers.start.max(self.first_backward)..self.layers.end;
        let mut walk = Walk {
            stage: self,
            allocator: Rc::default(),
            units: self.units.iter().map(|unit| (self.sizes(unit), Held::default())).collect(),
            reducing: None,
            in_flight: VecDeque::new(),
            sent: Default::default(),
            activations: 0.0,
            traffic: 0.0,
        };
        let mut most = 0.0;
        for (instruction, layer_ops) in
            layer_schedule(&list, self.layers.clone(), backward, &self.units, self.plan, parallel)
        {
            match instruction {
                Instruction::Forward(_) => walk.forward(&layer_ops),
                Instruction::Backward(_) => walk.backward(&layer_ops),
            }
            most = walk.activations.max(most);
        }
        walk.update();
        [walk.allocator.peak.get(), most, walk.traffic]
    }
}

#[derive(Default)]
struct Held {
    weights: Option<Block>,
    unreduced: Option<Block>,
    reduced: Option<Block>,
    arriving: bool,
}

/// The memory that a layer keeps for its backward pass.
struct Saved {
    _input: Rc<Block>,
    outputs: Option<(Block, Rc<Block>)>,
}

struct Walk<'a> {
    stage: &'a Stage<'a>,
    allocator: Rc<Allocator>,
    units: Vec<(Sizes, Held)>,
    reducing: Option<(usize, Block)>,
    /// What each micro-batch in flight has saved for backward, and its size in bytes.
    in_flight: VecDeque<(Vec<Saved>, f64)>,
    /// The sent messages that a link still holds: forward ones, then backward ones.
    sent: [VecDeque<Rc<Block>>; 2],
    activations: f64,
    traffic: f64,
}

impl Walk<'_> {
    fn forward(&mut self, layer_ops: &[LayerOp]) {
        let Stage { costs, layers, first_backward, .. } = self.stage;
        let received =
            layers.start.checked_sub(1).map(|it| costs.layers[it].output + costs.rotary_bytes);
        self.traffic += received.unwrap_or(0.0);
        let mut x = Rc::new(self.allocator.take(received.unwrap_or(costs.rotary_bytes)));
        let (mut saved, mut bytes) = (Vec::new(), 0.0);
        for layer_op in layer_ops {
            self.gather(layer_op);
            let cost = &costs.layers[layer_op.layer];
            self.allocator.touch(cost.forward_peak);
            let input = std::mem::replace(&mut x, Rc::new(self.allocator.take(cost.output)));
            if layer_op.layer >= *first_backward {
                let inner = || (self.allocator.take(cost.held - cost.output), x.clone());
                let outputs = (!self.stage.recomputes(layer_op.layer)).then(inner);
                bytes += input.bytes + outputs.as_ref().map_or(0.0, |it| it.0.bytes);
                saved.push(Saved { _input: input, outputs });
            }
            self.release_and_reduce(layer_op);
        }
        if !saved.is_empty() {
            self.activations += bytes + x.bytes;
            self.in_flight.push_back((saved, bytes + x.bytes));
        }
        if layers.end < costs.layers.len() {
            self.traffic += costs.rotary_bytes;
            self.send(0, x);
        }
    }

    fn backward(&mut self, layer_ops: &[LayerOp]) {
        let Stage { costs, layers, first_backward, .. } = self.stage;
        let (mut saved, bytes) = self.in_flight.pop_front().unwrap_or_default();
        self.activations -= bytes;
        let mut gradient = self.allocator.take(costs.layers[layers.end - 1].output);
        if layers.end < costs.layers.len() {
            self.traffic += gradient.bytes;
        }
        for layer_op in layer_ops {
            self.gather(layer_op);
            let (cost, kept) = (&costs.layers[layer_op.layer], saved.pop());
            self.allocator.touch(match kept.as_ref().and_then(|kept| kept.outputs.as_ref()) {
                Some(_) => cost.backward_peak,
                None => cost.forward_peak.max(cost.held + cost.backward_peak),
            });
            drop((kept, gradient));
            let flows_on = layer_op.layer > *first_backward;
            let bytes = if flows_on { costs.layers[layer_op.layer - 1].output } else { 0.0 };
            gradient = self.allocator.take(bytes);
            self.collect(layer_op);
            self.release_and_reduce(layer_op);
        }
        if layers.start > *first_backward {
            self.send(1, Rc::new(gradient));
        }
    }

    fn send(&mut self, direction: usize, message: Rc<Block>) {
        self.traffic += message.bytes;
        self.sent[direction].push_back(message);
        if self.sent[direction].len() > self.stage.config.parallel.pipeline as usize {
            self.sent[direction].pop_front();
        }
    }

    fn gather(&mut self, layer_op: &LayerOp) {
        if self.stage.level < 3 {
            return;
        }
        for need in layer_op.needs.iter().chain(&layer_op.prefetch) {
            let (sizes, held) = &mut self.units[need.unit];
            if held.weights.is_none() {
                (held.weights, held.arriving) = (Some(self.allocator.take(sizes.weights)), true);
                self.traffic += exchanged(sizes.weights, self.stage.plan.parts);
            }
        }
        for need in &layer_op.needs {
            let (sizes, held) = &mut self.units[need.unit];
            if std::mem::take(&mut held.arriving) && sizes.copies_weights {
                self.allocator.touch(sizes.weights);
            }
        }
    }

    fn collect(&mut self, layer_op: &LayerOp) {
        for need in &layer_op.needs {
            let (sizes, held) = &mut self.units[need.unit];
            // A bf16 gradient is cast to fp32 to be stored and, on the CPU, also to be added.
            let widening = match held.unreduced {
                None => sizes.largest_gradient / 2.0,
                Some(_) if self.stage.gpu => 0.0,
                Some(_) => sizes.gradients / 2.0 + sizes.largest_gradient,
            };
            held.unreduced.get_or_insert_with(|| self.allocator.take(sizes.gradients));
            if element_bytes(self.stage.config) < 4.0 {
                self.allocator.touch(widening);
            }
        }
    }

    fn release_and_reduce(&mut self, layer_op: &LayerOp) {
        let (replicas, scatters) = (self.stage.config.parallel.data, self.stage.level >= 2);
        for need in &layer_op.release {
            self.units[need.unit].1.weights = None;
        }
        for need in layer_op.reduce.iter().filter(|_| replicas > 1) {
            self.finish_reduce();
            let (sizes, held) = &mut self.units[need.unit];
            if sizes.copies_gradients {
                self.allocator.touch(sizes.packed);
            }
            held.unreduced = None;
            // Gloo receives every replica's row and then adds them up; NCCL needs room for one.
            let received = match (scatters, self.stage.gpu) {
                (false, _) => 0.0,
                (true, false) => sizes.packed,
                (true, true) => sizes.packed / f64::from(replicas),
            };
            self.reducing = Some((need.unit, self.allocator.take(sizes.packed + received)));
            self.traffic += exchanged(sizes.packed * if scatters { 1.0 } else { 2.0 }, replicas);
        }
    }

    fn finish_reduce(&mut self) {
        let Some((unit, buffers)) = self.reducing.take() else { return };
        drop(buffers);
        let (sizes, held) = &mut self.units[unit];
        let rows = if self.stage.level >= 2 { self.stage.plan.parts } else { 1 };
        held.reduced.get_or_insert_with(|| self.allocator.take(sizes.packed / f64::from(rows)));
    }

    /// Under ZeRO stages 1 and 2 the updated pieces are all-gathered, two units at a time.
    fn update(&mut self) {
        self.finish_reduce();
        self.sent = Default::default();
        let mut earlier = 0.0;
        for (sizes, _) in self.units.iter().filter(|_| matches!(self.stage.level, 1 | 2)) {
            let sent = if sizes.gradients > 0.0 { sizes.weights } else { 0.0 };
            let copied = if sizes.copies_weights { sent } else { 0.0 };
            self.allocator.touch(std::mem::replace(&mut earlier, copied) + copied);
            self.traffic += exchanged(sent, self.stage.plan.parts);
        }
    }
}
