//! The settings that package managers and shells need in a jail.

use std::path::PathBuf;

use super::project_caches::pre_commit_list;
use crate::{
    host::packages::Packages,
    plan::{context::Context, settings_files::SettingsFiles},
    policy::{
        expand::{Variables, expand},
        files::{Access, FileRule},
        source::Source,
    },
};

const SHELL_START: &str = include_str!("../../../agent-profiles/shellrc.sh");

/// Read-only grants for the certificate authorities that the settings name.
pub fn authorities(context: &Context) -> Vec<FileRule> {
    let Context { host, taint, .. } = context;
    let source = Source::built_in("your package managers' settings");
    let named = Packages::read(host, taint).authorities(host).into_iter();
    named.map(|path| FileRule::new(Access::Read, path, source.clone())).collect()
}

pub fn settings(context: &Context, variables: &mut Variables) -> SettingsFiles {
    let Context { host, home, taint, .. } = context;
    let mut files: SettingsFiles = Packages::read(host, taint)
        .copies
        .iter()
        .map(|(path, text)| (path.clone(), text.clone().into()))
        .collect();
    files.extend(pre_commit_list(context));
    // mise's record of the projects that it trusts stays outside. In a jail, it need not ask.
    let mise = expand("${MISE_DATA_DIR:-~/.local/share/mise}", &host.variables);
    if mise.is_ok_and(|dir| host.paths.exists(&dir)) {
        let trusted = variables.entry("MISE_TRUSTED_CONFIG_PATHS".into());
        trusted.or_insert_with(|| context.workspace.at.clone().into());
    }
    let start = SHELL_START.split_once('\n').map_or(SHELL_START, |(_lint, rest)| rest);
    if ["CONDA_EXE", "MAMBA_EXE", "MODULESHOME", "NVM_DIR"]
        .iter()
        .any(|name| host.variable(name).is_some())
    {
        files.extend([".bashrc", ".zshrc"].map(|name| (home.join(name), start.into())));
    }
    // Unable to link from the home into the project, pnpm would make a second store there, and
    // then insist on reinstalling outside.
    let store = host
        .variable("PNPM_HOME")
        .map_or_else(|| host.home.join(".local/share/pnpm"), PathBuf::from)
        .join("store");
    if host.paths.exists(&context.workspace.at.join("package.json")) {
        files.push((
            home.join(".config/pnpm/rc"),
            format!("store-dir={}\n", store.display()).into(),
        ));
    }
    if ["CONDA_EXE", "MAMBA_EXE", "CONDA_PREFIX"].iter().any(|name| host.variable(name).is_some()) {
        let listed = ["CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"]
            .map(|name| variables.remove(std::ffi::OsStr::new(name)));
        let others = listed.iter().flatten().flat_map(std::env::split_paths);
        let dirs = std::env::join_paths([host.home.join(".conda/envs")].into_iter().chain(others));
        variables.extend(dirs.map(|dirs| ("CONDA_ENVS_PATH".into(), dirs)));
        variables.insert("CONDA_PKGS_DIRS".into(), host.home.join(".conda/pkgs").into());
    }
    files
}
