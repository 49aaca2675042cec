fn main() -> std::process::ExitCode {
    dstop::main()
}
