//! `dstop attach`: the screen of a run that is already going.

use super::output::has_terminal;
use super::viewer;
use crate::error::Failure;
use crate::transport::registry::Registry;

#[derive(clap::Args)]
pub struct Args {
    /// The run, as `dstop ls` lists it; may be left out if there is only one
    name: Option<String>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let live = if let Some(name) = args.name { vec![name] } else { Registry::open()?.names()? };
    let [name] = &live[..] else {
        return Err(match live.join(", ").as_str() {
            "" => Failure::run("no live runs; `dstop demo` starts one"),
            names => Failure::usage(format!("several runs are live; name one of: {names}")),
        });
    };
    if !has_terminal() {
        return Err(Failure::usage(format!(
            "the screen needs a terminal; from a script, use `dstop ctl {name} snapshot FILE`"
        )));
    }
    viewer::attach(name)
}
