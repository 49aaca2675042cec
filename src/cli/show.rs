//! `dstop show`: a snapshot or a recording, on the screen or as a table.

use std::path::PathBuf;

use super::output::{has_terminal, print};
use crate::error::Failure;
use crate::store::Stored;
use crate::{export, ui};

#[derive(clap::Args)]
pub struct Args {
    /// A snapshot, a recording, or a run's folder
    file: PathBuf,
    /// Print the module table as CSV
    #[arg(long)]
    csv: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let stored = Stored::open(&args.file)?;
    if args.csv {
        print(&export::module_csv(&stored.last_snapshot())?)
    } else if has_terminal() {
        Ok(ui::run(stored.into_feed(), ui::Role::Owner).map(drop)?)
    } else {
        print(&export::module_table(&stored.last_snapshot(), None))
    }
}
