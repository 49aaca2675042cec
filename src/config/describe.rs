//! Descriptions of a resolved config: its listing, its JSON, and advice on saving memory.

use serde_json::{Value, json};

use super::Config;
use super::keys::{KEYS, Key};

impl Config {
    /// Every value that is set, as its key, its spelling in TOML and its origin.
    pub fn listing(&self) -> Vec<[String; 3]> {
        let tree = json!(self);
        let mut rows = Vec::new();
        let mut add = |key: String, value: &Value| {
            let origin = self.origins.get(&key).filter(|_| !value.is_null());
            rows.extend(origin.map(|origin| [key, value.to_string(), origin.clone()]));
        };
        for Key { name, .. } in KEYS {
            match name.split('.').fold(&tree, |table, part| &table[part]) {
                Value::Object(table) => {
                    table.iter().for_each(|(k, v)| add(format!("{name}.{k}"), v))
                }
                value => add(name.to_string(), value),
            }
        }
        rows
    }

    /// The config as JSON, with the tables and keys of train.toml.
    pub fn resolved(&self) -> serde_json::Value {
        let mut resolved = serde_json::to_value(self).unwrap_or_default();
        resolved["train"]["steps"] = json!(self.known_steps());
        if let Some(tables) = resolved.as_object_mut() {
            tables.retain(|key, _| key != "origins" && key != "notes");
        }
        resolved
    }

    /// Advice on the settings that would save a rank memory, except those at their limit already.
    pub fn memory_remedy(&self) -> String {
        let parallel = &self.parallel;
        let options = [
            (self.train.micro_batch > 1, "lower train.micro_batch"),
            (!self.model.recompute, "set model.recompute = true"),
            (parallel.data > 1 && parallel.zero < 3, "set parallel.zero = 3"),
            (self.data.is_some(), "shorten data.seq_len"),
        ];
        let options: String =
            options.iter().filter(|(open, _)| *open).map(|(_, text)| format!("{text}, ")).collect();
        let or = if options.is_empty() { "" } else { "or " };
        format!("{options}{or}spread the model over more devices (`dstop plan` compares layouts)")
    }
}
