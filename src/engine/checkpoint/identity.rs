//! The facts that tell apart two models whose parameters have the same names and shapes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::data::{Family, ModelSpec};
use crate::engine::nn::Tree;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelIdentity {
    /// The settings that change the function that the weights compute. The keys are part of the
    /// checkpoint's format, and are shown to users.
    architecture: BTreeMap<String, Value>,
    /// A fingerprint of the pretrained weights that training began with; `None` for random ones.
    source_weights: Option<String>,
}

impl ModelIdentity {
    /// `spec` describes a built-in model. For a custom model, only the module types are known.
    pub fn new(spec: Option<&ModelSpec>, tree: &Tree, source_weights: Option<String>) -> Self {
        let Some(spec) = spec else {
            let types = tree.nodes.iter().map(|node| (node.path.as_str(), &node.type_name));
            let modules = json!(types.collect::<BTreeMap<_, _>>());
            return Self { architecture: [("module".into(), modules)].into(), source_weights };
        };
        let mut entries = vec![
            ("activation", json!(spec.activation)),
            ("attention heads", json!(spec.heads)),
            ("norm epsilon", json!(spec.norm_eps)),
        ];
        entries.extend(match &spec.family {
            Family::Gpt2(gpt2) => vec![
                ("scale_attn_weights", json!(gpt2.scale_by_head_width)),
                ("scale_attn_by_inverse_layer_idx", json!(gpt2.scale_by_layer)),
            ],
            Family::Llama(llama) => vec![
                ("family", json!(llama.class_prefix)),
                ("rotary factor", json!(llama.rotaries[0].factor)),
                ("rotary frequency", json!(llama.rotaries[0].frequencies)),
                ("second rotary table", json!(llama.rotaries.get(1))),
                ("block", json!(llama.blocks)),
                ("attention scale", json!(llama.attention_scale)),
                ("final_logit_softcapping", json!(llama.logit_cap)),
            ],
        });
        entries.extend(spec.lora.as_ref().map(|lora| ("lora.alpha", json!(lora.alpha))));
        let architecture = entries.into_iter().map(|(key, value)| (key.into(), value)).collect();
        Self { architecture, source_weights }
    }

    /// How this saved model differs from the current one, as a clause that starts with "its".
    pub fn difference(&self, current: &Self) -> Option<String> {
        let in_architecture = self
            .architecture
            .iter()
            .find_map(|(key, saved)| first_difference(key, saved, current.architecture.get(key)?));
        in_architecture.or_else(|| {
            let start = match (&self.source_weights, &current.source_weights) {
                (saved, current) if saved == current => return None,
                (None, _) => "random weights, not from those of model.source",
                (_, None) => "pretrained weights, not from random ones",
                _ => "other weights than those of model.source",
            };
            Some(format!("its training began from {start}"))
        })
    }
}

fn first_difference(name: &str, saved: &Value, current: &Value) -> Option<String> {
    match (saved, current) {
        (Value::Array(saved), Value::Array(current)) if saved.len() == current.len() => {
            saved.iter().zip(current).enumerate().find_map(|(index, (saved, current))| {
                first_difference(&format!("{name} {index}"), saved, current)
            })
        }
        (Value::Object(saved_map), Value::Object(current_map)) => {
            saved_map.keys().chain(current_map.keys()).find_map(|key| {
                first_difference(&format!("{name} `{key}`"), &saved[key], &current[key])
            })
        }
        _ => {
            // Computed numbers may differ in their last bits from one machine to the next.
            let close = |(a, b): (f64, f64)| (a - b).abs() <= 1e-6 * a.abs();
            let same = saved == current || saved.as_f64().zip(current.as_f64()).is_some_and(close);
            let show =
                |value: &Value| if value.is_null() { "absent".into() } else { value.to_string() };
            (!same).then(|| format!("its {name} is {}, not {}", show(saved), show(current)))
        }
    }
}
