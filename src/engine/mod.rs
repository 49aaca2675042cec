//! The training engine: the only user of libtorch and CUDA.

pub mod inputs;
mod launch;

use std::process::ExitCode;
use std::time::Duration;

pub use launch::*;

use crate::failure::Failure;

/// Fetches the inputs and refuses whatever would fail later, before any rank starts.
pub fn prepare(_job: &Job, _on_progress: inputs::OnProgress) -> Result<Prepared, Failure> {
    todo!()
}

/// The whole life of a rank process. It exits when its socket closes.
pub fn run_rank(_launch: Launch) -> ExitCode {
    todo!()
}

/// c10d's key-value store over TCP.
pub struct Store {}

impl Store {
    /// With `serve`, this process listens on the port; otherwise it retries until `timeout`.
    pub fn tcp(_host: &str, _port: u16, _serve: bool, _timeout: Duration) -> anyhow::Result<Self> {
        todo!()
    }

    pub fn set(&self, _key: &str, _value: &[u8]) -> anyhow::Result<()> {
        todo!()
    }

    /// Never blocks on a missing key.
    pub fn get(&self, _key: &str) -> anyhow::Result<Option<Vec<u8>>> {
        todo!()
    }

    pub fn delete(&self, _key: &str) -> anyhow::Result<()> {
        todo!()
    }
}
