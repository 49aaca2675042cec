//! Measures a step from outside the model: the code behind the hooks that users attach.
//! Probes only read, so they cannot change a bit of the training.

mod activity;
mod allocations;
mod hooks;
mod kernels;
mod nonfinite_origin;
mod numerics;
mod op_details;
mod profiling;
mod readback;
mod recorder;
mod sample;
mod segments;
mod squares;
mod tensor_probe;
#[cfg(test)]
mod tests;
mod timeline;

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

pub use activity::{Activity, Wait};
use anyhow::Result;
pub use hooks::parse_user_kind;
pub use nonfinite_origin::Origin;
pub use readback::Readback;
pub use recorder::{Depth, FinishedStep, Recorder};
use segments::Attribution;
pub use squares::{Squares, SquaresById};
use tch::Tensor;
pub use tensor_probe::ParameterNorms;

use super::ffi::autograd::{self, Observer};
use super::ffi::cuda::Gpu;
use super::nn::Watcher;
use super::partition::Partition;
use crate::config::HookKind;
use crate::protocol::Phase;

/// The recorder, shared by the executor, ZeRO and libtorch's callbacks.
#[derive(Clone)]
pub struct Probes {
    recorder: Rc<RefCell<Recorder>>,
    pub activity: Arc<Activity>,
}

impl Probes {
    pub fn new(partition: Rc<Partition>, gpu: Option<&Rc<Gpu>>, activity: Arc<Activity>) -> Self {
        let recorder = Rc::new(RefCell::new(Recorder::new(partition, gpu, activity.clone())));
        let observer: Rc<RefCell<dyn Observer>> = recorder.clone();
        autograd::observe_with(Rc::downgrade(&observer));
        Self { recorder, activity }
    }

    /// Borrows the recorder. Do not hold the borrow while a module or the backward pass runs.
    pub fn recorder(&self) -> RefMut<'_, Recorder> {
        self.recorder.borrow_mut()
    }

    pub fn has(&self, node: usize, kind: HookKind) -> bool {
        self.recorder().hooks.has(node, kind)
    }

    pub fn phase(&self, phase: Phase, micro_batch: Option<u32>) {
        self.recorder().switch(Attribution::new(phase, micro_batch, None));
    }

    /// Runs one of the engine's own hooks, if it is attached.
    pub fn fire<T>(
        &self,
        node: usize,
        kind: HookKind,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        if !self.has(node, kind) {
            return Ok(None);
        }
        let start = Instant::now();
        let result = body()?;
        self.recorder().hooks.charge(node, kind, 1, start.elapsed().as_nanos() as u64);
        Ok(Some(result))
    }

    /// Runs `body`, which may block on other ranks, and charges the wait to a module.
    pub fn wait<T>(
        &self,
        wait: Wait,
        phase: Phase,
        node: Option<usize>,
        body: impl FnOnce() -> T,
    ) -> T {
        let before = self.recorder().attribution;
        self.recorder().switch(Attribution::new(phase, before.micro_batch, node));
        self.activity.set_module(node);
        self.activity.set_waiting(Some(wait));
        let result = body();
        self.activity.set_waiting(None);
        self.recorder().switch(before);
        result
    }

    /// Notes bytes sent or received for a module.
    pub fn moved(&self, node: Option<usize>, bytes: u64) {
        if let Some(node) = node {
            self.recorder().counts[node].bytes_moved += bytes;
        }
    }
}

impl Watcher for Probes {
    fn enter(&self, node: usize, inputs: &[Tensor]) {
        self.recorder().enter(node, inputs);
    }

    fn exit(&self, node: usize, outputs: &[Tensor]) {
        self.recorder().exit(node, outputs);
    }
}
