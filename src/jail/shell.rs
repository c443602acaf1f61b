//! One more command in a running jail, for `jails shell`.
//!
//! Init forks a process that looks after it as init does after the first, so it has the jail's
//! namespaces, cgroup and environment, and is confined by the same steps. That process talks to
//! `jails shell` directly, and gives it the far ends of a new terminal and of new pipes.

use std::{
    borrow::Cow,
    ffi::OsStr,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use caps::CapsHashSet;
use rustix::{
    fs::{OFlags, fcntl_setfl},
    pipe::{PipeFlags, pipe_with},
    process, stdio, termios,
};

use super::{
    command,
    error::{Step, StepError},
    identity,
    init_config::InitConfig,
    job::Job,
    messages::{FromInit, ToInit},
    pty,
    spec::{
        JailSpec,
        command::Command,
        shell::{ShellSpec, Stream},
    },
};
use crate::{
    ipc::channel::Channel,
    sys::{
        descriptors::release_all_but,
        events::wait_readable,
        process::{CloneFlags, fork},
        signals::{Mask, Signals},
    },
};

type Caller = Channel<FromInit, ToInit>;

/// For init. A failure is told to the caller, and the jail goes on.
pub fn start(config: &InitConfig, plan: &JailSpec, shell: &ShellSpec, caller: OwnedFd) {
    let caller = Caller::from(caller);
    let look_after = || {
        let end = run(config, plan, shell, &caller).unwrap_or_else(FromInit::Failed);
        caller.send(&end, None).is_err().into()
    };
    if let Err(error) = fork(CloneFlags::empty(), look_after).step("start the command") {
        caller.send(&FromInit::Failed(error), None).ok();
    }
}

pub(super) fn run(
    config: &InitConfig,
    plan: &JailSpec,
    shell: &ShellSpec,
    caller: &Caller,
) -> Result<FromInit, StepError> {
    // First, so that nothing of init's is left here. This process stays undumpable, as init is.
    let inherited = if config.is_task { config.keep_fds } else { &[] };
    release_all_but(&[inherited, &[caller.as_fd().as_raw_fd()]].concat())
        .step("close descriptors")?;
    identity::drop_capabilities(&CapsHashSet::new()).step("drop capabilities")?;
    fcntl_setfl(caller, OFlags::empty()).step("wait for the caller")?;
    process::setsid().step("leave the jail's session")?;
    let terminal = open_streams(shell, caller).step("open the command's streams")?;
    let children = Signals::watch(Mask::of(libc::SIGCHLD)).step("watch for children")?;
    // The caller first gives the terminal the size and the settings of its own.
    caller.receive().step("wait for the caller")?;

    let plan = JailSpec { command: Cow::Owned(command_of(plan, shell)), ..plan.clone() };
    let foreground = terminal.as_ref().filter(|_| shell.is_in_foreground);
    let command = match command::spawn(config, &plan, foreground, Some(shell))? {
        Ok(command) => command,
        Err(errno) => return Ok(FromInit::CannotExecute(errno)),
    };
    let own = terminal.iter().map(AsFd::as_fd).chain([children.as_fd(), caller.as_fd()]);
    release_all_but(&Vec::from_iter(own.map(|fd| fd.as_raw_fd()))).step("close descriptors")?;
    let mut job = Job::new(command, children, terminal);
    let end = watch(&mut job, caller);
    if end.is_err() {
        // The caller is gone, as when its terminal was closed.
        for signal in [libc::SIGHUP, libc::SIGCONT] {
            job.obey(ToInit::Signal { signal, job: true });
        }
    }
    // What is left in the background must not keep the caller reading.
    job.terminal().map(|terminal| termios::tcflow(terminal, termios::Action::OOff));
    end.step("watch the command")
}

fn command_of(plan: &JailSpec, shell: &ShellSpec) -> Command {
    let mut command = Command { arguments: shell.arguments.clone(), ..(*plan.command).clone() };
    if command.arguments.is_empty() {
        let named = command.environment.get(OsStr::new("SHELL")).filter(|it| !it.is_empty());
        command.arguments.push(named.cloned().unwrap_or("/bin/sh".into()));
    }
    if let Some(directory) = &shell.directory {
        command.directory = directory.into();
        command.environment.insert("PWD".into(), directory.clone());
    }
    if let Some(kind) = &shell.terminal_kind {
        command.environment.insert("TERM".into(), kind.into());
    }
    command
}

/// Fills descriptors 0 to 2, and sends their other ends out. Returns the terminal.
fn open_streams(shell: &ShellSpec, caller: &Caller) -> io::Result<Option<OwnedFd>> {
    let on_terminal = shell.streams.map(|stream| stream == Stream::Terminal);
    let terminal = shell.has_terminal.then(|| pty::open_plain(on_terminal, caller)).transpose()?;
    for (number, stream) in shell.streams.into_iter().enumerate() {
        match stream {
            Stream::Terminal => {}
            Stream::SameAsOutput => stdio::dup2_stderr(stdio::stdout())?,
            Stream::Pipe => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                let (inner, outer) = if number == 0 { (reader, writer) } else { (writer, reader) };
                pty::REPLACE_STREAM[number](&inner)?;
                caller.send(&FromInit::Pipe(number), Some(outer.as_fd()))?;
            }
        }
    }
    Ok(terminal)
}

/// Returns how the command ended.
fn watch(job: &mut Job, caller: &Caller) -> io::Result<FromInit> {
    loop {
        let [child, order] = wait_readable([job.as_fd(), caller.as_fd()], None)?;
        if child && let Some(end) = job.reap(caller)? {
            return Ok(end);
        }
        if order {
            job.obey(caller.receive()?.0);
        }
    }
}
