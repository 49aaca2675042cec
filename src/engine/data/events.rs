//! How the preparation of a run reports what it is doing.

use std::sync::Arc;

use crate::protocol::Event;

/// Takes progress and log lines to the supervisor, from any thread.
pub type OnEvent = Arc<dyn Fn(Event) + Send + Sync>;
