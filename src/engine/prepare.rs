//! Everything that can be refused before a rank starts.

use std::sync::OnceLock;

use super::blueprint::Blueprint;
use super::hooks::Kind;
use super::inputs::{self, Inputs, OnEvent};
use super::models::{corpus_data, language_model};
use super::nn::{Data, Model};
use super::storage::checkpoint::Pieces;
use super::storage::export;
use super::storage::load::Pretrained;
use super::storage::manifest::{self, Manifest};
use super::{Job, Prepared, device, forecast};
use crate::config::Config;
use crate::failure::Failure;

type Factory = Box<dyn Fn() -> Model + Send + Sync>;

static CUSTOM: OnceLock<Factory> = OnceLock::new();

/// Makes this process train a program's own model, not the one that a config names.
pub fn use_custom_model(factory: Factory) {
    CUSTOM.get_or_init(|| factory);
}

/// Fetches the inputs and refuses whatever would fail later.
pub fn prepare(job: &Job, on_event: OnEvent) -> Result<Prepared, Failure> {
    let config = &job.config;
    device::gpus_for(config)?;
    let checkpoint = manifest::choose(config, job.resume)?;
    let inputs = if CUSTOM.get().is_none() {
        // Before the weights are downloaded.
        let spec = inputs::describe(config)?.spec;
        forecast::refuse_if_too_large(job, &forecast::lay_out(&spec, config)?, Some(&spec))?;
        Some(inputs::prepare(config, on_event)?)
    } else {
        None
    };
    let model = inputs.as_ref().map(|inputs| &inputs.model);
    let (blueprint, _) = super::guard::caught(|| Ok(lay_out(config, inputs.as_ref())?))?;
    blueprint.shard_plan(config)?;
    if inputs.is_none() {
        forecast::refuse_if_too_large(job, &blueprint, None)?;
    }
    first_hooks(config, &blueprint)?;
    if let Some(dir) = &checkpoint {
        Pieces::open(dir, &Manifest::read(dir, config, &blueprint.tree)?)?;
    } else if let Some(model) = model.filter(|model| !model.weights.is_empty()) {
        Pretrained::open(&model.weights, &blueprint.tree)?;
    }
    if let Some(dir) = &job.export {
        export::check(dir, model)?;
    }
    Ok(Prepared { inputs, checkpoint })
}

pub(super) fn lay_out(
    config: &Config,
    inputs: Option<&Inputs>,
) -> Result<(Blueprint, Data), Failure> {
    let model = match (CUSTOM.get(), inputs, &config.data) {
        (Some(factory), ..) => factory(),
        (None, Some(inputs), Some(data)) => language_model(
            &inputs.model.spec,
            data.seq_len,
            corpus_data(inputs.corpus.clone(), data.seq_len),
        ),
        _ => {
            return Err(Failure::usage(
                "there is nothing to train; give the config a [model] and a [data] table",
            ));
        }
    };
    Blueprint::new(model, config)
}

/// The hooks that `profile.hooks` asks for, each kind with its nodes.
pub(super) fn first_hooks(
    config: &Config,
    blueprint: &Blueprint,
) -> Result<Vec<(Kind, Vec<usize>)>, Failure> {
    let resolve = |hook: &String| {
        let (kind, pattern) = hook.split_once(':').unwrap_or((hook, "**"));
        Ok((Kind::for_user(kind)?, blueprint.tree.select_modules(pattern)?))
    };
    let hooks: Result<_, Failure> = config.profile.hooks.iter().map(resolve).collect();
    hooks.map_err(|error| config.error("profile.hooks", error))
}
