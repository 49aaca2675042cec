//! `dstop init`.

use std::fs::File;
use std::io::{ErrorKind, Write};

use clap::ValueHint;

use super::output::print;
use crate::config::{self, DEMO_TEXT};
use crate::error::Failure;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id or a model's folder to fine-tune; without it, a small model that needs no download
    #[arg(value_hint = ValueHint::DirPath)]
    model: Option<String>,
    /// Print the config's JSON Schema, for an editor, and write nothing
    #[arg(long, conflicts_with = "model")]
    schema: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if args.schema {
        return print(&config::schema());
    }
    let here = config::current_dir()?;
    if !create("train.toml", &config::starter(args.model.as_deref(), &here)?)? {
        return Err(Failure::usage("train.toml exists already; move it, or use another folder"));
    }
    let corpus = match create("corpus.txt", DEMO_TEXT)? {
        true => " and a sample corpus.txt; point data.path at your own text",
        false => ", for the corpus.txt that is here",
    };
    print(&format!("Wrote train.toml{corpus}.\nTrain with: dstop train.toml\n"))
}

/// Creates the file. Returns false if it exists, and then leaves it alone.
fn create(name: &str, text: &str) -> Result<bool, Failure> {
    match File::create_new(name).and_then(|mut file| file.write_all(text.as_bytes())) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => {
            Err(Failure::run(format!("cannot write {name}: {error}; use another folder")))
        }
    }
}
