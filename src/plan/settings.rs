//! The user's settings for shells, ssh and package managers, as a jail gets them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    Context,
    grants::Grants,
    view::{Node, View},
};
use crate::{
    host::{packages::Packages, paths::rebased},
    policy::{expand::Variables, files::Access, pattern::glob_matches},
    sys::read::{paths_in, read_text},
};

const SHELL_START: &str = include_str!("../../agent-profiles/shellrc.sh");

/// Files for the jail, each with its path there.
pub type Files = Vec<(PathBuf, Vec<u8>)>;

pub(super) fn for_tools(context: &Context, variables: &mut Variables) -> Files {
    let Context { host, home, taint, .. } = context;
    let mut files: Files = Packages::read(host, taint)
        .copies
        .iter()
        .map(|(path, text)| (path.clone(), text.clone().into()))
        .collect();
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
    if host.paths.exists(&context.workspace.source.join("package.json")) {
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

/// Puts each file where the jail will find it. Those in private storage are returned, with paths
/// relative to the project's storage, so that the jail can edit them.
pub(super) fn place(context: &Context, view: &mut View, grants: &Grants, files: Files) -> Files {
    let Context { host, home, taint, storage, .. } = context;
    let own = taint.state_dir.join(&storage.project);
    let mut copies = Vec::new();
    for (path, content) in files {
        let path = rebased(&path, &host.home, home).unwrap_or(path);
        let rule = grants.rules.decide(&path);
        // The user has hidden the real one, or shown it.
        if rule.is_some_and(|rule| {
            !rule.source.is_built_in() && (rule.access != Access::Read || rule.path == path)
        }) {
            continue;
        }
        // A pattern leaves no rule on a match that is out of view anyway.
        if rule.is_none_or(|rule| rule.access == Access::Hide) && context.is_hidden_by_user(&path) {
            continue;
        }
        // A grant of the home itself replaces the private one, so a copy there would cover nothing.
        let is_shown = rule.is_some_and(|rule| {
            rule.access == Access::Read && (rule.path == *home || !home.starts_with(&rule.path))
        });
        let stored = match view.holder(&path) {
            (mount, Node::Private { source }) if !is_shown => rebased(&path, mount, source),
            _ => None,
        };
        match stored.as_ref().and_then(|stored| stored.strip_prefix(&own).ok()) {
            Some(relative) => copies.push((relative.into(), content)),
            None => view.put(path, Node::Generated(content)),
        }
    }
    copies
}

/// Root's files look like nobody's in a jail, and ssh refuses to include such a one. So the jail
/// gets the settings in one piece, and the user's known hosts beside the system's.
pub(super) fn add_ssh(context: &Context, view: &mut View) {
    let Context { host, taint, .. } = context;
    let dir = Path::new("/etc/ssh");
    if !host.paths.entry(dir).is_ok_and(|entry| entry.kind.is_dir())
        || context.is_hidden_by_user(dir)
    {
        return;
    }
    view.put(dir, Node::Skeleton);
    view.put(
        dir.join("ssh_config"),
        Node::Generated(with_includes(&dir.join("ssh_config"), 0).into()),
    );
    let lists = [dir.join("ssh_known_hosts"), host.home.join(".ssh/known_hosts")];
    let lists = lists
        .iter()
        .filter(|path| !context.is_hidden_by_user(path))
        .filter_map(|path| taint.trusted(path));
    let known: Vec<_> = lists.flat_map(fs::read).collect();
    view.put(dir.join("ssh_known_hosts"), Node::Generated(known.join(&b'\n')));
}

fn with_includes(file: &Path, depth: usize) -> String {
    let mut text = String::new();
    for line in read_text(file).unwrap_or_default().lines().filter(|line| !line.starts_with('#')) {
        let mut words = line.split_whitespace();
        if !words.next().is_some_and(|word| word.eq_ignore_ascii_case("include")) {
            text.extend([line, "\n"]);
            continue;
        }
        for pattern in words.map(|word| Path::new("/etc/ssh").join(word)).filter(|_| depth < 4) {
            let listed = pattern.parent().into_iter().flat_map(paths_in);
            let mut files: Vec<_> = listed
                .filter(|path| {
                    glob_matches(
                        pattern.as_os_str().as_encoded_bytes(),
                        path.as_os_str().as_encoded_bytes(),
                    )
                })
                .collect();
            files.sort();
            // A block of the included file ends with it.
            let is_public = |file: &&PathBuf| {
                fs::metadata(file)
                    .is_ok_and(|found| std::os::unix::fs::MetadataExt::mode(&found) & 0o004 != 0)
            };
            text.extend(
                files
                    .iter()
                    .filter(is_public)
                    .map(|file| with_includes(file, depth + 1) + "Match all\n"),
            );
        }
    }
    text
}
