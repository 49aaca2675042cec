mod deepspeed;
mod manual;

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LEAST: &str = "[model]\nsource = \"org/model\"\n[data]\npath = \"corpus.txt\"\n";

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn files_in(folder: &str, extension: &str) -> Vec<(PathBuf, String)> {
    let paths = project(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|it| it == extension));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn from_text(text: &str, sets: &[&str], workload: Workload) -> Result<Config, Failure> {
    let sets: Vec<_> = sets.iter().map(ToString::to_string).collect();
    let settings = Settings::parse(text, "train.toml", Path::new("/base"))?;
    resolve::resolve(with_overrides(settings, &sets)?, workload)
}

fn from_files(toml: &[u8], deepspeed: &str, sets: &[&str]) -> Result<Config, Failure> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("train.toml"), toml).unwrap();
    fs::write(folder.path().join("ds.json"), deepspeed).unwrap();
    let sets: Vec<_> = sets.iter().map(ToString::to_string).collect();
    load(Some(&folder.path().join("train.toml")), &sets, Workload::Configured)
}

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() }
}

fn expectations<'a>(text: &'a str, mark: &str) -> Vec<&'a str> {
    let found: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(mark)).collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn valid_configs_give_their_stated_values() {
    for (path, text) in files_in("tests/configs/valid", "toml") {
        let config = load(Some(&path), &[], Workload::Configured).unwrap();
        let rows: Vec<_> = config.listing().iter().map(|[k, v, _]| format!("{k} = {v}")).collect();
        for expected in expectations(&text, "# gives: ") {
            assert!(rows.iter().any(|row| row == expected), "{path:?}: {expected}: {rows:#?}");
        }
    }
}

#[test]
fn invalid_configs_give_their_stated_errors() {
    for (path, text) in files_in("tests/configs/invalid", "toml") {
        let failure = load(Some(&path), &[], Workload::Configured).expect_err(&text);
        assert_eq!(failure.code, 2);
        for expected in expectations(&text, "# error: ") {
            assert!(failure.message.contains(expected), "{path:?}: {failure}");
        }
    }
}

#[test]
fn every_encoding_and_line_end_reads_the_same() {
    let text = format!("{LEAST}field = \"résumé\"\n");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect();
    for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let config = from_files(&bytes, "", &[]).unwrap();
        assert_eq!(config.data.unwrap().field, "résumé");
        assert!(config.origins["data.field"].ends_with("train.toml:5"));
    }
    let latin1: Vec<_> = text.chars().map(|c| c as u8).collect();
    assert!(from_files(&latin1, "", &[]).unwrap_err().message.contains(":5: is not UTF-8"));
}

#[test]
fn paths_follow_the_file_the_home_or_the_shell() {
    let path =
        |text: &str, sets| from_text(text, sets, Workload::Configured).unwrap().data.unwrap().path;
    assert_eq!(path(LEAST, &[]), Path::new("/base/corpus.txt"));
    let in_home = LEAST.replace("corpus", "~/my corpus");
    assert_eq!(path(&in_home, &[]), std::env::home_dir().unwrap().join("my corpus.txt"));
    assert_eq!(path(LEAST, &["data.path=2024"]), current_dir().unwrap().join("2024"));
}

#[test]
fn overrides_win_and_say_so() {
    let text = format!("{LEAST}[train]\nsteps = 5\nseed = 3\n");
    let sets = ["train.steps=1e2", "model.freeze=[a.*, b]", "model.config.rope_scaling.factor=2"];
    let config = from_text(&text, &sets, Workload::Configured).unwrap();
    assert_eq!(
        (config.train.steps, &config.model.freeze[..]),
        (100, &["a.*".into(), "b".into()][..])
    );
    assert_eq!(config.model.config["rope_scaling"]["factor"], 2);
    let origins = ["train.steps", "train.seed", "train.clip"].map(|key| &config.origins[key]);
    assert_eq!(origins, ["--set", "train.toml:7", "default"]);
    let refusal = from_text(LEAST, &["train.step=1"], Workload::Configured).unwrap_err();
    assert_eq!(refusal.message, "--set: train.step: unknown key; did you mean `train.steps`?");
}

#[test]
fn pythons_booleans_are_booleans_except_where_text_is_expected() {
    let sets = ["model.config.use_cache=False", "model.recompute=True", "data.field=True"];
    let config = from_text(LEAST, &sets, Workload::Configured).unwrap();
    assert_eq!(config.model.config["use_cache"], false);
    assert!(config.model.recompute);
    assert_eq!(config.data.unwrap().field, "True");
}

#[test]
fn a_program_with_its_own_model_needs_and_takes_no_other() {
    assert_eq!(from_text("", &[], Workload::Custom).unwrap().data, None);
    assert!(from_text(LEAST, &[], Workload::Custom).unwrap_err().message.contains("its own model"));
}

#[test]
fn size_and_nesting_are_limited() {
    let big = format!("{LEAST}#{}", "x".repeat(1 << 20));
    assert!(from_files(big.as_bytes(), "", &[]).unwrap_err().message.contains("limit of 1 MiB"));
    for depth in [40, 100_000] {
        let deep = format!("[model.config]\nx = {}{}", "[".repeat(depth), "]".repeat(depth));
        assert_eq!(from_text(&deep, &[], Workload::Configured).unwrap_err().code, 2);
    }
}

#[test]
fn schedules_follow_transformers() {
    let rates = |schedule: &str| {
        let sets = ["optimizer.lr=1", "optimizer.warmup_steps=2", schedule];
        let optimizer = from_text(LEAST, &sets, Workload::Configured).unwrap().optimizer;
        [0, 1, 2, 3, 4, 6].map(|updates| (optimizer.lr_at(updates, 6) * 1e4).round() / 1e4)
    };
    assert_eq!(rates("optimizer.schedule=constant"), [0.0, 0.5, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(rates("optimizer.schedule=linear"), [0.0, 0.5, 1.0, 0.75, 0.5, 0.0]);
    assert_eq!(rates("optimizer.schedule=cosine"), [0.0, 0.5, 1.0, 0.8536, 0.5, 0.0]);
}

#[test]
fn the_demo_is_a_grid_with_its_text_unpacked() {
    let config = demo(&[]).unwrap();
    assert_eq!((config.ranks(), config.parallel.zero), (4, 3));
    assert_eq!(fs::read_to_string(config.data.unwrap().path).unwrap(), DEMO_TEXT);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_value_for_any_key_loads_or_is_refused(
        key in 0..keys::KEYS.len(),
        value in r#"-?[0-9]{1,21}(\.[0-9]|e[0-9]{1,3})?|[\[\]{}"',=a-c:*0-9 .~/]{0,12}|\PC{0,8}"#,
    ) {
        let set = format!("{}={value}", keys::KEYS[key].name);
        match from_text(LEAST, &[&set], Workload::Configured) {
            Ok(config) => {
                let unit = u64::from(config.train.micro_batch) * u64::from(config.parallel.data);
                prop_assert_eq!(u64::from(config.train.global_batch) % unit, 0);
                let sent = serde_json::to_string(&config).unwrap();
                prop_assert_eq!(serde_json::from_str::<Config>(&sent).unwrap(), config);
            }
            Err(failure) => prop_assert_eq!(failure.code, 2),
        }
    }

    #[test]
    fn a_damaged_file_loads_or_is_refused(at in 0..2000usize, cut in 0..9usize, junk in "\\PC{0,4}") {
        let mut text: Vec<_> = starter(None, Path::new("/")).unwrap().chars().collect();
        let at = at % (text.len() - cut);
        text.splice(at..at + cut, junk.chars());
        if let Err(failure) = from_text(&String::from_iter(text), &[], Workload::Configured) {
            prop_assert!(failure.code == 2 && failure.message.starts_with("train.toml"), "{failure}");
        }
    }
}
