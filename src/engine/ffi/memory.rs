//! Counts of what the training device's allocator holds.

use std::ffi::c_void;
use std::sync::Once;

type Read = extern "C" fn(*mut c_void, *const c_void, i64);

unsafe extern "C" {
    pub(super) fn dstop_memory_note(address: *const c_void, size: i64);
    fn dstop_memory_count_cpu();
    /// Gives the system back the CPU blocks that have lain unused since the last call.
    #[link_name = "dstop_memory_trim"]
    pub safe fn trim();
    /// The bytes that this thread has allocated, less those that it has freed.
    #[link_name = "dstop_memory_net_on_thread"]
    pub safe fn net_on_thread() -> i64;
    safe fn dstop_memory_take_peak() -> i64;
    /// Empties this thread's journal of allocations, and starts or stops adding to it.
    #[link_name = "dstop_memory_journal"]
    pub safe fn set_journal(on: bool);
    fn dstop_memory_drain(reader: *mut c_void, read: Read);
}

/// Installs a CPU allocator that counts bytes and reuses large blocks. Call it before any tensor.
pub fn count_cpu() {
    static INSTALLED: Once = Once::new();
    // SAFETY: a tensor from the earlier allocator keeps its own deleter.
    INSTALLED.call_once(|| unsafe { dstop_memory_count_cpu() });
}

/// Gives the system back every unused CPU block.
pub fn release_unused() {
    trim();
    trim();
}

/// The most bytes in use since the last call.
pub fn take_peak() -> u64 {
    dstop_memory_take_peak().max(0) as u64
}

/// Moves this thread's journal to `entries`, as addresses and sizes. A free has a negative size.
pub fn drain_journal(entries: &mut Vec<(usize, i64)>) {
    extern "C" fn push(entries: *mut c_void, address: *const c_void, size: i64) {
        // SAFETY: `entries` is the vector passed below, and is borrowed for the whole call.
        unsafe { &mut *entries.cast::<Vec<(usize, i64)>>() }.push((address as usize, size));
    }
    // SAFETY: `push` allocates no tensor, so the journal does not change while it is read.
    unsafe { dstop_memory_drain(std::ptr::from_mut(entries).cast(), push) }
}
