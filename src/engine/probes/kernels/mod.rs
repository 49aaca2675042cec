//! The `kernels` hook: libtorch's profiler over a step now and then.

mod runs;
mod schedule;
mod table;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::Result;
pub use schedule::Schedule;

use self::runs::Mark;
use super::segments::Attribution;
use crate::engine::ffi::profiler::Profiler;
use crate::host::unix_ns;
use crate::protocol::Event;

#[derive(Default)]
pub struct Profiling {
    pub schedule: Schedule,
    pub session: Option<Session>,
    /// The last step that was profiled, or was to be.
    pub step: u64,
    /// What is to be sent to the supervisor.
    pub events: Vec<Event>,
}

/// A running profiler. On a GPU it outlasts its steps until a wait that training has anyway shows
/// their kernels to be done, so it may cover several.
pub struct Session {
    profiler: Profiler,
    on_gpu: bool,
    marks: Vec<Mark>,
    ended: Vec<ProfiledStep>,
    under_way: Option<ProfiledStep>,
}

struct ProfiledStep {
    number: u64,
    is_traced: bool,
    marks: Range<usize>,
}

impl Session {
    pub fn start(on_gpu: bool) -> Result<Self> {
        let profiler = Profiler::start(on_gpu)?;
        Ok(Self { profiler, on_gpu, marks: Vec::new(), ended: Vec::new(), under_way: None })
    }

    pub fn is_in_step(&self) -> bool {
        self.under_way.is_some()
    }

    /// Charges the operators that begin from now on to this.
    pub fn mark(&mut self, attribution: Attribution) {
        let (first_operator, start_ns) = (self.profiler.operators(), unix_ns());
        self.marks.push(Mark { first_operator, start_ns, attribution });
    }

    pub fn begin_step(&mut self, number: u64, is_traced: bool, attribution: Attribution) {
        let marks = self.marks.len()..self.marks.len();
        self.under_way = Some(ProfiledStep { number, is_traced, marks });
        self.mark(attribution);
    }

    pub fn end_step(&mut self, attribution: Attribution) {
        let end = self.marks.len();
        let step = self.under_way.take();
        self.ended.extend(step.map(|it| ProfiledStep { marks: it.marks.start..end, ..it }));
        self.mark(attribution);
    }

    /// The spans of the traced steps, and the table of the last step. `hooked` gives the nearest
    /// module with the hook.
    pub fn stop(mut self, hooked: impl Fn(usize) -> Option<usize>) -> Result<Vec<Event>> {
        let recording = self.profiler.stop()?;
        let Some(last) = self.ended.last() else { return Ok(Vec::new()) };
        for Mark { attribution, .. } in &mut self.marks {
            let module = attribution.module.filter(|_| !attribution.overhead);
            attribution.module = module.and_then(&hooked);
        }
        let runs = runs::of(&recording, &self.marks, self.on_gpu)?;
        let traced = self.ended.iter().filter(|step| step.is_traced);
        let spans = traced.map(|step| table::trace(&runs, &self.marks, &step.marks, self.on_gpu));
        let table = table::of_step(last.number, &runs, &self.marks, &last.marks, self.on_gpu);
        Ok(spans.map(Event::Trace).chain([Event::Kernels(table)]).collect())
    }
}
