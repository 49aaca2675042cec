//! The order in which a pipeline stage takes its micro-batches.

use crate::config::PipelineSchedule;

/// One pass of one micro-batch through a stage, with the receive before it and the send after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    Forward(u32),
    Backward(u32),
}

/// The most micro-batches whose activations a stage holds at once.
pub fn in_flight(schedule: PipelineSchedule, stage: u32, stages: u32, micro_batches: u32) -> u32 {
    match schedule {
        PipelineSchedule::GPipe if stages > 1 => micro_batches,
        _ => micro_batches.min(stages - stage),
    }
}

pub fn instructions(
    schedule: PipelineSchedule,
    stage: u32,
    stages: u32,
    micro_batches: u32,
) -> Vec<Instruction> {
    let ahead = in_flight(schedule, stage, stages, micro_batches);
    let mut list: Vec<_> = (0..ahead).map(Instruction::Forward).collect();
    for micro in 0..micro_batches {
        list.push(Instruction::Backward(micro));
        if micro + ahead < micro_batches {
            list.push(Instruction::Forward(micro + ahead));
        }
    }
    list
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::Instruction::{Backward, Forward};
    use super::*;

    /// Runs all stages at one tick an instruction; `None` on a deadlock.
    fn ticks(lists: &[Vec<Instruction>]) -> Option<u32> {
        let mut done = HashMap::new();
        let mut next = vec![0; lists.len()];
        for tick in 0.. {
            let before = done.len();
            for (stage, list) in lists.iter().enumerate() {
                let Some(&instruction) = list.get(next[stage]) else { continue };
                let needs = match instruction {
                    Forward(_) => stage.checked_sub(1).map(|from| (from, instruction)),
                    Backward(micro) if stage + 1 == lists.len() => Some((stage, Forward(micro))),
                    Backward(_) => Some((stage + 1, instruction)),
                };
                if needs.is_none_or(|needed| done.get(&needed).is_some_and(|&at| at < tick)) {
                    done.insert((stage, instruction), tick);
                    next[stage] += 1;
                }
            }
            if done.len() == before {
                return (before == lists.iter().map(Vec::len).sum::<usize>()).then_some(tick);
            }
        }
        None
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_schedule_ends_with_the_ideal_bubble(gpipe: bool, stages in 1..9u32, micro_batches in 1..13u32) {
            let schedule = if gpipe { PipelineSchedule::GPipe } else { PipelineSchedule::OneFOneB };
            let lists: Vec<_> = (0..stages).map(|stage| instructions(schedule, stage, stages, micro_batches)).collect();
            prop_assert_eq!(ticks(&lists), Some(2 * (micro_batches + stages - 1)));
            for (stage, list) in (0..).zip(&lists) {
                let (mut forwards, mut backwards, mut most) = (0, 0, 0);
                for instruction in list {
                    let (micro, count) = match instruction {
                        Forward(micro) => (micro, &mut forwards),
                        Backward(micro) => (micro, &mut backwards),
                    };
                    prop_assert_eq!(*micro, *count);
                    *count += 1;
                    most = most.max(forwards - backwards);
                }
                prop_assert_eq!((forwards, backwards), (micro_batches, micro_batches));
                prop_assert_eq!(most, in_flight(schedule, stage, stages, micro_batches));
            }
        }
    }
}
