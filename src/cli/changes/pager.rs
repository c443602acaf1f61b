//! Standard output, through the user's pager if it is a terminal.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    process::{Child, Command, Stdio},
};

use super::context::Context;

/// Gives `write` the stream, and waits for the reader. One that has seen enough is no failure.
pub fn page<T: Default>(
    context: &Context,
    is_wanted: bool,
    write: impl FnOnce(&mut dyn Write) -> io::Result<T>,
) -> io::Result<T> {
    let mut pager = (is_wanted && io::stdout().is_terminal()).then(|| start(context)).flatten();
    let stream: Box<dyn Write> = match pager.as_mut().and_then(|pager| pager.stdin.take()) {
        Some(input) => Box::new(input),
        None => Box::new(io::stdout().lock()),
    };
    let mut stream = BufWriter::new(stream);
    let written = write(&mut stream).and_then(|result| stream.flush().map(|()| result));
    drop(stream);
    pager.as_mut().map(Child::wait).transpose()?;
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(T::default()),
        written => written,
    }
}

/// `$PAGER` or else `less`, but never a program that a jail could have written.
fn start(context: &Context) -> Option<Child> {
    let (host, taint) = (&context.host, context.taint());
    let line = host.variable("PAGER").map_or(Some("less"), |line| line.to_str())?.trim();
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let program = taint.find_program(name).filter(|_| !name.is_empty())?;
    let path = std::env::join_paths(taint.path_dirs()).ok()?;
    // The shell reads the options, as it does for git.
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(format!("\"$0\" {rest}")).arg(program);
    shell.env("PATH", path).env("LESS", host.variable("LESS").unwrap_or("FRXK".as_ref()));
    shell.current_dir("/").stdin(Stdio::piped()).spawn().ok()
}
