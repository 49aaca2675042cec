//! libtorch's profiler, on this thread. See profiler.cpp.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;

use anyhow::Result;

use super::{Error, check};

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "the shim makes the values")]
pub enum EventKind {
    Operator,
    /// A call into CUDA, which has the same `id` as the kernel or copy that it queues.
    Launch,
    Kernel,
    /// A copy or a fill on the GPU.
    Copy,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub name: String,
    pub kind: EventKind,
    /// The Unix time at which it began.
    pub start_ns: u64,
    pub time_ns: u64,
    pub id: u64,
    /// For work on the GPU, the `id` of the innermost operator that queued it, or else 0.
    pub operator_id: u64,
}

impl Event {
    pub fn end_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.time_ns)
    }
}

#[derive(Default)]
pub struct Recording {
    pub events: Vec<Event>,
    /// The FLOPs of each outermost operator, in order; `None` for one that has no formula.
    pub flops: Vec<Option<u64>>,
}

#[repr(C)]
struct RawEvent {
    name: *const c_char,
    kind: EventKind,
    start_ns: u64,
    time_ns: u64,
    id: u64,
    operator_id: u64,
}

#[repr(C)]
struct Sink {
    context: *mut c_void,
    event: unsafe extern "C" fn(*mut c_void, *const RawEvent),
    flops: unsafe extern "C" fn(*mut c_void, u64, bool),
}

unsafe extern "C" {
    fn dstop_profiler_start(on_gpu: bool) -> Error;
    safe fn dstop_profiler_operators() -> usize;
    fn dstop_profiler_stop(sink: Sink) -> Error;
}

/// A running profiler, which must be stopped on the thread that started it.
pub struct Profiler(PhantomData<*const ()>);

impl Profiler {
    pub fn start(on_gpu: bool) -> Result<Self> {
        // SAFETY: the call takes no pointer, and libtorch refuses a second profiler.
        unsafe { check(dstop_profiler_start(on_gpu)) }.map(|()| Self(PhantomData))
    }

    /// How many outermost operators have begun.
    pub fn operators(&self) -> usize {
        dstop_profiler_operators()
    }

    /// Kernels that the GPU has not finished are left out.
    pub fn stop(self) -> Result<Recording> {
        let mut recording = Recording::default();
        let sink = Sink { context: (&raw mut recording).cast(), event: on_event, flops: on_flops };
        // SAFETY: the sink is used only during the call, while `recording` is alive.
        unsafe { check(dstop_profiler_stop(sink)) }.map(|()| recording)
    }
}

unsafe extern "C" fn on_event(context: *mut c_void, event: *const RawEvent) {
    // SAFETY: the context is the recording of `stop`, and the event and its name outlive the call.
    unsafe {
        let RawEvent { name, kind, start_ns, time_ns, id, operator_id } = *event;
        let name = CStr::from_ptr(name).to_string_lossy().into_owned();
        let event = Event { name, kind, start_ns, time_ns, id, operator_id };
        (*context.cast::<Recording>()).events.push(event);
    }
}

unsafe extern "C" fn on_flops(context: *mut c_void, flops: u64, uncounted: bool) {
    // SAFETY: the context is the recording of `stop`.
    unsafe { (*context.cast::<Recording>()).flops.push((!uncounted).then_some(flops)) }
}
