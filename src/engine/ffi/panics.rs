//! Turns panics into errors, since tch reports errors by panicking, and so may a user's module.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, anyhow};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

pub fn caught<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| match CATCHING.get() {
            true => {
                PLACE.set(info.location().map(|place| format!("{}:{}", place.file(), place.line())))
            }
            false => earlier(info),
        }));
    });
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(body));
    CATCHING.set(outer);
    result.unwrap_or_else(|payload| {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let text = owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(match (libtorch_message(text), PLACE.take()) {
            (Some(message), _) => anyhow!(message),
            (None, Some(place)) => anyhow!("{text} (at {place})"),
            (None, None) => anyhow!("{text}"),
        })
    })
}

/// Extracts libtorch's message from a panic, without tch's wrapping and the C++ backtrace.
fn libtorch_message(panic: &str) -> Option<String> {
    let quoted = panic.split_once("Torch(\"")?.1;
    let message = quoted.split("\\nException raised from").next()?.trim_end_matches("\")");
    Some(message.replace("\\n", " ").replace("\\\"", "\"").replace("\\'", "'"))
}

#[cfg(test)]
mod tests {
    use tch::{Kind, Tensor};

    use super::*;

    #[test]
    fn a_libtorch_error_reads_as_one_plain_line() {
        let ones = |shape: [i64; 2]| Tensor::ones(shape, (Kind::Float, tch::Device::Cpu));
        let error = caught(|| Ok(ones([2, 3]).mm(&ones([4, 5])))).unwrap_err();
        assert_eq!(error.to_string(), "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)");
    }
}
