use std::os::unix::fs::symlink;

use super::*;

/// A folder `d` of these files. Each is one record, or else plain text, that gives its own name.
fn folder(names: &str) -> Scratch {
    let scratch = Scratch::new();
    for name in names.split(' ') {
        let record = serde_json::json!({ "text": name }).to_string();
        let is_record = name.contains(".json") || name.contains("part-");
        scratch.write(&format!("d/{name}"), if is_record { record } else { format!("{name}\n") });
    }
    scratch
}

/// The names of the files whose text is trained on, and the log.
fn taken(scratch: &Scratch, path: &str) -> (String, Vec<String>) {
    let data = format!("path = '{path}'\nshuffle = false\nseq_len = 1");
    let (corpus, log) = logged(scratch, &data, SHORT_START).unwrap();
    (corpus.codec().unwrap().decode(&stream(&corpus)).trim().replace('\n', " "), log)
}

#[test]
fn a_folder_gives_its_training_split() {
    for (names, expected) in [
        ("train.jsonl test.jsonl all.jsonl", "train.jsonl"),
        ("trainset.jsonl testset.jsonl valdata.jsonl", "trainset.jsonl"),
        ("train.jsonl extra.jsonl", "extra.jsonl train.jsonl"),
        ("a.jsonl b.jsonl a_dev.jsonl", "a.jsonl b.jsonl"),
        (
            "data/train-00000-of-00001.json data/Validation-00000-of-00001.json",
            "data/train-00000-of-00001.json",
        ),
        ("c4-train.00001.json c4-validation.00001.json", "c4-train.00001.json"),
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", "wiki.train.raw"),
        ("train/test.txt train/a.txt test/b.txt vocab.txt", "train/a.txt train/test.txt"),
        ("training_data/train.txt training_data/val.txt", "training_data/train.txt"),
        ("split=train/part-0 split=test/part-0", "split=train/part-0"),
        ("contest.txt the-test-of-time.txt", "contest.txt the-test-of-time.txt"),
        ("model.py test.py train.py", "model.py test.py train.py"),
        ("test-0.jsonl test-1.jsonl", "test-0.jsonl test-1.jsonl"),
    ] {
        assert_eq!(taken(&folder(names), "d").0, expected, "{names}");
    }
}

#[test]
fn what_is_not_data_is_left_out() {
    for (names, expected) in [
        (
            "a.txt a.txt~ a.txt:Zone.Identifier Desktop.ini #a.txt# a.txt.bak __MACOSX/a.txt",
            "a.txt",
        ),
        (
            "part-00000 _SUCCESS .part-00000.crc _committed_123 _temporary/0/part-00001",
            "part-00000",
        ),
        ("a.jsonl README.md LICENSE load.py logo.png dataset_infos.json .git/HEAD", "a.jsonl"),
        ("train.txt README.txt prepare.py", "train.txt"),
        ("README.md a.md C#/b.txt", "C#/b.txt a.md"),
    ] {
        assert_eq!(taken(&folder(names), "d").0, expected, "{names}");
    }
}

#[test]
fn a_glob_or_a_name_takes_what_it_asks_for() {
    let scratch = folder("test.txt train.txt train.txt~ .x/a.txt sub/README.md");
    let (names, log) = taken(&scratch, "d/t*");
    assert_eq!(names, "test.txt train.txt");
    assert!(log.iter().any(|line| line.starts_with("data: training on test.txt,")), "{log:?}");
    assert_eq!(taken(&scratch, "d/train.txt~").0, "train.txt~");
    assert_eq!(taken(&scratch, "d/.*/*").0, ".x/a.txt");
    assert_eq!(taken(&scratch, "d/**/*.md").0, "sub/README.md");
}

#[test]
fn links_give_each_file_once_and_loops_end() {
    let scratch = folder("m.txt sub/n.txt");
    scratch.write("outside/o.txt", "o.txt\n");
    scratch.write("sibling.txt", "sibling.txt\n");
    for (link, target) in [
        ("a.txt", "m.txt"),
        ("again", "sub"),
        ("here", "."),
        ("up", ".."),
        ("sub/up", ".."),
        ("self.txt", "self.txt"),
        ("z", "../outside"),
    ] {
        symlink(target, scratch.path("d").join(link)).unwrap();
    }
    for path in ["d", "d/**/*.txt"] {
        assert_eq!(taken(&scratch, path).0, "m.txt sub/n.txt o.txt", "{path}");
    }
    symlink("gone", scratch.path("d/broken.txt")).unwrap();
    assert_refused(corpus(&scratch, 256, "path = 'd'"), "broken.txt: cannot be read");
}

#[test]
fn the_log_says_what_was_taken_and_what_was_not() {
    let scratch = folder("train.jsonl test.jsonl README.md desktop.ini");
    scratch.write("d/train-2.jsonl", "{\"text\": null}\n{\"text\": \"abc\"}\n{}");
    let expected = [
        "data: left out test.jsonl (not the training split)",
        "data: left out README.md (not data)",
        "data: left out desktop.ini (a system file)",
        "data: 2 files (train-2.jsonl, train.jsonl), 2 records, 16 tokens; skipped 2 records without text",
        "data: each record ends with a newline",
    ];
    assert_eq!(taken(&scratch, "d").1, expected);
    scratch.write("a.bin", [1, 0].repeat(1234));
    assert_eq!(taken(&scratch, "a.bin").1, ["data: 1 file (a.bin), 1,234 tokens"]);
    assert_refused(
        corpus(&folder("README.md"), 256, "path = 'd'"),
        "has no files; left out README.md",
    );
}
