//! Imports go one way: each part of the source uses only the parts that are listed for it here.

use std::fs;
use std::path::Path;

use regex::Regex;

/// Every part may use these, and they use only each other.
const LEAVES: &str = "error fs pattern text units";

/// Lowest first. A part may name only parts above its own line, so there can be no cycle.
const PARTS: &[(&str, &str)] = &[
    ("protocol", ""),
    ("config", ""),
    ("plan", "config"),
    ("redact", "protocol"),
    ("host", "protocol"),
    ("profile", "protocol"),
    ("diagnose", "profile protocol"),
    ("export", "profile protocol"),
    ("store", "diagnose export profile protocol"),
    ("transport", "profile protocol"),
    ("supervisor", "config diagnose export host profile protocol redact store transport"),
    ("launch", "host plan profile protocol redact supervisor"),
    ("client", "export profile protocol store transport"),
    ("ui", "client export profile protocol store"),
    ("engine", "config diagnose host plan profile protocol supervisor transport"),
    (
        "cli",
        "client config engine export host launch profile protocol redact store supervisor transport ui",
    ),
];

/// The same for the parts of the engine. Of these, only `launch` may use the supervisor.
const ENGINE_PARTS: &[(&str, &str)] = &[
    ("ffi", ""),
    ("job", ""),
    ("nn", "ffi"),
    ("data", "ffi nn"),
    ("models", "data ffi nn"),
    ("partition", "nn"),
    ("probes", "ffi nn partition"),
    ("parallel", "data ffi job nn partition probes"),
    ("checkpoint", "data ffi job nn parallel"),
    ("estimate", "data ffi job models parallel partition"),
    ("train", "checkpoint data estimate ffi job models nn parallel partition probes"),
    ("launch", "data ffi job parallel train"),
];

/// Each source file's module path, and the absolute paths that it names. Tests are left out.
fn imports() -> Vec<(Vec<String>, Vec<Vec<String>>)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let path = Regex::new(r"\b(crate|super)::((?:\w+::)*)(?:\{([^}]*)\}|(\w+))").unwrap();
    let read = |file: std::path::PathBuf| {
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        let mut module: Vec<String> =
            relative.iter().map(|it| it.to_str().unwrap().into()).collect();
        module.pop_if(|last| last == "mod");
        let text = fs::read_to_string(&file).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code: String =
            code.split_inclusive('\n').filter(|line| !line.trim().starts_with("//")).collect();
        let mut used = Vec::new();
        for found in path.captures_iter(&code) {
            let base = if &found[1] == "super" { &module[..module.len() - 1] } else { &[] };
            for last in found.get(3).or(found.get(4)).unwrap().as_str().split(',') {
                let rest = found[2].split_terminator("::").chain(last.split_whitespace().next());
                used.push(base.iter().cloned().chain(rest.map(String::from)).collect());
            }
        }
        (module, used)
    };
    let pattern = format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()));
    let mut files: Vec<_> = glob::glob(&pattern).unwrap().flatten().map(read).collect();
    files.retain(|(module, _)| !module.iter().any(|it| ["tests", "lib", "main"].contains(&&**it)));
    files
}

fn lists(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

fn allows(table: &[(&str, &str)], part: &str, used: &str) -> bool {
    part == used || table.iter().any(|(name, allowed)| *name == part && lists(allowed, used))
}

#[test]
fn the_tables_have_no_cycle() {
    for table in [PARTS, ENGINE_PARTS] {
        for (line, (part, allowed)) in table.iter().enumerate() {
            let is_lower = |used: &str| table[..line].iter().any(|(name, _)| *name == used);
            assert!(allowed.split_whitespace().all(is_lower), "{part}");
        }
    }
}

#[test]
fn every_import_follows_the_tables() {
    let (files, mut wrong) = (imports(), Vec::new());
    assert!(files.iter().map(|(_, used)| used.len()).sum::<usize>() > 1000);
    for (module, used) in &files {
        for path in used.iter().filter(|path| !path.is_empty()) {
            let fits = match (&module[..], &path[..]) {
                ([a, part, ..], [b, used, ..]) if a == "engine" && b == "engine" => {
                    allows(ENGINE_PARTS, part, used)
                }
                ([a, part, ..], [used, ..])
                    if a == "engine" && lists("diagnose profile supervisor transport", used) =>
                {
                    part == "launch"
                }
                _ => lists(LEAVES, &path[0]) || allows(PARTS, &module[0], &path[0]),
            };
            wrong
                .extend((!fits).then(|| format!("{} uses {}", module.join("::"), path.join("::"))));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_agents_packages_import_only_lower_ones() {
    let order = ["runtime", "model", "probes", "tracking", "integrations", "report"];
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/agent/dstop_agent");
    let import = Regex::new(r"from \.\.(\w*)").unwrap();
    for (index, package) in order.iter().enumerate() {
        let files = fs::read_dir(root.join(package)).unwrap().map(|entry| entry.unwrap().path());
        for file in files.filter(|file| file.is_file()) {
            for found in import.captures_iter(&fs::read_to_string(&file).unwrap()) {
                assert!(order[..index].contains(&&found[1]), "{}: {}", file.display(), &found[0]);
            }
        }
    }
}
