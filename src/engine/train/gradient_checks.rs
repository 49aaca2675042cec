//! Watches for bad gradients: non-finite ones, and ones that never come.

use anyhow::Result;

use super::Trainer;
use crate::engine::parallel::RankGrid;
use crate::engine::probes::Origin;
use crate::error::Failure;
use crate::protocol::{Event, Fact, IdleModule, NonFiniteOrigin};

const MOST_SKIPS_IN_A_ROW: u64 = 50;
/// How many steps a parameter may go without a gradient before it is reported: if it has never had
/// one, and if it has.
const IDLE_STEPS: [u64; 2] = [3, 200];
const MOST_IDLE_MODULES: usize = 8;

impl Trainer<'_> {
    /// Checks a step's gradients. Call this before the counters advance, as it may replay the step.
    pub(super) fn check_gradients(
        &mut self,
        step: u64,
        skipped: bool,
        labels: f64,
        touched: &[bool],
    ) -> Result<()> {
        self.find_idle_parameters(touched);
        let skips = if skipped { self.gradient_checks.skips_in_a_row + 1 } else { 0 };
        self.gradient_checks.skips_in_a_row = skips;
        if !(skipped && (skips == 1 || skips.is_multiple_of(MOST_SKIPS_IN_A_ROW))) {
            return Ok(());
        }
        self.catch_up()?;
        self.flush_steps(None);
        if skips == 1 {
            return self.find_origin(step, labels);
        }
        let problem = format!(
            "{skips} steps in a row were not finite, and were skipped; the `non_finite` finding \
             says where it began"
        );
        if self.launch.job.headless {
            self.abort(Failure::run(problem).into());
        } else {
            self.send_once(Event::Log(format!("paused: {problem}")));
            self.pause();
        }
        Ok(())
    }

    /// Replays the step with every module watched. The rank with the earliest origin reports it.
    fn find_origin(&mut self, step: u64, labels: f64) -> Result<()> {
        self.probes.recorder().begin_nonfinite_search()?;
        self.run_passes(false)?;
        let origin = self.probes.recorder().end_nonfinite_search();
        let order = |origin: Origin| {
            let RankGrid { stage, stages, .. } = self.grid;
            let depth = if origin.backward { stages - 1 - stage } else { stage };
            let pass = u64::from(origin.backward) << 32 | u64::from(origin.micro_batch);
            (pass * u64::from(stages) + u64::from(depth)) as f64
        };
        let orders = self.groups.world.exchange(origin.map_or(f64::MAX, order))?;
        let first = (0..orders.len()).min_by(|&a, &b| orders[a].total_cmp(&orders[b]));
        if first == Some(self.grid.rank() as usize) {
            let origin = origin.map(|Origin { backward, micro_batch, module }| {
                let module = module.map(|node| self.partition.path(node).into());
                NonFiniteOrigin { module, backward, micro_batch }
            });
            let has_labels = labels != 0.0;
            self.reporter.send(Event::Fact(Fact::SkippedStep { step, has_labels, origin }));
        }
        self.probes.recorder().restart_clock();
        Ok(())
    }

    fn find_idle_parameters(&mut self, touched: &[bool]) {
        self.gradient_checks.idle.resize(touched.len(), (0, false));
        let mut idle = Vec::new();
        for (id, (steps, had_one)) in self.gradient_checks.idle.iter_mut().enumerate() {
            let entry = &self.zero.plan.entries[id];
            *had_one |= touched[id];
            *steps =
                if touched[id] || !entry.trainable || entry.elements == 0 { 0 } else { *steps + 1 };
            idle.extend((*steps >= IDLE_STEPS[usize::from(*had_one)]).then_some(id));
        }
        if idle == self.gradient_checks.reported_idle {
            return;
        }
        let parameters = &self.partition.tree.parameters;
        let by_module = idle.chunk_by(|&a, &b| parameters[a].nodes[0] == parameters[b].nodes[0]);
        let modules = by_module.take(MOST_IDLE_MODULES).map(|ids| IdleModule {
            module: self.partition.path(parameters[ids[0]].nodes[0]).into(),
            parameters: ids.iter().map(|&id| parameters[id].name().into()).collect(),
            tensors: ids.len(),
            steps: self.gradient_checks.idle[ids[0]].0,
        });
        let (tensors, modules) = (idle.len(), modules.collect());
        self.send_once(Event::Fact(Fact::IdleParameters { tensors, modules }));
        self.gradient_checks.reported_idle = idle;
    }
}
