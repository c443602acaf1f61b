//! Slurm's commands in a jail, and the small jail of the real `srun`.

use std::path::{Path, PathBuf};

use super::{context::Context, data::Plan, error::PlanError};
use crate::{
    host::Host,
    jail::spec::{
        command::Command,
        namespaces::NamespaceSpec,
        view::{Node, OWN_DIR, Service, View},
    },
    policy::{Backend, Policy, expand::Variables, files::Access, network::Mode},
};

/// In a jail, each of these names leads to our client.
pub const SLURM_COMMANDS: [&str; 17] = [
    "sbatch", "srun", "salloc", "squeue", "scancel", "scontrol", "sacct", "sstat", "sprio",
    "sinfo", "sshare", "sacctmgr", "sattach", "sbcast", "scrontab", "strigger", "scrun",
];
/// How many of them, from the first, work through the broker. The client refuses the rest.
const BROKERED: usize = 12;
/// How many are also replaced where they are installed, for scripts that give the full path.
const COVERED: usize = 6;

const SYSTEM: [&str; 8] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/opt", "/run/slurm"];
/// What `srun` needs to authenticate, and to look up users and hosts.
const SOCKETS: [&str; 5] =
    ["/run/munge", "/run/slurm/sack.socket", "/run/nscd", "/var/lib/sss", "/run/systemd/resolve"];

/// Where the tasks on a node find the jail that they share. No jail may see it.
pub fn ranks_dir(uid: u32) -> PathBuf {
    format!("/tmp/agent-sandbox-ranks-{uid}").into()
}

/// Returns where the real commands are, if the jail may use them.
pub(super) fn add(context: &Context, view: &mut View) -> Result<Option<PathBuf>, PlanError> {
    let Context { host, policy, taint, identity, .. } = context;
    let enabled = &policy.slurm.enabled;
    let found = taint.find_program("sbatch");
    let dir = found.as_deref().and_then(Path::parent);
    // The broker runs the other commands from the same directory, outside the jail.
    let has_tainted_command = |dir: &Path| {
        let mut paths = SLURM_COMMANDS[..BROKERED].iter().map(|name| dir.join(name));
        paths.any(|path| taint.check_program(&path).is_err())
    };
    let obstacle = match dir {
        None => Some("no sbatch is on PATH"),
        Some(dir) if has_tainted_command(dir) => Some(
            "a jail could have written one of Slurm's commands beside sbatch; install them outside any project",
        ),
        _ if identity.by_root => {
            Some("root's jail would be an administrator; run as an ordinary user")
        }
        _ => (policy.backend.value == Backend::Landlock)
            .then_some("the Landlock backend cannot offer it"),
    };
    if let Some(obstacle) = obstacle.filter(|_| enabled.value == Some(true)) {
        return Err(PlanError::Unenforceable(
            enabled.source.clone(),
            format!("Slurm cannot be enabled: {obstacle}"),
        ));
    }
    let (Some(dir), Ok(own)) = (dir, std::env::current_exe()) else {
        return Ok(None);
    };
    for (index, name) in SLURM_COMMANDS.into_iter().enumerate() {
        view.put(format!("{OWN_DIR}/bin/{name}"), Node::Link("agent-sandbox".into()));
        let real = host.paths.resolve(&dir.join(name));
        if index < COVERED && real.entry.is_ok() && policy.backend.value == Backend::Namespaces {
            view.put(real.path, Node::Host { source: own.clone(), access: Access::Read });
        }
    }
    if obstacle.is_some() || !enabled.value.unwrap_or(policy.network.mode.value != Mode::None) {
        return Ok(None);
    }
    view.put(Service::Slurm.path(), Node::Service(Service::Slurm));
    view.put(
        format!("{OWN_DIR}/slurm-options.json"),
        Node::Generated(serde_json::to_vec(&policy.slurm.options).unwrap_or_default()),
    );
    Ok(Some(dir.into()))
}

impl Plan {
    /// A jail with the system, Slurm and the host's network, but none of the user's files. `srun` is
    /// moved to another path, so that it cannot start itself again.
    pub fn for_srun(
        host: &Host,
        namespaces: &NamespaceSpec,
        policy: &Policy,
        clients: &Path,
        arguments: &[String],
        environment: Variables,
    ) -> Result<Self, PlanError> {
        let mut view = View::default();
        let srun = host.paths.resolve(&clients.join("srun")).path;
        let settings = environment
            .get(std::ffi::OsStr::new("SLURM_CONF"))
            .and_then(|file| Path::new(file).parent());
        let prefix =
            srun.ancestors().nth(2).filter(|prefix| !host.accounts.caller.home.starts_with(prefix));
        let read = SYSTEM
            .iter()
            .map(Path::new)
            .chain(settings)
            .chain(prefix)
            .chain(policy.slurm.client_paths.iter().map(PathBuf::as_path));
        let sockets = SOCKETS.iter().map(|path| (Path::new(path), Access::Socket));
        let devices = ["/dev/null", "/dev/urandom"].map(|path| (Path::new(path), Access::Device));
        for (path, access) in read
            .chain(["/etc/resolv.conf".as_ref()])
            .map(|path| (path, Access::Read))
            .chain(sockets)
            .chain(devices)
        {
            let real = host.paths.resolve(path);
            real.links
                .iter()
                .for_each(|link| view.put(&link.path, Node::Link(link.target.clone())));
            if real.entry.is_ok()
                && (access != Access::Read
                    || !matches!(view.holder(&real.path).1, Node::Host { .. }))
            {
                view.put(&real.path, Node::Host { source: real.path.clone(), access });
            }
        }
        let moved = format!("{OWN_DIR}/srun");
        view.put(&moved, Node::Host { source: srun.clone(), access: Access::Read });
        for path in [srun, host.paths.resolve("/usr/bin/srun".as_ref()).path]
            .into_iter()
            .filter(|path| host.paths.exists(path))
        {
            view.put(path, Node::Unreadable);
        }
        view.put("/var/run", Node::Link("../run".into()));
        view.put("/proc", Node::Proc);
        view.put("/sys", Node::Sys);
        view.put("/tmp", Node::Temporary(0o1777));
        let arguments = [&moved].into_iter().chain(arguments).map(Into::into).collect();
        Self::without_project(
            namespaces,
            view,
            Command { arguments, environment, directory: "/tmp".into() },
        )
    }
}
