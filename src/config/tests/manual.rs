//! What is published about the config stays true.

use super::*;
use crate::config::keys::{Fallback, KEYS};

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn the_published_schema_is_current() {
    let path = project("assets/config.schema.json");
    let schema = schema();
    if std::env::var("INSTA_UPDATE").is_ok_and(|update| update == "always") {
        fs::write(&path, &schema).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == schema, "run again with INSTA_UPDATE=always");
}

#[test]
fn the_manual_lists_every_key_with_its_default_and_meaning() {
    let page = fs::read_to_string(project("docs/config.md")).unwrap();
    let row = |key: &keys::Key| match key.fallback {
        Fallback::Is(value) => format!("| `{}` | `{value}` | {} |", key.name, key.meaning),
        Fallback::Depends(words) => format!("| `{}` | {words} | {} |", key.name, key.meaning),
    };
    let missing: Vec<_> = KEYS.iter().map(row).filter(|row| !page.contains(row)).collect();
    assert!(missing.is_empty(), "docs/config.md lacks:\n{}", missing.join("\n"));
}

#[test]
fn the_examples_in_the_manual_load() {
    for (path, page) in [files_in("docs", "md"), files_in("", "md")].concat() {
        let deepspeed = blocks(&page, "json").first().copied().unwrap_or("{}");
        let is_ours = |block: &&str| !block.contains("[dependencies]");
        for example in blocks(&page, "toml").into_iter().filter(is_ours) {
            // An excerpt may leave out what is required.
            let mut sets = Vec::new();
            sets.extend((!example.contains("source =")).then_some("model.source=org/model"));
            sets.extend((!example.contains("path =")).then_some("data.path=corpus.txt"));
            let example = example.replace("ds_config.json", "ds.json");
            if let Err(failure) = from_files(example.as_bytes(), deepspeed, &sets) {
                panic!("{}: {failure}", path.display());
            }
        }
    }
}

#[test]
fn the_starter_loads_also_with_every_choice_taken() {
    for model in [None, Some("distilbert/distilgpt2")] {
        let text = starter(model, Path::new("/")).unwrap().replace("ds_config", "ds");
        assert_eq!(from_files(text.as_bytes(), "", &[]).unwrap().model.source.as_deref(), model);
        let is_choice = |line: &&str| line.contains(" = ") || line.starts_with('[');
        let taken = text.lines().map(|it| it.strip_prefix("# ").filter(is_choice).unwrap_or(it));
        let config =
            from_files(taken.collect::<Vec<_>>().join("\n").as_bytes(), "{}", &[]).unwrap();
        assert!(config.ranks() == 4 && config.checkpoint.is_some());
    }
}

/// The Python agent is held to the same file.
#[test]
fn the_kinds_of_hook_are_those_of_the_test_vectors_and_the_manual() {
    let text = fs::read_to_string(project("tests/vectors/hook_kinds.json")).unwrap();
    let names = HookKind::user_names();
    assert_eq!(serde_json::from_str::<Vec<&str>>(&text).unwrap(), names);
    let listed = format!("Kinds: {}.", names.join(", "));
    assert!(keys::find("profile.hooks").unwrap().meaning.ends_with(&listed));
}
