//! The `hide` and `protect` rules that one mount cannot keep: patterns, missing paths and links.
//!
//! What a pattern matches now becomes an ordinary rule. The rest is left to the guard's check at
//! exit, since we make no mount point in the user's directories.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use super::{context::Context, error::PlanError, grants::Grants, node_dirs::with_job_dirs};
use crate::{
    host::mounts::Alias,
    policy::{
        files::{Access, FileRule, FileRules},
        path_pattern::PatternRule,
    },
    text::{escaped, quoted},
    workspace::guard::{
        pattern_search::{
            Area, Exposure, MAX_ENTRIES, MAX_MATCHES, SearchResult, Unlisted, search,
        },
        rule_check::Restrictions,
    },
};

/// Adds a rule for each path in the jail's view that a pattern matches.
/// Returns the links that were followed.
pub(super) fn add_matches(
    context: &Context,
    grants: &mut Grants,
    aliases: &[Alias],
) -> Result<BTreeMap<PathBuf, PathBuf>, PlanError> {
    let patterns = &context.policy.patterns;
    if patterns.is_empty() {
        return Ok(BTreeMap::new());
    }
    let in_view =
        |grants: &Grants| exposed(&with_job_dirs(context, &grants.rules), grants, aliases);
    let SearchResult { matches, followed, unlisted, cut_short } =
        search(&context.host.paths, &in_view(grants), patterns);
    if let Some(rule) = cut_short.map(|index| &patterns[index]) {
        let problem = format!(
            "needs more than {MAX_ENTRIES} names read, or has more than {MAX_MATCHES} matches; start it at a deeper directory, or name a directory in its place"
        );
        return Err(PlanError::rule(&rule.source, &rule.text(), problem));
    }
    for found in &matches {
        let PatternRule { access, source, .. } = &patterns[found.rule];
        for path in BTreeSet::from([&found.name, &found.target]) {
            grants.rules.add(FileRule::new(*access, path, source.clone()));
        }
        let project = &context.workspace.at;
        let is_hidden = || grants.rules.decide(project).is_some_and(|it| it.access == Access::Hide);
        if project.starts_with(&found.target) && is_hidden() {
            let problem = "matches, which hides the project; narrow the rule, or work elsewhere";
            return Err(PlanError::rule(source, &found.name, problem));
        }
    }
    // Again, as a directory that is hidden by now needs no listing.
    let area = in_view(grants);
    if let Some(Unlisted { rule, dir, error }) =
        unlisted.iter().find(|unlisted| could_hold_matches(context, &area, patterns, unlisted))
    {
        let problem = format!(
            "cannot be searched for in {} ({error}); make that readable, grant less, or add --hide {}",
            escaped(dir),
            quoted(dir)
        );
        return Err(PlanError::rule(&patterns[*rule].source, &patterns[*rule].text(), problem));
    }
    for (index, rule) in patterns.iter().enumerate() {
        if !rule.optional && matches.iter().all(|found| found.rule != index) {
            let (source, pattern) = (&rule.source, rule.text());
            let notice =
                format!("{source}: {} matches nothing that the jail sees", escaped(&pattern));
            grants.notices.push(notice);
        }
    }
    Ok(followed)
}

/// Whether the jail could reach a name in a directory that we could not list.
fn could_hold_matches(
    context: &Context,
    area: &Area,
    patterns: &[PatternRule],
    Unlisted { rule, dir, error }: &Unlisted,
) -> bool {
    let exposure = area.exposure(dir);
    let only_protects = patterns[*rule].access == Access::Protect
        && patterns.iter().all(|other| other.access == Access::Protect);
    if exposure == Exposure::None || (exposure == Exposure::Read && only_protects) {
        return false;
    }
    let is_own =
        context.host.paths.entry(dir).is_ok_and(|entry| entry.uid == context.identity.outside.uid);
    error.kind() != ErrorKind::PermissionDenied
        || rustix::fs::access(dir, rustix::fs::Access::EXEC_OK).is_ok()
        // The jail can change the mode.
        || (is_own && exposure == Exposure::Write)
        // On NFS, root is shut out of places that the jail's user can enter.
        || context.identity.works_for().is_some()
}

/// What the jail can do where, under every name that the host's mounts give to a grant.
fn exposed(rules: &FileRules, grants: &Grants, aliases: &[Alias]) -> Area {
    let mut rules = rules.clone();
    grants.moved.iter().for_each(|rule| rules.add(rule.clone()));
    let other_names: Vec<_> = aliases
        .iter()
        .filter_map(|alias| Some((alias, rules.decide(&alias.path)?)))
        .filter(|(_, rule)| rule.access != Access::Hide)
        .map(|(alias, rule)| {
            let access = if rule.access == Access::Write { Access::Write } else { Access::Read };
            FileRule::new(access, &alias.other, rule.source.clone())
        })
        .collect();
    other_names.into_iter().for_each(|rule| rules.add(rule));
    let mut area = Area::default();
    for (path, _) in rules.below("/".as_ref()) {
        let exposure = match rules.decide(path).map(|rule| rule.access) {
            None | Some(Access::Hide) => Exposure::None,
            Some(Access::Write) => Exposure::Write,
            Some(_) => Exposure::Read,
        };
        area.places.insert(path.into(), exposure);
    }
    area.grant_links = grants.links.iter().map(|link| link.path.clone()).collect();
    area
}

/// Call it when all rules are known. `followed` are the links that [`add_matches`] returned.
/// Also returns the `protect` rules whose path is missing, where the jail could make it.
pub(super) fn for_exit_check(
    context: &Context,
    grants: &Grants,
    aliases: &[Alias],
    mut followed: BTreeMap<PathBuf, PathBuf>,
) -> (Restrictions, Vec<FileRule>) {
    let Context { host, policy, .. } = context;
    let is_written = |rule: &&FileRule| rule.access.restricts() && !rule.source.is_built_in();
    if policy.patterns.is_empty() && !policy.files.iter().any(|rule| is_written(&rule)) {
        return Default::default();
    }
    let area = writable(context, exposed(&grants.rules, grants, aliases));
    let is_writable = |path: &Path| area.exposure(path) == Exposure::Write;
    let mut rules = policy.patterns.clone();
    let mut missing = Vec::new();
    for rule in policy.files.iter().filter(is_written) {
        let FileRule { access, path, source, .. } = rule;
        let real = host.paths.resolve(path);
        let places = real.links.iter().map(|link| &link.path).chain([&real.path]);
        if !places.filter_map(|path| path.parent()).any(is_writable) && !is_writable(&real.path) {
            continue;
        }
        if *access == Access::Protect && is_writable(&real.path) {
            missing.push(rule.clone());
        }
        followed.extend(real.links.into_iter().map(|link| (link.path, link.target)));
        let (base, glob, source) = (path.clone(), PathBuf::new(), source.clone());
        rules.push(PatternRule { access: *access, base, glob, optional: true, source });
    }
    followed.retain(|path, _| is_writable(path));
    let is_protected = |path: &&PathBuf| {
        grants.rules.over(path).any(|rule| {
            rule.path == **path && rule.access == Access::Protect && !rule.source.is_built_in()
        })
    };
    let protected_links = followed.keys().filter(is_protected).cloned().collect();
    (Restrictions { rules, area, links: followed, protected_links }, missing)
}

/// Reduces an area to the writable trees, less what is mounted in them.
fn writable(context: &Context, all: Area) -> Area {
    let mut area = Area { grant_links: all.grant_links, ..Area::default() };
    // Parents come first, so `area` already knows what is above each path.
    for (path, &exposure) in all.places.iter() {
        let is_mounted = || match context.host.paths.entry(path) {
            Ok(entry) => !entry.kind.is_symlink(),
            Err(errno) => errno == Errno::ACCESS,
        };
        if exposure == Exposure::Write {
            area.places.insert(path.into(), Exposure::Write);
        } else if area.exposure(path) == Exposure::Write && is_mounted() {
            area.places.insert(path.into(), Exposure::None);
        }
    }
    area
}
