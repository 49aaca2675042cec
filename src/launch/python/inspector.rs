//! Looks at the job's processes from outside, on a thread, since that can take a while.

use std::collections::BTreeMap;
use std::thread;

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::host::process_tree::{Usage, usage_below};
use crate::host::python_stacks::{OutsideStack, StackReader};
use crate::host::unix_ns;

#[derive(Default)]
pub struct Inspection {
    pub at_ns: u64,
    pub usage: BTreeMap<u32, Usage>,
    pub stacks: BTreeMap<u32, Result<OutsideStack, String>>,
}

pub struct Inspector {
    /// Takes the processes whose stacks are to be read, unless a request is under way.
    pub requests: Sender<Vec<u32>>,
    pub results: Receiver<Inspection>,
}

impl Inspector {
    /// All of the job's processes are among `roots`, or below them.
    pub fn start(roots: Vec<u32>) -> Self {
        let ((requests, queue), (done, results)) = (bounded::<Vec<u32>>(0), bounded(1));
        thread::spawn(move || {
            let mut reader = StackReader::default();
            queue.iter().try_for_each(|pids| {
                reader.keep_only(&pids);
                let stacks = pids.into_iter().map(|pid| (pid, reader.read(pid))).collect();
                done.send(Inspection { stacks, usage: usage_below(&roots), at_ns: unix_ns() }).ok()
            })
        });
        Self { requests, results }
    }
}
