//! What a run leaves behind and what can be learnt from it: findings, recordings, exports, `show`
//! and `diff`.

#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "engine")]
mod exports;
#[cfg(feature = "engine")]
mod findings;
mod report;
mod stored;
