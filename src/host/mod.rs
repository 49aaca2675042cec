//! What the operating system and the GPU driver say of this host and its processes.

pub mod git;
pub mod gpus;
pub mod load;
pub mod network;
pub mod process;
pub mod process_tree;
pub mod python_stacks;
#[cfg_attr(not(target_os = "linux"), path = "resources_unknown.rs")]
pub mod resources;
#[cfg(target_os = "linux")]
pub mod running;
mod visible_gpus;

use std::time::SystemTime;

pub fn unix_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}
