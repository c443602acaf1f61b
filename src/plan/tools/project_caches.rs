//! Poetry and pre-commit keep what all projects need in one cache. A jail sees only its project's
//! part, as the rest may hold private code and logins.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_URL_SAFE};
use sha2::{Digest, Sha256};

use crate::{
    host::packages::without_logins,
    plan::context::Context,
    policy::{
        agent_keys::select,
        expand::expand,
        files::{Access, FileRule, Home},
        settings_format::Format,
        source::Source,
    },
    sys::read::{paths_in, read_real},
};

const POETRY_ENVIRONMENTS: &str = "${POETRY_CACHE_DIR:-~/.cache/pypoetry}/virtualenvs";
const PRE_COMMIT_CACHE: &str = "${PRE_COMMIT_HOME:-~/.cache/pre-commit}";
const PRE_COMMIT_SETTINGS: &str = ".pre-commit-config.yaml";
const LARGEST_SETTINGS: u64 = 1 << 20;
const LARGEST_LIST: u64 = 4 << 20;

/// Read-only grants for the project's environments and hooks.
pub fn needed(context: &Context) -> Vec<FileRule> {
    let source = Source::built_in("a toolchain");
    let paths = poetry_environments(context).into_iter().chain(pre_commit_hooks(context));
    paths.flatten().map(|path| FileRule::new(Access::Read, path, source.clone())).collect()
}

fn locate(context: &Context, place: &str) -> Option<PathBuf> {
    expand(place, &context.host.variables).ok().filter(|path| path.is_absolute())
}

fn read(context: &Context, file: &Path) -> Option<Vec<u8>> {
    read_real(&context.taint.follow(file).ok()?, LARGEST_SETTINGS).ok()
}

/// An environment's name ends with a digest of its project's directory, and Python's version.
fn poetry_environments(context: &Context) -> Option<Vec<PathBuf>> {
    let (cache, top) = (locate(context, POETRY_ENVIRONMENTS)?, &context.workspace.at);
    let started_in = context.host.directory.ancestors().filter(|dir| dir.starts_with(top));
    let marks = Vec::from_iter(started_in.chain([top.as_path()]).map(|dir| {
        format!("-{:.8}", BASE64_URL_SAFE.encode(Sha256::digest(dir.as_os_str().as_bytes())))
    }));
    let is_own = |path: &PathBuf| {
        let start = path.to_str().and_then(|path| path.rsplit_once("-py"));
        start.is_some_and(|(start, _)| marks.iter().any(|mark| start.ends_with(mark)))
    };
    let own = Vec::from_iter(paths_in(&cache).filter(is_own));
    // It tells which of a project's environments is in use.
    (!own.is_empty()).then(|| [own, vec![cache.join("envs.toml")]].concat())
}

/// The clones of the repositories that the project's settings name.
fn pre_commit_hooks(context: &Context) -> Option<Vec<PathBuf>> {
    let settings = read(context, &context.workspace.at.join(PRE_COMMIT_SETTINGS))?;
    let settings = Format::Yaml.parse(String::from_utf8_lossy(&settings).as_bytes())?;
    let named = select(&settings, "repos.*.repo");
    let is_named = |clone: &PathBuf| {
        read(context, &clone.join(".git/config")).is_some_and(|config| {
            let config = String::from_utf8_lossy(&config);
            let origin = config.lines().find_map(|line| line.trim().strip_prefix("url = "));
            named.iter().any(|(_, name)| **name == origin.unwrap_or("local"))
        })
    };
    Some(paths_in(&locate(context, PRE_COMMIT_CACHE)?).filter(is_named).collect())
}

/// pre-commit finds the hooks that the host has by this list, and adds the jail's own to it.
pub fn pre_commit_list(context: &Context) -> Option<(PathBuf, Vec<u8>)> {
    let Context { host, policy, taint, workspace, .. } = context;
    // In any other home the copy would be read-only.
    if policy.home.value != Home::Private
        || host.paths.entry(&workspace.at.join(PRE_COMMIT_SETTINGS)).is_err()
    {
        return None;
    }
    let path = locate(context, PRE_COMMIT_CACHE)?.join("db.db");
    let content = read_real(&taint.trusted(&path)?, LARGEST_LIST).ok()?;
    // It is a database of all projects' addresses, from which no login can be cut.
    let text = String::from_utf8_lossy(&content);
    let holds_login = without_logins(&text) != text;
    (!holds_login).then_some((path, content))
}
