//! Counts of what the training device's allocator holds.

use std::ffi::c_void;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

type Read = extern "C" fn(*mut c_void, *const c_void, i64);

unsafe extern "C" {
    pub(super) fn dstop_memory_note(address: *const c_void, size: i64);
    fn dstop_memory_count_cpu();
    safe fn dstop_memory_trim();
    safe fn dstop_memory_net_on_thread() -> i64;
    safe fn dstop_memory_take_peak() -> i64;
    fn dstop_memory_journal(on: bool);
    fn dstop_memory_drain(reader: *mut c_void, read: Read);
}

/// Installs a CPU allocator that counts bytes and reuses large blocks. Call it before any tensor.
pub fn count_cpu() {
    static INSTALLED: Once = Once::new();
    // SAFETY: a tensor from the earlier allocator keeps its own deleter.
    INSTALLED.call_once(|| unsafe { dstop_memory_count_cpu() });
}

/// Gives the system back the CPU blocks that have lain unused since the last call.
pub fn trim() {
    dstop_memory_trim();
}

/// Gives the system back every unused CPU block.
pub fn release_unused() {
    trim();
    trim();
}

/// The bytes that this thread has allocated, less those that it has freed.
pub fn net_on_thread() -> i64 {
    dstop_memory_net_on_thread()
}

/// The most bytes in use since the last call.
pub fn take_peak() -> u64 {
    dstop_memory_take_peak().max(0) as u64
}

static JOURNAL_OPEN: AtomicBool = AtomicBool::new(false);

/// Records this thread's allocations until it is dropped.
pub struct Journal(std::marker::PhantomData<*const ()>);

impl Journal {
    /// Opens the process's only journal; `None` if it is already open.
    pub fn open() -> Option<Self> {
        (!JOURNAL_OPEN.swap(true, Ordering::Acquire)).then(|| {
            // SAFETY: the flag makes this the only thread that touches the journal.
            unsafe { dstop_memory_journal(true) };
            Self(std::marker::PhantomData)
        })
    }

    /// The addresses and sizes since the last call; a free has a negative size.
    pub fn drain_into(&mut self, entries: &mut Vec<(usize, i64)>) {
        extern "C" fn push(entries: *mut c_void, address: *const c_void, size: i64) {
            // SAFETY: `entries` is the vector passed below, and is borrowed for the whole call.
            unsafe { &mut *entries.cast::<Vec<(usize, i64)>>() }.push((address as usize, size));
        }
        // SAFETY: this thread owns the journal, and `push` allocates no tensor.
        unsafe { dstop_memory_drain(std::ptr::from_mut(entries).cast(), push) }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // SAFETY: this thread owns the journal.
        unsafe { dstop_memory_journal(false) };
        JOURNAL_OPEN.store(false, Ordering::Release);
    }
}
