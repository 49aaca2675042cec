//! Storage that can be freed under its views, raw access to CPU tensors, and the fused optimizers.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use torch_sys::C_tensor;

use super::{Error, RawTensors, TensorList, check};

/// Mirrors `Update` in tensors.cpp.
#[repr(C)]
pub struct Update {
    pub rule: Rule,
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub momentum: f64,
    pub weight_decay: f64,
    pub gradient_divisor: f64,
}

#[repr(i32)]
pub enum Rule {
    AdamW,
    Adam,
    Sgd,
}

unsafe extern "C" {
    fn dstop_set_resident(tensor: *const C_tensor, resident: bool) -> Error;
    fn dstop_storage_bytes(tensor: *const C_tensor) -> usize;
    fn dstop_update(
        update: *const Update,
        weights: RawTensors,
        gradients: RawTensors,
        first: RawTensors,
        second: RawTensors,
        counts: RawTensors,
    ) -> Error;
}

/// Frees the bytes of a tensor that spans its storage, or gives it new, unwritten ones.
///
/// libtorch does not check for freed storage, so no view may be read in between. `Call::param`
/// refuses a weight that is not resident, and the executor gathers before each backward.
pub fn set_resident(tensor: &Tensor, resident: bool) -> Result<()> {
    // SAFETY: the tensor is alive; see above for its views.
    unsafe { check(dstop_set_resident(tensor.as_ptr(), resident)) }
}

/// The size of a tensor's own elements, resident or not.
pub fn element_bytes(tensor: &Tensor) -> u64 {
    (tensor.numel() * tensor.kind().elt_size_in_bytes()) as u64
}

/// The size of the whole storage behind a tensor.
pub fn storage_bytes(tensor: &Tensor) -> u64 {
    // SAFETY: the tensor is alive and dense.
    unsafe { dstop_storage_bytes(tensor.as_ptr()) as u64 }
}

/// Reads a dense fp32 CPU tensor in place; `None` for any other.
pub fn with_floats<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> R) -> Option<R> {
    let count = tensor.numel();
    let fits =
        tensor.device() == Device::Cpu && tensor.kind() == Kind::Float && tensor.is_contiguous();
    // SAFETY: the checks ensure `count` aligned floats, and `read` gets no tensor to write to.
    (fits && count > 0)
        .then(|| read(unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), count) }))
}

/// Runs a loop with AVX2 where the processor has it. That changes no result, and reaches only the
/// code that is inlined into `work`.
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: AVX2 support has just been detected.
        return unsafe { wide(work) };
    }
    work()
}

/// Prefetches the memory a page past `row`, since hardware prefetching stops at a page's end.
#[inline(always)]
pub fn read_ahead(row: &[f32]) {
    for _line in row.chunks(16) {
        // SAFETY: a prefetch is a hint, and faults at no address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(_line.as_ptr().cast::<i8>().wrapping_add(4096));
        }
    }
}

pub struct Target<'a> {
    pub weight: &'a Tensor,
    pub gradient: &'a Tensor,
    /// The optimizer's state: two moments for Adam, one for SGD with momentum, or else none.
    pub moments: &'a [Tensor],
    /// The number of earlier updates, which this update increments.
    pub count: &'a Tensor,
}

pub fn update(update: &Update, targets: &[Target]) -> Result<()> {
    if targets.is_empty() {
        return Ok(());
    }
    let moments =
        |index| TensorList::new(targets.iter().filter_map(|target| target.moments.get(index)));
    let weights = TensorList::new(targets.iter().map(|target| target.weight));
    let gradients = TensorList::new(targets.iter().map(|target| target.gradient));
    let counts = TensorList::new(targets.iter().map(|target| target.count));
    let lists = [weights, gradients, moments(0), moments(1), counts];
    let [weights, gradients, first, second, counts] = lists.each_ref().map(TensorList::raw);
    // SAFETY: the lists outlive the call.
    unsafe { check(dstop_update(update, weights, gradients, first, second, counts)) }
}
