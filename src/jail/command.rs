//! The last steps, in the process that becomes the command.

use std::{
    ffi::{CString, OsStr},
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use caps::CapsHashSet;
use rustix::{
    process::{self, Pid, Resource},
    termios,
};

use super::{
    error::{Step, StepError},
    identity,
    init_config::InitConfig,
    landlock,
    spec::{JailSpec, command::Command, shell::ShellSpec},
};
use crate::{
    ipc::channel::Channel,
    policy::Filter,
    sys::{
        cpus,
        kernel::load_seccomp,
        process::{CloneFlags, execute, fork},
        signals,
    },
    text::escaped,
};

/// Starts the command, in the foreground of a terminal if it is given one. `shell` is `None` for the
/// jail's first command. The inner error is the errno of `exec`.
pub fn spawn(
    config: &InitConfig,
    plan: &JailSpec,
    foreground: Option<&OwnedFd>,
    shell: Option<&ShellSpec>,
) -> Result<Result<Pid, i32>, StepError> {
    // The child's end closes on `exec`. It sends a message only if it does not get that far.
    let (child, init) = Channel::<(), Result<i32, StepError>>::pair().step("start the command")?;
    let become_command = || {
        let error = confine(config, plan, foreground, shell).map(|()| exec(&plan.command));
        let errno = error.map(|error| error.raw_os_error().unwrap_or(libc::EINVAL));
        init.send(&errno, None).ok();
        125
    };
    let pid = fork(CloneFlags::empty(), become_command).step("start the command")?;
    drop(init);
    match child.receive() {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(Ok(pid)),
        failure => failure.step("start the command")?.0.map(Err),
    }
}

fn confine(
    config: &InitConfig,
    plan: &JailSpec,
    foreground: Option<&OwnedFd>,
    shell: Option<&ShellSpec>,
) -> Result<(), StepError> {
    // A group apart from init's, or the kernel would take it for orphaned and ignore Ctrl-Z.
    process::setpgid(None, None).step("start the command's process group")?;
    if let Some(terminal) = foreground {
        termios::tcsetpgrp(terminal, process::getpid()).step("give the command its terminal")?;
    }
    identity::drop_capabilities(&CapsHashSet::new()).step("drop capabilities")?;
    let directory = &plan.command.directory;
    process::chdir(directory).step(format_args!("change to {}", escaped(directory)))?;
    match shell {
        _ if config.is_task => landlock::apply_to_task(plan, config.keep_fds),
        None => landlock::apply(plan, config.keep_fds),
        Some(_) => landlock::apply_in_running_jail(plan),
    }
    .step("apply Landlock")?;
    process::setrlimit(Resource::Nofile, config.open_files)
        .step("restore the limit on open files")?;
    plan.limits.cpus.as_deref().map_or(Ok(()), cpus::confine_to).step("limit the CPUs")?;
    match shell {
        None => config.signals.restore(),
        Some(shell) => signals::ignore_only(&shell.ignored_signals),
    }
    .step("restore the caller's signals")?;
    // Last, since it forbids some of the above.
    [filter(plan)]
        .into_iter()
        .chain(plan.kernel.addenda.iter().map(Vec::as_slice))
        .try_for_each(load_seccomp)
        .step("load the seccomp filter")
}

fn filter(plan: &JailSpec) -> &'static [u8] {
    macro_rules! compiled {
        ($name:literal) => {
            include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-", $name, ".bpf"))
        };
    }
    match (plan.filter, plan.kernel.is_nested) {
        (Filter::Default, false) => compiled!("default"),
        (Filter::Default, true) => compiled!("default-nested"),
        (Filter::Strict, false) => compiled!("strict"),
        (Filter::Strict, true) => compiled!("strict-nested"),
    }
}

/// Does what `execvp` does, with the jail's `PATH`. Returns only why it failed.
fn exec(command: &Command) -> io::Error {
    // What came from the kernel holds no NUL, and what came from a file was checked.
    let string = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
    let arguments: Vec<_> = command.arguments.iter().map(|word| string(word.as_bytes())).collect();
    let pairs = command
        .environment
        .iter()
        .map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
    let environment: Vec<_> = pairs.map(|pair| string(&pair)).collect();

    let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
    let Some(name) = command.arguments.first().filter(|name| !name.is_empty()) else {
        return failure;
    };
    let is_path = name.as_bytes().contains(&b'/');
    let search = command.environment.get(OsStr::new("PATH")).filter(|_| !is_path);
    for dir in std::env::split_paths(search.map_or(OsStr::new(""), AsRef::as_ref)) {
        let path = dir.join(name);
        let program = string(path.as_os_str().as_bytes());
        let error = execute(&program, &arguments, &environment);
        match error.raw_os_error() {
            Some(libc::ENOEXEC) if is_text(&path) => {
                let script = [&[c"/bin/sh".into(), program], &arguments[1..]].concat();
                return execute(c"/bin/sh", &script, &environment);
            }
            Some(libc::ENOENT | libc::ENOTDIR) if !is_path => {}
            Some(libc::EACCES) if !is_path => {
                failure = if path.is_file() { error } else { failure }
            }
            _ => return error,
        }
    }
    failure
}

/// Like a shell, run a file without `#!` as a script only if its first line looks like one.
fn is_text(path: &Path) -> bool {
    let mut start = [b'\n'; 80];
    std::fs::File::open(path).and_then(|mut file| io::Read::read(&mut file, &mut start)).is_ok()
        && !start.iter().take_while(|&&byte| byte != b'\n').any(|&byte| byte == 0)
}
