use super::*;

fn samples(corpus: &Corpus, positions: std::ops::Range<u64>) -> Vec<String> {
    let (mut samples, codec) = (windows(corpus), corpus.codec().unwrap());
    let read = |position| {
        let mut tokens = Vec::new();
        samples.read(position, &mut tokens).unwrap();
        codec.decode(&tokens)
    };
    positions.map(read).collect()
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

fn records(texts: &[String]) -> String {
    texts.iter().map(|text| format!("{{\"text\": \"{text}\"}}\n")).collect()
}

#[test]
fn a_short_corpus_has_the_same_samples_shuffled_or_not() {
    let scratch = Scratch::new();
    scratch.write("a.txt", (0..10_000).map(|n| format!("{n:04} ")).collect::<String>());
    let epoch = |shuffle| {
        let data = format!("path = 'a.txt'\nseq_len = 10\nshuffle = {shuffle}");
        let head_start = HeadStart { whole_bytes: 50_000, ..SHORT_START };
        samples(&logged(&scratch, &data, head_start).unwrap().0, 0..4999)
    };
    let (plain, shuffled) = (epoch(false), epoch(true));
    assert!(shuffled[..20].iter().any(|sample| sample.starts_with(['7', '8', '9'])));
    assert!(sorted(shuffled) == plain);
}

#[test]
fn the_first_samples_of_a_long_corpus_are_a_mix_of_all_its_parts() {
    // Long records must not keep the first window to a few of them.
    for (extension, record_bytes) in [("txt", 100), ("jsonl", 100), ("jsonl", 1_000_000)] {
        let scratch = Scratch::new();
        for letter in ["a", "b", "c", "d"] {
            let texts = vec![letter.repeat(record_bytes); 2_000_000 / record_bytes];
            let content = if extension == "txt" { texts.join("\n") } else { records(&texts) };
            scratch.write(&format!("d/{letter}.{extension}"), content);
        }
        let head_start = HeadStart { tokens: 1 << 20, ..SHORT_START };
        let (corpus, log) = logged(&scratch, "path = 'd'\nseq_len = 16", head_start).unwrap();
        assert!(log[0].ends_with("M tokens (estimated)"), "{log:?}");
        let first = samples(&corpus, 0..200);
        for letter in ['a', 'b', 'c', 'd'] {
            let count = first.iter().filter(|sample| sample.contains(letter)).count();
            assert!((20..85).contains(&count), "{extension} {record_bytes}: {count} of {letter}");
        }
        let changes = first.windows(2).filter(|pair| pair[0][..1] != pair[1][..1]).count();
        assert!(changes > 120, "{changes}");
    }
}

#[test]
fn blocks_keep_every_record_and_line_whole_and_take_it_once() {
    let texts: Vec<_> = (0..3000).map(|n| format!("{n} {}", "é🙂 ".repeat(n % 40))).collect();
    let lines = |texts: &[String]| texts.iter().map(|text| format!("{text}\n")).collect::<String>();
    let scratch = Scratch::new();
    for (index, share) in [&texts[..1], &texts[1..2000], &texts[2000..]].into_iter().enumerate() {
        scratch.write(&format!("records/{index}.jsonl"), records(share) + "{}");
        let text = format!("\u{feff}{}", lines(share)).into_bytes();
        let text = if index == 2 { zstd::encode_all(&text[..], 1).unwrap() } else { text };
        scratch.write(&format!("text/{index}.txt"), text);
    }
    for path in ["records", "text"] {
        let (corpus, log) = logged(&scratch, &format!("path = '{path}'"), SHORT_START).unwrap();
        let counted =
            log[0].contains("3,000 records") && log[0].ends_with("skipped 3 records without text");
        assert_eq!(counted, path == "records", "{log:?}");
        let text = corpus.codec().unwrap().decode(&stream(&corpus));
        assert!(
            text != lines(&texts)
                && sorted(text.lines()) == sorted(texts.iter().map(String::as_str))
        );
    }
}

#[test]
fn text_without_breaks_is_cut_between_characters() {
    let (scratch, text) = (Scratch::new(), "注意🙂é".repeat(9000));
    scratch.write("a.txt", &text);
    scratch.write("a.jsonl", records(std::slice::from_ref(&text)));
    for (path, end) in [("a.txt", ""), ("a.jsonl", "\n")] {
        let (corpus, _) = logged(&scratch, &format!("path = '{path}'"), SHORT_START).unwrap();
        let read = corpus.codec().unwrap().decode(&stream(&corpus));
        assert!(sorted(read.chars()) == sorted(text.chars().chain(end.chars())), "{path}");
    }
}

#[test]
fn a_resumed_run_with_an_empty_cache_reads_what_the_first_would_have() {
    let texts: Vec<_> = (0..100_000).map(|n| format!("record {n}")).collect();
    let read = |positions| {
        let scratch = Scratch::new();
        scratch.write("a.jsonl", records(&texts));
        samples(&logged(&scratch, "path = 'a.jsonl'", SHORT_START).unwrap().0, positions)
    };
    assert!(read(0..6000)[5000..] == read(5000..6000));
}

#[test]
fn what_is_not_yet_counted_is_estimated() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", records(&vec!["x".repeat(999); 20_000]));
    let head_start = HeadStart { tokens: 3 << 20, ..SHORT_START };
    let (_, log) = logged(&scratch, "path = 'a.jsonl'\nshuffle = false", head_start).unwrap();
    let estimate = |unit: &str| {
        let before = log[0].split_once(&format!("{unit} (estimated)")).unwrap().0;
        before.rsplit_once("about ").unwrap().1.parse::<f64>().unwrap()
    };
    assert!(
        (estimate("K records") - 20.0).abs() < 1.0 && (estimate("M tokens") - 20.0).abs() < 1.0,
        "{log:?}"
    );
}
