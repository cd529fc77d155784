//! Standard output, for the reports of `bench` and `inspect`.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    process,
};

use anyhow::{Context, Result};

/// Prints a line. If the reader has left, as `head` does once it has enough, the program ends
/// quietly, where `println!` would panic.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => process::exit(0),
        written => written.context("cannot write to standard output"),
    }
}
