//! The resolved config as rows for people.

use serde_json::{Value, json};

use super::Config;
use super::keys::KEYS;

impl Config {
    /// Every value that is set, as its key, its spelling in TOML and its origin.
    pub fn listing(&self) -> Vec<[String; 3]> {
        let tree = json!(self);
        let mut rows = Vec::new();
        let mut add = |key: String, value: &Value| {
            if let Some(origin) = self.origins.get(&key).filter(|_| !value.is_null()) {
                rows.push([key, value.to_string(), origin.clone()]);
            }
        };
        for key in KEYS {
            let (table, name) = key.parts();
            match if table.is_empty() { &tree[name] } else { &tree[table][name] } {
                Value::Object(settings) => {
                    settings
                        .iter()
                        .for_each(|(name, value)| add(format!("{}.{name}", key.name), value));
                }
                value => add(key.name.into(), value),
            }
        }
        rows
    }
}
