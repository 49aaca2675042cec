/// With hundreds of ranks, glibc's allocator takes an eighth of the supervisor's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    dstop::main()
}
