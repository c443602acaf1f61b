//! Connects the watch for saved `.env` files to the jail's init, which mounts the masks.

use std::{
    io::{
        self,
        ErrorKind::{BrokenPipe, ConnectionReset},
    },
    os::fd::AsFd,
};

use super::context::{Run, Verbosity};
use crate::{
    ipc::{channel::Channel, memfd::pack},
    jail::{
        Jail,
        late_cover::LateCover,
        messages::{FromInit, ToInit},
    },
    plan::Plan,
    text::say,
    workspace::masking::{
        blocked_git::KeptPaths,
        saves::{Mount, Report},
        watch::MaskWatch,
    },
};

/// `None` if this jail cannot mount a mask. The command must not have started yet.
pub(super) fn watch(plan: &Plan, jail: &Jail) -> io::Result<Option<MaskWatch>> {
    let tree = plan.guarded.trees.iter().find(|tree| tree.root == plan.workspace.at);
    let Some(tree) = tree.filter(|_| plan.view.takes_late_covers()) else {
        return Ok(None);
    };
    let init = Channel::<ToInit, FromInit>::from(jail.channel().as_fd().try_clone_to_owned()?);
    let top = plan.workspace.at.clone();
    let cover = Box::new(move |mount: Mount| {
        let sent = match mount {
            Mount::FirstMasks => init.send(&ToInit::Restore, None),
            Mount::Mask { path, content } => {
                let packed = pack(&LateCover { path: top.join(path), content: content.into() })?;
                init.send(&ToInit::Cover, Some(packed.as_fd()))
            }
        };
        match sent {
            // The jail has ended, so there is nobody to keep the file from.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            sent => sent,
        }
    });
    let watch = MaskWatch::start(tree, &plan.rules, &plan.env_files, jail.init_id(), cover)?;
    if let Some(inotify) = watch.fd() {
        jail.channel().send(&ToInit::Hold, Some(inotify)).ok();
    }
    Ok(Some(watch))
}

/// Says what was masked during the run, and where git could not replace a file.
pub(super) fn at_end(run: &Run, report: Option<Report>) {
    if let Some(report) = report {
        report.warnings.iter().for_each(say);
        if run.verbosity != Verbosity::Quiet {
            report.notices.iter().for_each(say);
        }
    }
    run.plan.kept_paths.iter().flat_map(KeptPaths::check).for_each(say);
}
