//! A Python job on several hosts. The supervisor that has rank 0 leads. Each other one is a member:
//! it passes on what its ranks say, and still keeps their profile in case the leader is lost.

pub mod leader;
pub mod member;
mod messages;
