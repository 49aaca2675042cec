//! Which steps are reported in full, and the steps that wait to be reported.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::engine::parallel::StepNorms;
use crate::engine::probes::{Depth, FinishedStep};
use crate::protocol::{Bytes, ModuleDetail, Step};

const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// `numerics` reads every tensor, so it leaves out every other step unless steps take this long.
const LONG_STEP: Duration = Duration::from_secs(2);
/// Recording shapes and operations slows a step, so it must be rare both in time and in steps.
const OP_DETAILS_PERIOD: Duration = Duration::from_secs(5);
const OP_DETAILS_STEPS: u64 = 50;

#[derive(Default)]
pub struct Sampling {
    /// The last step, until the GPU is known to have finished it.
    pub unsettled: Option<Unsettled>,
    /// The steps that have not been reported yet.
    pub steps: VecDeque<Step>,
    next: Depth,
    pub last_sample: Option<Instant>,
    last_op_details: Option<Instant>,
    steps_since_op_details: u64,
    step_began: Option<Instant>,
    /// This rank's FLOPs in the previous step.
    flops: u64,
    pub dropped: u64,
    op_details_taken: u64,
    /// How far the last sampled step's peak memory rose above what is held between steps.
    pub working_bytes: u64,
}

/// A step whose work is all queued. Its times are still to be read.
pub struct Unsettled {
    pub step: Step,
    pub recorded: FinishedStep,
    /// The parts of the sample, present only for a step that is reported in full.
    pub sample: Option<SampleParts>,
}

/// What a sample needs besides the recording, taken before the next step changes it.
pub struct SampleParts {
    pub depth: Depth,
    pub bytes: Bytes,
    pub gradient_scale: f64,
    pub norms: StepNorms,
    pub details: Vec<ModuleDetail>,
}

impl Sampling {
    /// Decides how closely to watch the step that begins now.
    pub fn depth(&mut self, is_last: bool, tracing: bool) -> Depth {
        let op_details = self.next.op_details && !tracing;
        self.step_began = Some(Instant::now());
        self.steps_since_op_details += 1;
        if op_details {
            (self.last_op_details, self.steps_since_op_details) = (self.step_began, 0);
            self.op_details_taken += 1;
        }
        let sampled = self.next.sampled || op_details || is_last || tracing;
        Depth { sampled, op_details, every_module: tracing }
    }

    /// Whether to sample the next step, and to record its operations. Only rank 0's answer counts.
    pub fn next_sampling(&self, sampled: bool, has_numerics: bool) -> (bool, bool) {
        let since = |time: Option<Instant>| time.map_or(Duration::ZERO, |time| time.elapsed());
        let waited = if sampled { Duration::ZERO } else { since(self.last_sample) };
        let op_details = since(self.last_op_details) > OP_DETAILS_PERIOD
            && self.steps_since_op_details >= OP_DETAILS_STEPS;
        // Record operations again in the second step, since the first step's times include warm-up.
        let warm_repeat = self.op_details_taken == 1 && self.steps_since_op_details > 0;
        let period = if sampled && has_numerics { LONG_STEP } else { SAMPLE_PERIOD };
        (waited + since(self.step_began) >= period, op_details || warm_repeat)
    }

    pub fn flops_changed(&mut self, flops: u64) -> bool {
        std::mem::replace(&mut self.flops, flops) != flops
    }

    pub fn plan_next(&mut self, sampled: bool, op_details: bool) {
        let postponed = self.next.op_details && self.steps_since_op_details > 0;
        self.next = Depth { sampled, op_details: op_details || postponed, every_module: false };
    }
}
