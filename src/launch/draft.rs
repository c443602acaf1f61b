//! A launch's steps for a draft: making or resuming it, and putting it in the project's place.

use std::{error::Error, ffi::OsString};

use crate::{
    host::{
        Host,
        project::{Project, ProjectDraft, main_work_tree},
    },
    jail::{
        outer_mounts,
        spec::{namespaces::NamespaceSpec, outer::OuterMounts},
    },
    plan::{check_draft, storage_for},
    policy::{Policy, draft::DraftChoice},
    supervisor::RunError,
    sys::process::await_threads,
    text::{quoted, say},
    workspace::changes::drafts::{Draft, DraftError, DraftLock, Maker},
};

/// Stands for the name of a new draft, where none is made.
const UNNAMED: &str = "draft-N";

/// A draft that a run uses.
pub(super) struct OpenDraft {
    draft: Draft,
    lock: DraftLock,
    /// Whether this run found no such draft.
    is_new: bool,
}

/// Calls `act` with what makes this project's drafts.
fn with_maker<T>(
    (host, policy, project): (&Host, &Policy, &Project),
    act: impl FnOnce(&Maker) -> Result<T, Box<dyn Error>>,
) -> Result<T, Box<dyn Error>> {
    let state_dir = &host.paths.resolve(&policy.state_dir).path;
    check_draft(policy, project, state_dir)?;
    let storage = &storage_for(host, policy, project);
    let works_for = NamespaceSpec::new(host, policy, project)?.identity.works_for();
    act(&Maker { host, policy, project, state_dir, storage, works_for })
}

fn existing(maker: &Maker, choice: &DraftChoice) -> Result<Option<Draft>, DraftError> {
    match choice {
        DraftChoice::New => Ok(None),
        DraftChoice::Named(name) => Draft::open(&maker.drafts_dir(), name),
        DraftChoice::Same { name, id } => {
            let draft = Draft::open(&maker.drafts_dir(), name)?.filter(|draft| draft.id == *id);
            draft.map(Some).ok_or_else(|| DraftError::Gone(name.clone()))
        }
    }
}

impl OpenDraft {
    /// `check` runs before anything is copied, so that a run that is refused leaves no copy behind.
    pub fn open(
        subject: (&Host, &Policy, &Project),
        choice: &DraftChoice,
        check: impl FnOnce() -> Result<(), Box<dyn Error>>,
    ) -> Result<Self, Box<dyn Error>> {
        with_maker(subject, |maker| {
            let found = existing(maker, choice)?;
            let is_new = found.is_none();
            let draft = match found {
                Some(draft) if matches!(choice, DraftChoice::Same { .. }) => draft,
                Some(draft) if maker.wanted_of(&draft).is_empty() => draft,
                Some(draft) => check().and_then(|()| Ok(maker.copy_wanted(draft)?))?,
                None => check().and_then(|()| Ok(maker.make(choice)?))?,
            };
            Ok(Self { lock: draft.lock_shared()?, draft, is_new })
        })
    }

    /// From here on, the project's path leads to the draft for this process and its children.
    pub fn enter(
        &self,
        host: &mut Host,
        policy: &Policy,
        project: &Project,
    ) -> Result<Project, Box<dyn Error>> {
        // Copying has used threads, and has changed the host.
        await_threads();
        host.paths.forget();
        let project = in_draft(host, project, describe(&self.draft));
        let (mounts, warnings) = OuterMounts::for_draft(host, policy, &self.draft)?;
        outer_mounts::enter(&mounts).map_err(RunError::from)?;
        warnings.iter().for_each(say);
        host.paths.forget();
        // The draft may lack the current directory, or have a link in its place.
        let here = host.paths.resolve(&host.directory);
        let is_usable = here.links.is_empty() && here.is(rustix::fs::FileType::Directory);
        if !is_usable {
            say(format_args!(
                "the draft has no directory {}, so the command starts at the project's top",
                quoted(&host.directory)
            ));
            host.directory = project.path.clone();
        }
        std::env::set_current_dir(&host.directory).or_else(|_| std::env::set_current_dir("/"))?;
        Ok(project)
    }

    /// For a run whose command never started: removes the draft, if the run made it.
    pub fn abandon(self, subject: (&Host, &Policy, &Project)) {
        let Self { draft, lock, is_new } = self;
        drop(lock);
        if is_new {
            // If that fails, `changes list` shows the draft.
            with_maker(subject, |maker| Ok(maker.remove_if_unchanged(draft)?)).ok();
        }
    }

    /// A refusal names a file by the project's path, where the user would not find the draft's.
    pub fn say_where(&self) {
        let (project, files) = (quoted(&self.draft.project), quoted(&self.draft.files()));
        say(format_args!("{project} stands for the draft's files here, which are in {files}"));
    }

    pub fn say_next_steps(&self, command: &[OsString]) {
        let name = &self.draft.name;
        let program = command.first().map(quoted).unwrap_or_default();
        say(format_args!(
            "the work is in the draft `{name}`, and not in the project\n\
             see it:     agent-sandbox changes diff {name}\n\
             apply it:   agent-sandbox changes apply {name}\n\
             resume it:  agent-sandbox --draft={name} {program}\n\
             discard it: agent-sandbox changes discard {name}"
        ));
    }
}

/// The project as a run in this draft would have it, for `explain`. Nothing is made or mounted.
pub(super) fn preview(
    subject: (&Host, &Policy, &Project),
    choice: &DraftChoice,
) -> Result<Project, Box<dyn Error>> {
    with_maker(subject, |maker| {
        let draft = match existing(maker, choice)? {
            Some(draft) => describe(&draft),
            None => {
                let name = choice.name().unwrap_or(UNNAMED);
                ProjectDraft {
                    name: name.into(),
                    files: Draft::files_in(&maker.drafts_dir().join(name)),
                    borrowed: maker.would_borrow()?,
                    ..ProjectDraft::default()
                }
            }
        };
        Ok(in_draft(maker.host, maker.project, draft))
    })
}

fn describe(draft: &Draft) -> ProjectDraft {
    ProjectDraft {
        name: draft.name.clone(),
        id: Some(draft.id.clone()),
        files: draft.files(),
        borrowed: draft.borrowed.clone(),
        object_mounts: draft.object_mounts().map(|(path, _)| path).collect(),
        ..ProjectDraft::default()
    }
}

fn in_draft(host: &Host, project: &Project, draft: ProjectDraft) -> Project {
    let draft = ProjectDraft { main_work_tree: main_work_tree(host, &project.path), ..draft };
    Project { draft: Some(draft), ..project.clone() }
}
