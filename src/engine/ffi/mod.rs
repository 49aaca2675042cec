//! Safe wrappers over the C++ shim in `cpp/` and over the CUDA driver. The only unsafe code.

#![allow(unsafe_code)]

pub mod autograd;
pub mod c10d;
pub mod cuda;
pub mod kernels;
pub mod memory;
pub mod panics;
pub mod profiler;
pub mod tensors;

use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::{Result, anyhow};
use tch::Tensor;
use torch_sys::C_tensor;

pub const LIBTORCH_VERSION: &str = "2.11.0";

/// What a shim function returns: null on success, or else a message from `strdup`.
type Error = *mut c_char;

unsafe extern "C" {
    fn free(pointer: *mut c_void);
    safe fn _exit(code: c_int) -> !;
}

/// Exits without C++ destructors, which would wait for process groups whose peers are gone.
pub fn exit_now(code: u8) -> ! {
    _exit(code.into())
}

/// # Safety
/// `error` must be what a shim function has just returned.
unsafe fn check(error: Error) -> Result<()> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the shim made the string with `strdup` and kept no pointer to it.
    unsafe {
        let message = CStr::from_ptr(error).to_string_lossy().into_owned();
        free(error.cast());
        Err(anyhow!(message))
    }
}

/// Mirrors `Tensors` in shim.h.
#[repr(C)]
struct RawTensors {
    items: *const *const C_tensor,
    count: usize,
}

/// Owns the array that a `RawTensors` points to.
struct TensorList<'a>(Vec<*const C_tensor>, std::marker::PhantomData<&'a Tensor>);

impl<'a> TensorList<'a> {
    fn new(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self(tensors.into_iter().map(Tensor::as_ptr).collect(), std::marker::PhantomData)
    }

    fn raw(&self) -> RawTensors {
        RawTensors { items: self.0.as_ptr(), count: self.0.len() }
    }
}
