//! Lets conda and mamba find the environments, and keep new ones, where the user's settings say.

use std::{ffi::OsStr, path::PathBuf};

use super::installs::is_writable;
use crate::{
    jail::spec::view::View,
    plan::{context::Context, grants::Grants},
    policy::{
        expand::{Variables, expand},
        files::{Access, FileRule},
        settings_format::Format,
        source::Source,
    },
    sys::read::paths_in,
    text::quoted,
};

/// A list of directories, of which conda writes to the first that it can.
struct List {
    keys: &'static [&'static str],
    /// The first is the one that we set.
    variables: &'static [&'static str],
    separator: char,
    in_home: &'static str,
}

const ENVIRONMENTS: List = List {
    keys: &["envs_dirs", "envs_path"],
    variables: &["CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"],
    separator: ':',
    in_home: ".conda/envs",
};
const PACKAGES: List = List {
    keys: &["pkgs_dirs"],
    variables: &["CONDA_PKGS_DIRS"],
    separator: ',',
    in_home: ".conda/pkgs",
};

impl List {
    fn dirs(&self, context: &Context) -> Vec<PathBuf> {
        let host = context.host;
        let set = self.variables.iter().filter_map(|name| host.variable(name)?.to_str());
        let mut named =
            Vec::from_iter(set.flat_map(|it| it.split(self.separator)).map(String::from));
        let texts = context.packages.texts("conda");
        for text in texts.filter(|text| self.keys.iter().any(|key| text.contains(key))) {
            let settings = Format::Yaml.parse(text.as_bytes()).unwrap_or_default();
            let lists = self.keys.iter().filter_map(|key| settings.get(key)?.as_array());
            named.extend(lists.flatten().filter_map(|dir| dir.as_str()).map(String::from));
        }
        let dirs = named.iter().filter_map(|dir| expand(dir, &host.variables).ok());
        dirs.filter(|dir| dir.is_absolute()).collect()
    }
}

/// Read-only grants for the environments. A cache of packages lists its addresses with their tokens,
/// and is not shown.
pub fn needed(context: &Context) -> Vec<FileRule> {
    let source = Source::built_in("your conda settings");
    let dirs = ENVIRONMENTS.dirs(context);
    let environments = dirs.iter().flat_map(|dir| paths_in(dir)).filter(|path| {
        !context.is_redirected(path) && context.host.paths.exists(&path.join("conda-meta"))
    });
    environments.map(|path| FileRule::new(Access::Read, path, source.clone())).collect()
}

/// Puts the jail's home first in each list of which the jail can write no directory.
pub fn redirect(context: &Context, view: &View, grants: &mut Grants, variables: &mut Variables) {
    let host = context.host;
    let is_active =
        ["CONDA_EXE", "MAMBA_EXE", "CONDA_PREFIX"].iter().any(|name| host.variable(name).is_some());
    for list in [ENVIRONMENTS, PACKAGES] {
        let dirs = list.dirs(context);
        let is_set_by_user =
            list.variables.iter().any(|name| context.policy.env.set.contains_key(OsStr::new(name)));
        if (dirs.is_empty() && !is_active)
            || is_set_by_user
            || dirs.iter().any(|dir| is_writable(context, view, grants, dir))
        {
            continue;
        }
        grants.advice.extend(dirs.first().map(|dir| {
            format!(
                "conda's {} are not writable in the jail, so it uses the jail's own home; --write {} would keep them as outside",
                list.keys[0],
                quoted(dir)
            )
        }));
        let mut value = host.home.join(list.in_home).into_os_string();
        for earlier in list.variables.iter().filter_map(|name| variables.remove(OsStr::new(name))) {
            value.push(list.separator.to_string());
            value.push(earlier);
        }
        variables.insert(list.variables[0].into(), value);
    }
}
