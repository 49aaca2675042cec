//! libtorch's stores and process groups.

use std::ffi::{CString, c_char, c_int, c_void};
use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::Result;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{Error, check};

pub(super) type Handle = *mut c_void;

/// Mirrors `Operation` in c10d.cpp.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Send,
    Receive,
}

unsafe extern "C" {
    fn dstop_store_file(path: *const c_char, out: *mut Handle) -> Error;
    fn dstop_store_tcp(
        host: *const c_char,
        port: u16,
        listener: c_int,
        timeout_ms: i64,
        out: *mut Handle,
    ) -> Error;
    fn dstop_store_within(store: Handle, prefix: *const c_char, out: *mut Handle) -> Error;
    fn dstop_store_set(store: Handle, key: *const c_char, value: *const u8, size: usize) -> Error;
    fn dstop_store_get(
        store: Handle,
        key: *const c_char,
        out: Handle,
        keep: extern "C" fn(Handle, *const u8, usize),
    ) -> Error;
    fn dstop_store_free(store: Handle);
    fn dstop_group_gloo(
        store: Handle,
        rank: c_int,
        size: c_int,
        interface: *const c_char,
        address: *const c_char,
        out: *mut Handle,
    ) -> Error;
    fn dstop_group_start(
        group: Handle,
        operation: Operation,
        output: *const C_tensor,
        input: *const C_tensor,
        peer: c_int,
        out: *mut Handle,
    ) -> Error;
    fn dstop_work_finish(work: Handle) -> Error;
}

/// # Safety
/// `make` must be a shim function that, unless it fails, writes a handle.
pub(super) unsafe fn made(make: impl FnOnce(*mut Handle) -> Error) -> Result<Handle> {
    let mut handle = null_mut();
    // SAFETY: by this function's contract.
    unsafe { check(make(&raw mut handle)) }.map(|()| handle)
}

/// c10d's key-value store, through which ranks find each other.
pub struct Store(pub(super) Handle);

// SAFETY: c10d's stores lock themselves.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

impl Store {
    pub fn file(path: &Path) -> Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the string outlives the call.
        unsafe { made(|out| dstop_store_file(path.as_ptr(), out)) }.map(Self)
    }

    /// With a listener, this process serves the store on it; otherwise it retries until `timeout`.
    pub fn tcp(
        host: &str,
        port: u16,
        listener: Option<TcpListener>,
        timeout: Duration,
    ) -> Result<Self> {
        let listener = listener.map_or(-1, TcpListener::into_raw_fd);
        let (host, timeout) = (CString::new(host)?, timeout.as_millis() as i64);
        // SAFETY: the string outlives the call.
        unsafe { made(|out| dstop_store_tcp(host.as_ptr(), port, listener, timeout, out)) }
            .map(Self)
    }

    /// A view of the same store in which every key has this prefix.
    pub fn within(&self, prefix: &str) -> Result<Self> {
        let prefix = CString::new(prefix)?;
        // SAFETY: the string outlives the call, and the new store keeps the old one alive.
        unsafe { made(|out| dstop_store_within(self.0, prefix.as_ptr(), out)) }.map(Self)
    }

    pub fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let key = CString::new(key)?;
        // SAFETY: key and value outlive the call.
        unsafe { check(dstop_store_set(self.0, key.as_ptr(), value.as_ptr(), value.len())) }
    }

    /// Reads a key; returns `None` at once if the key is missing.
    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        extern "C" fn keep(out: Handle, bytes: *const u8, size: usize) {
            // SAFETY: `out` is the option below, and `bytes` holds `size` bytes unless that is 0.
            unsafe {
                let bytes = if size == 0 { &[] } else { std::slice::from_raw_parts(bytes, size) };
                *out.cast::<Option<Vec<u8>>>() = Some(bytes.to_vec());
            }
        }
        let (key, mut value) = (CString::new(key)?, None::<Vec<u8>>);
        // SAFETY: key and value outlive the call.
        unsafe { check(dstop_store_get(self.0, key.as_ptr(), (&raw mut value).cast(), keep)) }?;
        Ok(value)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and groups hold references of their own.
        unsafe { dstop_store_free(self.0) }
    }
}

/// A process group. It is never freed, since its destructor would wait for the peers.
pub struct Backend(pub(super) Handle);

impl Backend {
    /// Listens on `interface`, or if that is empty on `address`.
    pub fn gloo(
        store: &Store,
        rank: usize,
        size: usize,
        interface: &str,
        address: &str,
    ) -> Result<Self> {
        let (interface, address) = (CString::new(interface)?, CString::new(address)?);
        let (rank, size) = (rank as c_int, size as c_int);
        // SAFETY: the store and the strings outlive the call.
        unsafe {
            made(|out| {
                dstop_group_gloo(store.0, rank, size, interface.as_ptr(), address.as_ptr(), out)
            })
        }
        .map(Self)
    }

    /// Operations that work in place use `output` alone; `peer` is the root or the other end.
    pub fn start(
        &self,
        operation: Operation,
        output: &Tensor,
        input: &Tensor,
        peer: usize,
    ) -> Result<Work> {
        let (output, input) = (output.as_ptr(), input.as_ptr());
        // SAFETY: the work holds references to the tensors until it is finished.
        unsafe {
            made(|out| dstop_group_start(self.0, operation, output, input, peer as c_int, out))
        }
        .map(Work)
    }
}

/// An operation under way. If it is never finished it leaks, as a peer may still read its tensors.
#[must_use]
pub struct Work(Handle);

impl Work {
    pub fn finish(self) -> Result<()> {
        // SAFETY: the handle is ours and is freed here.
        unsafe { check(dstop_work_finish(self.0)) }
    }
}
