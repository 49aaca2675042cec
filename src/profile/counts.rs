//! The exact figures of one step, which must be of the same step on every rank to add up.

use crate::protocol::{ModuleSample, Passes, Sample};

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub calls: Option<u64>,
    pub flops: Option<Passes>,
    pub lower_bound: bool,
}

#[derive(Clone, Debug)]
pub struct Counts {
    pub step: u64,
    /// The index, calls and FLOPs of each module of the sample, in order of index.
    pub modules: Vec<(u32, Option<u64>, Option<Passes>)>,
    /// The modules whose FLOPs are lower bounds, in order of index.
    pub lower_bounds: Vec<u32>,
}

impl Count {
    pub fn of(row: &ModuleSample) -> Self {
        Self { calls: row.calls, flops: row.flops, lower_bound: row.lower_bound }
    }
}

impl Counts {
    pub fn of(sample: &Sample) -> Self {
        let rows = sample.modules.iter();
        Self {
            step: sample.step,
            modules: rows.clone().map(|row| (row.module, row.calls, row.flops)).collect(),
            lower_bounds: rows.filter(|row| row.lower_bound).map(|row| row.module).collect(),
        }
    }

    pub fn get(&self, module: u32) -> Count {
        let place = self.modules.binary_search_by_key(&module, |&(module, ..)| module);
        place.map_or(Count::default(), |place| {
            let (_, calls, flops) = self.modules[place];
            Count { calls, flops, lower_bound: self.lower_bounds.binary_search(&module).is_ok() }
        })
    }
}
