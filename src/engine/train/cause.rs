//! Recognises an allocator's complaint. Neither libtorch nor Rust gives it a type that reaches here.

use crate::protocol::{Cause, Event};

/// The words of CUDA's, libtorch's, C++'s and Rust's allocators, and of the system.
const OUT_OF_MEMORY: [&str; 5] =
    ["out of memory", "allocate memory", "not enough memory", "bad_alloc", "memory allocation of"];

/// Takes an error's text, or a line of output: an allocator that aborts leaves only that.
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
