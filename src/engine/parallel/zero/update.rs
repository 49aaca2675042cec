//! The optimizer's step on the owned pieces, and the norms around it.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use super::{Norms, OptimizerState, Weight, Zero};
use crate::config::{HookKind, Optimizer, OptimizerKind};
use crate::engine::ffi::tensors::{self, Rule, Target, Update};
use crate::engine::partition::Partition;
use crate::engine::probes::{ParameterNorms, Squares, SquaresById};

/// The norms of a finished step, some of which may still be on their way from the GPU.
pub struct StepNorms {
    gradients: BTreeMap<usize, f64>,
    weights: SquaresById,
    updates: SquaresById,
}

impl Zero {
    /// Starts to compute each parameter's sum of squared gradients, for `global_squares`.
    pub fn gradient_squares(&self) -> SquaresById {
        let share = |(&id, weight): (&usize, &Weight)| {
            Some((id, Squares::of(&weight.share_of(weight.gradient.as_ref()?))))
        };
        SquaresById::start(self.weights.iter().filter_map(share))
    }

    /// This rank's part of the squared global norm, in which a tied weight counts once.
    pub fn global_squares(&mut self, by_parameter: SquaresById) -> f64 {
        self.norms.gradients = by_parameter.finish();
        let counted = |id: usize| self.plan.entries[id].stages[0] == self.grid.stage;
        self.norms.gradients.iter().filter(|(id, _)| counted(**id)).map(|it| it.1).sum()
    }

    /// Updates the parameters that got a gradient on some rank; the others and their moments are
    /// unchanged. For `watched` parameters it also measures the weight and its change.
    pub fn update(
        &mut self,
        optimizer: &Optimizer,
        lr: f64,
        gradient_divisor: f64,
        touched: &[bool],
        watched: &[bool],
    ) -> Result<()> {
        let mut watching_ns = 0;
        for unit in 0..self.units.len() {
            let all = self.units[unit].parameters.clone();
            let ids: Vec<_> = all.iter().copied().filter(|&id| touched[id]).collect();
            let start = Instant::now();
            let mut before = Vec::new();
            for id in all.into_iter().filter(|&id| watched.get(id) == Some(&true)) {
                let share = self.weights[&id].share_of(&self.weights[&id].master);
                if touched[id] {
                    before.push((id, share.copy(), share));
                } else {
                    self.norms.changes.push((id, [Squares::of(&share), Squares::Known(0.0)]));
                }
            }
            watching_ns += start.elapsed().as_nanos() as u64;

            self.step(&ids, optimizer, lr, gradient_divisor)?;

            let start = Instant::now();
            let changes =
                before.into_iter().map(|(id, old, new)| (id, Squares::with_change(old, &new)));
            self.norms.changes.extend(changes);
            watching_ns += start.elapsed().as_nanos() as u64;
            if !self.sharded && !ids.is_empty() {
                self.publish(unit, self.anchor(unit))?;
            }
            // Finish the previous unit's gather only now, so that it overlaps this unit's update.
            if let Some(earlier) = unit.checked_sub(1) {
                self.receive(earlier, self.anchor(earlier))?;
            }
        }
        if let Some(last) = self.units.len().checked_sub(1) {
            self.receive(last, self.anchor(last))?;
        }
        if !watched.is_empty() {
            self.probes.recorder().hooks.share_among_all(HookKind::Numerics, watching_ns);
        }
        Ok(())
    }

    fn step(&mut self, ids: &[usize], optimizer: &Optimizer, lr: f64, divisor: f64) -> Result<()> {
        for id in ids {
            let weight = self.weights.get_mut(id).expect("a unit's parameters are held");
            weight.state.get_or_insert_with(|| OptimizerState::new(&weight.master, optimizer));
        }
        for decays in [true, false] {
            let target = |id: &usize| {
                let weight = self.weights.get(id).filter(|weight| !weight.owned.is_empty())?;
                let (gradient, state) = (weight.gradient.as_ref()?, weight.state.as_ref()?);
                let (moments, count) = (&state.moments, &state.updates);
                let target = Target { weight: &weight.master, gradient, moments, count };
                (self.plan.entries[*id].decays == decays).then_some(target)
            };
            let update = Update {
                rule: match optimizer.kind {
                    OptimizerKind::AdamW => Rule::AdamW,
                    OptimizerKind::Adam => Rule::Adam,
                    OptimizerKind::Sgd => Rule::Sgd,
                },
                lr,
                beta1: optimizer.betas[0],
                beta2: optimizer.betas[1],
                eps: optimizer.eps,
                momentum: optimizer.momentum,
                weight_decay: if decays { optimizer.weight_decay } else { 0.0 },
                gradient_divisor: divisor,
            };
            tensors::update(&update, &ids.iter().filter_map(target).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    pub fn take_norms(&mut self) -> StepNorms {
        let Norms { gradients, changes } = std::mem::take(&mut self.norms);
        let (weights, updates): (Vec<_>, Vec<_>) =
            changes.into_iter().map(|(id, [weight, update])| ((id, weight), (id, update))).unzip();
        let (weights, updates) = (SquaresById::start(weights), SquaresById::start(updates));
        StepNorms { gradients, weights, updates }
    }

    /// Gives each module's norms, over the parameters below it that no earlier stage counts.
    pub fn module_norms<'a>(
        &'a self,
        norms: StepNorms,
        partition: &'a Partition,
    ) -> impl Fn(usize) -> ParameterNorms + 'a {
        let (weights, updates) = (norms.weights.finish(), norms.updates.finish());
        let gradients = norms.gradients;
        move |node| {
            let counted = |id: &usize| {
                let mut holders = self.plan.entries[*id].stages.iter();
                holders.find(|stage| partition.node_stages[node].contains(stage))
                    == Some(&self.grid.stage)
            };
            let ids: Vec<_> =
                partition.tree.parameters_below(node).into_iter().filter(counted).collect();
            let sum = |all: &BTreeMap<usize, f64>| {
                ids.iter().filter_map(|id| all.get(id).copied()).reduce(|a, b| a + b)
            };
            let [gradient, weight, update] = [&gradients, &weights, &updates].map(sum);
            ParameterNorms { gradient, weight, update }
        }
    }
}
