//! train.toml: its types, loading, validation and diagnostics.

mod deepspeed;
mod describe;
mod hook_kind;
mod keys;
mod resolve;
mod schedule;
mod schema;
mod settings;
mod starter;
#[cfg(test)]
mod tests;
pub mod text;
mod types;
pub mod value;

use std::path::{Path, PathBuf};

pub use hook_kind::HookKind;
pub use keys::nearest;
pub use schema::schema;
use settings::Settings;
pub use starter::starter;
pub use types::*;

use crate::error::Failure;

pub const DEMO_TEXT: &str = include_str!("../../assets/demo.txt");

/// Reads a config and applies `--set table.key=value` overrides. No file means all defaults.
pub fn load(file: Option<&Path>, sets: &[String], workload: Workload) -> Result<Config, Failure> {
    let here = current_dir()?;
    let settings = match file {
        Some(file) if !file.exists() => {
            let remedy = "check the path, or write a config with `dstop init`";
            return Err(Failure::usage(format!("{}: no such file; {remedy}", file.display())));
        }
        Some(file) => {
            let text = text::read(file, text::CONFIG_BYTES)?;
            let base = here.join(file.parent().unwrap_or(file));
            Settings::parse(&text, &file.display().to_string(), &base)?
        }
        None => Settings::parse("", "the config", &here)?,
    };
    resolve::resolve(with_overrides(settings, sets)?, workload)
}

/// The built-in config of `dstop demo`, whose text is unpacked into the user's cache.
pub fn demo(sets: &[String]) -> Result<Config, Failure> {
    let folder = cache_dir().join("demo");
    store_in_cache(&folder, "demo.txt", DEMO_TEXT)?;
    let settings = Settings::parse(include_str!("../../assets/demo.toml"), "demo.toml", &folder)?;
    let mut settings = with_overrides(settings, sets)?;
    settings.fall_back("train.save", settings.tables.contains("checkpoint"))?;
    resolve::resolve(settings, Workload::Configured)
}

fn with_overrides(mut settings: Settings, sets: &[String]) -> Result<Settings, Failure> {
    let here = current_dir()?;
    sets.iter().try_for_each(|assignment| settings.set(assignment, &here))?;
    Ok(settings)
}

pub fn current_dir() -> Result<PathBuf, Failure> {
    std::env::current_dir().map_err(|error| {
        Failure::usage(format!("the current folder cannot be read: {error}; change to another"))
    })
}

/// The folder for files that dstop can regenerate.
pub fn cache_dir() -> PathBuf {
    if cfg!(test) {
        return Path::new(env!("OUT_DIR")).join("test-cache");
    }
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = || std::env::home_dir().unwrap_or_default().join(".cache");
    let root = chosen.filter(|path| path.is_absolute()).unwrap_or_else(usual);
    std::path::absolute(&root).unwrap_or(root).join("dstop")
}

/// Makes sure that a file of the cache, which runs share, has this content. Returns its path.
pub fn store_in_cache(folder: &Path, name: &str, content: &str) -> Result<PathBuf, Failure> {
    let path = folder.join(name);
    if !std::fs::read(&path).is_ok_and(|stored| stored == content.as_bytes()) {
        let written = crate::fs::replace(&path, |out| out.write_all(content.as_bytes()));
        written.map_err(|error| cache_failure(folder, error))?;
    }
    Ok(path)
}

pub fn cache_failure(folder: &Path, error: std::io::Error) -> Failure {
    Failure::run(format!(
        "cannot write to {}: {error}; make room, or set XDG_CACHE_HOME to another folder",
        folder.display()
    ))
}
