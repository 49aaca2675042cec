//! Whether a run may continue from a checkpoint, and what has changed since that was saved.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::identity::ModelIdentity;
use super::manifest::{FORMAT_1, Manifest};
use crate::config::{Config, LrSchedule};
use crate::engine::data::{Family, Inputs};
use crate::engine::nn::{Role, Tree};
use crate::engine::parallel::moment_count;
use crate::error::Failure;
use crate::plan::shards::ShardPlan;

/// The settings that may change between a save and a resume, but that change the continuation.
pub fn settings(config: &Config, inputs: Option<&Inputs>) -> BTreeMap<String, Value> {
    let (train, data) = (&config.train, config.data.as_ref());
    let decays = config.optimizer.schedule != LrSchedule::Constant;
    let dropout = inputs.map(|inputs| &inputs.model.spec).map(|spec| match &spec.family {
        Family::Gpt2(it) => vec![spec.attention_dropout, it.embedding_dropout, it.residual_dropout],
        Family::Llama(_) => vec![spec.attention_dropout],
    });
    let named = [
        ("train.seed", json!(train.seed)),
        ("train.global_batch", json!(train.global_batch)),
        ("train.clip", json!(train.clip)),
        ("train.precision", json!(train.precision)),
        ("train.steps", json!(decays.then_some(train.steps))),
        // Only the file name is compared, so that the folder may move.
        ("data.path", json!(data.and_then(|data| data.path.file_name()?.to_str()))),
        ("data.files", json!(inputs.map(|inputs| &inputs.corpus.files_fingerprint))),
        ("data.field", json!(data.map(|data| &data.field))),
        ("data.seq_len", json!(data.map(|data| data.seq_len))),
        ("data.shuffle", json!(data.map(|data| data.shuffle))),
        ("data.tokenizer", json!(inputs.map(|inputs| inputs.corpus.tokenizer_fingerprint()))),
        (
            "data.chat_template",
            json!(inputs.and_then(|inputs| inputs.corpus.template_fingerprint())),
        ),
        ("lora.dropout", json!(inputs.and_then(|it| Some(it.model.spec.lora.as_ref()?.dropout)))),
        ("model.freeze", json!(config.model.freeze)),
        ("model.dropout", json!(dropout)),
    ];
    let mut settings = BTreeMap::from(named.map(|(key, value)| (key.to_owned(), value)));
    for (key, value) in json!(config.optimizer).as_object().into_iter().flatten() {
        settings.insert(format!("optimizer.{key}"), value.clone());
    }
    settings.entry("optimizer.deepspeed_curve".into()).or_default();
    settings
}

impl Manifest {
    /// Refuses a checkpoint of another model or of an optimizer with other state.
    pub fn check(
        &self,
        checkpoint: &Path,
        config: &Config,
        tree: &Tree,
        model: &ModelIdentity,
    ) -> Result<(), Failure> {
        let refuse = |problem| Err(Failure::usage(format!("{}: {problem}", checkpoint.display())));
        let difference =
            self.difference_in_shapes(tree).or_else(|| self.model.as_ref()?.difference(model));
        if let Some(difference) = difference {
            return refuse(format!(
                "is of another model: {difference}; resume with the model that made it, or start \
                 a new run without --resume"
            ));
        }
        if self.moments != moment_count(&config.optimizer) {
            let made_by = ["SGD without momentum", "SGD with momentum", "Adam or AdamW"];
            let made_by = made_by[self.moments.min(2)];
            return refuse(format!("holds the state of {made_by}; resume with that optimizer"));
        }
        Ok(())
    }

    fn difference_in_shapes(&self, tree: &Tree) -> Option<String> {
        let has_adapter = tree.parameters.iter().any(|it| it.role == Role::Adapter);
        if self.base.is_some() && !has_adapter {
            return Some("it holds an adapter, and the config has no [lora]".into());
        }
        let saved = tree.parameters.iter().filter(|it| it.role.is_saved(self.base.is_some()));
        let (stored, wanted) = (self.parameters.len(), saved.clone().count());
        let in_one = saved.clone().find_map(|parameter| {
            let (name, shape) = (parameter.name(), &parameter.shape);
            match self.parameters.get(name).map(|stored| &stored.shape) {
                None => Some(format!("it has no `{name}`")),
                Some(stored) if stored == shape => None,
                Some(stored) => Some(format!("its `{name}` is {stored:?}, not {shape:?}")),
            }
        });
        in_one
            .or((stored != wanted)
                .then(|| format!("it has {stored} parameter tensors, not {wanted}")))
    }

    /// Returns a log line for each setting whose value differs from the checkpoint's.
    pub fn changes(&self, settings: &BTreeMap<String, Value>) -> Vec<String> {
        let changed = |(key, now): (&String, &Value)| {
            let before = self.settings.get(key).filter(|&before| before != now)?;
            Some(match key.as_str() {
                "data.files" => "the corpus has other files, or files of other sizes".into(),
                "data.tokenizer" => "the tokenizer is not the one that the checkpoint had".into(),
                "data.chat_template" => {
                    "the chat template is not the one that the checkpoint had".into()
                }
                _ => format!("{key} was {before} at the checkpoint and is {now} now"),
            })
        };
        let with_effect =
            |change| format!("{change}, so the run will not continue as it would have");
        let mut changes: Vec<_> = settings.iter().filter_map(changed).map(with_effect).collect();
        if self.format == FORMAT_1 && !settings["data.path"].is_null() {
            changes.push(
                "the checkpoint has format 1, whose dstop shuffled text and joined records in \
                 another way, so some samples may come twice or not at all in this epoch"
                    .into(),
            );
        }
        changes
    }

    /// Restores which parameters were frozen at the save, unless `model.freeze` has changed.
    pub fn restore_trainable(&self, config: &Config, tree: &Tree, plan: &mut ShardPlan) {
        if self.settings.get("model.freeze") == Some(&json!(config.model.freeze)) {
            for (parameter, entry) in tree.parameters.iter().zip(&mut plan.entries) {
                entry.trainable =
                    self.parameters.get(parameter.name()).is_some_and(|it| it.trainable);
            }
        }
    }
}
