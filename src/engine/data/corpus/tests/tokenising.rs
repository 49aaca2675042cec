use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;

use super::*;

const AWKWARD: &str =
    "It's 12345678,  or so.\n\n\n\t<|end|> 注意力机制。没有空格，é🙂 \n  x<|end|>y!\n";

/// Trains a small BPE model behind this normalizer and pre-tokenizer, and saves it.
fn trained(scratch: &Scratch, normalizer: Value, pre_tokenizer: Value) -> tokenizers::Tokenizer {
    let empty = json!({
        "version": "1.0", "added_tokens": [], "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer, "model": { "type": "BPE", "vocab": {}, "merges": [] },
    });
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(empty.to_string()).unwrap();
    let special = vec![AddedToken::from("<|end|>", true)];
    let trainer =
        BpeTrainer::builder().show_progress(false).vocab_size(400).special_tokens(special);
    let texts = [DEMO_TEXT, AWKWARD, AWKWARD].into_iter();
    tokenizer.train(&mut TrainerWrapper::from(trainer.build()), texts).unwrap();
    let mut saved = tokenizer.clone();
    saved.with_truncation(Some(Default::default())).unwrap();
    scratch.write("tokenizer.json", saved.to_string(false).unwrap());
    tokenizer
}

fn byte_level(prefix_space: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true })
}

fn whole(tokenizer: &tokenizers::Tokenizer, text: &str) -> Vec<i64> {
    tokenizer.encode_fast(text, false).unwrap().get_ids().iter().map(|it| i64::from(*it)).collect()
}

#[test]
fn pieces_give_the_tokens_of_the_whole_file() {
    // With no pre-tokenizer, as in Llama 2, tokens span spaces and the start is special.
    let sentencepiece = json!({ "type": "Sequence", "normalizers": [
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]});
    let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first" });
    let text = [DEMO_TEXT.repeat(9), AWKWARD.repeat(400), "注意力机制。".repeat(2200)].concat();
    for (normalizer, pre_tokenizer) in
        [(Value::Null, byte_level(true)), (sentencepiece, Value::Null), (Value::Null, metaspace)]
    {
        let scratch = Scratch::new();
        let tokenizer = trained(&scratch, normalizer, pre_tokenizer.clone());
        scratch.write("a.txt", text.replace('\n', "\r\n"));
        let corpus = corpus(&scratch, 400, "path = 'a.txt'\ntokenizer = 'tokenizer.json'").unwrap();
        assert!(stream(&corpus) == whole(&tokenizer, &text), "{pre_tokenizer}");
    }
}

#[test]
fn records_end_with_the_end_token() {
    let scratch = Scratch::new();
    let tokenizer = trained(&scratch, Value::Null, byte_level(false));
    let long = DEMO_TEXT.repeat(10);
    scratch
        .write("a.jsonl", format!("{}\n{}", json!({ "text": long }), json!({ "text": "ferry" })));
    let corpus = corpus(&scratch, 400, "path = 'a.jsonl'\ntokenizer = '.'").unwrap();
    assert!(stream(&corpus) == whole(&tokenizer, &format!("{long}<|end|>ferry<|end|>")));
    assert_eq!(
        corpus.codec().unwrap().encode_prompt("the river").unwrap(),
        whole(&tokenizer, "the river")
    );
}

#[test]
fn a_tokenizer_that_does_not_suit_is_named() {
    let scratch = Scratch::new();
    trained(&scratch, Value::Null, byte_level(false));
    scratch.write("a.txt", "a\nb\nc ferry");
    let with =
        |tokenizer| corpus(&scratch, 150, &format!("path = 'a.txt'\ntokenizer = '{tokenizer}'"));
    assert_refused(with("tokenizer.json"), "a.txt:3: token");
    assert_refused(with("a.txt"), "a.txt: is not a tokenizer");
    assert_refused(with("none.json"), "data.tokenizer");
}
