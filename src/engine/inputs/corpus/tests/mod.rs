mod formats;
mod tokenising;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::config::DEMO_TEXT;
use crate::engine::inputs::tests::{Scratch, assert_refused};

/// `data` is more keys of that table.
fn corpus(scratch: &Scratch, vocab: u32, data: &str) -> Result<Corpus, Failure> {
    let model = format!("model_type = 'gpt2', vocab_size = {vocab}, eos_token_id = 0");
    let toml =
        format!("model.config = {{ {model} }}\n[data]\nshuffle = false\nseq_len = 1\n{data}");
    Ok(scratch.prepare(&toml)?.corpus)
}

/// Every token of a short corpus.
fn stream(corpus: &Corpus) -> Vec<i64> {
    let (mut samples, mut tokens) = (corpus.open().unwrap(), Vec::new());
    samples.read(0, &mut Vec::new()).unwrap();
    assert!(samples.extent.complete);
    samples.reader.read(0, samples.extent.tokens, &mut tokens).unwrap();
    tokens
}

fn bytes(text: &str) -> Vec<i64> {
    text.bytes().map(i64::from).collect()
}

fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(7);
    ProptestConfig { rng_seed, failure_persistence: None, cases: 64, ..Default::default() }
}

#[test]
fn samples_overlap_by_one_token_and_wrap_round() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "abcdefghijkl");
    let toml = "model.config.model_type = 'gpt2'\n[data]\npath = 'a.txt'\nshuffle = false\n";
    let corpus = scratch.prepare(&format!("{toml}seq_len = 3")).unwrap().corpus;
    let (mut samples, mut tokens) = (corpus.open().unwrap(), Vec::new());
    (0..4).for_each(|position| samples.read(position, &mut tokens).unwrap());
    assert_eq!(corpus.codec().unwrap().decode(&tokens), "abcddefgghijabcd");
    assert_refused(
        scratch.prepare(&format!("{toml}seq_len = 12")),
        "has 12 tokens, and one sample",
    );
}

#[test]
fn a_changed_file_is_read_again() {
    let scratch = Scratch::new();
    for text in ["first", "again"] {
        scratch.write("a.txt", text);
        assert_eq!(stream(&corpus(&scratch, 256, "path = 'a.txt'").unwrap()), bytes(text));
    }
}

/// A corpus of which nothing has been tokenised yet, and whose writers stop as early as they can.
fn lazy_corpus(scratch: &Scratch, text: &[u8], seed: Option<u64>) -> Corpus {
    scratch.write("a.txt", text);
    let config = scratch.config("model.config.model_type = 'gpt2'\ndata.path = 'a.txt'");
    let files = files::list(&config, config.data.as_ref().unwrap()).unwrap();
    let spec = crate::engine::inputs::describe(&config).unwrap().spec;
    let recipe = Recipe::new(files, Tokenizer::Bytes, "text", &spec, 1).unwrap();
    let order = Order { seq_len: 1000, seed, first_window: 10 };
    Corpus { store: Store::Text(recipe), tokenizer: Ok(Tokenizer::Bytes), vocab: 256, order }
}

#[test]
fn readers_that_tokenise_as_they_go_agree_with_one_that_comes_later() {
    let scratch = Scratch::new();
    let text: String = (0..700_000).map(|number| format!("{number} ")).collect();
    let corpus = lazy_corpus(&scratch, text.as_bytes(), Some(1));
    let read = || {
        let (mut samples, mut tokens) = (corpus.open().unwrap(), Vec::new());
        (0..6000).step_by(7).for_each(|position| samples.read(position, &mut tokens).unwrap());
        tokens
    };
    let early = std::thread::scope(|scope| [(); 3].map(|_| scope.spawn(read)).map(|it| it.join()));
    let late = read();
    assert!(early.into_iter().all(|tokens| tokens.unwrap() == late));
    assert!(stream(&corpus) == bytes(&text));
}

#[test]
fn a_late_fault_is_met_when_that_part_is_needed() {
    let scratch = Scratch::new();
    let text = [b"123456789\n".repeat(500_000), b"caf\xe9\n".to_vec()].concat();
    let mut samples = lazy_corpus(&scratch, &text, None).open().unwrap();
    samples.read(0, &mut Vec::new()).unwrap();
    assert_refused(samples.read(4999, &mut Vec::new()), "a.txt:500001: is not UTF-8");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_epoch_takes_every_sample_once(samples in 1..400u64, first_window in 1..500u64, seed: u64) {
        let order = Order { seq_len: 1, seed: Some(seed), first_window };
        let epoch = |epoch: u64| -> Vec<_> {
            (0..samples).map(|index| order.sample_at(epoch * samples + index, samples)).collect()
        };
        for mut taken in [epoch(0), epoch(1)] {
            taken.sort();
            prop_assert!(taken.into_iter().eq(0..samples));
        }
        prop_assert!(samples < 20 || epoch(1) != epoch(2));
        for (position, sample) in (0..).zip(epoch(0)) {
            let known = (order.tokens_needed(position) - 1).min(samples);
            prop_assert_eq!(order.sample_at(position, known), sample);
        }
    }
}
