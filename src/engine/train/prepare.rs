//! Prepares a run's inputs, and makes every check that is possible before a rank starts.

use std::sync::OnceLock;

use super::Prepared;
use crate::config::{Config, ExportDtype, HookKind};
use crate::engine::checkpoint::manifest::Manifest;
use crate::engine::checkpoint::pieces::Pieces;
use crate::engine::checkpoint::{ModelIdentity, Pretrained, export, folders};
use crate::engine::data::{self, Inputs, OnEvent, Outline};
use crate::engine::estimate;
use crate::engine::job::Job;
use crate::engine::models::{corpus_data, language_model};
use crate::engine::nn::{Data, Model};
use crate::engine::parallel::device;
use crate::engine::partition::Partition;
use crate::engine::probes::parse_user_kind;
use crate::error::Failure;
use crate::protocol::{Event, RunInfo};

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
    let checkpoint = folders::choose(job, |line| on_event(Event::Log(line)))?;
    let manifest = checkpoint.as_deref().map(Manifest::read).transpose()?;
    if let Some(dir) = &job.export {
        let own_run = manifest.as_ref().and_then(Manifest::run_id);
        let target = export::Target::new(dir, job.overwrite, own_run);
        target.check_not_source(config)?;
        target.check(config.lora.is_some())?;
    }
    let fits = |config: &Config, outline: Outline| {
        let job = Job { config: config.clone(), ..job.clone() };
        estimate::refuse_if_too_large(&job, &estimate::lay_out(outline, config)?, Some(outline))
    };
    let mut settled = config.clone();
    let inputs =
        CUSTOM.get().is_none().then(|| data::prepare(&mut settled, on_event.clone(), fits));
    let (inputs, config) = (inputs.transpose()?, &settled);
    if settled != job.config {
        on_event(Event::Run(RunInfo {
            total_steps: Some(config.train.steps),
            config: Some(config.resolved()),
            origins: Some(config.origins.clone()),
            ..RunInfo::default()
        }));
    }
    let model = inputs.as_ref().map(|inputs| &inputs.model);
    let (partition, _) =
        crate::engine::ffi::panics::caught(|| Ok(lay_out(config, inputs.as_ref())?))?;
    partition.shard_plan(config)?;
    if inputs.is_none() {
        estimate::refuse_if_too_large(job, &partition, None)?;
    }
    first_hooks(config, &partition)?;
    let tree = &partition.tree;
    let weights = model.map(|model| &model.weights).filter(|files| !files.is_empty());
    let pretrained = weights.map(|files| Pretrained::open(files, tree)).transpose()?;
    let lora = model.and_then(|model| model.spec.lora.as_ref());
    if let Some(file) = lora.and_then(|lora| lora.weights.as_ref()) {
        Pretrained::open_adapter(file, tree)?;
    }
    let fingerprint = pretrained.as_ref().map(Pretrained::fingerprint).transpose()?;
    let base = match (lora, &pretrained, weights, &fingerprint) {
        (Some(_), Some(base), Some(files), Some(fingerprint)) => {
            Some(base.as_base(files, fingerprint))
        }
        _ => None,
    };
    let export_dtype = match config.export.dtype {
        ExportDtype::Source => pretrained.as_ref().map(Pretrained::dtype).unwrap_or_default(),
        chosen => chosen,
    };
    let identity = ModelIdentity::new(model.map(|it| &it.spec), tree, fingerprint);
    if let Some((dir, manifest)) = checkpoint.as_ref().zip(manifest) {
        manifest.check(dir, config, tree, &identity)?;
        Pieces::open(dir, &manifest)?;
    }
    Ok(Prepared { config: settled, inputs, checkpoint, identity, base, export_dtype })
}

pub(super) fn lay_out(
    config: &Config,
    inputs: Option<&Inputs>,
) -> Result<(Partition, Data), Failure> {
    let model = match (CUSTOM.get(), inputs) {
        (Some(factory), ..) => factory(),
        (None, Some(Inputs { model, corpus, .. })) => {
            language_model(&model.spec, config, corpus_data(corpus.clone()))?
        }
        (None, None) => return Err(config.error("model.source", "is missing")),
    };
    Partition::new(model, config)
}

/// The hooks that `profile.hooks` asks for, each kind with its nodes.
pub(super) fn first_hooks(
    config: &Config,
    partition: &Partition,
) -> Result<Vec<(HookKind, Vec<usize>)>, Failure> {
    let resolve = |hook: &String| {
        let (kind, pattern) = hook.split_once(':').unwrap_or((hook, "**"));
        Ok((parse_user_kind(kind)?, partition.tree.select_modules(pattern)?))
    };
    let hooks: Result<_, Failure> = config.profile.hooks.iter().map(resolve).collect();
    hooks.map_err(|error| config.error("profile.hooks", error))
}
