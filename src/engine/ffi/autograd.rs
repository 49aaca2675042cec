//! The backward pass, and this thread's view of the nodes and operations that run.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::rc::Weak;
use std::sync::Once;

use anyhow::Result;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{Error, RawTensors, TensorList, check};

/// This thread's running FLOP totals. Mirrors `FlopCounter` in flops.h.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct FlopCounter {
    pub flops: u64,
    uncounted: u64,
    pub cost_ns: u64,
}

/// Mirrors `Callbacks` in autograd.cpp.
#[repr(C)]
struct Callbacks {
    node: extern "C" fn(u64),
    op: unsafe extern "C" fn(*const c_char, u64, bool, u64),
    gradient: unsafe extern "C" fn(u32, *mut C_tensor),
    bad_node: extern "C" fn(u64),
}

unsafe extern "C" {
    fn dstop_set_callbacks(callbacks: Callbacks);
    fn dstop_backward(outputs: RawTensors, gradients: RawTensors) -> Error;
    fn dstop_affine(
        input: *const C_tensor,
        weight: *const C_tensor,
        bias: *const C_tensor,
        transposed: bool,
        out: *mut *mut C_tensor,
    ) -> Error;
    fn dstop_take_gradient(leaf: *const C_tensor) -> *mut C_tensor;
    /// The number that the next autograd node will get.
    #[link_name = "dstop_next_sequence"]
    pub safe fn next_sequence() -> u64;
    /// Turns `Observer::op` on or off.
    #[link_name = "dstop_watch_ops"]
    pub safe fn watch_ops(on: bool);
    fn dstop_watch_gradient(output: *const C_tensor, module: u32) -> Error;
    fn dstop_watch_graph(outputs: RawTensors, check_values: bool) -> Error;
    fn dstop_flops_count(on: bool) -> Error;
    #[link_name = "dstop_flops_read"]
    pub safe fn flop_counter() -> FlopCounter;
}

/// Runs backward from pairs of an output and its gradient.
pub fn backward(roots: &[(&Tensor, &Tensor)]) -> Result<()> {
    let outputs = TensorList::new(roots.iter().map(|root| root.0));
    let gradients = TensorList::new(roots.iter().map(|root| root.1));
    // SAFETY: both lists outlive the call.
    unsafe { check(dstop_backward(outputs.raw(), gradients.raw())) }
}

/// `input × weight + bias`; with `transposed`, the weight is `[outputs, inputs]`. See affine.cpp.
///
/// Like tch's own operations, it panics if libtorch refuses.
/// Unlike them, it does not notice if `input` is changed in place before the one backward pass.
pub fn affine(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, transposed: bool) -> Tensor {
    let (bias, mut out) = (bias.map_or(std::ptr::null(), Tensor::as_ptr), std::ptr::null_mut());
    // SAFETY: the tensors outlive the call, and on success `out` is a new tensor that we own.
    unsafe {
        let made =
            check(dstop_affine(input.as_ptr(), weight.as_ptr(), bias, transposed, &raw mut out));
        made.map_or_else(|error| panic!("{error}"), |()| Tensor::from_ptr(out))
    }
}

/// Moves the gradient out of a leaf.
pub fn take_gradient(leaf: &Tensor) -> Option<Tensor> {
    // SAFETY: the shim returns null, or a new tensor that is ours to free.
    unsafe {
        let gradient = dstop_take_gradient(leaf.as_ptr());
        (!gradient.is_null()).then(|| Tensor::from_ptr(gradient))
    }
}

pub fn count_flops(on: bool) -> Result<()> {
    // SAFETY: the call changes only this thread's dispatch keys.
    unsafe { check(dstop_flops_count(on)) }
}

/// Has `Observer::gradient` called with this output's gradient.
pub fn watch_gradient(output: &Tensor, module: u32) -> Result<()> {
    // SAFETY: the tensor is alive, and the hook keeps no pointer.
    unsafe { check(dstop_watch_gradient(output.as_ptr(), module)) }
}

/// Has `Observer::node` called for the nodes behind these outputs, and if asked `bad_node` too.
/// The hooks go with the graph.
pub fn watch_graph(outputs: &[Tensor], check_values: bool) -> Result<()> {
    // SAFETY: the list outlives the call.
    unsafe { check(dstop_watch_graph(TensorList::new(outputs).raw(), check_values)) }
}

pub trait Observer {
    /// Called when a backward node starts.
    fn node(&mut self, sequence: u64);
    /// Called when an outermost operation has ended; `flops` is `None` if it has no formula.
    fn op(&mut self, name: &str, flops: Option<u64>, time_ns: u64);
    fn gradient(&mut self, module: u32, gradient: &Tensor);
    /// Called when a backward node has made a non-finite gradient.
    fn bad_node(&mut self, sequence: u64);
}

thread_local! {
    static OBSERVER: RefCell<Option<Weak<RefCell<dyn Observer>>>> = const { RefCell::new(None) };
}

/// Sets this thread's observer. Call this before any `watch_*` function.
pub fn observe_with(observer: Weak<RefCell<dyn Observer>>) {
    static SET: Once = Once::new();
    let callbacks =
        Callbacks { node: on_node, op: on_op, gradient: on_gradient, bad_node: on_bad_node };
    // SAFETY: the callbacks are set once, before any of them can be called.
    SET.call_once(|| unsafe { dstop_set_callbacks(callbacks) });
    OBSERVER.set(Some(observer));
}

/// Calls the observer, unless it is already borrowed: then the event comes from its own operations.
fn notify(event: impl FnOnce(&mut dyn Observer)) {
    if let Some(observer) = OBSERVER.with_borrow(|weak| weak.as_ref()?.upgrade())
        && let Ok(mut observer) = observer.try_borrow_mut()
    {
        // A panic must not unwind into C++, and a probe's fault must not end the training.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| event(&mut *observer)));
    }
}

extern "C" fn on_node(sequence: u64) {
    notify(|observer| observer.node(sequence));
}

unsafe extern "C" fn on_op(name: *const c_char, flops: u64, uncounted: bool, time_ns: u64) {
    // SAFETY: the name is a C string that outlives the call.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    notify(|observer| observer.op(&name, (!uncounted).then_some(flops), time_ns));
}

unsafe extern "C" fn on_gradient(module: u32, gradient: *mut C_tensor) {
    // SAFETY: the gradient is alive for the call, and the clone is a reference of our own.
    notify(|observer| observer.gradient(module, &unsafe { Tensor::clone_from_ptr(gradient) }));
}

extern "C" fn on_bad_node(sequence: u64) {
    notify(|observer| observer.bad_node(sequence));
}
