//! Watches for bad gradients: non-finite ones, and ones that never come.

use anyhow::Result;

use super::Trainer;
use crate::engine::probes::Origin;
use crate::error::Failure;
use crate::protocol::{Event, Finding};

const MOST_SKIPS_IN_A_ROW: u64 = 50;
/// The steps without a gradient that raise a finding: from the start, and after it has had one.
const IDLE_STEPS: [u64; 2] = [3, 200];
const MOST_IDLE_FINDINGS: usize = 8;

#[derive(Default)]
pub struct GradientChecks {
    pub skips_in_a_row: u64,
    /// By parameter: the steps since its last gradient, and whether it has had one.
    idle: Vec<(u64, bool)>,
    reported_idle: Vec<usize>,
}

impl Trainer<'_> {
    /// Must come before the counters move on, since it may replay the step.
    pub(super) fn check_gradients(
        &mut self,
        step: u64,
        skipped: bool,
        labels: f64,
        touched: &[bool],
    ) -> Result<()> {
        self.find_idle_parameters(touched);
        if !skipped {
            self.gradient_checks.skips_in_a_row = 0;
            return Ok(());
        }
        self.gradient_checks.skips_in_a_row += 1;
        if self.gradient_checks.skips_in_a_row == 1 {
            self.catch_up()?;
            self.flush_steps(None);
            self.find_origin(step, labels)?;
        }
        if self.gradient_checks.skips_in_a_row.is_multiple_of(MOST_SKIPS_IN_A_ROW) {
            self.catch_up()?;
            self.flush_steps(None);
            let problem = format!(
                "{} steps in a row were not finite, and were skipped; the `non_finite` finding says where it began",
                self.gradient_checks.skips_in_a_row
            );
            if self.launch.job.headless {
                self.abort(Failure::run(problem).into());
                return Ok(());
            }
            self.send_once(Event::Log(format!("paused: {problem}")));
            self.pause();
        }
        Ok(())
    }

    /// Runs the step's passes again with every module watched. The first rank to see it reports.
    fn find_origin(&mut self, step: u64, labels: f64) -> Result<()> {
        self.probes.recorder().begin_nonfinite_search()?;
        self.run_passes(false)?;
        let origin = self.probes.recorder().end_nonfinite_search();
        let order = |origin: Origin| {
            let depth = if origin.backward {
                self.coords.stages - 1 - self.coords.stage
            } else {
                self.coords.stage
            };
            let pass = u64::from(origin.backward) << 32 | u64::from(origin.micro_batch);
            (pass * u64::from(self.coords.stages) + u64::from(depth)) as f64
        };
        let orders = self.groups.world.exchange(origin.map_or(f64::MAX, order))?;
        let first = (0..orders.len()).min_by(|&a, &b| orders[a].total_cmp(&orders[b]));
        if first == Some(self.coords.rank() as usize) {
            self.reporter.send(Event::Finding(self.describe_origin(step, labels, origin)));
        }
        self.probes.recorder().restart_clock();
        Ok(())
    }

    fn describe_origin(&self, step: u64, labels: f64, origin: Option<Origin>) -> Finding {
        let rank = self.coords.rank();
        let module = origin
            .and_then(|origin| origin.module)
            .map(|node| self.partition.path(node).to_owned());
        let lower = "Lower optimizer.lr or raise optimizer.warmup_steps";
        let (cause, remedy) = match origin {
            None if labels == 0.0 => {
                ("it has no label to learn from".into(), "Check the data source.".into())
            }
            None => (
                "every pass is finite, but the sum of the gradients or their norm overflows".into(),
                format!("{lower}."),
            ),
            Some(origin) => {
                let pass = if origin.backward { "backward" } else { "forward" };
                let (place, remedy) = match module.as_deref() {
                    None => ("the data".into(), "Check the data source.".into()),
                    Some("") => (
                        format!("the {pass} pass of the root module or the loss"),
                        format!("{lower}, and check the labels."),
                    ),
                    Some(path) => (
                        format!("the {pass} pass of {path}"),
                        format!(
                            "Attach `numerics` to {path} to see its inputs and weights grow. {lower}."
                        ),
                    ),
                };
                (
                    format!(
                        "the first non-finite value came from {place}, on rank {rank}, in micro-batch {}",
                        origin.micro_batch
                    ),
                    remedy,
                )
            }
        };
        Finding {
            kind: "non_finite".into(),
            module,
            rank: origin.map(|_| rank),
            message: format!("Step {step} was skipped: {cause}."),
            remedy: Some(remedy),
        }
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
        let kind = || String::from("no_gradient");
        self.send_once(Event::Cleared { kind: kind() });
        let parameters = &self.partition.tree.parameters;
        for ids in idle
            .chunk_by(|&a, &b| parameters[a].nodes[0] == parameters[b].nodes[0])
            .take(MOST_IDLE_FINDINGS)
        {
            let names: Vec<_> = ids.iter().map(|&id| parameters[id].name()).collect();
            self.send_once(Event::Finding(Finding {
                kind: kind(),
                module: Some(self.partition.path(parameters[ids[0]].nodes[0]).into()),
                rank: None,
                message: format!(
                    "No gradient has reached {} for {} steps or more, though trainable ({} such tensors in all).",
                    names.join(", "),
                    self.gradient_checks.idle[ids[0]].0,
                    idle.len()
                ),
                remedy: Some("Make the loss depend on it, or list it in model.freeze.".into()),
            }));
        }
        self.gradient_checks.reported_idle = idle;
    }
}
