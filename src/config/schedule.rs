//! The learning rate at each update.

use std::f64::consts::PI;

use super::{DeepSpeedCurve, LrSchedule, Optimizer};

impl Optimizer {
    /// The rate of the update that follows `updates` earlier ones, in a run of `steps` steps.
    pub fn lr_at(&self, updates: u64, steps: u64) -> f64 {
        if let Some(curve) = &self.deepspeed_curve {
            return match self.warmup_steps {
                // DeepSpeed lengthens a warm-up of 1 step to 2.
                1 => Self { warmup_steps: 2, ..self.clone() }.deepspeed_lr(curve, updates),
                _ => self.deepspeed_lr(curve, updates),
            };
        }
        if updates < self.warmup_steps {
            return self.lr * (updates as f64 / self.warmup_steps as f64);
        }
        let progress = self.progress(updates, steps);
        match self.schedule {
            LrSchedule::Constant => self.lr,
            LrSchedule::Linear => self.lr * (1.0 - progress),
            LrSchedule::Cosine => self.lr * half_cosine(progress),
        }
    }

    /// The decay's progress, from 0 at the end of the warm-up to 1 at `steps`.
    fn progress(&self, updates: u64, steps: u64) -> f64 {
        let span = steps.saturating_sub(self.warmup_steps).max(1);
        (updates.saturating_sub(self.warmup_steps) as f64 / span as f64).min(1.0)
    }

    fn deepspeed_lr(&self, curve: &DeepSpeedCurve, updates: u64) -> f64 {
        let between = |low: f64, share: f64| low + (self.lr - low) * share;
        // DeepSpeed's schedulers start at iteration -1, and so run one update behind.
        let Some(iteration) = updates.checked_sub(1) else {
            return match self.schedule {
                _ if self.warmup_steps == 0 => self.lr,
                LrSchedule::Cosine => 0.0,
                _ => curve.start_lr,
            };
        };
        if iteration < self.warmup_steps {
            let (done, whole) = (iteration as f64, self.warmup_steps as f64);
            let share =
                if curve.log_warmup { (done + 1.0).ln() / whole.ln() } else { done / whole };
            return between(curve.start_lr, share);
        }
        match self.schedule {
            LrSchedule::Constant => self.lr,
            LrSchedule::Linear if iteration >= curve.steps => curve.end_lr,
            LrSchedule::Linear => {
                between(curve.end_lr, 1.0 - self.progress(iteration, curve.steps))
            }
            LrSchedule::Cosine => {
                between(curve.end_lr, half_cosine(self.progress(updates, curve.steps)))
            }
        }
    }
}

fn half_cosine(progress: f64) -> f64 {
    (1.0 + (PI * progress).cos()) / 2.0
}
