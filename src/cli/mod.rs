//! Arguments and plain output.

pub fn main() -> std::process::ExitCode {
    todo!()
}
