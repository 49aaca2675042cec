//! Imports go one way: each part of the source uses only the parts that are listed for it here,
//! and no files import each other in a cycle.

#[path = "support/imports.rs"]
mod imports;

use std::collections::BTreeSet;
use std::path::Path;

use imports::{Graph, cycles, python_graph, read_sources, rust_graph};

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
    ("launch", "host plan profile protocol redact supervisor transport"),
    ("client", "export profile protocol store transport"),
    ("ui", "client export profile protocol store"),
    ("engine", "config diagnose host plan profile protocol supervisor transport"),
    (
        "cli",
        "client config diagnose engine export host launch profile protocol redact store supervisor transport ui",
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
    ("estimate", "data ffi job models nn parallel partition"),
    ("train", "checkpoint data estimate ffi job models nn parallel partition probes"),
    ("launch", "data ffi job parallel train"),
];

/// The Python agent's packages, lowest first. Each may import only those before it.
const AGENT_PACKAGES: [&str; 9] = [
    "runtime",
    "health",
    "model",
    "probes",
    "tracking",
    "compiled",
    "checks",
    "integrations",
    "report",
];

fn rust_imports() -> Graph {
    rust_graph(&read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "rs"))
}

fn agent_imports() -> Graph {
    python_graph(&read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/agent"), "py"))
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
    let (graph, mut wrong) = (rust_imports(), Vec::new());
    assert!(graph.values().map(BTreeSet::len).sum::<usize>() > 1000);
    for (file, used_files) in graph.iter().filter(|(file, _)| !file.is_empty()) {
        for used_file in used_files {
            let [from, to] = [file, used_file].map(|path| path.split('/').collect::<Vec<_>>());
            let fits = match (&from[..], &to[..]) {
                (["engine", part, ..], ["engine", used, ..]) => allows(ENGINE_PARTS, part, used),
                (["engine", part, ..], [used, ..])
                    if lists("diagnose profile supervisor transport", used) =>
                {
                    *part == "launch"
                }
                _ => lists(LEAVES, to[0]) || allows(PARTS, from[0], to[0]),
            };
            wrong.extend((!fits).then(|| format!("{file} uses {used_file}")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_agents_packages_import_only_lower_ones() {
    let graph = agent_imports();
    let level =
        |file: &str| AGENT_PACKAGES.iter().position(|it| file.split('/').nth(1) == Some(it));
    for (file, used_files) in &graph {
        assert!(
            level(file).is_some() || file.split('/').count() < 3,
            "{file} is in no listed package"
        );
        for used in used_files {
            let is_lower = |own| level(used).is_some_and(|used| used <= own);
            assert!(level(file).is_none_or(is_lower), "{file} uses {used}");
        }
    }
    for package in AGENT_PACKAGES {
        assert!(graph.contains_key(&format!("dstop_agent/{package}")), "{package} is missing");
    }
}

#[test]
fn no_rust_files_import_each_other_in_a_cycle() {
    let found = cycles(&rust_imports());
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn no_files_of_the_agent_import_each_other_in_a_cycle() {
    let graph = agent_imports();
    assert!(graph.values().map(BTreeSet::len).sum::<usize>() > 50);
    let found = cycles(&graph);
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn cycles_are_found_through_parents_and_re_exports() {
    let sources = |files: &[(&str, &str)]| {
        files.iter().map(|(path, code)| (path.to_string(), code.to_string())).collect()
    };
    let in_rust = |parent, first, second| {
        cycles(&rust_graph(&sources(&[("p", parent), ("p/a", first), ("p/b", second)])))
    };
    let (facade, plain) = ("pub use a::A; pub use self::b::*;", "pub struct B;");
    assert!(in_rust(facade, "use super::B;", plain).is_empty());
    assert!(in_rust(facade, "use super::B;", "// super::A\npub struct B;").is_empty());
    assert_eq!(
        in_rust(facade, "use crate::{p::{B as C}};", "pub struct B(super::A);"),
        ["p/a -> p/b -> p/a"]
    );
    for parent in ["pub use a::A; struct P(A);", "struct P(a::A);", "use self::a::A;"] {
        assert_eq!(in_rust(parent, "use super::P;", plain), ["p -> p/a -> p"]);
    }

    let in_python = |package, first, second| {
        cycles(&python_graph(&sources(&[("p", package), ("p/a", first), ("p/b", second)])))
    };
    assert!(in_python("from .a import A", "from . import b", "import os").is_empty());
    assert_eq!(
        in_python("from .a import A", "import p.b", "  from . import (\nA,\n)"),
        ["p/a -> p/b -> p/a"]
    );
}
