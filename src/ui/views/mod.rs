//! Drawing. Everything here reads the state and changes none of it.

mod detail;
mod dialogs;
mod experts;
mod footer;
mod frame;
mod header;
mod host;
mod memory_levels;
mod names;
mod numerics;
mod operations;
mod phases;
mod source;
mod tabs;
mod traffic;

pub use frame::{draw, tree_rows};

macro_rules! views {
    ($($file:ident,)*) => {
        $(mod $file;)*
        pub const VIEWS: &[super::state::View] = &[$($file::VIEW),*];
    };
}

// The tabs stand in this order.
views! {
    modules,
    hooks,
    timeline,
    memory,
    metrics,
    findings,
    log,
    config,
    stacks,
    kernels,
    compile,
}
