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
        config: Some(config.resolved()),
        origins: Some(config.origins.clone()),
    }
}
