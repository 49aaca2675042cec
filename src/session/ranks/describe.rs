//! What a supervisor can say of a run from its config alone.

use crate::config::{Config, Precision};
use crate::protocol::RunInfo;

pub fn run_info(config: &Config, default_name: &str) -> RunInfo {
    let source = config.model.source.as_deref();
    let precision = if config.train.precision == Precision::Bf16 { "bf16" } else { "fp32" };
    let zero = config.parallel.zero;
    RunInfo {
        name: Some(default_name.into()),
        dir: None,
        model: source
            .and_then(|source| source.trim_end_matches('/').rsplit('/').next())
            .map(Into::into),
        precision: Some(precision.into()),
        total_steps: Some(config.train.steps),
        stages: Some(config.parallel.pipeline),
        replicas: Some(config.parallel.data),
        micro_batches: Some(config.micro_batches()),
        sharding: (zero > 0).then(|| format!("ZeRO-{zero}")),
        config: Some(resolved(config)),
        origins: Some(config.origins.clone()),
    }
}

/// Shaped like train.toml.
pub fn resolved(config: &Config) -> serde_json::Value {
    let mut resolved = serde_json::to_value(config).unwrap_or_default();
    if let Some(tables) = resolved.as_object_mut() {
        tables.retain(|key, _| key != "origins" && key != "notes");
    }
    resolved
}

/// The settings that would make a rank smaller, leaving out those that are used up.
pub fn memory_remedy(config: &Config) -> String {
    let parallel = &config.parallel;
    let options = [
        (config.train.micro_batch > 1, "lower train.micro_batch"),
        (!config.model.recompute, "set model.recompute = true"),
        (parallel.data > 1 && parallel.zero < 3, "set parallel.zero = 3"),
        (config.data.is_some(), "shorten data.seq_len"),
    ];
    let options: String =
        options.iter().filter(|(open, _)| *open).map(|(_, text)| format!("{text}, ")).collect();
    let or = if options.is_empty() { "" } else { "or " };
    format!("{options}{or}spread the model over more devices (`dstop plan` compares layouts)")
}
