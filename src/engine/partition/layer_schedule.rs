//! A stage's instructions, expanded into visits of single layers with the ZeRO work around each.

use std::ops::Range;

use super::Unit;
use crate::config::{Parallel, Reshard};
use crate::plan::schedule::Instruction;
use crate::plan::shards::ShardPlan;

/// A unit, and the module whose hook acts on it.
#[derive(Clone, Copy)]
pub struct Need {
    pub unit: usize,
    pub node: usize,
}

#[derive(Default)]
pub struct Visit {
    pub layer: usize,
    pub needs: Vec<Need>,
    /// The next visit's needs.
    pub prefetch: Vec<Need>,
    pub reduce: Vec<Need>,
    pub release: Vec<Need>,
}

pub type Itinerary = Vec<(Instruction, Vec<Visit>)>;

/// `backward` is the part of `layers` that backward runs through.
pub fn itinerary(
    instructions: &[Instruction],
    layers: Range<usize>,
    backward: Range<usize>,
    units: &[Unit],
    plan: &ShardPlan,
    parallel: &Parallel,
) -> Itinerary {
    let mut needs = vec![Vec::new(); layers.end];
    for (unit, spec) in units.iter().enumerate() {
        spec.users.iter().for_each(|&(layer, node)| needs[layer].push(Need { unit, node }));
    }
    let trains = |unit: &Unit| unit.parameters.iter().any(|&id| plan.entries[id].trainable);
    let by_layer = parallel.reshard == Reshard::Layer;
    // Built from the end, so that each visit knows what comes after it.
    let (mut next, mut needed_later) = (Vec::<Need>::new(), vec![false; units.len()]);
    let mut reduced_later = vec![false; units.len()];
    let mut list = Vec::new();
    for &instruction in instructions.iter().rev() {
        let (last_first, is_backward): (Vec<_>, _) = match instruction {
            Instruction::Forward(_) => (layers.clone().rev().collect(), false),
            Instruction::Backward(_) => (backward.clone().collect(), true),
        };
        let mut visits = Vec::new();
        for layer in last_first {
            let mut visit = Visit { layer, needs: needs[layer].clone(), ..Visit::default() };
            for &need in &needs[layer] {
                let kept = next.iter().any(|next| next.unit == need.unit)
                    || (!by_layer && needed_later[need.unit]);
                if !kept {
                    visit.release.push(need);
                }
                // Backward reaches a unit's first user last.
                let unit = &units[need.unit];
                let complete = is_backward && trains(unit) && unit.users[0] == (layer, need.node);
                if complete && (by_layer && parallel.zero >= 2 || !reduced_later[need.unit]) {
                    visit.reduce.push(need);
                    reduced_later[need.unit] = true;
                }
                needed_later[need.unit] = true;
            }
            visit.prefetch = std::mem::replace(&mut next, needs[layer].clone());
            visits.push(visit);
        }
        visits.reverse();
        list.push((instruction, visits));
    }
    list.retain(|(_, visits)| !visits.is_empty());
    list.reverse();
    list
}
