//! PyTorch processes that dstop did not start: finding them, and getting into them.

mod discovery;
#[cfg(target_arch = "x86_64")]
mod injection;
mod permission;

pub use discovery::{Job, jobs, main_thread_ticks};
#[cfg(target_arch = "x86_64")]
pub use injection::run_python;
pub use permission::{become_owner, check_access, shares_files};

#[cfg(not(target_arch = "x86_64"))]
pub fn run_python(_pid: u32, _code: &str) -> anyhow::Result<()> {
    anyhow::bail!("that works only on x86-64")
}
