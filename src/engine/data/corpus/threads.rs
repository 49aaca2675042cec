//! The threads that read and tokenise a corpus.

use std::thread;

use crate::error::Failure;

pub fn cores() -> usize {
    (crate::host::resources::cores() as usize).min(16)
}

/// Turns a worker's panic into an error, since third-party readers may panic on a damaged file.
pub fn crashed<T>(_: Box<dyn std::any::Any + Send>) -> Result<T, Failure> {
    Err(Failure::usage("data.path: a file is damaged, or the tokenizer is; write them again"))
}

/// Runs `work` on each input in a thread of its own, and returns the results in order.
pub fn in_threads<I: Send, T: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T, Failure> + Sync,
) -> Result<Vec<T>, Failure> {
    thread::scope(|scope| {
        let workers: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| work(input))).collect();
        // All workers are joined before any error is returned, or the scope would panic for them.
        let results: Vec<_> =
            workers.into_iter().map(|it| it.join().unwrap_or_else(crashed)).collect();
        results.into_iter().collect()
    })
}
