//! Makes git work: the repository behind a `.git` pointer, and the user's settings less their secrets.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::{
    host::{
        git::{
            self,
            config::{self, Setting},
        },
        packages::without_logins,
    },
    jail::spec::view::{Node, OWN_DIR, View},
    plan::{context::Context, grants::Grants, settings_files::SettingsFiles},
    policy::{
        expand::expand,
        files::{Access, FileRule},
        secrets::is_secret_value,
        source::Source,
        wildcard::glob_matches,
    },
    sys::read::read_text,
    text::{escaped, quoted},
    workspace::guard::scan::{Kind, Scan},
};

include!(concat!(env!("OUT_DIR"), "/git.rs"));

/// With these settings git has no reason to write `.git/config`, which is read-only.
const UNTRACKED: [(&str, &str); 3] = [
    ("branch.autosetupmerge", "false"),
    ("push.default", "current"),
    ("push.autosetupremote", "false"),
];

/// Grants the repository of a linked work tree or a submodule, if that names this project in turn.
/// Returns the project's git directory.
pub fn grant_repository(context: &Context, grants: &mut Grants) -> PathBuf {
    let Context { host, workspace, .. } = context;
    let marker = workspace.source.join(".git");
    let is_file = host.paths.entry(&marker).is_ok_and(|entry| entry.kind == FileType::RegularFile);
    let Some(own) = is_file.then(|| git::pointed_to(&marker, "gitdir: ")).flatten() else {
        return marker;
    };
    let own = host.paths.resolve(&own).path;
    let leads_to = |path: PathBuf, expected: &Path| host.paths.resolve(&path).path == expected;
    let as_work_tree = || {
        let common = own.parent().filter(|dir| dir.ends_with("worktrees"))?.parent()?;
        leads_to(git::pointed_to(&own.join("gitdir"), "")?, &marker).then_some(common)
    };
    let as_submodule = || {
        let setting = config::read(&own.join("config"))?
            .into_iter()
            .rfind(|setting| setting.key == "core.worktree")?;
        leads_to(own.join(setting.value), &workspace.source).then_some(own.as_path())
    };
    let is_repository =
        |dir: &&Path| ["HEAD", "objects"].iter().all(|name| host.paths.exists(&dir.join(name)));
    match as_work_tree().or_else(as_submodule).filter(is_repository) {
        Some(dir) if grants.rules.decide(dir).is_none_or(|rule| rule.access == Access::Read) => {
            grants.offer(
                context,
                &FileRule::new(Access::Write, dir, Source::built_in("the project's repository")),
            );
            dir.into()
        }
        _ if grants.rules.decide(&own).is_some_and(|rule| !rule.access.restricts()) => own,
        _ => {
            grants.notices.push(format!(
                ".git points to a repository that does not point back, so git will not work; if it is this project's, add --write {}",
                quoted(&own)
            ));
            own
        }
    }
}

/// The user's own settings, with the includes that apply to this git directory.
pub fn user_settings(context: &Context, git_dir: &Path) -> Vec<Setting> {
    let files = ["${XDG_CONFIG_HOME:-~/.config}/git/config", "${GIT_CONFIG_GLOBAL:-~/.gitconfig}"];
    let files = files.iter().flat_map(|file| expand(file, &context.host.variables));
    files.flat_map(|file| with_includes(context, &file, git_dir, 0)).collect()
}

fn with_includes(context: &Context, file: &Path, git_dir: &Path, depth: usize) -> Vec<Setting> {
    let mut all = Vec::new();
    let text = read_own(context, file).filter(|_| depth < 8);
    for setting in text.and_then(|text| config::parse(&text)).unwrap_or_default() {
        let condition = setting
            .key
            .strip_prefix("includeif.gitdir")
            .and_then(|key| key.strip_suffix(".path")?.split_once(':'));
        let applies = condition.is_some_and(|(_, pattern)| {
            let mut real = context
                .host
                .paths
                .resolve(&config::in_home(pattern, &context.host.home))
                .path
                .into_os_string();
            real.push(if pattern.ends_with('/') { "/*" } else { "" });
            let anywhere = format!("*/{pattern}{}", if pattern.ends_with('/') { "*" } else { "" });
            let pattern = if pattern.starts_with(['/', '~']) {
                real.as_encoded_bytes()
            } else {
                anywhere.as_bytes()
            };
            glob_matches(pattern, git_dir.as_os_str().as_encoded_bytes())
        });
        if applies || setting.key == "include.path" {
            all.extend(with_includes(
                context,
                &file.with_file_name(setting.path(&context.host.home)),
                git_dir,
                depth + 1,
            ));
        } else {
            all.push(setting);
        }
    }
    all
}

/// Reads a settings file of the user's. Dotfiles often live in a repository that has been a
/// project, so such a file is read, unless a link that a jail could have made leads elsewhere.
fn read_own(context: &Context, file: &Path) -> Option<String> {
    let file = Some(file).filter(|file| file.is_absolute() && context.host.paths.exists(file))?;
    read_text(&context.taint.follow(file).ok()?).ok()
}

/// Returns the files for the jail's home. `masked` are the files that git must not stage as it sees them.
pub fn configure(
    context: &Context,
    view: &mut View,
    grants: &mut Grants,
    git_dir: &Path,
    scan: &Scan,
    mut settings: Vec<Setting>,
    masked: &[PathBuf],
) -> SettingsFiles {
    let is_signing = |setting: &Setting| setting.is_among(SIGNING) && setting.is_on();
    let is_protected =
        |path| grants.rules.decide(path).is_some_and(|rule| rule.access == Access::Protect);
    let mut signs = settings.iter().any(is_signing) && !scan.git_dirs.is_empty();
    for found in
        scan.found.iter().filter(|found| found.kind == Kind::GitConfig && is_protected(&found.path))
    {
        let own = config::read(&found.path).unwrap_or_default();
        signs |= own.iter().any(is_signing);
        let clean = without_secrets(
            own.iter().filter(|setting| !is_signing(setting) && !setting.is_among(DROPPED)),
        );
        if clean != own {
            view.cover(&found.path, config::write(&clean).into());
        }
    }
    if signs {
        grants
            .notices
            .push("commits made in the jail are not signed, as your key stays outside".into());
    }
    let excludes = settings
        .iter()
        .rfind(|setting| setting.key == "core.excludesfile")
        .map(|setting| setting.path(&context.host.home));
    let excludes = excludes.or_else(|| {
        expand("${XDG_CONFIG_HOME:-~/.config}/git/ignore", &context.host.variables).ok()
    });
    // This file is copied unfiltered, so no jail may have been able to write or redirect it.
    let excludes = excludes.and_then(|file| read_text(&context.taint.trusted(&file)?).ok());
    settings = without_secrets(settings.iter().filter(|setting| setting.is_among(CARRIED)));

    let mut own: Vec<_> = UNTRACKED.iter().map(|(key, value)| Setting::new(key, value)).collect();
    if !masked.is_empty() {
        let relative =
            masked.iter().filter_map(|path| path.strip_prefix(&context.workspace.source).ok());
        let lines: String = relative
            .map(|path| {
                format!("/{} filter=agent-sandbox\n", escaped(path).to_string().replace(' ', "?"))
            })
            .collect();
        view.put(format!("{OWN_DIR}/gitattributes"), Node::Generated(lines.into()));
        own.push(Setting::new("core.attributesfile", &format!("{OWN_DIR}/gitattributes")));
        own.push(Setting::new(
            "filter.agent-sandbox.clean",
            "git cat-file blob :%f 2>/dev/null || cat",
        ));
    }
    if settings.is_empty() && scan.git_dirs.is_empty() {
        return Vec::new();
    }
    view.put(format!("{OWN_DIR}/gitconfig"), Node::Generated(config::write(&own).into()));
    // Only for this repository: others that the jail makes, as in a test suite, behave as usual.
    let pattern = git_dir.to_string_lossy().replace(['[', ']', '\\'], "?");
    for ending in ["", "/"] {
        settings.push(Setting::new(
            &format!("includeif.gitdir:{pattern}{ending}.path"),
            &format!("{OWN_DIR}/gitconfig"),
        ));
    }
    let ignore = excludes.map(|text| (context.home.join(".config/git/ignore"), text.into()));
    [(context.home.join(".gitconfig"), config::write(&settings).into())]
        .into_iter()
        .chain(ignore)
        .collect()
}

fn without_secrets<'a>(settings: impl Iterator<Item = &'a Setting>) -> Vec<Setting> {
    let cleaned = settings
        .map(|setting| Setting { key: setting.key.clone(), value: without_logins(&setting.value) });
    let is_clean = |Setting { key, value }: &Setting| {
        *key == without_logins(key)
            && !is_secret_value(key.as_bytes())
            && !is_secret_value(value.as_bytes())
    };
    cleaned.filter(is_clean).collect()
}
