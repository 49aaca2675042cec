//! A stage's instructions, expanded into passes through single layers and their ZeRO work.

use std::ops::Range;

use crate::config::{Parallel, Reshard};
use crate::plan::schedule::Instruction;
use crate::plan::shards::ShardPlan;

/// Parameters that the same modules need, and that are therefore gathered and reduced together.
pub struct Unit {
    pub parameters: Vec<usize>,
    /// Pairs of a layer and one of its `uses`, in order. Empty if no layer uses the parameters.
    pub users: Vec<(usize, usize)>,
}

/// A unit, and the module whose hook acts on it.
#[derive(Clone, Copy)]
pub struct UnitUse {
    pub unit: usize,
    pub node: usize,
}

#[derive(Default)]
pub struct LayerOp {
    pub layer: usize,
    pub needs: Vec<UnitUse>,
    /// The units that the next layer needs.
    pub prefetch: Vec<UnitUse>,
    pub reduce: Vec<UnitUse>,
    pub release: Vec<UnitUse>,
}

pub type LayerSchedule = Vec<(Instruction, Vec<LayerOp>)>;

/// `backward` is the part of `layers` that backward runs through.
pub fn layer_schedule(
    instructions: &[Instruction],
    layers: Range<usize>,
    backward: Range<usize>,
    units: &[Unit],
    plan: &ShardPlan,
    parallel: &Parallel,
) -> LayerSchedule {
    let mut needs = vec![Vec::new(); layers.end];
    for (unit, spec) in units.iter().enumerate() {
        spec.users.iter().for_each(|&(layer, node)| needs[layer].push(UnitUse { unit, node }));
    }
    let trains = |unit: &Unit| unit.parameters.iter().any(|&id| plan.entries[id].trainable);
    let by_layer = parallel.reshard == Reshard::Layer;
    // Build the list backwards, so that each operation knows what comes after it.
    let (mut next, mut needed_later) = (Vec::<UnitUse>::new(), vec![false; units.len()]);
    let mut reduced_later = vec![false; units.len()];
    let mut list = Vec::new();
    for &instruction in instructions.iter().rev() {
        let (last_first, is_backward): (Vec<_>, _) = match instruction {
            Instruction::Forward(_) => (layers.clone().rev().collect(), false),
            Instruction::Backward(_) => (backward.clone().collect(), true),
        };
        let mut layer_ops = Vec::new();
        for layer in last_first {
            let mut layer_op = LayerOp { layer, needs: needs[layer].clone(), ..LayerOp::default() };
            for &need in &needs[layer] {
                let kept = next.iter().any(|next| next.unit == need.unit)
                    || (!by_layer && needed_later[need.unit]);
                if !kept {
                    layer_op.release.push(need);
                }
                // A unit's gradient is complete at its first user, which backward reaches last.
                let unit = &units[need.unit];
                let complete = is_backward && trains(unit) && unit.users[0] == (layer, need.node);
                if complete && (by_layer && parallel.zero >= 2 || !reduced_later[need.unit]) {
                    layer_op.reduce.push(need);
                    reduced_later[need.unit] = true;
                }
                needed_later[need.unit] = true;
            }
            layer_op.prefetch = std::mem::replace(&mut next, needs[layer].clone());
            layer_ops.push(layer_op);
        }
        layer_ops.reverse();
        list.push((instruction, layer_ops));
    }
    list.retain(|(_, layer_ops)| !layer_ops.is_empty());
    list.reverse();
    list
}
