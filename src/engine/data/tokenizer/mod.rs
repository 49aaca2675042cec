//! The tokenizer that a run uses, and its special tokens.

mod codec;
mod export;
mod template;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_128;

pub use self::codec::Codec;
use self::codec::TOKENIZER_BYTES;
pub use self::template::{ChatTemplate, Renderer};
use super::ModelFiles;
use super::model::{ModelSource, read_object};
use crate::config::{Config, Data, text};
use crate::error::Failure;

const FILE: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
/// What `save_pretrained` writes beside a tokenizer.json.
pub const COMPANIONS: [&str; 6] =
    [SETTINGS, SPECIAL_TOKENS, "added_tokens.json", TEMPLATE, "vocab.json", "merges.txt"];
/// Usual names of the end token, since a tokenizer.json alone does not say which token ends a text.
const END_TOKENS: [&str; 11] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<EOS>",
    "[EOS]",
    "<|eos|>",
    "<|eot|>",
    "<|end|>",
    "<|im_end|>",
    "[SEP]",
];

/// What a process needs in order to tokenise as the run does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tokenizer {
    /// The path of tokenizer.json; `None` makes each byte a token.
    file: Option<PathBuf>,
    /// The token that ends a text, if there is one, and its name.
    pub end: Option<(u32, String)>,
    /// A hash of the tokenizer's content and its end token, which does not depend on the path.
    pub fingerprint: String,
    pub template: Option<ChatTemplate>,
    /// Whether `transformers` splits words by GPT-2's rule, whatever tokenizer.json says.
    has_gpt2_class: bool,
}

impl Tokenizer {
    pub fn bytes() -> Self {
        Self { fingerprint: "bytes".into(), ..Self::default() }
    }

    pub fn is_bytes(&self) -> bool {
        self.file.is_none()
    }

    pub fn load(&self, vocab: u64) -> Result<Codec, Failure> {
        Codec::load(self.file.as_deref(), vocab)
    }

    /// The template, and the tokenizer as `apply_chat_template` would use it.
    pub fn load_for_chats(&self, vocab: u64) -> Result<(Renderer, Codec), Failure> {
        let template = self.template.as_ref().ok_or_else(|| {
            Failure::usage(
                "the tokenizer has no chat template; start from an instruction-tuned model, or name \
                 a template's file as data.chat_template",
            )
        })?;
        let mut codec = self.load(vocab)?;
        if self.has_gpt2_class {
            codec.split_like_gpt2();
        }
        Ok((template.compile()?, codec))
    }
}

/// The tokenizer that `data.tokenizer` names, with all that an export needs of it.
#[derive(Default)]
pub struct Choice {
    pub tokenizer: Tokenizer,
    /// Whether this tokenizer equals the model's own, so that the model's token ids stay valid.
    is_models: bool,
    /// Whether the chat template is the user's, and not that of the tokenizer.
    has_own_template: bool,
    companions: Vec<PathBuf>,
    start: Option<(u32, String)>,
    padding: Option<(u32, String)>,
}

impl Choice {
    pub fn new(
        config: &Config,
        data: &Data,
        source: &ModelSource,
        model: &ModelFiles,
    ) -> Result<Self, Failure> {
        if data.tokenizer == "bytes" {
            let template = ChatTemplate::find(data.chat_template.as_ref(), &[], &Map::new())?;
            let tokenizer = Tokenizer { template, ..Tokenizer::bytes() };
            return Ok(Self {
                tokenizer,
                has_own_template: data.chat_template.is_some(),
                ..Self::default()
            });
        }
        let file = find(config, data, source)?;
        let codec = Codec::load(Some(&file), model.spec.vocab as u64)?;
        let content = hash(&file)?;
        let is_models = data.tokenizer == "model"
            || source.file(FILE)?.is_some_and(|models| hash(&models).ok() == Some(content));
        let beside = COMPANIONS.iter().map(|name| file.with_file_name(name));
        let mut companions: Vec<_> =
            beside.filter(|it| file.ends_with(FILE) && it.exists()).collect();
        if data.tokenizer == "model" || (is_models && companions.is_empty()) {
            let fetched = COMPANIONS.iter().filter_map(|name| source.file(name).transpose());
            companions = fetched.collect::<Result<_, _>>()?;
        }

        let settings =
            [read_companion(&companions, SETTINGS)?, read_companion(&companions, SPECIAL_TOKENS)?];
        let stated = |key: &str| {
            let mut tokens = settings.iter().filter_map(|settings| settings.get(key));
            tokens.find_map(|token| codec.id(token.as_str().or(token["content"].as_str())?))
        };
        // The model's end token id means nothing to another tokenizer, unless the user has set it.
        let applies = is_models || config.model.config.contains_key("eos_token_id");
        let configured = (model.spec.end_tokens.first().map(|token| *token as u32))
            .filter(|_| applies && model.config_json.contains_key("eos_token_id"));
        let mut usual = END_TOKENS.iter().filter_map(|name| codec.id(name));
        let end = stated("eos_token")
            .or(configured.filter(|token| codec.is_added(*token)))
            .or(codec.suffix.last().copied())
            .or(usual.next())
            .or(configured);
        let named = |token: Option<u32>| token.and_then(|token| Some((token, codec.name(token)?)));
        let (start, end) =
            (named(stated("bos_token").or(codec.prefix.first().copied())), named(end));
        let fingerprint = xxh3_128(format!("{content} {end:?}").as_bytes()) as u64;
        let of_template =
            data.chat_template.as_ref().or(companions.iter().find(|it| it.ends_with(TEMPLATE)));
        let special =
            ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map(|it| format!("{it}_token"));
        let special = special.map(|key| (named(stated(&key)), key));
        let usual = [(start.clone(), "bos_token".into()), (end.clone(), "eos_token".into())];
        let is_stated = |key: &String| settings[0].contains_key(key);
        let special = usual.into_iter().filter(|it| !is_stated(&it.1)).chain(special);
        let special: Vec<_> = special.filter_map(|(token, key)| Some((key, token?.1))).collect();
        let class = settings[0].get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        let tokenizer = Tokenizer {
            file: Some(file),
            end,
            fingerprint: format!("{fingerprint:016x}"),
            template: ChatTemplate::find(of_template, &special, &settings[0])?,
            has_gpt2_class: class.starts_with("GPT2Tokenizer")
                && settings[0].get("add_prefix_space") != Some(&true.into()),
        };
        let (padding, has_own_template) =
            (named(stated("pad_token")), data.chat_template.is_some());
        Ok(Self { tokenizer, is_models, has_own_template, companions, start, padding })
    }
}

fn find(config: &Config, data: &Data, source: &ModelSource) -> Result<PathBuf, Failure> {
    let remedy = "set data.tokenizer to the path of a tokenizer.json, or to \"bytes\"";
    if data.tokenizer == "model" {
        return source.file(FILE)?.ok_or_else(|| source.lacks("data.tokenizer", FILE, remedy));
    }
    let path = Path::new(&data.tokenizer);
    let file = if path.is_dir() { path.join(FILE) } else { path.into() };
    if !file.exists() {
        let problem = format!("{} does not exist; {remedy}", file.display());
        return Err(config.error("data.tokenizer", problem));
    }
    Ok(file)
}

fn hash(file: &Path) -> Result<u128, Failure> {
    Ok(xxh3_128(text::read(file, TOKENIZER_BYTES)?.as_bytes()))
}

/// Parses the JSON file called `name` among `files`; the map is empty if there is no such file.
fn read_companion(files: &[PathBuf], name: &str) -> Result<Map<String, Value>, Failure> {
    match files.iter().find(|file| file.ends_with(name)) {
        Some(path) => read_object(path, &text::read(path, TOKENIZER_BYTES)?),
        None => Ok(Map::new()),
    }
}
