//! The series that a report draws.

use crate::export::milestones::{self, Mark};
use crate::profile::{Bucket, Range, Snapshot};
use crate::protocol::MemoryReading;
use crate::units;

const MOST_METRICS: usize = 24;

pub struct Chart {
    pub title: String,
    /// The step, and the least, mean and greatest value. All are finite, and there is at least one.
    pub points: Vec<(u64, [f64; 3])>,
    pub label: fn(f64) -> String,
    pub from_zero: bool,
    pub marks: Vec<(u64, Mark)>,
}

impl Chart {
    pub fn steps(&self) -> (u64, u64) {
        self.points
            .iter()
            .fold((u64::MAX, 0), |(first, last), it| (first.min(it.0), last.max(it.0)))
    }

    pub fn bounds(&self) -> (f64, f64) {
        let start = if self.from_zero { (0.0, 0.0) } else { (f64::MAX, f64::MIN) };
        self.points.iter().fold(start, |(low, high), (_, it)| (low.min(it[0]), high.max(it[2])))
    }

    pub fn last(&self) -> String {
        (self.label)(self.points[self.points.len() - 1].1[1])
    }
}

pub fn all(snapshot: &Snapshot) -> Vec<Chart> {
    let chart = |title: &str, label, from_zero, mut points: Vec<(u64, [f64; 3])>| {
        points.retain(|(_, values)| values.iter().all(|value| value.is_finite()));
        let chart = Chart { title: title.into(), points, label, from_zero, marks: Vec::new() };
        (!chart.points.is_empty()).then_some(chart)
    };
    let history = |range: fn(&Bucket) -> Option<Range>| {
        let point = |it: &Bucket| range(it).map(|r| (it.first_step, [r.min.0, r.mean.0, r.max.0]));
        snapshot.history.iter().filter_map(point).collect()
    };
    let memory = |level: fn(&MemoryReading) -> Option<u64>| {
        snapshot.memory.iter().filter_map(|it| Some((it.step, [level(it)? as f64; 3]))).collect()
    };
    let bytes: fn(f64) -> String = |value| units::bytes(value as u64);
    let own = [
        chart("Loss", units::real, false, history(|it| it.loss)),
        chart("Step time", |ns| units::duration(ns as u64), true, history(|it| it.time_ns)),
        chart("GPU memory", bytes, true, memory(|it| Some(it.allocator?.allocated))),
        chart("Resident memory", bytes, true, memory(|it| it.resident)),
        chart("Gradient norm", units::real, true, history(|it| it.grad_norm)),
    ];
    let marked = |chart| Chart { marks: milestones::marks(snapshot), ..chart };
    let logged = snapshot.metrics.iter().take(MOST_METRICS).filter_map(|(name, points)| {
        chart(
            name,
            units::real,
            false,
            points.iter().map(|it| (it.step, [it.value.0; 3])).collect(),
        )
    });
    own.into_iter().flatten().map(marked).chain(logged).collect()
}
