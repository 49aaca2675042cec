//! The forms in which a record may hold a chat, and their translation into messages.

use serde_json::{Map, Value, json};

use crate::config::value::quoted;
use crate::config::{Data, DataFormat};
use crate::engine::data::corpus::files::{DataFile, Kind};
use crate::engine::data::corpus::read::{self, Records};
use crate::engine::data::corpus::threads::in_threads;
use crate::error::{Failure, bad_input};

type Object = Map<String, Value>;

/// The fields that may hold a whole list of messages.
const LISTS: [&str; 3] = ["messages", "conversations", "conversation"];
/// How far into a file a record that has any of the fields is looked for.
const MOST_BLANK_RECORDS: usize = 100;
const FORMS: &str =
    "a chat has `messages`, or `prompt` and `completion`, or `instruction` and `output`";

/// The fields in which a corpus's records have their chats.
#[derive(Debug)]
pub enum Fields {
    Messages(String),
    /// The field of the answer. Each of the two may be a text or a list of messages.
    Prompt(&'static str),
    Alpaca,
}

pub struct Chat {
    pub messages: Vec<Value>,
    /// The messages before this one are only a prompt, whatever their role.
    pub first_answer: usize,
    /// Further variables for the template.
    pub variables: Object,
}

impl Fields {
    /// Tells from the first record whether a corpus holds chats. `note` gets advice for the log.
    pub fn detect(
        file: &DataFile,
        data: &Data,
        note: impl FnOnce(String),
    ) -> Result<Option<Self>, Failure> {
        let others = ["prompt", "completion", "response", "instruction", "output", &data.field];
        let names = || LISTS.iter().chain(&others).map(ToString::to_string).collect();
        let first = |()| {
            if file.kind() != Kind::Records || data.format == DataFormat::Text {
                return Ok(None);
            }
            let mut records = read::records(file, names())?.take(MOST_BLANK_RECORDS);
            records.find(|it| !it.as_ref().is_ok_and(|it| is_blank(&it.1))).transpose()
        };
        let record = in_threads([()], first).map(|mut it| it.remove(0).unwrap_or_default().1);
        let record =
            if data.format == DataFormat::Chat { record? } else { record.unwrap_or_default() };
        let has = |name: &str| record.contains_key(name);
        let is_named = data.field != "text";
        let own = record
            .get(&data.field)
            .is_some_and(|it| it[0].is_object() || (is_named && data.format == DataFormat::Chat));
        let list = own.then_some(&*data.field).or(LISTS.into_iter().find(|name| has(name)));
        let answer = ["completion", "response"].into_iter().find(|name| has("prompt") && has(name));
        let found = (list.map(|name| Self::Messages(name.into())))
            .or(answer.map(Self::Prompt))
            .or((has("instruction") && has("output")).then_some(Self::Alpaca));
        match data.format {
            DataFormat::Chat if found.is_none() => {
                Err(bad_input(&file.path, format!("holds no chats; {FORMS}")))
            }
            DataFormat::Auto if !own && (is_named || has("text")) => {
                if found.is_some() && !is_named {
                    note("training on all of each record's `text`; for a loss on the answers only, set data.format = \"chat\"".into());
                }
                Ok(None)
            }
            _ => Ok(found),
        }
    }

    pub fn records(&self, file: &DataFile) -> Result<Records, Failure> {
        let own = match self {
            Self::Messages(name) => vec![name.as_str()],
            Self::Prompt(answer) => vec!["prompt", answer],
            Self::Alpaca => vec!["instruction", "input", "output", "history"],
        };
        let names = own.into_iter().chain(["system", "tools", "chat_template_kwargs"]);
        read::records(file, names.map(String::from).collect())
    }

    /// A record's chat, or `None` if the record is blank or lacks its answer.
    pub fn chat(&self, record: &Object) -> Result<Option<Chat>, String> {
        let field = |name: &str| record.get(name).unwrap_or(&Value::Null);
        let (question, answer) = match self {
            Self::Messages(name) => (Value::Array(Vec::new()), decoded(field(name))),
            Self::Prompt(answer) => (field("prompt").clone(), field(answer).clone()),
            Self::Alpaca => {
                let parts = [text(field("instruction"))?, text(field("input"))?];
                let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
                let last = json!([parts.join("\n\n"), field("output")]);
                let mut exchanges =
                    decoded(field("history")).as_array().cloned().unwrap_or_default();
                exchanges.push(last);
                let messages = |it: &Value| {
                    [("user", 0), ("assistant", 1)]
                        .map(|(role, at)| json!({"role": role, "content": it[at]}))
                };
                let answered = (!field("output").is_null())
                    .then(|| exchanges.iter().flat_map(messages).collect());
                (Value::Array(Vec::new()), answered.unwrap_or_default())
            }
        };
        if is_blank(record) || answer.is_null() {
            return Ok(None);
        }
        if let (Self::Messages(name), false) = (self, answer.is_array()) {
            return Err(format!("{name:?} is {}, not a list of messages", quoted(&answer)));
        }
        let (mut messages, answers) = (turns(&question, "user")?, turns(&answer, "assistant")?);
        let system = text(field("system"))?;
        if !system.is_empty()
            && messages.first().or(answers.first()).is_some_and(|it| it["role"] != "system")
        {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        let first_answer = messages.len();
        messages.extend(answers);
        let mut variables =
            decoded(field("chat_template_kwargs")).as_object().cloned().unwrap_or_default();
        variables.extend(
            Some(decoded(field("tools"))).filter(Value::is_array).map(|it| ("tools".into(), it)),
        );
        Ok(Some(Chat { messages, first_answer, variables }).filter(|it| !it.messages.is_empty()))
    }
}

fn is_blank(record: &Object) -> bool {
    record.values().all(|value| value.is_null() || value == "")
}

/// A table's cell holds a list or an object as JSON.
fn decoded(value: &Value) -> Value {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or_else(|| value.clone())
}

fn text(value: &Value) -> Result<String, String> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Array(parts) if parts.iter().all(|part| part["text"].is_string()) => {
            Ok(parts.iter().filter_map(|part| part["text"].as_str()).collect())
        }
        other => Err(format!("{} is not text", quoted(other))),
    }
}

/// A list of messages, or a text as one message in this role.
fn turns(value: &Value, role: &str) -> Result<Vec<Value>, String> {
    match value {
        Value::Array(messages) => messages.iter().map(message).collect(),
        Value::Null => Err("the prompt is missing".into()),
        other => Ok(vec![json!({"role": role, "content": text(other)?})]),
    }
}

/// A message in the form that templates take. ShareGPT's has `from` and `value`.
fn message(given: &Value) -> Result<Value, String> {
    let mut message = given.as_object().cloned().unwrap_or_default();
    message.retain(|_, value| !value.is_null());
    let role = message.get("role").or(message.get("from")).and_then(Value::as_str);
    let content = message.get("content").or(message.get("value"));
    let Some(role) = role.filter(|_| content.is_some() || message.contains_key("tool_calls"))
    else {
        return Err(format!("{} is no message with a `role` and a `content`", quoted(given)));
    };
    let (known, mut calls) = (role.to_lowercase(), None);
    let role = match known.as_str() {
        "human" | "user" => "user",
        "gpt" | "model" | "assistant" | "function_call" => "assistant",
        "observation" | "tool" => "tool",
        "system" => "system",
        _ => role,
    };
    let content = match content {
        Some(call) if known == "function_call" => {
            let call = decoded(call);
            let all = call.as_array().map_or(std::slice::from_ref(&call), Vec::as_slice);
            calls =
                Some(all.iter().map(|it| json!({"type": "function", "function": it})).collect());
            Some("".into())
        }
        // A tool's result may be any JSON, which the template writes out.
        Some(result) if role == "tool" && text(result).is_err() => Some(result.clone()),
        other => other.map(text).transpose()?.map(Value::from),
    };
    let changed = [("role", Some(role.into())), ("content", content), ("tool_calls", calls)];
    message.extend(changed.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
    Ok(message.into())
}
