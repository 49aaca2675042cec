//! Bounds on what is kept of the lists and texts that a source sends, whatever their length.

use crate::protocol::{Compilation, GraphBreak};

pub const MOST_COLLECTIVES: usize = 256;
pub const MOST_EXPERTS: usize = 4096;
pub const MOST_GAPS: usize = 100;
pub const MOST_KERNELS: usize = 20_000;
pub const MOST_PARAMETER_GROUPS: usize = 1024;
const MOST_GRAPHS: usize = 2000;
const TEXT_BYTES: usize = 2000;

pub fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(TEXT_BYTES)].to_owned()
}

pub fn bounded_compilation(sent: &Compilation) -> Compilation {
    let short = |it: &GraphBreak| GraphBreak { reason: shortened(&it.reason), ..it.clone() };
    Compilation {
        graphs: sent.graphs.iter().take(MOST_GRAPHS).cloned().collect(),
        breaks: sent.breaks.iter().take(MOST_GRAPHS).map(short).collect(),
        compile_ns: sent.compile_ns,
    }
}
