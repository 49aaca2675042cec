//! `dstop attach`: the screen of a run that is already going.

use super::start::has_terminal;
use super::viewer;
use crate::error::Failure;
use crate::transport::registry::Registry;

#[derive(clap::Args)]
pub struct Args {
    /// The run, as `dstop ls` lists it; may be left out if there is only one
    name: Option<String>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let name = match args.name {
        Some(name) => name,
        None => match Registry::open()?.names()?.as_slice() {
            [] => return Err(Failure::run("no live runs; `dstop demo` starts one")),
            [only] => only.clone(),
            names => {
                let names = names.join(", ");
                return Err(Failure::usage(format!("several runs are live; name one of: {names}")));
            }
        },
    };
    if !has_terminal() {
        return Err(Failure::usage(format!(
            "the screen needs a terminal; from a script, use `dstop ctl {name} snapshot FILE`"
        )));
    }
    viewer::attach(&name)
}
