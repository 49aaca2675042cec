//! `dstop ls`: this user's live runs on this host.

use super::output::{print, table};
use crate::client::connection::Client;
use crate::error::Failure;
use crate::export::plain::step_of;
use crate::text::say;
use crate::transport::registry::Registry;

pub fn run() -> Result<(), Failure> {
    let rows: Vec<_> = Registry::open()?.names()?.into_iter().filter_map(row).collect();
    if rows.is_empty() {
        say("no live runs");
        return Ok(());
    }
    print(&table(["NAME", "STATE", ">STEP", ">RANKS", ">PID", "MODEL", "FOLDER"], rows))
}

/// A run's row of the table, or `None` if the run has just ended.
fn row(name: String) -> Option<[String; 7]> {
    if let Some(pid) = Client::suspended_pid(&name) {
        let mut row = ["–"; 7].map(String::from);
        (row[0], row[1], row[4]) = (name, "suspended".into(), pid.to_string());
        return Some(row);
    }
    let Ok(run) = Client::connect(&name).ok()?.summary() else {
        let mut row: [String; 7] = Default::default();
        (row[0], row[1]) = (name, "not answering".into());
        return Some(row);
    };
    Some([
        name,
        format!("{:?}", run.state).to_lowercase(),
        step_of(run.step, run.total_steps),
        run.ranks.to_string(),
        run.pid.to_string(),
        run.model.unwrap_or_else(|| "–".into()),
        run.dir.unwrap_or_default(),
    ])
}
