//! Reads a Python process's stack from outside, without stopping it. That works while native code
//! holds the interpreter's lock, and in processes that have no thread of the agent.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::{AssertUnwindSafe, catch_unwind};

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

use crate::protocol::Frame;

/// The agent's wrapper of `nn.Module.__call__`, whose `self` is the module being called.
const MODULE_CALL: &str = "watched_call";

pub struct OutsideStack {
    pub frames: Vec<Frame>,
    /// The addresses of the modules that are being called, outermost first.
    pub modules: Vec<usize>,
}

/// Keeps a reader for each process, since making one searches the interpreter's binary.
#[derive(Default)]
pub struct StackReader(HashMap<u32, PythonSpy>);

impl StackReader {
    /// The error says why the stack cannot be read.
    pub fn read(&mut self, pid: u32) -> Result<OutsideStack, String> {
        // The reader follows pointers in memory that may be changing.
        let threads = catch_unwind(AssertUnwindSafe(|| self.threads(pid)))
            .map_err(|_| "its stack could not be read")?
            .map_err(|error| match format!("{error:#}") {
                denied if denied.contains("ermi") => {
                    "reading its stack needs the right to ptrace it".into()
                }
                error => format!("its stack could not be read: {error}"),
            })?;
        // The interpreter lists its threads newest first, so the main one is last.
        let calls_model =
            |it: &&StackTrace| it.frames.iter().any(|frame| frame.name.ends_with(MODULE_CALL));
        let is_main = |it: &&StackTrace| it.os_thread_id == Some(pid.into());
        let thread =
            threads.iter().find(calls_model).or(threads.iter().find(is_main)).or(threads.last());
        let calls = thread.ok_or("it runs no Python")?.frames.iter().rev();
        let module = |call: &py_spy::Frame| {
            let locals = call.locals.as_ref().filter(|_| call.name.ends_with(MODULE_CALL))?;
            Some(locals.iter().find(|local| local.name == "self")?.addr)
        };
        let frame = |call: &py_spy::Frame| Frame {
            file: call.filename.clone(),
            line: call.line.max(0) as u32,
            function: call.name.clone(),
        };
        Ok(OutsideStack {
            frames: calls.clone().map(frame).collect(),
            modules: calls.filter_map(module).collect(),
        })
    }

    fn threads(&mut self, pid: u32) -> anyhow::Result<Vec<StackTrace>> {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            collect_thread_names: false,
            dump_locals: 1,
            ..Config::default()
        };
        match self.0.entry(pid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(PythonSpy::new(pid as py_spy::Pid, &config)?),
        }
        .get_stack_traces()
    }

    pub fn keep_only(&mut self, pids: &[u32]) {
        self.0.retain(|pid, _| pids.contains(pid));
    }
}
