//! When the recorder starts and stops libtorch's profiler for the `kernels` hooks.

use std::time::Instant;

use anyhow::Result;

use super::Recorder;
use super::kernels::{Schedule, Session};
use super::segments::Attribution;
use crate::config::HookKind;
use crate::protocol::{Event, Kernels};

impl Recorder {
    /// Has the next step profiled, so that a change of the hooks shows at once.
    pub fn restart_profiling(&mut self) {
        self.profiling.schedule = Schedule::default();
    }

    /// Profiles the step that has just begun, if it is traced or its turn has come. Of a stage's
    /// replicas, which run the same kernels, only the first takes turns.
    pub fn profile_if_due(&mut self, step: u64, is_traced: bool, is_first_replica: bool) {
        if !self.has_kernels_hooks || self.profiling.schedule.has_failed {
            return;
        }
        let is_due = is_first_replica && self.profiling.schedule.is_due(self.depth.op_details);
        if !(is_due || is_traced) {
            return;
        }
        self.profiling.step = step;
        if self.profiling.session.is_none() {
            self.profiling.session = self.as_overhead(|it| Session::start(it.gpu.is_some()));
        }
        if let Some(session) = &mut self.profiling.session {
            session.begin_step(step, is_traced, self.attribution);
            let nodes = 0..self.partition.tree.nodes.len();
            nodes.for_each(|node| self.hooks.charge(node, HookKind::Kernels, 1, 0));
        }
    }

    pub fn is_in_profiled_step(&self) -> bool {
        self.profiling.session.as_ref().is_some_and(Session::is_in_step)
    }

    /// Stops the profiler, and returns what it has to report. The GPU must have finished its steps.
    pub fn stop_profiling(&mut self) -> Vec<Event> {
        if let Some(session) = self.profiling.session.take() {
            let events = self.as_overhead(|recorder| {
                let (tree, hooks) = (&recorder.partition.tree, &recorder.hooks);
                session.stop(|node| tree.lineage(node).find(|&it| hooks.has(it, HookKind::Kernels)))
            });
            self.profiling.events.extend(events.into_iter().flatten());
        }
        std::mem::take(&mut self.profiling.events)
    }

    /// Charges the work to the hooks. Its failure is reported, and training goes on.
    fn as_overhead<T>(&mut self, work: impl FnOnce(&Self) -> Result<T>) -> Option<T> {
        let (attribution, start) = (self.attribution, Instant::now());
        self.switch(Attribution { overhead: true, ..attribution });
        let outcome = work(self);
        self.switch(attribution);
        self.hooks.share_among_all(HookKind::Kernels, start.elapsed().as_nanos() as u64);
        if let Err(error) = &outcome {
            let (step, on_gpu) = (self.profiling.step, self.gpu.is_some());
            let unavailable = Some(error.to_string());
            let nothing = Kernels { step, on_gpu, unavailable, ..Kernels::default() };
            self.profiling.events.push(Event::Kernels(nothing));
            self.profiling.schedule.has_failed = true;
        }
        outcome.ok()
    }
}
