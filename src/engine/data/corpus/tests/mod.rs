mod formats;
mod selection;
mod shuffling;
mod special_tokens;
mod tokenising;

use std::sync::Mutex;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::config::DEMO_TEXT;
use crate::engine::data::OnEvent;
use crate::engine::data::tests::{Scratch, assert_refused};
use crate::protocol::Event;

/// Prepares a corpus. `data` holds more keys for the `[data]` table.
fn corpus(scratch: &Scratch, vocab: u32, data: &str) -> Result<Corpus, Failure> {
    let model = format!("model_type = 'gpt2', vocab_size = {vocab}, eos_token_id = 0");
    let toml =
        format!("model.config = {{ {model} }}\n[data]\nshuffle = false\nseq_len = 1\n{data}");
    Ok(scratch.prepare(&toml)?.corpus)
}

/// A corpus of bytes with this head start, and the lines that preparing it has logged.
fn logged(
    scratch: &Scratch,
    data: &str,
    head_start: HeadStart,
) -> Result<(Corpus, Vec<String>), Failure> {
    let toml = format!("model.config.model_type = 'gpt2'\ntrain.steps = 1\n[data]\n{data}");
    let (config, lines) = (&scratch.config(&toml), Arc::new(Mutex::new(Vec::new())));
    let log = lines.clone();
    let on_event: &OnEvent = &(Arc::new(move |event| {
        if let Event::Log(line) = event {
            log.lock().unwrap().push(line);
        }
    }) as _);
    let data = config.data.as_ref().unwrap();
    let preparation =
        Preparation { config, data, purpose: Purpose::Training, vocab: 256, head_start, on_event };
    let corpus = preparation.corpus(
        select(config, data, Purpose::Training, on_event)?,
        None,
        Ok(Tokenizer::bytes()),
    )?;
    Ok((corpus, lines.lock().unwrap().clone()))
}

/// A head start so short that a few kilobytes take the path of a corpus of gigabytes.
const SHORT_START: HeadStart = HeadStart { whole_bytes: 1000, tokens: 10_000 };

fn windows(corpus: &Corpus) -> Windows {
    let Samples::Windows(windows) = corpus.open().unwrap() else { panic!("it holds chats") };
    windows
}

/// Every token of a corpus.
fn stream(corpus: &Corpus) -> Vec<i64> {
    let (mut samples, mut tokens) = (windows(corpus), Vec::new());
    samples.read(1 << 40, &mut Vec::new()).unwrap();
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
    let (mut samples, mut tokens) = (windows(&corpus), Vec::new());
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
    let files = vec![files::DataFile::identify(scratch.path("a.txt"), "text").unwrap()];
    let on_event: OnEvent = Arc::new(drop);
    let text = || unpack::Unpacked::new(&files, "text", &on_event).unwrap();
    let blocks = seed.map(|seed| blocks::Blocks::new(text(), 50_000, seed));
    let recipe = Recipe::new(files, blocks, Tokenizer::bytes(), "text", 256, 1).unwrap();
    let order = Order { seq_len: 1000, seed, first_window: 10 };
    Corpus {
        files_fingerprint: 0,
        samples: None,
        store: Store::Text(recipe.into()),
        tokenizer: Ok(Tokenizer::bytes()),
        vocab: 256,
        order,
    }
}

#[test]
fn readers_that_tokenise_as_they_go_agree_with_one_that_comes_later() {
    let scratch = Scratch::new();
    let text: String = (0..700_000).map(|number| format!("{number} ")).collect();
    for seed in [None, Some(1)] {
        let corpus = lazy_corpus(&scratch, text.as_bytes(), seed);
        let read = || {
            let (mut samples, mut tokens) = (windows(&corpus), Vec::new());
            (0..6000).step_by(7).for_each(|position| samples.read(position, &mut tokens).unwrap());
            tokens
        };
        let early =
            std::thread::scope(|scope| [(); 3].map(|_| scope.spawn(read)).map(|it| it.join()));
        let (late, whole) = (read(), stream(&corpus));
        assert!(early.into_iter().all(|tokens| tokens.unwrap() == late));
        assert!(whole.len() == text.len() && (whole == bytes(&text)) == seed.is_none());
    }
}

#[test]
fn a_late_fault_is_met_when_that_part_is_needed() {
    let scratch = Scratch::new();
    let text = [b"123456789\n".repeat(500_000), b"caf\xe9\n".to_vec()].concat();
    for seed in [None, Some(1)] {
        let mut samples = windows(&lazy_corpus(&scratch, &text, seed));
        samples.read(0, &mut Vec::new()).unwrap();
        assert_refused(samples.read(4999, &mut Vec::new()), "a.txt:500001: is not UTF-8");
    }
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
