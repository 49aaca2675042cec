//! A screen's or a script's side of a run: its connection, and the feed of updates that it draws.

pub mod connection;
pub mod feed;
pub mod live;
mod replay;
mod suspension;
