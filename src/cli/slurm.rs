//! Slurm's commands inside a jail, and the start of a job's or a task's jail on a node.

use std::{
    error::Error,
    ffi::OsString,
    io::IsTerminal,
    os::{
        fd::{AsRawFd, RawFd},
        unix::process::ExitStatusExt,
    },
    path::Path,
    process::ExitStatus,
};

use super::output::{Outcome, pass_on};
use crate::{
    ipc::memfd::pack,
    jail::spec::view::OWN_DIR,
    launch::{self, RunRequest},
    plan::SLURM_COMMANDS,
    policy::draft::DraftChoice,
    slurm::{
        client,
        node::{
            prepare::{observe, prepare},
            shim,
        },
        payload::{
            Payload,
            context::{JobContext, JobDraft},
        },
    },
    supervisor::{End, Verbosity},
    text::say,
};

/// `None` unless this binary was started by the name of one of Slurm's commands.
pub fn run_client(words: &[OsString]) -> Option<Outcome> {
    let name = Path::new(words.first()?)
        .file_name()?
        .to_str()
        .filter(|name| SLURM_COMMANDS.contains(name))?;
    Some(match client::run(name, &words[1..]) {
        Ok(status) => end_as(status),
        Err(error) => {
            say(format_args!("{name}: {error}"));
            // Slurm's commands fail with 1, which is what their callers expect.
            Ok(1)
        }
    })
}

fn end_as(status: ExitStatus) -> Outcome {
    pass_on(status.signal().map_or(End::Exited(status.code().unwrap_or(1) as u8), |signal| {
        End::Killed { signal, typed: false }
    }))
}

pub fn start_task(payload: Payload) -> Outcome {
    if !std::io::stdin().is_terminal() {
        return end_as(shim::run(payload, |context| {
            launch_job(context, &["__ranks"], &[]).map(drop)
        })?);
    }
    // A task with a terminal gets a jail to itself, whose supervisor relays that terminal.
    let (context, task) = prepare(payload)?;
    let memfd = pack(&task)?;
    rustix::io::fcntl_setfd(&memfd, rustix::io::FdFlags::empty())?;
    pass_on(launch_job(
        &context,
        &["__exec", &memfd.as_raw_fd().to_string()],
        &[memfd.as_raw_fd()],
    )?)
}

fn launch_job(
    context: &JobContext,
    words: &[&str],
    keep_fds: &[RawFd],
) -> Result<End, Box<dyn Error>> {
    let (host, project) = observe(context)?;
    let command: Vec<OsString> = [format!("{OWN_DIR}/bin/agent-sandbox").as_str()]
        .iter()
        .chain(words)
        .map(Into::into)
        .collect();
    let job_dir = Some(context.job_dir.as_path());
    let draft =
        context.draft.clone().map(|JobDraft { name, id, .. }| DraftChoice::Same { name, id });
    let request = RunRequest {
        draft: draft.as_ref(),
        command: &command,
        keep_fds,
        verbosity: Verbosity::Job,
        job_dir,
        ..Default::default()
    };
    launch::run(host, &context.policy, &project, &request)
}
