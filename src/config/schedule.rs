//! The learning rate at each update.

use std::f64::consts::PI;

use super::{DeepSpeedCurve, LrSchedule, Optimizer};

impl Optimizer {
    /// The rate of the update that follows `updates` earlier ones, in a run of `steps` steps.
    pub fn lr_at(&self, updates: u64, steps: u64) -> f64 {
        if let Some(curve) = &self.deepspeed_curve {
            return self.deepspeed_lr(curve, updates);
        }
        if updates < self.warmup_steps {
            return self.lr * (updates as f64 / self.warmup_steps as f64);
        }
        let progress = progress(updates, self.warmup_steps, steps);
        match self.schedule {
            LrSchedule::Constant => self.lr,
            LrSchedule::Linear => self.lr * (1.0 - progress),
            LrSchedule::Cosine => self.lr * half_cosine(progress),
        }
    }

    fn deepspeed_lr(&self, curve: &DeepSpeedCurve, updates: u64) -> f64 {
        // DeepSpeed lengthens a warm-up of 1 step to 2.
        let warmup = if self.warmup_steps == 1 { 2 } else { self.warmup_steps };
        let between = |low: f64, share: f64| low + (self.lr - low) * share;
        // DeepSpeed's schedulers start at iteration -1, and so run one update behind.
        let Some(iteration) = updates.checked_sub(1) else {
            return match self.schedule {
                _ if warmup == 0 => self.lr,
                LrSchedule::Cosine => 0.0,
                _ => curve.start_lr,
            };
        };
        if iteration < warmup {
            let (done, whole) = (iteration as f64, warmup as f64);
            let share =
                if curve.log_warmup { (done + 1.0).ln() / whole.ln() } else { done / whole };
            return between(curve.start_lr, share);
        }
        let decayed = |updates| progress(updates, warmup, curve.steps);
        match self.schedule {
            LrSchedule::Constant => self.lr,
            LrSchedule::Linear if iteration >= curve.steps => curve.end_lr,
            LrSchedule::Linear => between(curve.end_lr, 1.0 - decayed(iteration)),
            LrSchedule::Cosine => between(curve.end_lr, half_cosine(decayed(updates))),
        }
    }
}

/// The decay's progress, from 0 at the end of the warm-up to 1 at `steps`.
fn progress(updates: u64, warmup: u64, steps: u64) -> f64 {
    (updates.saturating_sub(warmup) as f64 / steps.saturating_sub(warmup).max(1) as f64).min(1.0)
}

fn half_cosine(progress: f64) -> f64 {
    (1.0 + (PI * progress).cos()) / 2.0
}
