//! Stands in for `resources` on a system that has no /proc.

pub fn available_memory() -> Option<u64> {
    None
}

pub fn processor_ticks() -> Option<[u64; 2]> {
    None
}

pub fn total_memory() -> Option<u64> {
    None
}

pub fn oom_kills() -> i64 {
    0
}
