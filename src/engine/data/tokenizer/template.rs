//! A chat template, rendered as `transformers` renders it.

use std::io;
use std::path::PathBuf;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value};

use crate::config::text;
use crate::error::Failure;

const NAME: &str = "chat template";
/// The most instructions for one rendering, so that a template cannot loop for ever.
const FUEL: u64 = 100_000_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChatTemplate {
    pub source: String,
    /// The special tokens, such as `eos_token`, by the names under which a template knows them.
    special: Vec<(String, String)>,
}

pub struct Renderer(Environment<'static>);

impl ChatTemplate {
    /// The template in `file`, or else the one in the `settings` of tokenizer_config.json.
    pub(super) fn find(
        file: Option<&PathBuf>,
        special: &[(String, String)],
        settings: &Map<String, Value>,
    ) -> Result<Option<Self>, Failure> {
        let stated = match settings.get("chat_template") {
            Some(Value::Array(named)) => {
                named.iter().find(|it| it["name"] == "default").map(|it| &it["template"])
            }
            one => one,
        };
        let read = file.map(|file| text::read(file, text::CONFIG_BYTES)).transpose()?;
        let source = read.or(stated.and_then(Value::as_str).map(String::from));
        // Jinja makes all line ends alike.
        Ok(source.map(|it| Self { source: it.replace("\r\n", "\n"), special: special.into() }))
    }

    /// Today's date, if a rendering depends on it.
    pub fn date_shown(&self) -> Option<jiff::civil::Date> {
        self.source.contains("strftime_now").then(|| jiff::ZonedDateTime::now().date())
    }

    pub(super) fn compile(&self) -> Result<Renderer, Failure> {
        let invalid = |error: Error| {
            Failure::usage(format!(
                "the chat template is not valid: {error}; mend it, or name another as data.chat_template"
            ))
        };
        let mut jinja = Environment::new();
        jinja.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .map_err(invalid)?,
        );
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_function("raise_exception", |why: String| Err::<(), _>(refusal(why)));
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(refusal)
        });
        for (name, token) in self.special.clone() {
            jinja.add_global(name, token);
        }
        // This tag is one that `transformers` adds. It only marks the text within it.
        let generation =
            Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("it is valid");
        let source = generation.replace_all(&self.source, |tag: &regex::Captures| {
            format!(
                "{}{}{}",
                &tag[1],
                if tag.get(2).is_some() { "endif" } else { "if true" },
                &tag[3]
            )
        });
        jinja.add_template_owned(NAME, source.into_owned()).map_err(invalid)?;
        Ok(Renderer(jinja))
    }
}

impl Renderer {
    /// `variables` are the chat's others, such as `tools`. `with_prompt` ends the text with the
    /// generation prompt.
    pub fn render(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        with_prompt: bool,
    ) -> Result<String, String> {
        let mut context = serde_json::json!({
            "messages": messages, "add_generation_prompt": with_prompt, "tools": null, "documents": null,
        });
        variables.iter().for_each(|(name, value)| context[name] = value.clone());
        let rendered = self.0.get_template(NAME).and_then(|it| it.render(Serde(&context)));
        rendered.map_err(|error| format!("the chat template refuses it ({error})"))
    }
}

fn refusal(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.to_string())
}

/// Python's `json.dumps`. Jinja's own filter would escape the characters of HTML.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    struct Spaced;
    impl Formatter for Spaced {
        fn begin_array_value<W: io::Write + ?Sized>(
            &mut self,
            out: &mut W,
            first: bool,
        ) -> io::Result<()> {
            out.write_all(if first { b"" } else { b", " })
        }

        fn begin_object_key<W: io::Write + ?Sized>(
            &mut self,
            out: &mut W,
            first: bool,
        ) -> io::Result<()> {
            self.begin_array_value(out, first)
        }

        fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
            out.write_all(b": ")
        }
    }
    let (indent, mut out) = (options.get::<Option<u8>>("indent")?, Vec::new());
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("tojson cannot ensure ASCII"));
    }
    options.assert_all_used()?;
    let written = match indent.map(|width| vec![b' '; width.into()]) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut out,
            PrettyFormatter::with_indent(&indent),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut out, Spaced)),
    };
    written.map_err(refusal)?;
    str::from_utf8(&out).map(with_python_floats).map_err(refusal)
}

/// Python writes 0.00001 as `1e-05`. Rust's `{:?}` turns to an exponent at the same sizes.
fn with_python_floats(json: &str) -> String {
    static STRING_OR_FLOAT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|[\d.]+e[-+]?\d+|\d+\.\d+"#).expect("it is valid")
    });
    let with_exponent = |token: &str| {
        let float = format!("{:?}", token.parse::<f64>().ok()?);
        let (digits, exponent) = float.split_once('e')?;
        Some(format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?))
    };
    let respell = |it: &regex::Captures| with_exponent(&it[0]).unwrap_or_else(|| it[0].into());
    STRING_OR_FLOAT.replace_all(json, respell).into_owned()
}
