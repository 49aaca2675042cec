//! Who owns which part of each parameter.

use std::hash::{Hash, Hasher};
use std::ops::Range;

/// One list over every parameter of the model, frozen or not, and the same on every rank.
///
/// Each parameter is cut evenly on its own. So the trainable size is balanced whatever is frozen,
/// and a new trainable set moves no weight and no moment to another rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShardPlan {
    /// How many pieces each parameter has: the number of replicas under ZeRO stages 1 to 3, else 1.
    pub parts: u32,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub elements: u64,
    /// The pipeline stages that hold the parameter, in order: several if it is tied across them.
    pub stages: Vec<u32>,
    pub trainable: bool,
    pub decays: bool,
}

impl ShardPlan {
    /// The elements of a parameter that a replica updates.
    pub fn owned(&self, parameter: usize, replica: u32) -> Range<u64> {
        piece(self.entries[parameter].elements, self.parts, replica % self.parts)
    }

    /// A whole new plan, in which these parameters are trainable or not.
    pub fn with_trainable(&self, parameters: &[usize], trainable: bool) -> Self {
        let mut plan = self.clone();
        for &parameter in parameters {
            plan.entries[parameter].trainable = trainable;
        }
        plan
    }

    pub fn trainable_elements(&self) -> u64 {
        self.entries.iter().filter(|entry| entry.trainable).map(|entry| entry.elements).sum()
    }

    pub fn digest(&self) -> u64 {
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// The length of every piece once it is padded for a collective.
pub fn padded_piece(elements: u64, parts: u32) -> u64 {
    elements.div_ceil(parts.into())
}

/// The elements of piece `index`. There is no padding, so the last pieces may be short or empty.
pub fn piece(elements: u64, parts: u32, index: u32) -> Range<u64> {
    let edge = |index: u32| elements.min(padded_piece(elements, parts) * u64::from(index));
    edge(index)..edge(index + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_element_has_one_owner_whatever_is_frozen(sizes in prop::collection::vec((0..200u64, any::<bool>()), 1..12), parts in 1..9u32) {
            let entry = |&(elements, _): &(u64, bool)| Entry { elements, stages: vec![0], trainable: true, decays: true };
            let before = ShardPlan { parts, entries: sizes.iter().map(entry).collect() };
            let frozen: Vec<_> = (0..sizes.len()).filter(|&parameter| sizes[parameter].1).collect();
            let plan = before.with_trainable(&frozen, false);
            prop_assert_eq!(plan.digest() == before.digest(), frozen.is_empty());
            for (parameter, (elements, _)) in sizes.iter().enumerate() {
                prop_assert!((0..parts).flat_map(|replica| plan.owned(parameter, replica)).eq(0..*elements));
                prop_assert!((0..parts).all(|replica| plan.owned(parameter, replica) == before.owned(parameter, replica)));
            }
            for replica in 0..parts {
                let trainable = (0..sizes.len()).filter(|parameter| !frozen.contains(parameter));
                let share: usize = trainable.map(|parameter| plan.owned(parameter, replica).count()).sum();
                prop_assert!(share as u64 <= plan.trainable_elements() / u64::from(parts) + sizes.len() as u64);
            }
        }
    }
}
