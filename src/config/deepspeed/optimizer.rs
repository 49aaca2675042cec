//! The `optimizer` and `scheduler` sections, with DeepSpeed's defaults where dstop's differ.

use super::Merger;
use super::document::Entry;
use crate::config::keys::MAX_STEPS;
use crate::config::{DeepSpeedCurve, value};
use crate::error::Failure;

const DEFAULT_LR: f64 = 1e-3;

impl Merger<'_> {
    pub(super) fn optimizer_and_scheduler(&mut self) -> Result<Option<DeepSpeedCurve>, Failure> {
        let mut lr = self.take_or_auto("optimizer.params.lr");
        let curve = self.scheduler(&mut lr)?;
        if let Some(entry) = lr.as_ref().filter(|entry| !entry.is_auto()) {
            self.offer(entry, "optimizer.lr", entry.value.clone())?;
        }
        let decay_is_stated = self.has("optimizer.params.weight_decay");
        for key in ["betas", "eps", "momentum", "weight_decay"] {
            self.copy(&format!("optimizer.params.{key}"), &format!("optimizer.{key}"))?;
        }
        let decoupled = self.parsed("optimizer.params.adam_w_mode", value::flag)? != Some(false);
        let from_torch = self.parsed("optimizer.params.torch_adam", value::flag)? == Some(true);
        let Some(entry) = self.take("optimizer.type") else { return Ok(curve) };
        let kind = match entry.parse(|given| value::choice(given, &["adam", "adamw", "sgd"]))? {
            "adam" if decoupled => "adamw",
            kind => kind,
        };
        self.offer(&entry, "optimizer.type", kind)?;
        if lr.is_none() {
            self.assume(&entry, "optimizer.lr", DEFAULT_LR)?;
        }
        if from_torch && kind == "adamw" && !decay_is_stated {
            self.assume(&entry, "optimizer.weight_decay", 0.01)?;
        }
        Ok(curve)
    }

    /// Reads the scheduler section. Clears `lr` if the scheduler's peak replaces it.
    fn scheduler(&mut self, lr: &mut Option<Entry>) -> Result<Option<DeepSpeedCurve>, Failure> {
        let Some(kind) = self.take("scheduler.type") else { return Ok(None) };
        let kinds = ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"];
        let schedule = match kind.parse(|given| value::choice(given, &kinds))? {
            "WarmupLR" => "constant",
            "WarmupDecayLR" => "linear",
            _ => "cosine",
        };
        self.offer(&kind, "optimizer.schedule", schedule)?;
        if !self.has("scheduler.params.warmup_num_steps") {
            self.assume(&kind, "optimizer.warmup_steps", 1000.0)?;
        }
        self.copy("scheduler.params.warmup_num_steps", "optimizer.warmup_steps")?;
        let shape = |given: &_| value::choice(given, &["log", "linear"]);
        let log_warmup = self.parsed("scheduler.params.warmup_type", shape)? != Some("linear");
        let mut steps = 0;
        if let Some(entry) = self.take("scheduler.params.total_num_steps") {
            steps = entry.parse(|given| value::count(given, 1, MAX_STEPS))?;
            self.assume(&entry, "train.steps", steps as f64)?;
        }
        let mut rate = |key| self.parsed(&format!("scheduler.params.{key}"), value::non_negative);
        if schedule == "cosine" {
            let start_lr = rate("warmup_min_ratio")?.unwrap_or(0.0);
            let end_lr = rate("cos_min_ratio")?.unwrap_or(1e-4);
            return Ok(Some(DeepSpeedCurve { log_warmup, start_lr, end_lr, steps }));
        }
        let floor = rate("warmup_min_lr")?.unwrap_or(0.0);
        match self.take_or_auto("scheduler.params.warmup_max_lr") {
            Some(peak) if !peak.is_auto() => {
                self.offer(&peak, "optimizer.lr", peak.value.clone())?;
                self.replace_lr(lr, "the scheduler's warmup_max_lr");
            }
            None if schedule == "linear" && !self.settings.values.contains_key("optimizer.lr") => {
                self.assume(&kind, "optimizer.lr", DEFAULT_LR)?;
                self.replace_lr(lr, "the default warmup_max_lr of WarmupDecayLR");
            }
            _ => {}
        }
        Ok(Some(DeepSpeedCurve { log_warmup, start_lr: floor, end_lr: floor, steps }))
    }

    fn replace_lr(&mut self, lr: &mut Option<Entry>, by: &str) {
        let peak = self.settings.get::<f64>("optimizer.lr").unwrap_or_default();
        let differs = |entry: &Entry| !entry.is_auto() && value::number(&entry.value) != Ok(peak);
        if let Some(Entry { origin, key, .. }) = lr.take().filter(differs)
            && !self.is_forced("optimizer.lr")
        {
            let note =
                format!("{origin}: {key} has no effect: as in DeepSpeed, {by} ({peak}) wins");
            self.settings.notes.push(note);
        }
    }

    fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key)
    }

    /// Sets a default that `entry` implies, and that train.toml may overrule.
    fn assume(&mut self, entry: &Entry, name: &str, default: f64) -> Result<(), Failure> {
        let is_set = self.settings.values.contains_key(name);
        if is_set { Ok(()) } else { self.offer(entry, name, default) }
    }
}
