//! `changes checkpoint`: takes one now. In a jail it asks the supervisor.

use std::error::Error;

use rustix::net::SocketAddrUnix;

use super::context::Context;
use crate::{
    cli::output::{Outcome, outside_only, print},
    ipc::channel::Channel,
    jail::spec::view::Service,
    supervisor::{CheckpointReply, JailRequest, with_progress},
    text::say,
    workspace::changes::{
        checkpoint::{Capture, Source, capture},
        store::{CheckpointId, Reason, RunState, Store},
    },
};

pub fn run(load: impl FnOnce() -> Result<Context, Box<dyn Error>>) -> Outcome {
    let is_inside = outside_only("").is_err() || Service::Explain.path().exists();
    let taken = if is_inside { ask_supervisor() } else { take(&load()?) };
    let (id, is_whole) = taken.map_err(|error| format!("no checkpoint was taken: {error}"))?;
    print(&format!("{id}{}\n", if is_whole { "" } else { " (partial)" }))?;
    Ok(0)
}

fn take(
    Context { host, project, policy, .. }: &Context,
) -> Result<(CheckpointId, bool), Box<dyn Error>> {
    let store = Store::open(&policy.state_dir, &project.path, policy.changes.limits())?;
    let is_in_use = store.runs()?.iter().any(|run| run.state == RunState::Live);
    let source = &Source { is_in_use, ..Source::project(host, &project.path).hiding(host, policy) };
    let checkpoint = with_progress(true, |progress| {
        capture(
            &store,
            &Capture { progress: Some(progress), ..Capture::new(source, Reason::Asked) },
        )
    })?;
    if let Some(warning) = checkpoint.shortfall() {
        say(format_args!("the checkpoint is partial: {warning}"));
    }
    Ok((checkpoint.header.id, checkpoint.header.is_whole))
}

fn ask_supervisor() -> Result<(CheckpointId, bool), Box<dyn Error>> {
    let address = SocketAddrUnix::new(Service::Explain.path())?;
    let supervisor =
        Channel::<JailRequest, CheckpointReply>::connect(&address).map_err(|error| {
            format!("this jail cannot reach its supervisor ({error}); run the command outside")
        })?;
    supervisor.send(&JailRequest::Checkpoint, None)?;
    Ok(supervisor.receive()?.0?)
}
