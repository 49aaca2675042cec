//! Which of the files that `data.path` names are taken, and why the others are not.

mod format;
mod names;
mod walk;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

pub use self::format::{DataFile, Format, Kind};
use self::names::{Name, Reason, Split};
use self::walk::{Found, Glob, LeftOut};
use super::summary::some_of;
use crate::config::{Config, Data, text};
use crate::engine::data::OnEvent;
use crate::error::Failure;
use crate::protocol::Event;

pub struct Selection {
    /// The folder that file names in messages are relative to.
    pub root: PathBuf,
    /// The chosen files, sorted by path. There is at least one, and all are of the same kind.
    pub files: Vec<DataFile>,
}

impl Selection {
    pub fn holds_tokens(&self) -> bool {
        self.files[0].kind() == Kind::Tokens
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Training,
    Validation,
}

impl Purpose {
    /// The table of train.toml that names such a corpus.
    pub fn table(self) -> &'static str {
        if self == Self::Training { "data" } else { "validation" }
    }

    pub fn error(self, config: &Config, problem: String) -> Failure {
        config.error(&format!("{}.path", self.table()), problem)
    }

    pub fn log(self, on_event: &OnEvent, line: String) {
        on_event(Event::Log(format!("{}: {line}", self.table())));
    }
}

/// Selects the corpus's files and logs those left out. A file named directly is always taken.
pub fn select(
    config: &Config,
    data: &Data,
    purpose: Purpose,
    on_event: &OnEvent,
) -> Result<Selection, Failure> {
    let name = data.path.display();
    let refusal = |problem: String| purpose.error(config, problem);
    let is_folder = data.path.is_dir();
    let is_training_data = config.data.as_ref().is_some_and(|it| it.path == data.path);
    let needs_split =
        purpose == Purpose::Validation && config.is_default("validation.path") && is_training_data;
    let no_split = || {
        refusal(format!(
            "is missing, and {name} is no folder with a validation split; name the held-out data"
        ))
    };
    if needs_split && !is_folder {
        return Err(no_split());
    }
    let (root, glob) = if is_folder {
        (data.path.as_path(), Glob::default())
    } else if data.path.exists() {
        let root = data.path.parent().unwrap_or(&data.path).into();
        let files = vec![DataFile::identify(data.path.clone(), &data.field)?];
        return Ok(Selection { root, files });
    } else if name.to_string().contains(['*', '?', '[']) {
        let mistake = |error: glob::PatternError| format!("{name}: {}; mend the glob", error.msg);
        Glob::split(&data.path).map_err(mistake).map_err(refusal)?
    } else {
        return Err(refusal(format!("{name} does not exist; name a file, a folder or a glob")));
    };
    let left_out = &mut LeftOut::new();
    let found = &mut walk::walk(root, &glob, left_out)?;
    let is_documentation = |file: &Found| Name::of(&file.path).is_documentation();
    if is_folder || !found.iter().all(is_documentation) {
        leave_out(left_out, Reason::NotData, found, is_documentation);
    }
    leave_out(left_out, Reason::NotData, found, |file| is_bookkeeping(&root.join(&file.path)));
    let validates = |file: &Found| names::is_validation(&file.path);
    let is_held_out = |file: &Found| is_certainly(file, Split::HeldOut);
    match purpose {
        Purpose::Training if is_folder => keep_training_split(root, found, left_out),
        Purpose::Validation if is_folder && found.iter().any(validates) => found.retain(validates),
        _ if needs_split => return Err(no_split()),
        Purpose::Validation if is_folder && found.iter().any(is_held_out) => {
            found.retain(is_held_out)
        }
        _ => {}
    }
    leave_out(left_out, Reason::Empty, found, |file| file.is_empty);
    let mut seen = HashSet::new();
    leave_out(left_out, Reason::Link, found, |file| file.id.is_some_and(|id| !seen.insert(id)));
    let files = identify(root, found, &data.field, left_out)?;

    left_out.sort();
    let line = |same: &[(Reason, PathBuf)]| {
        format!("left out {} ({})", some_of(same.iter().map(|it| &it.1)), same[0].0)
    };
    let lines: Vec<_> = left_out.chunk_by(|one, next| one.0 == next.0).map(line).collect();
    let Some(first) = files.first() else {
        let why: String = lines.iter().map(|line| format!("; {line}")).collect();
        return Err(refusal(format!("{name} has no files{why}; name a file, a folder or a glob")));
    };
    if let Some(other) = files.iter().find(|file| file.kind() != first.kind()) {
        return Err(refusal(format!(
            "{} holds {} but {} holds {}; choose one kind with a glob, such as \"data/*.jsonl\"",
            first.path.display(),
            first.kind(),
            other.path.display(),
            other.kind()
        )));
    }
    let held_out: Vec<_> = found.iter().filter(|file| is_held_out(file)).collect();
    let note = (!held_out.is_empty() && purpose == Purpose::Training).then(|| {
        let names = some_of(held_out.iter().map(|file| &file.path));
        format!("training on {names}, which data.path asks for, though named as held out")
    });
    lines.into_iter().chain(note).for_each(|line| purpose.log(on_event, line));
    Ok(Selection { root: root.into(), files })
}

fn leave_out(
    left_out: &mut LeftOut,
    reason: Reason,
    files: &mut Vec<Found>,
    mut applies: impl FnMut(&Found) -> bool,
) {
    left_out.extend(files.extract_if(.., |file| applies(file)).map(|file| (reason, file.path)));
}

fn is_certainly(file: &Found, split: Split) -> bool {
    names::split(&file.path).is_some_and(|name| name.split == split && name.is_certain)
}

/// Whether this is `save_to_disk`'s `state.json`, or an Arrow file that `state.json` does not list.
fn is_bookkeeping(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name != "state.json" && !name.ends_with(".arrow") {
        return false;
    }
    let state = text::read(&path.with_file_name("state.json"), text::CONFIG_BYTES).ok();
    let state: Value = state.and_then(|text| text.parse().ok()).unwrap_or_default();
    let listed = state["_data_files"].as_array();
    listed.is_some_and(|listed| listed.iter().all(|file| file["filename"] != *name))
}

fn keep_training_split(root: &Path, found: &mut Vec<Found>, left_out: &mut LeftOut) {
    let split = |file: &Found| names::split(&file.path).map(|name| name.split);
    let is_training = |file: &Found| split(file) == Some(Split::Training);
    let has_training = found.iter().any(is_training);
    let is_held_out = |file: &Found| {
        is_certainly(file, Split::HeldOut) || (has_training && split(file) == Some(Split::HeldOut))
    };
    let held_out: HashSet<_> = found.iter().filter(|it| is_held_out(it)).map(|it| it.id).collect();
    let has_splits = !held_out.is_empty() || root.join("dataset_dict.json").exists();
    if has_splits && found.iter().any(|file| is_certainly(file, Split::Training)) {
        // A file of no split, such as `all.jsonl`, may well hold the held-out records too.
        leave_out(left_out, Reason::OtherSplit, found, |file| !is_training(file));
    } else if !found.iter().all(is_held_out) {
        let is_other = |file: &Found| !is_training(file) && held_out.contains(&file.id);
        leave_out(left_out, Reason::OtherSplit, found, is_other);
    }
}

/// Detects each file's format. Scripts and notes count as text only if no data set is beside them.
fn identify(
    root: &Path,
    found: &mut Vec<Found>,
    field: &str,
    left_out: &mut LeftOut,
) -> Result<Vec<DataFile>, Failure> {
    let is_accessory = |file: &Found| Name::of(&file.path).is_accessory();
    let identify = |file: &Found| DataFile::identify(root.join(&file.path), field);
    let others = || found.iter().filter(|file| !is_accessory(file));
    let mut files: Vec<_> = others().map(identify).collect::<Result<_, _>>()?;
    let is_training_file = |file: &Found| {
        let name = names::split(Path::new(file.path.file_name().unwrap_or_default()));
        name.is_some_and(|name| name.split == Split::Training && name.is_certain)
    };
    if files.iter().any(|file| file.kind() != Kind::Text) || others().any(is_training_file) {
        leave_out(left_out, Reason::NotData, found, is_accessory);
    }
    for file in found.iter().filter(|file| is_accessory(file)) {
        files.push(identify(file)?);
    }
    files.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(files)
}
