//! Decides which settings a jail may see, and which of its changes may reach the real file.

use std::path::Path;

use super::{
    addresses::Places,
    table::{Table, table_of, values},
};
use crate::{
    host::{
        git::{
            config::{self, Setting},
            pointed_to,
        },
        packages::without_logins,
        paths::Resolver,
    },
    policy::{secrets::is_secret_value, wildcard::matches_any},
};

include!(concat!(env!("OUT_DIR"), "/git_repository.rs"));

/// Before 2.40.1, git splits a line of 1024 bytes in two when it renames a section.
const MAX_LENGTH: usize = 500;
/// With this key git reads `config.worktree` too.
pub(super) const WORK_TREE_SETTINGS: &str = "extensions.worktreeconfig";

/// The settings that a jail may see.
pub fn less_secrets(settings: &[Setting]) -> Vec<Setting> {
    let is_dropped = |it: &Setting| it.is_among(DROPPED) || (it.is_among(SIGNING) && it.is_on());
    let kept = settings.iter().filter(|setting| !is_dropped(setting));
    kept.map(|Setting { key, value }| Setting::new(key, &without_logins(value)))
        .filter(|Setting { key, value }| {
            *key == without_logins(key)
                && !is_secret_value(key.as_bytes())
                && !is_secret_value(value.as_bytes())
        })
        .collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Carried,
    /// Carried, and named to the user.
    Address,
    /// It holds in jails only.
    Private,
}

/// The repository whose real settings would change.
pub struct Repository<'a> {
    pub git_dir: &'a Path,
    pub settings: &'a Table,
    pub places: &'a Places<'a>,
}

impl Repository<'_> {
    /// Judges giving `key` these values, or removing it if there are none.
    pub fn judge(&self, key: &str, new: &[String]) -> Verdict {
        let (section, sub, name) = parts(key);
        let all = |is_fine: &dyn Fn(&str) -> bool| new.iter().all(|value| is_fine(value));
        let when = |is_fine, verdict| if is_fine { verdict } else { Verdict::Private };
        if !is_plain(key) || !all(&is_plain) {
            return Verdict::Private;
        }
        let is_address = |value: &str| self.may_contact(value);
        let is_remote = |value: &str| value == "." || self.has_remote(value);
        match (section, sub, name) {
            ("remote", Some(remote), "url" | "pushurl") => {
                let is_whole = name == "url" || new.is_empty() || self.has_remote(remote);
                let is_fine = is_remote_name(remote) && !self.is_promisor(remote) && is_whole;
                when(is_fine && all(&is_address), Verdict::Address)
            }
            ("submodule", Some(_), "url") => when(all(&is_address), Verdict::Address),
            // git takes a word that is no remote's name for an address.
            ("branch", Some(_), "remote" | "pushremote") | ("remote", None, "pushdefault") => {
                if all(&is_remote) {
                    Verdict::Carried
                } else {
                    when(all(&is_address), Verdict::Address)
                }
            }
            ("remote", Some(remote), _) if matches_any(CARRIED_WITH_REMOTE, key) => {
                when(new.is_empty() || self.has_remote(remote), Verdict::Carried)
            }
            // It may also be `!COMMAND`.
            ("submodule", Some(_), "update") => {
                let methods = ["checkout", "rebase", "merge", "none"];
                when(all(&|value| methods.contains(&value)), Verdict::Carried)
            }
            // `matching` would push every branch.
            ("push", None, "default") => {
                let modes = ["nothing", "current", "upstream", "simple"];
                when(all(&|value| modes.contains(&value)), Verdict::Carried)
            }
            ("core", None, "repositoryformatversion") => when(new == ["1"], Verdict::Carried),
            ("extensions", None, "relativeworktrees") => when(new == ["true"], Verdict::Carried),
            ("core", None, "worktree") => {
                when(self.is_submodule() && all(&|tree| self.points_back(tree)), Verdict::Carried)
            }
            _ => when(matches_any(CARRIED_BACK, key), Verdict::Carried),
        }
    }

    fn has_remote(&self, name: &str) -> bool {
        self.settings.contains_key(&format!("remote.{name}.url"))
    }

    /// git fetches from such a remote by itself, whenever it misses an object.
    fn is_promisor(&self, name: &str) -> bool {
        let has = |key| self.settings.contains_key(&format!("remote.{name}.{key}"));
        has("promisor")
            || has("partialclonefilter")
            || values(self.settings, "extensions.partialclone").iter().any(|it| it == name)
    }

    /// git sends an `http.extraHeader`, which often holds a token, to whatever host it contacts.
    fn may_contact(&self, address: &str) -> bool {
        self.places.is_safe_address(address)
            && !is_secret_value(address.as_bytes())
            && !(address.starts_with("http") && self.settings.contains_key("http.extraheader"))
    }

    fn is_submodule(&self) -> bool {
        self.git_dir.ancestors().skip(1).any(|dir| dir.ends_with("modules"))
    }

    /// Whether `tree` is a directory of the project whose `.git` leads to this repository.
    fn points_back(&self, tree: &str) -> bool {
        let paths = Resolver::default();
        let tree = paths.resolve(&self.git_dir.join(tree));
        tree.links.is_empty()
            && (self.places.is_writable)(&tree.path)
            && tree.path.iter().all(|part| part != ".git")
            && pointed_to(&tree.path.join(".git"), "gitdir: ")
                .is_some_and(|dir| paths.resolve(&dir).path == self.git_dir)
    }
}

/// Whether a repository that a jail made, with these settings, makes git run or overwrite nothing.
pub fn suit_new_repository(settings: &[Setting], git_dir: &Path, places: &Places) -> bool {
    let table = table_of(settings);
    let repository = Repository { git_dir, settings: &table, places };
    // A new `config.worktree` may lie in one of the user's repositories, whose addresses it would
    // override unnamed.
    let is_main_file = config::read(&git_dir.join("config")).is_some_and(|main| main == settings);
    table.iter().all(|(key, new)| match parts(key) {
        ("core", None, "worktree") => new.iter().all(|tree| {
            (places.is_writable)(&Resolver::default().resolve(&git_dir.join(tree)).path)
        }),
        ("core", None, "bare") => true,
        _ if !is_main_file => repository.judge(key, new) == Verdict::Carried,
        // A partial clone. git will fetch from its origin by itself.
        ("remote", Some(remote), "promisor" | "partialclonefilter") => {
            let addresses = values(&table, &format!("remote.{remote}.url"));
            !addresses.is_empty() && addresses.iter().all(|it| places.is_safe_address(it))
        }
        _ if [IN_NEW_REPOSITORY, CARRIED_BACK].iter().any(|list| matches_any(list, key)) => {
            new.iter().all(|value| !value.contains("::"))
        }
        _ => repository.judge(key, new) != Verdict::Private,
    })
}

/// Whether each of these settings could be carried back without a word to the user.
pub fn are_all_carried(settings: &[Setting], git_dir: &Path, places: &Places) -> bool {
    let table = table_of(settings);
    let repository = Repository { git_dir, settings: &table, places };
    table.iter().all(|(key, new)| repository.judge(key, new) == Verdict::Carried)
}

/// Whether git outside reads the `config.worktree` of this git directory. True if that cannot be told.
pub fn reads_work_tree_settings(git_dir: &Path) -> bool {
    let linked_to =
        git_dir.parent().filter(|dir| dir.ends_with("worktrees")).and_then(Path::parent);
    let settings = config::read(&linked_to.unwrap_or(git_dir).join("config"));
    settings.is_none_or(|all| all.iter().any(|setting| setting.key == WORK_TREE_SETTINGS))
}

/// A key's section, subsection and name.
pub fn parts(key: &str) -> (&str, Option<&str>, &str) {
    let (front, name) = key.rsplit_once('.').unwrap_or(("", key));
    front.split_once('.').map_or((front, None, name), |(section, sub)| (section, Some(sub), name))
}

/// Whether no part of this text could be read as a header, a setting or an option. That must hold
/// for other parsers than git's, and for a git that reads the file while we write it.
fn is_plain(text: &str) -> bool {
    let is_syntax = |c: char| c.is_control() || "[=\"\\\u{fffd}".contains(c);
    text.len() <= MAX_LENGTH && !text.starts_with('-') && !text.contains(is_syntax)
}

fn is_remote_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric)
        && !name.contains("..")
        && name.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c))
}
