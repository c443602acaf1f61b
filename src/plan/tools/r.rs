//! Shows the libraries and mirrors that R's settings name, and keeps renv's library whole on both sides.

use std::path::{Path, PathBuf};

use super::toolchains::is_narrow;
use crate::{
    host::r_settings::Profile,
    plan::{context::Context, grants::Grants},
    policy::{
        expand::{Variables, expand},
        files::{Access, FileRule},
        source::Source,
    },
    sys::read::paths_in,
};

/// The first whose variables are set is renv's own directory.
const RENV_ROOTS: [&str; 4] =
    ["$RENV_PATHS_ROOT", "$R_USER_CACHE_DIR/R/renv", "$XDG_CACHE_HOME/R/renv", "~/.cache/R/renv"];

pub fn needed(context: &Context) -> Vec<FileRule> {
    let Context { host, packages, .. } = context;
    let mut found = Vec::from_iter(outer_libraries(context).into_iter().flatten());
    for profile in packages.texts("cran").map(Profile::parse) {
        found.extend(profile.libraries.iter().flat_map(|dir| expand(dir, &host.variables)));
        let local = profile.repositories.iter().filter_map(|(_, it)| it.strip_prefix("file:"));
        found.extend(local.map(|dir| Path::new(dir).join("src/contrib")));
    }
    found.retain(|dir| {
        dir.is_absolute()
            && !context.is_redirected(dir)
            && is_narrow(context, &host.paths.resolve(dir).path)
    });
    let source = Source::built_in("your R settings");
    found.into_iter().map(|path| FileRule::new(Access::Read, path, source.clone())).collect()
}

fn renv_root(context: &Context) -> Option<PathBuf> {
    let variables = context.packages.variables(context.host);
    RENV_ROOTS.iter().find_map(|root| expand(root, variables).ok()).filter(|it| it.is_absolute())
}

/// renv keeps the library of a project that is itself a package in its own directory, under the
/// project's name and a digest.
fn outer_libraries(context: &Context) -> Option<Vec<PathBuf>> {
    let project = &context.workspace.at;
    context.host.paths.entry(&project.join("renv")).ok()?;
    let start = format!("{}-", project.file_name()?.to_str()?);
    let is_own = |library: &PathBuf| {
        let digest = library.file_name().and_then(|name| name.to_str()?.strip_prefix(&start));
        digest.is_some_and(|digest| digest.len() == 8)
    };
    Some(paths_in(&renv_root(context)?.join("library")).filter(is_own).collect())
}

/// renv links a project's library to its cache. Outside, a link to the jail's own cache leads nowhere.
pub fn copy_from_cache(context: &Context, grants: &Grants, variables: &mut Variables) {
    let host = context.host;
    let may_use_renv =
        ["MODULEPATH", "CONDA_EXE", "MAMBA_EXE"].iter().any(|name| host.variable(name).is_some())
            || host.paths.entry(&context.workspace.at.join("renv")).is_ok()
            || host.programs("Rscript".as_ref()).next().is_some();
    let is_the_hosts = || {
        let named = expand("$RENV_PATHS_CACHE", context.packages.variables(host)).ok();
        let cache = named.or_else(|| Some(renv_root(context)?.join("cache")));
        let real = cache.filter(|dir| dir.is_absolute()).map(|dir| host.paths.resolve(&dir).path);
        real.and_then(|dir| grants.rules.decide(&dir)).is_some_and(|it| it.access == Access::Write)
    };
    if may_use_renv && !is_the_hosts() {
        variables.entry("RENV_CONFIG_CACHE_SYMLINKS".into()).or_insert_with(|| "FALSE".into());
    }
}
