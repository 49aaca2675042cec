//! Where the training thread is and what it waits for, readable from the heartbeat's thread.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::protocol;

/// What a rank waits for.
#[derive(Clone, Copy, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
pub enum Wait {
    Gather = 1,
    Reduce,
    Receive,
    Send,
    #[strum(to_string = "the step's final all-reduce")]
    StepEnd,
    /// The GPU's whole queue. NCCL blocks the GPU and not the host, so no finer wait is known.
    #[strum(to_string = "the GPU's queue")]
    Gpu,
}

/// Where the training thread is, for the heartbeat to read. In each field, 0 means unset.
#[derive(Default)]
pub struct Activity {
    step: AtomicU64,
    module: AtomicU64,
    waiting: AtomicU64,
    paths: OnceLock<Vec<String>>,
}

impl Activity {
    pub fn name_modules(&self, paths: Vec<String>) {
        self.paths.get_or_init(|| paths);
    }

    pub fn set_step(&self, step: u64) {
        self.step.store(step, Relaxed);
    }

    pub fn set_module(&self, node: Option<usize>) {
        self.module.store(node.map_or(0, |node| node as u64 + 1), Relaxed);
    }

    pub fn module(&self) -> Option<usize> {
        (self.module.load(Relaxed) as usize).checked_sub(1)
    }

    pub fn set_waiting(&self, wait: Option<Wait>) {
        self.waiting.store(wait.map_or(0, |wait| wait as u64), Relaxed);
    }

    pub fn read(&self) -> protocol::Activity {
        protocol::Activity {
            step: self.step.load(Relaxed),
            module: self.module().and_then(|node| self.paths.get()?.get(node).cloned()),
            waiting: Wait::from_repr(self.waiting.load(Relaxed) as usize).map(|it| it.to_string()),
        }
    }
}
