//! Puts what a run changed into its record, and says it in one line.

use std::{error::Error, io::IsTerminal, path::Path};

use super::{
    checkpoints::Taken,
    context::{Run, Verbosity},
};
use crate::{
    policy::files::Access,
    records::{Record, event::Event, store::Store as Records},
    secrets::disclosure,
    text::say,
    workspace::{
        changes::{
            account::{
                gather,
                hidden::Hidden,
                sides::{GitAccess, Sides},
            },
            drafts::Draft,
            store::Store,
        },
        objects::ObjectReader,
    },
};

/// A run in a draft takes no checkpoints, and its account is of all that the draft would apply. A job
/// or an execution of the API leaves that to whoever started it.
pub fn of_draft(run: &Run) -> Option<Taken> {
    let Run { host, policy, plan, .. } = run;
    let name =
        plan.workspace.draft.as_ref().filter(|_| run.job_dir.is_none() && run.label.is_none())?;
    let drafts_dir = plan.workspace.source.ancestors().nth(2)?;
    let compare = || -> Result<Taken, Box<dyn Error>> {
        let draft = Draft::open(drafts_dir, name)?.ok_or("it is gone")?;
        let store = Store::open(&plan.state_dir, &draft.project, policy.changes.limits())?;
        let (before, after) = draft.checkpoints(&store, host)?;
        Ok(Taken { store, before, after })
    };
    compare()
        .inspect_err(|error| say(format_args!("cannot tell what the draft holds: {error}")))
        .ok()
}

pub fn at_end(run: &Run, record: &Record, Taken { store, before, after }: &Taken) {
    let Run { host, policy, plan, .. } = run;
    let (reader, project) = (&ObjectReader::new(host, policy, run.taint), &plan.workspace.at);
    let is_shown =
        &|path: &Path| plan.rules.decide(path).is_some_and(|rule| rule.access != Access::Hide);
    // The file also has what the Slurm brokers wrote.
    let events = Records::new(&plan.state_dir).outcomes(run.id);
    let account = gather::account(
        Sides { store, before, after },
        &GitAccess { reader, project, borrowed: &[], is_shown },
        &Hidden::new(host, policy, project, &[]),
        events,
    );
    let is_wanted = match run.verbosity {
        Verbosity::Quiet => false,
        Verbosity::Verbose => true,
        Verbosity::Job => account.has_losses(),
        Verbosity::Usual => std::io::stderr().is_terminal() || account.has_losses(),
    };
    if is_wanted {
        say(format_args!("{}; agent-sandbox changes", account.summary));
    }
    let clean = |text: &str| disclosure::text(&run.broker, text);
    record.write(Event::Changes(Box::new(account.for_record(&clean))));
}
