//! The JSON Schema of train.toml, for editors. It describes the plain spelling of each value.

use serde_json::{Value, json};

use super::HookKind;
use super::keys::{Fallback, KEYS, Key, Kind};
use super::settings::parse_value;

pub fn schema() -> String {
    let table = || json!({ "type": "object", "additionalProperties": false, "properties": {} });
    let mut root = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dstop train.toml",
        "type": "object",
        "additionalProperties": false,
        "properties": {},
    });
    for key in KEYS {
        let holder = match key.parts().0 {
            "" => &mut root,
            name => &mut root["properties"][name],
        };
        if holder.is_null() {
            *holder = table();
        }
        holder["properties"][key.parts().1] = property(key);
    }
    format!("{root:#}\n")
}

fn property(key: &Key) -> Value {
    let fraction = json!({ "type": "number", "minimum": 0, "exclusiveMaximum": 1 });
    let mut property = match key.kind {
        Kind::Flag => json!({ "type": "boolean" }),
        Kind::Count(least, most) => json!({ "type": "integer", "minimum": least, "maximum": most }),
        Kind::Number => json!({ "type": "number", "minimum": 0 }),
        Kind::Fraction => fraction,
        Kind::Betas => json!({ "type": "array", "items": fraction, "minItems": 2, "maxItems": 2 }),
        Kind::Choice(choices) => json!({ "enum": choices }),
        Kind::Text | Kind::Path | Kind::Source | Kind::Tokenizer => json!({ "type": "string" }),
        Kind::List => json!({ "type": "array", "items": { "type": "string" } }),
        Kind::Hooks => {
            let pattern = format!("^({}):", HookKind::user_names().join("|"));
            json!({ "type": "array", "items": { "type": "string", "pattern": pattern } })
        }
        Kind::Table => json!({ "type": "object" }),
    };
    property["description"] = match key.fallback {
        Fallback::Is(text) => {
            property["default"] = json!(parse_value(text));
            json!(key.meaning)
        }
        Fallback::Depends(words) => json!(format!("{} Default: {words}.", key.meaning)),
    };
    property
}
