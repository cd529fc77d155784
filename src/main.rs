fn main() -> std::process::ExitCode {
    xingserve::main()
}
