//! Makes a model's token ids, and the files that its export carries, those of the tokenizer in use.

use std::path::PathBuf;

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::codec::TOKENIZER_BYTES;
use super::{Choice, FILE, SETTINGS, TEMPLATE, read_companion};
use crate::config::{cache_dir, store_in_cache, text};
use crate::engine::data::model::ModelSource;
use crate::engine::data::{Family, ModelFiles};
use crate::error::Failure;

const GENERATION: &str = "generation_config.json";

impl Choice {
    pub fn equip(&self, model: &mut ModelFiles, source: &ModelSource) -> Result<(), Failure> {
        model.companions = self.files()?;
        let vocab = model.spec.vocab;
        let in_vocab = |token: &Option<(u32, String)>| {
            token.as_ref().map(|(id, _)| i64::from(*id)).filter(|id| *id < vocab)
        };
        let end = in_vocab(&self.tokenizer.end);
        if self.is_models {
            return adopt_end_token(model, source, end);
        }
        // The model's generation_config.json is not exported, since it holds the old token ids.
        let start = in_vocab(&self.start);
        model.config_json.insert("bos_token_id".into(), json!(start));
        model.config_json.insert("eos_token_id".into(), json!(end));
        model.config_json.shift_remove("tokenizer_class");
        model.spec.end_tokens = end.into_iter().collect();
        if !self.tokenizer.is_bytes() {
            let padding = in_vocab(&self.padding);
            model.config_json.insert("pad_token_id".into(), json!(padding));
            if let Family::Llama(llama) = &mut model.spec.family {
                // Drop a stale padding id, or an ordinary token's embedding would never be trained.
                llama.padding_token.take_if(|token| Some(*token) != padding);
            }
        }
        Ok(())
    }

    /// The tokenizer's files, under the names that `AutoTokenizer` looks for.
    fn files(&self) -> Result<Vec<PathBuf>, Failure> {
        let mut files = self.companions.clone();
        files.push(match &self.tokenizer.file {
            Some(file) if file.ends_with(FILE) => file.clone(),
            Some(file) => generated(FILE, &text::read(file, TOKENIZER_BYTES)?)?,
            None => generated(FILE, &byte_tokenizer().to_string())?,
        });
        if let Some(template) = self.tokenizer.template.as_ref().filter(|_| self.has_own_template) {
            files.retain(|file| !file.ends_with(TEMPLATE));
            files.push(generated(TEMPLATE, &template.source)?);
        }
        if self.is_models && files.iter().any(|file| file.ends_with(SETTINGS)) {
            return Ok(files);
        }
        let mut settings = read_companion(&files, SETTINGS)?;
        // Without a class, transformers would build the one that is usual for the model's type.
        settings.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
        let tokens = [&self.start, &self.tokenizer.end, &self.padding];
        for (key, token) in ["bos_token", "eos_token", "pad_token"].into_iter().zip(tokens) {
            if settings.get(key).is_none_or(Value::is_null) {
                settings.insert(key.into(), json!(token.as_ref().map(|(_, name)| name)));
            }
        }
        files.retain(|file| !file.ends_with(SETTINGS));
        files.push(generated(SETTINGS, &format!("{:#}", Value::from(settings)))?);
        Ok(files)
    }
}

/// The model learns to end a text with its tokenizer's end token, so generating must stop there.
fn adopt_end_token(
    model: &mut ModelFiles,
    source: &ModelSource,
    end: Option<i64>,
) -> Result<(), Failure> {
    let mut generation = source.file(GENERATION)?;
    if let Some(end) = end.filter(|end| !model.spec.end_tokens.contains(end)) {
        model.spec.end_tokens.insert(0, end);
        model.config_json.insert("eos_token_id".into(), end.into());
        if let Some(file) = &mut generation {
            let mut settings = read_companion(std::slice::from_ref(file), GENERATION)?;
            let mut ends = match settings.get("eos_token_id") {
                Some(Value::Array(ends)) => ends.clone(),
                other => other.filter(|it| !it.is_null()).into_iter().cloned().collect(),
            };
            ends.retain(|other| *other != end);
            ends.insert(0, end.into());
            settings.insert("eos_token_id".into(), ends.into());
            *file = generated(GENERATION, &format!("{:#}", Value::from(settings)))?;
        }
    }
    model.companions.extend(generation);
    Ok(())
}

/// A tokenizer.json in which each byte is the token of its own value.
fn byte_tokenizer() -> Value {
    // The byte-level alphabet keeps printable bytes, and numbers the others from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let mut letter = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    let entries = (0..=u8::MAX).filter_map(|byte| Some((letter(byte)?.to_string(), json!(byte))));
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": [],
        "normalizer": null, "pre_tokenizer": byte_level, "post_processor": null,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": Map::from_iter(entries), "merges": [] },
    })
}

/// Stores a generated file in dstop's cache, which runs share, and returns its path.
fn generated(name: &str, content: &str) -> Result<PathBuf, Failure> {
    let folder = cache_dir().join(format!("tokenizers/{:032x}", xxh3_128(content.as_bytes())));
    store_in_cache(&folder, name, content)
}
