//! Recognises out-of-memory errors by their text, since no typed error reaches this far.

use crate::protocol::{Cause, Event};

/// Phrases from the allocators of CUDA, libtorch, C++ and Rust, and from the system.
const OUT_OF_MEMORY: [&str; 5] =
    ["out of memory", "allocate memory", "not enough memory", "bad_alloc", "memory allocation of"];

/// Checks an error's text, or a line of output, which is all that an aborting allocator leaves.
pub fn out_of_memory(text: &str) -> Option<Event> {
    let text = text.to_lowercase();
    OUT_OF_MEMORY.iter().any(|it| text.contains(it)).then_some(Event::Cause(Cause::OutOfMemory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allocators_are_recognised() {
        for text in ["CUDA out of memory. Tried to", "memory allocation of 800 bytes failed"] {
            assert_eq!(out_of_memory(text), Some(Event::Cause(Cause::OutOfMemory)));
        }
        assert_eq!(out_of_memory("an illegal memory access was encountered"), None);
    }
}
