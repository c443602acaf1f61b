//! Starts one task inside a node's jail: sets its variables, directory and streams, then executes it.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::OpenOptionsExt, process::CommandExt},
    },
    path::Path,
    process::Command,
};

use rustix::{
    fs::Mode,
    io::{FdFlags, fcntl_setfd},
    stdio,
};
use serde::{Deserialize, Serialize};

use crate::{
    ipc::memfd::unpack,
    jail::spec::view::OWN_DIR,
    plan::MPI_INTERFACE,
    policy::expand::Variables,
    slurm::{
        Result,
        payload::work::Work,
        protocol::{ServerChannel, ToCaller},
        stream_files::{expand, expand_for_task, open_stream},
        variables::VariableList,
    },
    sys::cpus,
    text::{escaped, say},
};

const SCRIPT: &str = "/run/slurm_script";

#[derive(Deserialize, Serialize)]
pub struct Task {
    pub work: Work,
    /// What Slurm and the site's prologs gave this task.
    pub added: VariableList,
    /// The CPUs that Slurm bound the shim to.
    pub cpus: Vec<usize>,
}

/// Executes the [`Task`] in `task_file`. It returns only if the program cannot be run, with the exit status.
pub fn exec(
    task_file: BorrowedFd,
    shim: Option<&ServerChannel>,
    pmi: Option<OwnedFd>,
) -> Result<u8> {
    let task: Task = unpack(task_file)?;
    fcntl_setfd(task_file, FdFlags::CLOEXEC)?;
    let (work, mut variables) = (&task.work, variables(&task));
    if let Some(pmi) = &pmi {
        fcntl_setfd(pmi, FdFlags::empty())?;
        variables.insert("PMI_FD".into(), pmi.as_raw_fd().to_string().into());
    }
    cpus::confine_to(&task.cpus)?;
    rustix::process::umask(Mode::from_raw_mode(work.umask));
    env::set_current_dir(&work.directory)
        .map_err(|error| format!("cannot change to {}: {error}", escaped(&work.directory)))?;
    open_streams(work, &variables)?;
    let mut arguments = work.arguments.iter().map(|word| word.get());
    let mut program = arguments.next().unwrap_or_default();
    if let Some(script) = &work.script {
        shim.map(|shim| shim.send(&ToCaller::ErrorFile, Some(stdio::stderr()))).transpose()?;
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o700)
            .open(SCRIPT)?
            .write_all(script.get().as_bytes())?;
        program = SCRIPT.as_ref();
    }
    // As Slurm does, look in the working directory too.
    let is_on_path = variables
        .get(&OsString::from("PATH"))
        .is_some_and(|path| env::split_paths(path).any(|dir| dir.join(program).is_file()));
    let path = if !is_on_path && Path::new(program).is_file() {
        Path::new(".").join(program)
    } else {
        program.into()
    };
    let error = Command::new(path).arg0(program).args(arguments).env_clear().envs(variables).exec();
    say(format_args!("cannot run {}: {error}", escaped(program)));
    // In this case Slurm exits with the errno.
    Ok(error.raw_os_error().unwrap_or(1) as u8)
}

fn variables(Task { work, added, .. }: &Task) -> Variables {
    // These variables describe a jail. The task gets this jail's, not those of the submitting one.
    let describes_jail = |name: &std::ffi::OsStr, value: &std::ffi::OsStr| {
        (name == MPI_INTERFACE && value == "lo")
            || Path::new(value).starts_with(Path::new(OWN_DIR).join("authorities"))
    };
    let mut variables: Variables = work
        .environment
        .iter()
        .filter(|(name, value)| !describes_jail(name, value))
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    for (name, value) in env::vars_os() {
        if describes_jail(&name, &value)
            || name.as_bytes().starts_with(b"SANDBOX_")
            || name == "TMPDIR"
        {
            variables.insert(name, value);
        } else if work.starts_afresh {
            variables.entry(name).or_insert(value);
        }
    }
    variables.extend(added.to_map().into_iter().chain(work.restored.to_map()));
    variables.insert("PWD".into(), work.directory.clone().into());
    if variables.contains_key(&OsString::from("PMIX_RANK")) {
        // PMIx's other data stores use files in Slurm's spool directory, which the jail cannot see.
        variables.insert("PMIX_MCA_gds".into(), "hash".into());
    }
    variables
}

fn open_streams(work: &Work, variables: &Variables) -> io::Result<()> {
    let variable = |name: &str| {
        variables.get(&OsString::from(name)).map(|value| value.to_string_lossy().into_owned())
    };
    // Only a task with a file to itself may truncate it. Ranks that share one append.
    let is_own = |pattern: &str| {
        work.script.is_some()
            || variable("SLURM_STEP_NUM_TASKS").is_none_or(|count| count == "1")
            || expand(pattern, |name| Some(name.into())).contains("SLURM_PROCID")
    };
    let open = |pattern: &String, is_input| {
        let path = expand_for_task(pattern, variable);
        open_stream(work, path.as_ref(), is_input, work.appends || !is_own(pattern))
    };
    if let Some(pattern) = &work.input {
        stdio::dup2_stdin(open(pattern, true)?)?;
    }
    if let Some(pattern) = &work.output {
        stdio::dup2_stdout(open(pattern, false)?)?;
    }
    match work.error.as_ref().filter(|error| Some(*error) != work.output.as_ref()) {
        Some(pattern) => stdio::dup2_stderr(open(pattern, false)?)?,
        None if work.output.is_some() => stdio::dup2_stderr(stdio::stdout())?,
        None => {}
    }
    Ok(())
}
