//! A LoRA adapter's settings: from `[lora]`, or from the files of PEFT.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::fields::read_object;
use super::weights::read_header;
use crate::config::{Lora, text, value};
use crate::engine::data::LoraSpec;
use crate::error::{Failure, bad_input};

pub const ADAPTER_SETTINGS: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before a parameter's name in its file.
pub const ADAPTER_PREFIX: &str = "base_model.model.";

/// PEFT's settings that make an adapter compute something else than plain LoRA.
const VARIANTS: &str = "use_dora bias lora_bias modules_to_save rank_pattern alpha_pattern \
    layer_replication trainable_token_indices target_parameters alora_invocation_tokens use_qalora \
    use_bdlora arrow_config monteclora_config kasa_config";

pub fn new(lora: &Lora) -> LoraSpec {
    LoraSpec {
        rank: lora.rank.unwrap_or_default().into(),
        alpha: lora.alpha.unwrap_or_default(),
        dropout: lora.dropout.unwrap_or_default(),
        targets: lora.targets.clone(),
        weights: None,
    }
}

pub fn read(lora: &Lora, path: &Path, weights: PathBuf) -> Result<LoraSpec, Failure> {
    let settings = Value::from(read_object(path, &text::read(path, text::CONFIG_BYTES)?)?);
    let is_off = |key: &&str| {
        [json!(null), json!(false), json!("none"), json!([]), json!({})].contains(&settings[key])
    };
    // Other ways to start, such as PiSSA, change the base's weights too.
    let start = settings["init_lora_weights"].as_str();
    let changes_base = start.is_some_and(|it| !["gaussian", "eva", "orthogonal"].contains(&it));
    let unsupported = (settings["peft_type"] != "LORA").then_some("peft_type");
    let unsupported = unsupported
        .or(VARIANTS.split_whitespace().find(|key| !is_off(key)))
        .or(changes_base.then_some("init_lora_weights"));
    if let Some(key) = unsupported {
        let remedy = "merge that adapter with PEFT's `merge_and_unload`, and start from the result";
        let given = value::quoted(&settings[key]);
        return Err(bad_input(path, format!("{key} is {given}, which is no plain LoRA; {remedy}")));
    }
    let given = |key: &str, usual: Value| settings.get(key).cloned().unwrap_or(usual);
    let fault = |key| move |problem| bad_input(path, format!("{key}: {problem}"));
    let rank = value::count(&given("r", 8.into()), 1, 4096).map_err(fault("r"))?;
    let alpha = value::non_negative(&given("lora_alpha", 8.into())).map_err(fault("lora_alpha"))?;
    let dropout =
        value::fraction(&given("lora_dropout", 0.into())).map_err(fault("lora_dropout"))?;
    Ok(LoraSpec {
        rank: rank as i64,
        // Rank-stabilised LoRA divides by the root of the rank.
        alpha: if settings["use_rslora"] == true { alpha * (rank as f64).sqrt() } else { alpha },
        dropout: lora.dropout.unwrap_or(dropout),
        targets: targets(&weights)?,
        weights: Some(weights),
    })
}

/// The modules that the file has factors for, which is surer than PEFT's several ways to name them.
fn targets(weights: &Path) -> Result<Vec<String>, Failure> {
    let module = |name: String| {
        let factor = |end| name.strip_prefix(ADAPTER_PREFIX)?.strip_suffix(end).map(String::from);
        factor(".lora_A.weight").or(factor(".lora_B.weight")).ok_or_else(|| {
            let remedy = "use an adapter that has factors for the blocks' linear layers only";
            bad_input(weights, format!("holds `{name}`; {remedy}"))
        })
    };
    let modules: BTreeSet<_> =
        read_header(weights)?.0.tensors().into_keys().map(module).collect::<Result<_, _>>()?;
    if modules.is_empty() {
        return Err(bad_input(weights, "holds no tensor; save the adapter again"));
    }
    Ok(modules.into_iter().collect())
}
