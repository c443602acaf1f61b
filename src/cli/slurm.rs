//! The ways into this binary that belong to Slurm: its commands' names, and words that start with `__`.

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
    launch::{self, RunRequest},
    plan::{OWN_DIR, SLURM_COMMANDS},
    slurm::{
        broker::{allocation, listener},
        client,
        node::{
            prepare::{observe, prepare},
            ranks, shim, task,
        },
        payload::{Payload, context::JobContext},
    },
    supervisor::{End, Verbosity},
    sys::descriptors::inherited,
    text::say,
};

/// `None` if the words have nothing to do with Slurm.
pub fn run(words: &[OsString]) -> Option<Outcome> {
    let name = Path::new(words.first()?).file_name()?.to_str()?;
    if SLURM_COMMANDS.contains(&name) {
        return Some(client::run(name, &words[1..]).map_or_else(
            |error| {
                say(format_args!("{name}: {error}"));
                // Slurm's commands fail with 1, which is what their callers expect.
                Ok(1)
            },
            end_as,
        ));
    }
    let (rest, number) = (words.get(2..)?, |word: &OsString| word.to_str()?.parse().ok());
    Some(match (words[1].to_str()?, rest) {
        ("__slurm", [supervisor]) => {
            listener::serve(number(supervisor)?, launch::start_srun).map(|()| 0)
        }
        ("__hold", []) => allocation::hold().map(|()| 0),
        ("__job", [script]) => std::fs::read_to_string(script)
            .map_err(Into::into)
            .and_then(|text| Ok(Payload::from_script(&text)?))
            .and_then(start_task),
        ("__task", []) => Payload::from_variables().map_err(Into::into).and_then(start_task),
        ("__ranks", []) => ranks::serve().map(|()| 0).map_err(Into::into),
        ("__exec", [parcel]) => task::exec(inherited(number(parcel)?)?, None, None),
        _ => return None,
    })
}

fn end_as(status: ExitStatus) -> Outcome {
    pass_on(status.signal().map_or(End::Exited(status.code().unwrap_or(1) as u8), |signal| {
        End::Killed { signal, typed: false }
    }))
}

fn start_task(payload: Payload) -> Outcome {
    if !std::io::stdin().is_terminal() {
        return end_as(shim::run(payload, |context| {
            launch_job(context, &["__ranks"], &[]).map(drop)
        })?);
    }
    // A task with a terminal gets a jail to itself, whose supervisor relays that terminal.
    let (context, task) = prepare(payload)?;
    let parcel = pack(&task)?;
    rustix::io::fcntl_setfd(&parcel, rustix::io::FdFlags::empty())?;
    pass_on(launch_job(
        &context,
        &["__exec", &parcel.as_raw_fd().to_string()],
        &[parcel.as_raw_fd()],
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
    let request = RunRequest {
        command: &command,
        keep_fds,
        verbosity: Verbosity::Job,
        job_dir,
        ..Default::default()
    };
    launch::run(host, &context.policy, &project, &request)
}
