//! A step as a list of segments. Each moment is in exactly one, so all figures add up.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;

use crate::engine::ffi::cuda::{Gpu, GpuClock};
use crate::engine::ffi::memory;
use crate::host::unix_ns;
use crate::protocol::{Pass, Phase};

/// What a segment's time and FLOPs are charged to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attribution {
    pub phase: Phase,
    pub micro_batch: Option<u32>,
    pub module: Option<usize>,
    /// Whether a probe is doing work of its own, which is not charged to the module.
    pub overhead: bool,
}

impl Attribution {
    pub fn new(phase: Phase, micro_batch: Option<u32>, module: Option<usize>) -> Self {
        Self { phase, micro_batch, module, overhead: false }
    }

    /// A probe's own work is not part of the phase that it interrupts.
    pub fn charged_phase(&self) -> Phase {
        if self.overhead { Phase::Other } else { self.phase }
    }

    pub fn pass(&self) -> Option<Pass> {
        match self.phase {
            _ if self.overhead => None,
            Phase::Forward => Some(Pass::Forward),
            Phase::Backward => Some(Pass::Backward),
            Phase::Recompute => Some(Pass::Recompute),
            _ => None,
        }
    }
}

pub struct Segment {
    pub attribution: Attribution,
    /// The segment's start, measured from the start of the step.
    pub start_ns: u64,
    pub time_ns: u64,
    pub flops: u64,
    /// The most bytes that the allocator held during the segment.
    pub peak: u64,
}

pub struct Timeline {
    pub segments: Vec<Segment>,
    pub start_unix_ns: u64,
    start: Instant,
    /// On a GPU the host only queues work, so events give the times.
    gpu_clock: Option<GpuClock>,
}

impl Timeline {
    pub fn new(gpu: Option<Rc<Gpu>>) -> Self {
        let gpu_clock = gpu.map(GpuClock::new);
        Self { segments: Vec::new(), start_unix_ns: 0, start: Instant::now(), gpu_clock }
    }

    pub fn restart(&mut self, now: Instant) {
        self.segments.clear();
        (self.start, self.start_unix_ns) =
            (now, unix_ns().saturating_sub(now.elapsed().as_nanos() as u64));
        if let Some(clock) = &mut self.gpu_clock {
            clock.restart();
        }
    }

    /// Ends the segment that began at the last cut.
    pub fn cut(&mut self, attribution: Attribution, flops: u64, now: Instant) {
        let start_ns = self.time_ns();
        let time_ns = (now - self.start).as_nanos() as u64 - start_ns;
        let peak = memory::take_peak();
        self.segments.push(Segment { attribution, start_ns, time_ns, flops, peak });
        if let Some(clock) = &mut self.gpu_clock {
            clock.mark();
        }
    }

    pub fn time_ns(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.start_ns + last.time_ns)
    }

    pub fn phases(&self) -> BTreeMap<Phase, u64> {
        let mut phases = BTreeMap::new();
        for run in self.segments.chunk_by(same_phase) {
            *phases.entry(run[0].attribution.charged_phase()).or_default() +=
                run.iter().map(|segment| segment.time_ns).sum::<u64>();
        }
        phases
    }

    /// Replaces the host's times with the GPU's, once the GPU has finished the step. Reading an
    /// event has a cost, so without `by_segment` only the phases' totals are made right.
    pub fn settle(&mut self, by_segment: bool) -> Result<()> {
        let Some(clock) = &mut self.gpu_clock else { return Ok(()) };
        let (mut first, mut start_ns) = (0, 0);
        for run in self.segments.chunk_by_mut(|a, b| !by_segment && same_phase(a, b)) {
            let mut time_ns = clock.ns_between(first, first + run.len())?;
            first += run.len();
            for segment in run {
                (segment.start_ns, segment.time_ns) = (start_ns, std::mem::take(&mut time_ns));
                start_ns += segment.time_ns;
            }
        }
        Ok(())
    }
}

fn same_phase(a: &Segment, b: &Segment) -> bool {
    a.attribution.charged_phase() == b.attribution.charged_phase()
}
