//! A LoRA adapter in PEFT's form, and its merging into the weights below it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tch::Tensor;

use crate::engine::checkpoint::tensor_file::elements;
use crate::engine::data::{ADAPTER_PREFIX, LoraSpec};
use crate::engine::nn::{Role, Tree};

/// The names and shapes of tensors whose values come flat, in this order, in chunks of any size.
pub type Shapes = [(String, Vec<i64>)];

pub fn is_factor(name: &str) -> bool {
    name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight")
}

/// PEFT's adapter_config.json. `base` is the hub id or the folder of the model.
pub fn adapter_settings(lora: &LoraSpec, tree: &Tree, base: Option<&str>) -> Value {
    let factors = tree.parameters.iter().filter(|it| it.role == Role::Adapter);
    let adapted: BTreeSet<_> = factors.filter_map(|it| tree.nodes[it.nodes[0]].parent).collect();
    let paths = || adapted.iter().map(|&id| tree.nodes[id].path.as_str());
    let names: BTreeSet<_> = paths().map(last_part).collect();
    let named = tree.nodes.iter().filter(|node| names.contains(last_part(&node.path)));
    let targets = if named.count() == adapted.len() { json!(names) } else { paths().collect() };
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) },
        "lora_dropout": lora.dropout,
        "target_modules": targets,
        "fan_in_fan_out": adapted.iter().any(|&id| tree.nodes[id].type_name == "Conv1D"),
        "bias": "none",
        "inference_mode": true,
    })
}

fn last_part(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

pub struct Adapter {
    factors: BTreeMap<String, Tensor>,
    scale: f64,
    /// Whether the weights are `[inputs, outputs]`, as GPT-2's are.
    fan_in_first: bool,
}

impl Adapter {
    /// Takes the factors from the start of `values`.
    pub fn read(
        settings: &Value,
        shapes: &Shapes,
        values: &mut impl Iterator<Item = Result<Tensor>>,
    ) -> Result<Self> {
        let mut factors = BTreeMap::new();
        for (name, shape) in shapes {
            let (mut chunks, mut missing) = (Vec::new(), elements(shape));
            while missing > 0 {
                let chunk = values.next().context("the adapter is not whole")??;
                missing -= chunk.numel() as u64;
                chunks.push(chunk);
            }
            factors.insert(name.clone(), Tensor::cat(&chunks, 0).view(shape.as_slice()));
        }
        let [alpha, rank] = ["lora_alpha", "r"].map(|key| settings[key].as_f64().unwrap_or(1.0));
        Ok(Self { factors, scale: alpha / rank, fan_in_first: settings["fan_in_fan_out"] == true })
    }

    pub fn shapes(&self) -> Vec<(String, Vec<i64>)> {
        self.factors
            .iter()
            .map(|(name, it)| (format!("{ADAPTER_PREFIX}{name}"), it.size()))
            .collect()
    }

    pub fn values(&self) -> impl Iterator<Item = Result<Tensor>> {
        self.factors.values().map(|factor| Ok(factor.flatten(0, -1)))
    }

    /// Adds the adapter to the weights as they go by. No chunk may span two tensors.
    pub fn merge(
        &self,
        shapes: &Shapes,
        values: impl Iterator<Item = Result<Tensor>>,
    ) -> impl Iterator<Item = Result<Tensor>> {
        let (mut shapes, mut change, mut done, mut all) = (shapes.iter(), None, 0, 0);
        values.map(move |chunk| {
            let chunk = chunk?;
            let count = chunk.numel() as i64;
            while done == all && count > 0 {
                let (name, shape) = shapes.next().context("there are more values than weights")?;
                (change, done, all) = (self.change_of(name), 0, elements(shape) as i64);
            }
            done += count;
            Ok(change
                .iter()
                .fold(chunk, |chunk, change| chunk + change.narrow(0, done - count, count)))
        })
    }

    fn change_of(&self, weight: &str) -> Option<Tensor> {
        let module = weight.strip_suffix(".weight")?;
        let factor = |which| self.factors.get(&format!("{module}.lora_{which}.weight"));
        let change = factor('B')?.mm(factor('A')?) * self.scale;
        Some(if self.fan_in_first { change.tr() } else { change }.flatten(0, -1))
    }
}
