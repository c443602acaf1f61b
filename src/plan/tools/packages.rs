//! The settings that package managers need in a jail.

use std::path::PathBuf;

use super::project_caches::pre_commit_list;
use crate::{
    plan::{context::Context, settings_files::SettingsFiles},
    policy::{
        expand::{Variables, expand},
        files::{Access, FileRule},
        source::Source,
    },
};

/// Read-only grants for the certificate authorities that the settings name.
pub fn authorities(context: &Context) -> Vec<FileRule> {
    let Context { host, packages, .. } = context;
    let source = Source::built_in("your package managers' settings");
    let named = packages.authorities(host).into_iter();
    named.map(|path| FileRule::new(Access::Read, path, source.clone())).collect()
}

pub fn settings(context: &Context, variables: &mut Variables) -> SettingsFiles {
    let Context { host, home, packages, .. } = context;
    let mut files: SettingsFiles =
        packages.copies.iter().map(|(path, text)| (path.clone(), text.clone().into())).collect();
    files.extend(pre_commit_list(context));
    // mise's record of the projects that it trusts stays outside. In a jail, it need not ask.
    let mise = expand("${MISE_DATA_DIR:-~/.local/share/mise}", &host.variables);
    if mise.is_ok_and(|dir| host.paths.exists(&dir)) {
        let trusted = variables.entry("MISE_TRUSTED_CONFIG_PATHS".into());
        trusted.or_insert_with(|| context.workspace.at.clone().into());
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
    files
}
