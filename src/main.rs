fn main() -> std::process::ExitCode {
    #[cfg(unix)]
    keep_backtraces_for_panics();
    xingserve::main()
}

/// Under `RUST_BACKTRACE`, every `anyhow` error captures a backtrace too, which makes refusing a
/// deep grammar a hundred times slower. Only a variable turns that off, and setting one in a running
/// process is unsafe. So the process starts over with it, or goes on as it is if it cannot.
#[cfg(unix)]
fn keep_backtraces_for_panics() {
    use std::{env, os::unix::process::CommandExt, process::Command};

    let is_on = env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0");
    let mut arguments = env::args_os();
    if is_on
        && env::var_os("RUST_LIB_BACKTRACE").is_none()
        && let (Ok(program), Some(name)) = (env::current_exe(), arguments.next())
    {
        _ = Command::new(program).arg0(name).args(arguments).env("RUST_LIB_BACKTRACE", "0").exec();
    }
}
