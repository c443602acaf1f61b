//! The command's variables and its working directory.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use super::{context::Context, grants::Grants, system::runtime_dir};
use crate::{
    host::{DEFAULT_PATH, interfaces::Interface, packages},
    jail::spec::view::{OPENER, OWN_DIR},
    policy::{Backend, environment::Verdict, expand::Variables, files::Access, network::Mode},
};

pub const MPI_INTERFACE: &str = "OMPI_MCA_oob_tcp_if_include";

/// The host's variables that may enter, and those that the policy sets.
pub(super) fn inherit(context: &Context) -> Variables {
    let (env, judge) = (&context.policy.env, context.policy.env.judge());
    let mut variables = Variables::new();
    for (name, value) in context
        .host
        .variables
        .iter()
        .chain(&context.placeholders.from_files)
        .filter(|(name, _)| !context.placeholders.withheld.contains(name))
    {
        let (bytes, mut value) = (name.as_encoded_bytes(), value.clone());
        // Pass a registry's URL without its login, so that the jail can still use the mirror.
        if packages::names_registry(bytes)
            && !matches!(judge.decide(bytes, value.as_encoded_bytes()), Verdict::ByRule(_))
        {
            value = packages::without_logins(&value.to_string_lossy()).into();
        }
        if judge.decide(bytes, value.as_encoded_bytes()).passes() {
            variables.insert(name.clone(), value);
        }
    }
    variables.extend(env.settings().map(|(name, setting)| (name.clone(), setting.value.clone())));
    variables
}

/// Adds the variables that describe the jail. Returns the directory to start in.
pub(super) fn finish(
    context: &Context,
    variables: &mut Variables,
    grants: &mut Grants,
    interfaces: &[Interface],
) -> PathBuf {
    let Context { host, workspace, .. } = context;
    let is_shown = grants.rules.decide(&host.directory).is_some_and(|rule| {
        let is_replaced =
            host.directory.starts_with(&context.home) && !rule.path.starts_with(&context.home);
        rule.access != Access::Hide
            && !is_replaced
            && (!rule.source.is_built_in() || rule.access == Access::Protect)
    });
    let directory = if is_shown { &host.directory } else { &workspace.at };
    // Keep `$PWD` as the shell spells it, and show the links that this spelling needs.
    let spelled = host.variable("PWD").map(Path::new).filter(|path| path.is_absolute());
    let spelled = spelled
        .map(|path| (path, host.paths.resolve(path)))
        .filter(|(_, real)| real.path == *directory);
    let pwd = spelled.map_or(directory.as_path(), |(path, real)| {
        grants.links.extend(real.links);
        path
    });

    let mut path = OsString::from(format!("{OWN_DIR}/bin:"));
    path.push(variables.get(OsStr::new("PATH")).map_or(DEFAULT_PATH.as_ref(), OsString::as_os_str));
    let mut set =
        |name: &str, value: &dyn AsRef<OsStr>| variables.insert(name.into(), value.into());
    for (name, value) in &context.placeholders.variables {
        set(name, value);
    }
    if !context.policy.git.is_empty() {
        let pair = |(key, value): &(String, String)| {
            format!("'{}'", format!("{key}={value}").replace('\'', r"'\''"))
        };
        set(
            "GIT_CONFIG_PARAMETERS",
            &context.policy.git.iter().map(pair).collect::<Vec<_>>().join(" "),
        );
    }
    // Open MPI passes over the loopback device once that has a second address, and without a relay
    // the jail has no other.
    let has_mpi = || {
        host.variable("MODULEPATH").is_some() || host.programs("mpirun".as_ref()).next().is_some()
    };
    if context.policy.network.mode.value == Mode::Allowlist && interfaces.is_empty() && has_mpi() {
        set(MPI_INTERFACE, &"lo");
    }
    set("PATH", &path);
    set("PWD", &pwd);
    set("SANDBOX_ACTIVE", &"1");
    set("SANDBOX_PROJECT_DIR", &workspace.at);
    if context.policy.backend.value == Backend::Namespaces {
        name_opener(context, variables);
    }
    let name = &context.identity.inside.name;
    let runtime = runtime_dir(context);
    for (variable, value) in [
        ("XDG_RUNTIME_DIR", runtime.as_os_str()),
        ("USER", name.as_ref()),
        ("LOGNAME", name.as_ref()),
    ] {
        let is_stale = context.identity.by_root || variable == "XDG_RUNTIME_DIR";
        let is_set = context.policy.env.set.contains_key(OsStr::new(variable));
        if let Some(inherited) =
            variables.get_mut(OsStr::new(variable)).filter(|_| is_stale && !is_set)
        {
            *inherited = value.into();
        }
    }
    directory.clone()
}

/// Leads programs that open an address to our opener, unless the user has set another for the jail.
fn name_opener(context: &Context, variables: &mut Variables) {
    if context.policy.env.set.contains_key(OsStr::new("BROWSER")) {
        return;
    }
    variables.insert("BROWSER".into(), format!("{OWN_DIR}/bin/{OPENER}").into());
    let logins = context.policy.agents.iter().flat_map(|agent| &agent.login);
    let wanted = logins.flat_map(|login| &login.desktop_variable);
    for name in wanted.filter(|_| context.host.has_desktop()) {
        variables.insert(name.into(), "none".into());
    }
    // Node's programs bring a copy of `xdg-open`, which follows `$BROWSER` only outside a desktop.
    if let Some(desktop) = variables.get_mut(OsStr::new("XDG_CURRENT_DESKTOP")) {
        *desktop = "X-Generic".into();
    }
}
