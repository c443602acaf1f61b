//! Turns a [`Policy`] and the facts of this host into a [`Plan`]: all that a launch will do, as
//! plain data. Planning reads the host and changes nothing.

mod agents;
mod devices;
mod environment;
mod git;
mod grants;
mod kernel;
pub mod limits;
mod outline;
mod overrides;
mod project;
mod raw_path;
mod restrictions;
mod root;
pub mod search;
mod settings;
mod slurm;
mod software;
mod system;
#[cfg(test)]
mod tests;
mod unmounted;
pub mod view;

use std::{
    ffi::OsString,
    io,
    ops::Deref,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    host::{Host, project::Project, taint::Taint},
    policy::{
        Filter, Policy, expand::Variables, files::FileRules, limits::Limit, network::Mode,
        source::Source,
    },
    state::Storage,
    text::shown,
    workspace::Workspace,
};

pub use environment::MPI_INTERFACE;
use grants::Grants;
pub use kernel::Kernel;
pub use outline::{Identity, Outline};
pub use overrides::Overrides;
pub use project::Guarded;
pub use restrictions::Restrictions;
pub use slurm::{SLURM_COMMANDS, ranks_dir};
use view::View;

/// Where our own files are in a jail.
pub const OWN_DIR: &str = "/run/agent-sandbox";

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// A rule that cannot be kept as it is written.
    #[error("{source_of_rule}: {} {problem}", shown(.path))]
    Rule { source_of_rule: Source, path: PathBuf, problem: String },
    #[error("{0}: {1}")]
    Unenforceable(Source, String),
    #[error("cannot read {}: {}", shown(.0), .1)]
    Host(PathBuf, io::Error),
}

impl PlanError {
    fn rule(source: &Source, path: &Path, problem: impl Into<String>) -> Self {
        Self::Rule { source_of_rule: source.clone(), path: path.into(), problem: problem.into() }
    }
}

/// What the user asked to run.
pub struct Request<'a> {
    pub id: &'a str,
    pub outline: &'a Outline,
    pub taint: &'a Taint<'a>,
    /// The program's name, then its arguments. Empty when nothing will run.
    pub command: &'a [OsString],
    pub overrides: &'a Overrides,
    pub stand_ins: &'a StandIns,
    /// The limits that a cgroup holds.
    pub in_cgroup: &'a [Limit],
}

/// What a jail gets in place of the secrets that stay outside.
#[derive(Default)]
pub struct StandIns {
    pub variables: Vec<(String, String)>,
    pub files: Vec<(PathBuf, view::Node)>,
    /// Variables of the host that hold a secret's value.
    pub withheld: Vec<OsString>,
    pub notices: Vec<String>,
}

/// All that a launch will do. Its fields can be read, and never changed.
pub struct Plan(Draft);

impl Deref for Plan {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.0
    }
}

/// The fields of a plan. Only this module can make a [`Plan`] of them.
pub struct Draft {
    pub workspace: Workspace,
    pub identity: Identity,
    pub view: View,
    /// The rules on real paths from which the view was made.
    pub rules: FileRules,
    pub storage: Storage,
    /// The real path of the state directory.
    pub state_dir: PathBuf,
    /// The host directory that stands in for `$TMPDIR`, which the supervisor makes and removes.
    pub scratch: Option<PathBuf>,
    pub network: Mode,
    pub kernel: Kernel,
    pub limits: limits::Limits,
    /// Where nothing is mounted: the directories, links and files to make in our own storage instead.
    pub made: Vec<(PathBuf, view::Node)>,
    /// Where Slurm's real commands are, if the jail may use them.
    pub slurm: Option<PathBuf>,
    pub filter: Filter,
    pub command: Command,
    pub guarded: Guarded,
    /// Files to keep up to date in the project's storage, relative to it.
    pub copies: settings::Files,
    /// What voids the jail, or nearly.
    pub warnings: Vec<String>,
    /// What the user should hear at the start.
    pub notices: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Command {
    /// The program's name, then its arguments.
    pub arguments: Vec<OsString>,
    pub environment: Variables,
    #[serde(with = "raw_path")]
    pub directory: PathBuf,
}

/// What every step of planning needs to know.
struct Context<'a> {
    host: &'a Host,
    policy: &'a Policy,
    /// For its owner and its spelling. Its paths are in `workspace`.
    project: &'a Project,
    workspace: &'a Workspace,
    identity: &'a Identity,
    storage: &'a Storage,
    taint: &'a Taint<'a>,
    stand_ins: &'a StandIns,
    /// The home's real path.
    home: PathBuf,
}

impl Context<'_> {
    fn is_hidden_by_user(&self, path: &Path) -> bool {
        self.policy.is_hidden_by_user(path, |path| self.host.paths.resolve(path).path)
    }
}

pub fn storage_for(host: &Host, policy: &Policy, project: &Project) -> Storage {
    let owner = Some(project.owner.uid).filter(|&uid| uid != 0 && host.accounts.caller.id.uid == 0);
    Storage::new(&project.path, owner, policy)
}

impl Plan {
    pub fn new(
        host: &Host,
        policy: &Policy,
        project: &Project,
        request: &Request,
    ) -> Result<Self, PlanError> {
        let context = Context {
            host,
            policy,
            project,
            workspace: &Workspace::in_place(&project.path),
            identity: &request.outline.identity,
            storage: &storage_for(host, policy, project),
            taint: request.taint,
            stand_ins: request.stand_ins,
            home: host.paths.resolve(&host.home).path,
        };
        let mut draft = Draft::new(&context, request)?;
        if !request.outline.has_namespaces {
            unmounted::restate(&mut draft, host, policy, request.id)?;
        }
        // Last, so that they have no say in what is mounted.
        request.overrides.apply(&mut draft.command);
        Ok(Self(draft))
    }

    /// A plan that shows `view` and nothing else: no project, no state, no limit and no guard.
    pub fn without_project(
        outline: &Outline,
        view: View,
        command: Command,
    ) -> Result<Self, PlanError> {
        let (policy, limits) = (Policy::default(), limits::Limits::default());
        Ok(Self(Draft {
            workspace: Workspace::in_place(&command.directory),
            identity: outline.identity.clone(),
            view,
            rules: FileRules::default(),
            storage: Storage::new(&command.directory, None, &policy),
            state_dir: PathBuf::new(),
            scratch: None,
            network: outline.network,
            kernel: Kernel::plan(&policy, outline, &limits)?,
            limits,
            made: Vec::new(),
            slurm: None,
            filter: policy.filter.value,
            command,
            guarded: Guarded::default(),
            copies: Vec::new(),
            warnings: Vec::new(),
            notices: Vec::new(),
        }))
    }
}

impl Draft {
    /// The plan for a jail with namespaces.
    fn new(context: &Context, request: &Request) -> Result<Self, PlanError> {
        let &Context { host, policy, identity, .. } = context;
        let limits = limits::Limits::plan(context, request.in_cgroup)?;
        let kernel = Kernel::plan(policy, request.outline, &limits)?;

        // What is granted comes first, as each later step asks the rules about its own paths.
        let mut grants = grants::collect(context, request.command.first().map(Path::new))?;
        let mut view = system_view(context, &mut grants, request.outline)?;
        let slurm = slurm::add(context, &mut view)?;
        let git_dir = git::grant_repository(context, &mut grants);
        let git_settings = git::user_settings(context, &git_dir);

        // Nothing more is granted from here on, so the searches see every writable tree.
        let hooks_path = git_settings.iter().rfind(|setting| setting.key == "core.hookspath");
        let guarded = restrict(context, &mut grants, hooks_path.map(|it| it.path(&host.home)))?;

        // The rules are complete, so a hidden file gets neither a mask nor a copy.
        project::keep_work_trees(context, &mut view, &guarded);
        let masked = project::inspect(context, &mut view, &mut grants);
        let survey = &guarded.survey;
        let mut files = git::configure(
            context,
            &mut view,
            &mut grants,
            &git_dir,
            survey,
            git_settings,
            &masked,
        );
        let mut environment = environment::inherit(context);
        files.extend(settings::for_tools(context, &mut environment));
        let mut copies = settings::place(context, &mut view, &grants, files);
        copies.extend(project::copy_approvals(context, &mut view, &grants));
        let scratch = system::add_tmpdir(context, &mut view, &grants.rules, request.id);
        let arguments = agents::add(context, &mut view, &mut environment, request.command)?;
        let directory = environment::finish(context, &mut environment, &mut grants);

        // The grants are laid out around our own nodes, so all of those must be in place.
        view.lay_out(host, &grants)?;
        // After every lookup, as it asks which of them a directory's mode has stopped.
        project::check_modes(context, &grants, &guarded.scope)?;
        project::note_outer_rules(context, &mut grants);
        if identity.outside.uid == 0 {
            root::shield_kernel(host, &mut view)?;
        }
        Ok(Self {
            workspace: context.workspace.clone(),
            identity: identity.clone(),
            view,
            rules: grants.rules,
            storage: context.storage.clone(),
            state_dir: context.taint.state_dir.clone(),
            scratch,
            network: request.outline.network,
            kernel,
            limits,
            made: Vec::new(),
            slurm,
            filter: policy.filter.value,
            command: Command { arguments, environment, directory },
            guarded,
            copies,
            warnings: grants.warnings,
            notices: [&policy.notices[..], &request.stand_ins.notices, &grants.notices].concat(),
        })
    }
}

/// The view before any grant is in it: the kernel's file systems, the home, caches and names.
fn system_view(
    context: &Context,
    grants: &mut Grants,
    outline: &Outline,
) -> Result<View, PlanError> {
    let mut view = system::base_view(context.host);
    system::add_fixed(context, &mut view, grants);
    software::add_caches(context, &mut view, grants);
    if outline.has_namespaces {
        system::add_names(context, &mut view, grants);
        settings::add_ssh(context, &mut view);
    } else if let Some(rule) = grants.moved.first() {
        let problem = "cannot be moved by the Landlock backend; leave `at` out";
        return Err(PlanError::rule(&rule.source, &rule.path, problem));
    }
    Ok(view)
}

/// Adds the restrictions that take a search of the host: the patterns' matches and the guard's files.
fn restrict(
    context: &Context,
    grants: &mut Grants,
    hooks_path: Option<PathBuf>,
) -> Result<Guarded, PlanError> {
    let aliases = grants.aliases()?;
    let followed = restrictions::add_matches(context, grants, &aliases)?;
    let guarded = project::guard(context, grants, hooks_path);
    // After both, so that what they found is restricted under its other names too.
    grants.restrict_aliases(context, &aliases);
    let (restrictions, missing) = restrictions::for_exit_check(context, grants, &aliases, followed);
    Ok(Guarded { restrictions, missing, ..guarded })
}
