//! `dstop report`: one page about a run.

use std::path::PathBuf;

use clap::ValueHint;
use serde_json::json;

use super::flags::output_file;
use crate::error::Failure;
use crate::export::report;
use crate::fs::write_atomically;
use crate::profile::Snapshot;
use crate::redact;
use crate::store::Stored;
use crate::text::say;

#[derive(clap::Args)]
pub struct Args {
    /// A snapshot, a recording, or a run's folder
    file: PathBuf,
    /// The page to write: Markdown if its name ends in .md, and else HTML
    #[arg(long, short, value_name = "PAGE", value_hint = ValueHint::FilePath, default_value = "report.html")]
    output: PathBuf,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let output = output_file(&args.output)?;
    let extension = output.extension().unwrap_or_default().to_ascii_lowercase();
    let is_input =
        output.canonicalize().is_ok_and(|it| args.file.canonicalize().is_ok_and(|own| own == it));
    if is_input || extension == "json" || extension == "jsonl" {
        let name = args.output.display();
        return Err(Failure::usage(format!(
            "{name} is no name for a page; choose one that ends in .html or .md"
        )));
    }
    let snapshot = without_secrets(&Stored::open(&args.file)?.last_snapshot())?;
    let page =
        if extension == "md" { report::markdown(&snapshot) } else { report::html(&snapshot) };
    write_atomically(&output, |file| file.write_all(page.as_bytes()))?;
    say(&format!("wrote {}", args.output.display()));
    Ok(())
}

/// A file from an older version, or from another machine, may still hold secrets.
fn without_secrets(snapshot: &Snapshot) -> Result<Snapshot, Failure> {
    let mut value = json!(snapshot);
    redact::json(&mut value);
    serde_json::from_value(value)
        .map_err(|error| Failure::run(format!("cannot take the secrets out of this run: {error}")))
}
