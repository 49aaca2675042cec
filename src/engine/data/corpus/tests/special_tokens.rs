use serde_json::{Value, json};

use super::*;
use crate::engine::data::{Family, Inputs};

const WORDS: [&str; 8] = ["<pad>", "<s>", "a", "b", "<stop>", "</s>", "<unk>", "c"];

/// A tokenizer that splits at spaces. `template` is what it makes of a text, as in `<s> $A`.
fn tokenizer(words: &[&str], template: &str) -> String {
    let vocab: serde_json::Map<_, _> =
        words.iter().zip(0..).map(|(word, id)| (word.to_string(), json!(id))).collect();
    let definition = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "<unk>" },
    });
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(definition.to_string()).unwrap();
    let special: Vec<_> =
        words.iter().copied().zip(0..).filter(|(word, _)| word.starts_with('<')).collect();
    let added = special.iter().map(|(word, _)| tokenizers::AddedToken::from(*word, true));
    tokenizer.add_special_tokens(added).unwrap();
    let mut processor = tokenizers::processors::template::TemplateProcessing::builder();
    let processor =
        processor.try_single(template).unwrap().special_tokens(special).build().unwrap();
    tokenizer.with_post_processor(Some(processor)).to_string(false).unwrap()
}

/// A Llama in `m` whose own tokenizer has other ids than `WORDS`, and two records.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3,
    });
    scratch.write("m/config.json", config.to_string());
    scratch.write(
        "m/tokenizer.json",
        tokenizer(&["<unk>", "<s>", "</s>", "<pad>", "a", "b", "<stop>"], "<s> $A"),
    );
    scratch.write("m/tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
    scratch.write("m/generation_config.json", r#"{"eos_token_id": 2}"#);
    scratch.write("a.jsonl", "{\"text\": \"a b\"}\n{\"text\": \"b\"}");
    scratch
}

fn prepare(scratch: &Scratch, path: &str, tokenizer: &str) -> Inputs {
    let data = format!("path = '{path}', tokenizer = '{tokenizer}', seq_len = 1, shuffle = false");
    scratch
        .prepare(&format!("model = {{ source = './m', init = 'random' }}\ndata = {{ {data} }}"))
        .unwrap()
}

fn token_ids(inputs: &Inputs) -> Value {
    let keys = ["bos_token_id", "eos_token_id", "pad_token_id"];
    keys.iter().map(|key| inputs.model.config_json[*key].clone()).collect()
}

/// The file of that name that an export would carry, or null.
fn companion(inputs: &Inputs, name: &str) -> Value {
    let file = inputs.model.companions.iter().find(|file| file.ends_with(name));
    file.map_or(Value::Null, |file| std::fs::read_to_string(file).unwrap().parse().unwrap())
}

#[test]
fn records_and_prompts_get_the_tokenizers_special_tokens_and_text_gets_none() {
    let scratch = scratch();
    let inputs = prepare(&scratch, "a.jsonl", "model");
    assert_eq!(stream(&inputs.corpus), [1, 4, 5, 2, 1, 5, 2]);
    assert_eq!(inputs.corpus.codec().unwrap().encode_prompt("b a").unwrap(), [1, 5, 4]);
    assert_eq!(token_ids(&inputs), json!([1, 2, 3]));
    let carried = ["tokenizer_config.json", "tokenizer.json", "generation_config.json"];
    assert_eq!(inputs.model.companions, carried.map(|name| scratch.path("m").join(name)));
    scratch.write("a.txt", "a b");
    assert_eq!(stream(&prepare(&scratch, "a.txt", "model").corpus), [4, 5]);
}

#[test]
fn a_long_record_is_framed_once_and_an_end_token_is_not_doubled() {
    let scratch = scratch();
    scratch.write("own.json", tokenizer(&WORDS, "<s> $A </s>"));
    scratch.write("a.jsonl", json!({ "text": "a ".repeat(40_000) }).to_string());
    let corpus = prepare(&scratch, "a.jsonl", "own.json").corpus;
    assert!(stream(&corpus) == [vec![1], vec![2; 40_000], vec![5]].concat());
    assert_eq!(corpus.codec().unwrap().encode_prompt("b").unwrap(), [1, 3]);
}

#[test]
fn another_tokenizer_brings_its_own_ids_and_files() {
    let scratch = scratch();
    let own = tokenizer(&WORDS, "$A");
    scratch.write("own.json", &own);
    let bare = prepare(&scratch, "a.jsonl", "own.json");
    assert_eq!(stream(&bare.corpus), [2, 3, 5, 3, 5]);
    assert_eq!(token_ids(&bare), json!([null, 5, null]));
    assert_eq!(companion(&bare, "tokenizer.json"), own.parse::<Value>().unwrap());
    assert_eq!(companion(&bare, "tokenizer_config.json")["eos_token"], "</s>");
    assert_eq!(companion(&bare, "generation_config.json"), Value::Null);
    assert!(matches!(&bare.model.spec.family, Family::Llama(it) if it.padding_token.is_none()));

    scratch.write("t/tokenizer.json", &own);
    let fingerprint = |inputs: &Inputs| inputs.corpus.tokenizer_fingerprint();
    assert_eq!(fingerprint(&prepare(&scratch, "a.jsonl", "t")), fingerprint(&bare));
    assert_ne!(fingerprint(&prepare(&scratch, "a.jsonl", "model")), fingerprint(&bare));
    let settings =
        json!({ "eos_token": { "content": "<stop>" }, "pad_token": "<pad>", "bos_token": "<s>" });
    scratch.write("t/tokenizer_config.json", settings.to_string());
    let saved = prepare(&scratch, "a.jsonl", "t/tokenizer.json");
    assert_eq!(stream(&saved.corpus), [2, 3, 4, 3, 4]);
    assert_eq!((token_ids(&saved), &saved.model.spec.end_tokens), (json!([1, 4, 0]), &vec![4]));
}

#[test]
fn the_tokenizers_end_token_wins_over_the_models_and_ends_generating() {
    let scratch = scratch();
    scratch.write("m/tokenizer_config.json", r#"{"eos_token": "<stop>"}"#);
    let inputs = prepare(&scratch, "a.jsonl", "model");
    assert_eq!(stream(&inputs.corpus), [1, 4, 5, 6, 1, 5, 6]);
    assert_eq!(
        (token_ids(&inputs), &inputs.model.spec.end_tokens),
        (json!([1, 6, 3]), &vec![6, 2])
    );
    assert_eq!(companion(&inputs, "generation_config.json")["eos_token_id"], json!([6, 2]));
}

#[test]
fn bytes_are_exported_as_bytes_and_a_file_of_tokens_with_no_guess() {
    let scratch = scratch();
    let inputs = prepare(&scratch, "a.jsonl", "bytes");
    assert_eq!(token_ids(&inputs), json!([null, null, 3]));
    let exported = companion(&inputs, "tokenizer.json").to_string();
    let exported = tokenizers::Tokenizer::from_bytes(exported).unwrap();
    let text: String = ('\0'..'\u{200}').chain(['注', '🙂']).collect();
    let tokens = exported.encode(text.as_str(), true).unwrap();
    assert!(tokens.get_ids().iter().copied().eq(text.bytes().map(u32::from)));
    assert_eq!(exported.decode(tokens.get_ids(), false).unwrap(), text);

    scratch.write("a.bin", [1, 0, 2, 0]);
    assert!(prepare(&scratch, "a.bin", "bytes").model.companions.is_empty());
    assert_eq!(prepare(&scratch, "a.bin", "model").model.companions.len(), 3);
}
