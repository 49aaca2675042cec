//! The commands and links in the manual stay true.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;

use super::Cli;

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files =
        [root, &root.join("docs")].map(|dir| fs::read_dir(dir).unwrap()).into_iter().flatten();
    let pages = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The shell's words, up to a comment, a pipe or a redirection.
fn words(line: &str) -> Vec<&str> {
    let parts = line.split('\'').enumerate();
    let words =
        parts.flat_map(
            |(index, part)| {
                if index % 2 == 0 { part.split_whitespace().collect() } else { vec![part] }
            },
        );
    words.take_while(|word| !["#", "|", ">"].contains(word)).collect()
}

#[test]
fn every_command_in_the_manual_is_accepted() {
    let mut seen = 0;
    for (path, page) in pages() {
        let scripts =
            page.split("```").skip(1).step_by(2).filter(|block| block.starts_with("sh\n"));
        for line in scripts.flat_map(str::lines).filter(|line| line.starts_with("dstop ")) {
            seen += 1;
            // The program of `--on-finding` has to exist.
            let line = line.replace("./notify.sh", "/bin/sh");
            if let Err(error) = Cli::try_parse_from(words(&line)) {
                panic!("{}: {line}\n{error}", path.display());
            }
        }
    }
    assert!(seen > 20);
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(['`', '?', ',', ':', '\''], "")
            .replace(' ', "-")
    };
    for (path, page) in pages() {
        let links = page.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_section = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(
                target.exists() && (section.is_empty() || has_section()),
                "{}: {link}",
                path.display()
            );
        }
    }
}
