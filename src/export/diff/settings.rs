//! The ways in which two runs were set up differently.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::export::grid::or_unknown;
use crate::profile::Snapshot;
use crate::protocol::{Owner, Source};

/// Rows of key, value before and value after.
pub fn differences(before: &Snapshot, after: &Snapshot) -> Vec<Vec<String>> {
    // Compare the runs' descriptions unless both have a train.toml, which says more.
    let described =
        [before, after].iter().any(|it| it.config.is_none() || it.source == Some(Source::Python));
    let [before, after] = [before, after].map(|side| settings(side, described));
    let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let row = |key: &String| {
        let shown = |side: &BTreeMap<_, String>| or_unknown(side.get(key), String::clone);
        vec![key.clone(), shown(&before), shown(&after)]
    };
    keys.into_iter().filter(|&key| before.get(key) != after.get(key)).map(row).collect()
}

fn settings(snapshot: &Snapshot, described: bool) -> BTreeMap<String, String> {
    let mut hooks = BTreeMap::new();
    for hook in snapshot.hooks.iter().filter(|hook| hook.info.owner == Owner::User) {
        *hooks.entry(&hook.info.kind).or_insert(0u64) += 1;
    }
    let run = &snapshot.run;
    let mut flat = BTreeMap::new();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut add =
        |all: &Value| flat.extend(flatten("", all).into_iter().map(|(k, v)| (k, text(v))));
    snapshot.config.iter().for_each(&mut add);
    add(&json!({
        "command": run.command,
        "commit": run.commit,
        "versions": snapshot.versions,
        "devices": snapshot.hardware.devices.join(", "),
        "attached": hooks,
        "unsharded": snapshot.unsharded,
        "trainable": snapshot.modules.first().map(|root| root.info.trainable),
    }));
    if described {
        add(&json!({
            "model": run.model, "precision": run.precision, "sharding": run.sharding,
            "stages": run.stages, "replicas": run.replicas, "micro_batches": run.micro_batches,
            "tensor": run.tensor, "context": run.context, "expert": run.expert,
        }));
    }
    flat
}

/// The values that are set, each under its dotted key.
pub fn flatten<'a>(key: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
    let dot = if key.is_empty() { "" } else { "." };
    match value {
        Value::Null => Vec::new(),
        Value::Object(table) => {
            table.iter().flat_map(|(name, it)| flatten(&format!("{key}{dot}{name}"), it)).collect()
        }
        _ => vec![(key.into(), value)],
    }
}
