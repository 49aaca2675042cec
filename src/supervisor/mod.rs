//! The process that starts a job, keeps its profile, and serves screens and scripts.

mod alerts;
mod clients;
mod console;
mod event_loop;
mod journal;
pub mod launcher;
pub mod lines;
mod link;
mod prometheus;
mod report_parser;
mod run_dir;
mod shutdown;
mod socket;
mod source_reader;
mod sources;
mod startup;

pub use alerts::GRACE;
pub use link::{Inbound, PeerId};
pub use startup::{Options, supervise};
