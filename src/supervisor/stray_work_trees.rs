//! Names a work tree that the jail adds outside what it can really write. Git succeeds there, in
//! the jail's own home or `/tmp`, but the user would not find the files.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{
    host::{git::pointed_to, paths::without_dots},
    jail::spec::view::Node,
    plan::Plan,
    policy::files::Access,
    sys::{dir::Dir, events::time_until},
    text::{escaped, quoted, say, say_at_once},
    workspace::objects::Repository,
};

/// Git makes a work tree's entry, and then fills it. One that is unfinished is looked at again.
const RETRY_AFTER: Duration = Duration::from_millis(50);
const MAX_RETRIES: u32 = 100;
const MAX_ENTRIES: usize = 1000;
const MAX_NAMED: usize = 10;

pub struct StrayWorkTrees {
    /// Where what the jail writes reaches the host.
    writable: Vec<PathBuf>,
    /// The repository's `worktrees` directory, if the project has a repository.
    list: Option<PathBuf>,
    /// The entries that were there at the start, or have been judged.
    known: BTreeSet<PathBuf>,
    /// Each entry that was named, with its message.
    named: Vec<(PathBuf, String)>,
    due: Option<Instant>,
    retries: u32,
}

impl StrayWorkTrees {
    pub fn new(plan: &Plan) -> Self {
        let writable = writable_in(plan);
        let repository = Repository::at(&plan.workspace.at, &|path| is_within(&writable, path));
        let list = repository.map(|repository| repository.common_dir.join("worktrees"));
        let known = entries(list.as_deref());
        Self { writable, list, known, named: Vec::new(), due: None, retries: 0 }
    }

    /// Call it when the running jail has been granted a path.
    pub fn follow(&mut self, plan: &Plan) {
        self.writable = writable_in(plan);
    }

    /// Names whose directories must be watched: the list itself, and any name in it.
    pub fn watched(&self) -> impl Iterator<Item = PathBuf> {
        self.list.iter().flat_map(|list| [list.clone(), list.join("worktrees")])
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.due.map(time_until)
    }

    /// `has_changed` says that something has happened in a watched directory.
    pub fn step(&mut self, has_changed: bool) {
        if has_changed || self.timeout() == Some(Duration::ZERO) {
            self.retries = if has_changed { 0 } else { self.retries + 1 };
            let is_unfinished = !self.check();
            self.due =
                (is_unfinished && self.retries < MAX_RETRIES).then(|| Instant::now() + RETRY_AFTER);
        }
    }

    /// On a terminal the messages are repeated, as the command may have drawn over them.
    pub fn finish(mut self, has_terminal: bool) {
        let remaining = self.named.iter().filter(|(entry, _)| has_terminal && entry.exists());
        remaining.for_each(|(_, message)| say(message));
        self.check();
    }

    /// Returns whether every new entry could be judged.
    fn check(&mut self) -> bool {
        let present = entries(self.list.as_deref());
        self.known.retain(|entry| present.contains(entry));
        for entry in &present - &self.known {
            // Git writes `commondir` after both of the pointers.
            let is_whole = entry.join("commondir").symlink_metadata().is_ok();
            let marker = is_whole.then(|| pointed_to(&entry.join("gitdir"), "")).flatten();
            // Git writes real paths, so a `..` in a relative one can be taken as it stands.
            let Some(marker) = marker.map(|path| without_dots(&path)) else { continue };
            self.known.insert(entry.clone());
            // The user may have added it from outside.
            let leads_back = pointed_to(&marker, "gitdir: ").map(|path| without_dots(&path));
            let is_found =
                is_within(&self.writable, &marker) || leads_back.as_ref() == Some(&entry);
            if !is_found && self.named.len() < MAX_NAMED {
                let message = message(marker.parent().unwrap_or(&marker));
                say_at_once(&message);
                self.named.push((entry, message));
            }
        }
        self.known.len() == present.len()
    }
}

fn writable_in(plan: &Plan) -> Vec<PathBuf> {
    let writable = plan
        .view
        .iter()
        .filter(|(_, node)| matches!(node, Node::Host { access: Access::Write, .. }));
    writable.map(|(path, _)| path.to_owned()).collect()
}

fn message(top: &Path) -> String {
    // The jail chose the path, so granting it is suggested only if that would reveal nothing.
    let other_way = match top.symlink_metadata() {
        Err(_) => format!(
            ", or run `git worktree prune; mkdir -p {0}` outside and start again with --write {0}",
            quoted(top)
        ),
        Ok(_) => String::new(),
    };
    format!(
        "the work tree {} exists only in the jail, though its commits are kept; add it inside the project{other_way}",
        escaped(top)
    )
}

fn is_within(tops: &[PathBuf], path: &Path) -> bool {
    tops.iter().any(|top| path.starts_with(top))
}

fn entries(list: Option<&Path>) -> BTreeSet<PathBuf> {
    let Some(list) = list else { return BTreeSet::new() };
    let entries = Dir::real(list).and_then(|dir| dir.entries()).into_iter().flatten().flatten();
    entries.take(MAX_ENTRIES).map(|(name, _)| list.join(name)).collect()
}
