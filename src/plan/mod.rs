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
mod root;
mod settings;
mod slurm;
mod software;
mod system;
mod unmounted;
pub mod view;

use std::{
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    host::{Host, project::Project, reach::Reachable},
    policy::{
        Filter, Policy, expand::Variables, files::FileRules, limits::Limit, network::Mode,
        source::Source,
    },
    state::Storage,
    text::shown,
};

pub use environment::MPI_INTERFACE;
pub use kernel::Kernel;
pub use outline::{Identity, Outline};
pub use overrides::Overrides;
pub use project::Guarded;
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
    /// The program's name, then its arguments. Empty when nothing will run.
    pub command: &'a [OsString],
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

pub struct Plan {
    pub project: PathBuf,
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
    project: &'a Project,
    identity: &'a Identity,
    storage: &'a Storage,
    reachable: &'a Reachable<'a>,
    stand_ins: &'a StandIns,
    /// The home's real path.
    home: PathBuf,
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
        Self::with_overrides(host, policy, project, request, &Overrides::default())
    }

    /// A plan that shows `view` and nothing else: no project, no state, no limit and no guard.
    pub fn without_project(
        outline: &Outline,
        view: View,
        command: Command,
    ) -> Result<Self, PlanError> {
        let (policy, limits) = (Policy::default(), limits::Limits::default());
        Ok(Self {
            project: command.directory.clone(),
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
        })
    }

    pub fn with_overrides(
        host: &Host,
        policy: &Policy,
        project: &Project,
        request: &Request,
        overrides: &Overrides,
    ) -> Result<Self, PlanError> {
        let Outline { identity, has_namespaces, network, .. } = request.outline;
        let storage = storage_for(host, policy, project);
        let reachable = Reachable::new(host, policy, &project.path);
        let home = host.paths.resolve(&host.home).path;
        let context = Context {
            host,
            policy,
            project,
            identity,
            storage: &storage,
            reachable: &reachable,
            stand_ins: request.stand_ins,
            home,
        };

        let limits = limits::Limits::plan(&context, request.in_cgroup)?;
        let kernel = Kernel::plan(policy, request.outline, &limits)?;
        let mut view = request.outline.foundation.clone();
        let mut environment = environment::inherit(&context);
        let mut grants = grants::collect(&context, request.command.first().map(Path::new))?;
        system::add_fixed(&context, &mut view, &mut grants);
        software::add_caches(&context, &mut view, &grants);
        if *has_namespaces {
            system::add_names(&context, &mut view, &mut grants);
            settings::add_ssh(&context, &mut view, &grants);
        } else if let Some(rule) = grants.moved.first() {
            return Err(PlanError::rule(
                &rule.source,
                &rule.path,
                "cannot be moved by the Landlock backend; leave `at` out",
            ));
        }
        let slurm = slurm::add(&context, &mut view)?;
        let git_dir = git::grant_repository(&context, &mut grants);
        let git_settings = git::user_settings(&context, &git_dir);
        let hooks_path = git_settings.iter().rfind(|setting| setting.key == "core.hookspath");
        let guarded = project::guard(
            &context,
            &mut grants,
            hooks_path.map(|setting| setting.path(&host.home)),
        );
        grants.restrict_aliases(&context)?;
        project::keep_work_trees(&context, &mut view, &guarded);
        let masked = project::inspect(&context, &mut view, &mut grants);
        let mut files = git::configure(
            &context,
            &mut view,
            &mut grants,
            &git_dir,
            &guarded.survey,
            git_settings,
            &masked,
        );
        files.extend(settings::for_tools(&context, &mut environment));
        let mut copies = settings::place(&context, &mut view, &grants, files);
        copies.extend(project::copy_approvals(&context, &mut view, &grants));
        let scratch = system::add_tmpdir(&context, &mut view, &grants.rules, request.id);
        let arguments = agents::add(&context, &mut view, &mut environment, request.command)?;
        let directory = environment::finish(&context, &mut environment, &mut grants);
        view.lay_out(host, &grants)?;
        project::check_modes(&context, &grants, &guarded.scope)?;
        project::note_outer_rules(&context, &mut grants);
        if identity.outside.uid == 0 {
            root::shield_kernel(host, &mut view)?;
        }

        let command = Command { arguments, environment, directory };
        let mut plan = Self {
            project: project.path.clone(),
            view,
            rules: grants.rules,
            state_dir: reachable.state_dir,
            scratch,
            network: *network,
            kernel,
            limits,
            made: Vec::new(),
            slurm,
            filter: policy.filter.value,
            command,
            guarded,
            copies,
            warnings: grants.warnings,
            notices: [&policy.notices[..], &request.stand_ins.notices, &grants.notices].concat(),
            identity: identity.clone(),
            storage,
        };
        if !has_namespaces {
            unmounted::restate(&mut plan, host, policy, request.id)?;
        }
        overrides.apply(&mut plan.command);
        Ok(plan)
    }
}
