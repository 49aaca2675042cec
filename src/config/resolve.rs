//! Turns the given values into a whole config, by applying defaults and the rules between keys.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::keys::{Fallback, KEYS, MAX_STEPS};
use super::settings::{COMMAND_LINE, Settings, parse_value};
use super::{Config, DEFAULT, OptimizerKind, Workload, deepspeed, text, value};
use crate::error::Failure;

const MAX_RANKS: u32 = 1 << 16;

pub fn resolve(mut settings: Settings, workload: Workload) -> Result<Config, Failure> {
    let named = settings.tables.clone();
    let wanted = |table| match table {
        "checkpoint" | "validation" => named.contains(table),
        "data" => workload == Workload::Configured,
        _ => true,
    };
    choose_length(&mut settings)?;
    let extras = deepspeed::merge(&mut settings)?;
    match workload {
        Workload::Configured => settle_workload(&mut settings)?,
        Workload::Custom => refuse_workload(&mut settings)?,
    }
    for key in KEYS.iter().filter(|key| wanted(key.parts().0)) {
        if let Fallback::Is(text) = key.fallback {
            settings.fall_back(key.name, parse_value(text))?;
        }
    }
    if settings.values.contains_key("train.epochs") {
        settings.values.insert("train.steps", MAX_STEPS.into());
        settings.origins.remove("train.steps");
    }
    if named.contains("lora") {
        settle_lora(&mut settings)?;
    }
    settle_batch(&mut settings)?;
    let piped = settings.get::<u32>("parallel.pipeline") > Some(1);
    settings.fall_back("parallel.reshard", if piped { "step" } else { "layer" })?;

    let mut tree = json!({ "model": { "config": {} } });
    for (name, value) in &settings.values {
        *name.split('.').fold(&mut tree, |table, key| &mut table[key]) = value.clone();
    }
    tree["origins"] = json!(settings.origins);
    tree["notes"] = json!(settings.notes);
    let mut config = serde_json::from_value(tree)
        .map_err(|error| Failure::usage(format!("{}: {error}", settings.file)))?;
    extras.apply(&mut config);
    check(&mut config)?;
    Ok(config)
}

/// Keeps one of `train.steps` and `train.epochs`. One on the command line replaces the file's.
fn choose_length(settings: &mut Settings) -> Result<(), Failure> {
    if settings.get("train.epochs") == Some(0.0) {
        return Err(settings.error("train.epochs", "0 would train nothing; write more"));
    }
    let keys = ["train.steps", "train.epochs"];
    let dropped = match keys.map(|key| Some(settings.origins.get(key)? == COMMAND_LINE)) {
        [None, _] | [_, None] => return Ok(()),
        [Some(false), Some(true)] => keys[0],
        [Some(true), Some(false)] => keys[1],
        _ => return Err(settings.error(keys[1], "train.steps is set too; keep one of the two")),
    };
    settings.values.remove(dropped);
    settings.origins.remove(dropped);
    Ok(())
}

fn settle_lora(settings: &mut Settings) -> Result<(), Failure> {
    if settings.values.contains_key("lora.source") {
        let mut keys = ["lora.rank", "lora.alpha", "lora.targets"].into_iter();
        return keys.find(|key| settings.values.contains_key(key)).map_or(Ok(()), |key| {
            Err(settings
                .error(key, "follows from the adapter in lora.source; remove one of the two"))
        });
    }
    if settings.get("lora.alpha") == Some(0.0) {
        return Err(settings.error("lora.alpha", "0 would switch the adapter off; write more"));
    }
    settings.fall_back("lora.rank", 16)?;
    settings.fall_back("lora.alpha", 2 * settings.get::<u32>("lora.rank").unwrap_or_default())
}

fn settle_workload(settings: &mut Settings) -> Result<(), Failure> {
    let sourced = settings.values.contains_key("model.source");
    if !sourced && !settings.values.contains_key("model.config") {
        let remedy = "under [model], write source = \"distilbert/distilgpt2\" or a folder";
        return Err(settings.error("model.source", format!("is missing; {remedy}")));
    }
    if !settings.values.contains_key("data.path") {
        let problem = "is missing; under [data], write path = \"corpus.txt\"";
        return Err(settings.error("data.path", problem));
    }
    for (name, with_source, without) in
        [("model.init", "pretrained", "random"), ("data.tokenizer", "model", "bytes")]
    {
        settings.fall_back(name, if sourced { with_source } else { without })?;
        if !sourced && settings.values[name] == with_source {
            let problem =
                format!("{with_source:?} needs model.source; set it, or write {without:?}");
            return Err(settings.error(name, problem));
        }
    }
    let positions = local_positions(settings).unwrap_or(u64::MAX);
    settings.fall_back("data.seq_len", positions.min(128))
}

/// The model's number of positions, if it can be known without the network.
fn local_positions(settings: &Settings) -> Option<u64> {
    let of = |config: Map<String, Value>| {
        let given = config.get("max_position_embeddings").or(config.get("n_positions"))?;
        value::count(given, 1, u64::MAX).ok()
    };
    settings.get("model.config").and_then(of).or_else(|| {
        let folder = settings.get::<String>("model.source").filter(|it| it.starts_with('/'))?;
        let json = text::read(&Path::new(&folder).join("config.json"), text::CONFIG_BYTES).ok()?;
        of(serde_json::from_str(&json).ok()?)
    })
}

fn refuse_workload(settings: &mut Settings) -> Result<(), Failure> {
    let names_workload = |name: &str| {
        ["data", "lora", "validation"].contains(&name.split('.').next().unwrap_or(name))
            || ["model.source", "model.init", "model.config", "train.epochs"].contains(&name)
    };
    let tables = settings.tables.iter().map(String::as_str);
    match settings.values.keys().copied().chain(tables).find(|name| names_workload(name)) {
        Some(name) => {
            Err(settings.error(name, "this program brings its own model and data; remove the key"))
        }
        None => settings.fall_back("model.init", "random"),
    }
}

fn settle_batch(settings: &mut Settings) -> Result<(), Failure> {
    let replicas: u64 = settings.get("parallel.data").unwrap_or(1);
    let global: Option<u64> = settings.get("train.global_batch");
    let pairs_fit = global.is_none_or(|global| global.is_multiple_of(2 * replicas));
    let micro = settings.get("train.micro_batch").unwrap_or(if pairs_fit { 2 } else { 1 });
    let unit = micro * replicas;
    let global = global.unwrap_or(16u64.next_multiple_of(unit));
    if !global.is_multiple_of(unit) {
        let choices = value::nearest_multiples(global, unit);
        let problem = format!(
            "{global} is not a multiple of micro_batch × replicas ({micro} × {replicas} = {unit}); \
             use {choices}"
        );
        return Err(settings.error("train.global_batch", problem));
    }
    settings.fall_back("train.micro_batch", micro)?;
    settings.fall_back("train.global_batch", global)
}

fn check(config: &mut Config) -> Result<(), Failure> {
    if config.ranks() > MAX_RANKS {
        let problem =
            format!("makes {} ranks with the stages; the limit is {MAX_RANKS}", config.ranks());
        return Err(config.error("parallel.data", problem));
    }
    let (stages, cuts) = (config.parallel.pipeline, config.parallel.split.len());
    if cuts != 0 && cuts + 1 != stages as usize {
        let problem = format!(
            "makes {} stages, but parallel.pipeline is {stages}; name one layer for each stage \
             after the first",
            cuts + 1
        );
        return Err(config.error("parallel.split", problem));
    }
    let idle: &[_] = match config.optimizer.kind {
        OptimizerKind::Sgd => &["optimizer.betas", "optimizer.eps"],
        _ => &["optimizer.momentum"],
    };
    for name in idle {
        if let Some(origin) = config.origins.get(*name).filter(|origin| *origin != DEFAULT) {
            config.notes.push(format!("{origin}: {name} has no effect on this type of optimizer"));
        }
    }
    Ok(())
}
