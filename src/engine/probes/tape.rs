//! A step as a list of segments. Each moment is in exactly one, so all figures add up.

use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;

use crate::engine::ffi::cuda::{Gpu, GpuClock};
use crate::engine::ffi::memory;
use crate::engine::reporter::unix_ns;
use crate::protocol::{Pass, Phase};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub phase: Phase,
    pub micro_batch: Option<u32>,
    pub module: Option<usize>,
    /// A probe is doing work of its own, which is not the module's.
    pub overhead: bool,
}

impl Place {
    pub fn new(phase: Phase, micro_batch: Option<u32>, module: Option<usize>) -> Self {
        Self { phase, micro_batch, module, overhead: false }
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
    pub place: Place,
    /// From the start of the step.
    pub start_ns: u64,
    pub time_ns: u64,
    pub flops: u64,
    /// The allocator's.
    pub peak: u64,
}

pub struct Tape {
    pub segments: Vec<Segment>,
    pub start_unix_ns: u64,
    start: Instant,
    /// On a GPU the host only queues work, so events give the times.
    gpu_clock: Option<GpuClock>,
}

impl Tape {
    pub fn new(gpu: Option<Rc<Gpu>>) -> Self {
        let gpu_clock = gpu.map(GpuClock::new);
        Self { segments: Vec::new(), start_unix_ns: 0, start: Instant::now(), gpu_clock }
    }

    pub fn restart(&mut self, now: Instant) {
        self.segments.clear();
        (self.start, self.start_unix_ns) = (now, unix_ns());
        if let Some(clock) = &mut self.gpu_clock {
            clock.restart();
        }
    }

    /// Ends the segment that began at the last cut.
    pub fn cut(&mut self, place: Place, flops: u64, now: Instant) {
        let start_ns = self.time_ns();
        let time_ns = (now - self.start).as_nanos() as u64 - start_ns;
        self.segments.push(Segment { place, start_ns, time_ns, flops, peak: memory::take_peak() });
        if let Some(clock) = &mut self.gpu_clock {
            clock.mark();
        }
    }

    pub fn time_ns(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.start_ns + last.time_ns)
    }

    /// Replaces the host's times with the GPU's, once the step is over.
    pub fn settle(&mut self) -> Result<()> {
        let Some(clock) = &mut self.gpu_clock else { return Ok(()) };
        let mut start_ns = 0;
        for (segment, time_ns) in self.segments.iter_mut().zip(clock.intervals_ns()?) {
            (segment.start_ns, segment.time_ns) = (start_ns, time_ns);
            start_ns += time_ns;
        }
        Ok(())
    }
}
