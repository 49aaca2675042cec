//! Reads which source files import which, from the text of the Rust and the Python code.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use regex::Regex;

/// Each file's code by its module path, such as `engine/nn` for `engine/nn/mod.rs`.
pub type Sources = BTreeMap<String, String>;
/// For each file, the files that define the names that it uses.
pub type Graph = BTreeMap<String, BTreeSet<String>>;

/// Reads the files below `root`, leaving out tests and the binary's `main`.
pub fn read_sources(root: &Path, extension: &str) -> Sources {
    let pattern = format!("{}/**/*.{extension}", glob::Pattern::escape(root.to_str().unwrap()));
    let mut sources = Sources::new();
    for file in glob::glob(&pattern).unwrap().map(Result::unwrap) {
        let relative = file.strip_prefix(root).unwrap().with_extension("");
        let mut module: Vec<_> = relative.iter().map(|it| it.to_str().unwrap()).collect();
        module.pop_if(|last| ["mod", "lib", "__init__"].contains(last));
        if !module.contains(&"tests") && module != ["main"] {
            let text = std::fs::read_to_string(&file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            sources.insert(module.join("/"), code.into());
        }
    }
    sources
}

/// What one file imports. Paths are relative to the file's module, and spelled as in Rust.
#[derive(Default)]
struct Imports {
    /// The path behind each imported name.
    names: BTreeMap<String, String>,
    /// The modules from which every name is imported. Only children among them are followed.
    globs: Vec<String>,
    /// The paths that the file itself uses, which excludes those that it only re-exports.
    used: Vec<String>,
    /// The names of the items that the file defines.
    defined: BTreeSet<String>,
}

pub fn rust_graph(sources: &Sources) -> Graph {
    let [not_code, import, path, item] = [
        r##"(?s)//[^\n]*|\br#".*?"#|'\\?"'|"(?:[^"\\]|\\.)*"|\bmod \w+;|\bpub\(in [\w:]+\)"##,
        r"(pub(?:\(\w+\))? )?\buse ([^;]+);",
        r"\w+(?:::\w+)*",
        r"\b(?:struct|enum|trait|type|fn|const|static) (\w+)",
    ]
    .map(|pattern| Regex::new(pattern).unwrap());
    let read = |text: &String| {
        let code = not_code.replace_all(text, "");
        let body = import.replace_all(&code, "");
        let paths: BTreeSet<_> = path.find_iter(&body).map(|found| found.as_str()).collect();
        let mut imports = Imports::default();
        imports.defined.extend(item.captures_iter(&body).map(|found| found[1].to_owned()));
        imports.used.extend(paths.iter().filter(|it| it.contains("::")).map(|it| it.to_string()));
        for found in import.captures_iter(&code) {
            for (name, path) in expand_use(&found[2]) {
                if found.get(1).is_none() || paths.contains(name.as_str()) {
                    imports.used.push(path.clone());
                }
                match path.strip_suffix("::*") {
                    Some(module) => imports.globs.push(module.into()),
                    None => drop(imports.names.insert(name, path)),
                }
            }
        }
        imports
    };
    graph(sources.iter().map(|(module, text)| (module.clone(), read(text))).collect())
}

/// The names and paths of a `use` tree, such as `a::{self, b as c}`.
fn expand_use(tree: &str) -> Vec<(String, String)> {
    let (mut prefixes, mut found) = (Vec::new(), Vec::new());
    for part in tree.split_inclusive(['{', ',', '}']) {
        let text = part.trim_end_matches(['{', ',', '}']).trim();
        if part.ends_with('{') {
            prefixes.push(text);
        } else if !text.is_empty() {
            let (text, alias) =
                text.split_once(" as ").map_or((text, None), |it| (it.0, Some(it.1)));
            let path = (prefixes.concat() + text).trim_end_matches("::self").to_owned();
            found.push((alias.or(path.rsplit("::").next()).unwrap().to_owned(), path));
        }
        prefixes.pop_if(|_| part.ends_with('}'));
    }
    found
}

/// Imports inside functions and under `TYPE_CHECKING` count like any other.
pub fn python_graph(sources: &Sources) -> Graph {
    let import = r"(?m)^\s*(?:from (\.*)([\w.]*) )?import (\([^)]*\)|[^#\n]*)";
    let import = Regex::new(import).unwrap();
    let read = |module: &String, code: &String| {
        let is_package = sources.keys().any(|other| other.starts_with(&format!("{module}/")));
        let (body, mut imports) = (import.replace_all(code, ""), Imports::default());
        for found in import.captures_iter(code) {
            let [dots, from] = [1, 2].map(|group| found.get(group).map_or("", |it| it.as_str()));
            let base = match dots.len() {
                0 => "crate::".into(),
                dots => "self::".to_owned() + &"super::".repeat(dots - usize::from(is_package)),
            };
            for item in found[3].split([',', '(', ')']).map(str::trim).filter(|it| !it.is_empty()) {
                let (item, name) = item.split_once(" as ").unwrap_or((item, item));
                let path = format!("{from}.{item}").trim_start_matches('.').replace('.', "::");
                let mut words = body.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '"');
                if !is_package || words.any(|word| word == name) {
                    imports.used.push(format!("{base}{path}"));
                }
                imports.names.insert(name.into(), format!("{base}{path}"));
            }
        }
        (module.clone(), imports)
    };
    graph(sources.iter().map(|(module, code)| read(module, code)).collect())
}

fn graph(files: BTreeMap<String, Imports>) -> Graph {
    let edges = |(module, imports): (&String, &Imports)| {
        let used = imports.used.iter().filter_map(|path| defining_file(&files, module, path));
        (module.clone(), used.filter(|file| file != module).collect())
    };
    files.iter().map(edges).collect()
}

/// Follows a path through modules and re-exports. `None` if it leads to no file, or ends at a
/// folder, whose items are then named by longer paths.
fn defining_file(files: &BTreeMap<String, Imports>, module: &str, path: &str) -> Option<String> {
    let (first, rest) = path.split_once("::").unwrap_or((path, ""));
    let child = format!("{module}/{first}").trim_start_matches('/').to_owned();
    let next = match first {
        "" => {
            let is_folder = files.keys().any(|file| file.starts_with(&format!("{module}/")));
            return (!is_folder).then(|| module.into());
        }
        "crate" => "",
        "self" => module,
        "super" => module.rsplit_once('/').map_or("", |(parent, _)| parent),
        _ if files.contains_key(&child) => &child,
        _ => {
            let imports = files.get(module)?;
            // A name such as `glob` may be imported from a crate that has the same name.
            let imported =
                imports.names.get(first).filter(|it| it.split("::").next() != Some(first));
            if let Some(imported) = imported {
                return defining_file(files, module, &format!("{imported}::{rest}"));
            }
            let own = |glob: &String| format!("{module}/{}", glob.trim_start_matches("self::"));
            let mut found = imports
                .globs
                .iter()
                .map(own)
                .filter(|file| files.get(file).is_some_and(|it| it.defined.contains(first)));
            return found.next().or(Some(module.into()));
        }
    };
    defining_file(files, next, rest)
}

/// The shortest cycle through each file that is part of one, as `a -> b -> a`.
pub fn cycles(graph: &Graph) -> Vec<String> {
    let through = |start: &String| {
        let (mut queue, mut seen) = (VecDeque::from([vec![start.as_str()]]), BTreeSet::new());
        while let Some(mut route) = queue.pop_front() {
            let used = &graph[route[route.len() - 1]];
            if used.contains(start) {
                let first = (0..route.len()).min_by_key(|&index| route[index])?;
                route.rotate_left(first);
                return Some(format!("{} -> {}", route.join(" -> "), route[0]));
            }
            let unseen = used.iter().filter(|file| seen.insert(*file));
            queue.extend(unseen.map(|file| [&route[..], &[file.as_str()]].concat()));
        }
        None
    };
    graph.keys().filter_map(through).collect::<BTreeSet<_>>().into_iter().collect()
}
