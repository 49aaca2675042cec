mod bounds;
mod figures;
mod kernels;
mod marks;
mod mesh;
mod run;

use super::synthetic::*;
use super::*;
use crate::protocol::*;

fn row(profile: &Profile, path: &str) -> ModuleRow {
    profile.snapshot().modules.into_iter().find(|row| row.info.path == path).unwrap()
}

fn forward_flops(profile: &Profile, path: &str) -> Option<u64> {
    row(profile, path).flops.map(|flops| flops.forward)
}

fn forward_ns(profile: &Profile, path: &str) -> Option<u64> {
    row(profile, path).time_ns.map(|time| time.forward)
}

/// As if the inputs were this many times as long.
fn scale(sample: &mut Sample, factor: u64) {
    for passes in sample.modules.iter_mut().flat_map(|row| [&mut row.flops, &mut row.time_ns]) {
        let passes = passes.as_mut().unwrap();
        (passes.forward, passes.backward) = (passes.forward * factor, passes.backward * factor);
    }
}
