//! Makes the directories that a plan mounts from the state directory, and seeds agents' state.

use std::{fs::File, io, path::Path};

use super::Run;
use crate::{
    guard::finish_killed_runs,
    host::{Host, paths::Resolver, project::Project, reach::Reachable},
    jail::{Step, StepError},
    plan::{Plan, storage_for, view::Node},
    policy::{Policy, files::Access},
    state::{LAYOUT, copies, points, project_id, scratch::Scratch, seed::Seeding},
    sys::{dir::Dir, read::paths_in},
    text::shown,
};

/// What must be done on the host before it is planned for.
pub fn settle(host: &Host, policy: &Policy, project: &Project) -> Result<(), StepError> {
    finish_killed_runs(&policy.state_dir, &storage_for(host, policy, project));
    reserve(&host.paths, policy, &project.path)
}

/// Creates our own directories if the jail could otherwise create them: only what exists can be
/// covered.
fn reserve(paths: &Resolver, policy: &Policy, project: &Path) -> Result<(), StepError> {
    let grants = policy.files.iter().filter(|rule| rule.access == Access::Write);
    let writable: Vec<_> =
        grants.map(|rule| paths.resolve(&rule.path).path).chain([project.into()]).collect();
    for own in [&policy.config_dir, &policy.state_dir].map(|dir| paths.resolve(dir)) {
        if own.entry.is_err() && writable.iter().any(|top| own.path.starts_with(top)) {
            Dir::create(&own.path).step(format_args!("create {}", shown(&own.path)))?;
            // Or the plan would still take it for missing, and leave it uncovered.
            paths.forget();
        }
    }
    Ok(())
}

pub fn open(plan: &Plan) -> Result<Dir, StepError> {
    let open = || {
        let dir = Dir::create(&plan.state_dir)?;
        let ours = format!("{LAYOUT}\n");
        match dir.read("version".as_ref(), 64) {
            Ok(found) if found == ours.as_bytes() => {}
            Ok(_) => {
                return Err(io::Error::other(
                    "a newer agent-sandbox laid it out; upgrade this one",
                ));
            }
            // It may have been made by hand, open to others.
            Err(_) => {
                std::fs::set_permissions(
                    &plan.state_dir,
                    std::os::unix::fs::PermissionsExt::from_mode(0o700),
                )?;
                dir.write("version".as_ref(), ours.as_bytes(), 0o600)?;
            }
        }
        Ok(dir)
    };
    open().step(format_args!(
        "keep state in {} (`state_dir` or $XDG_STATE_HOME moves it)",
        shown(&plan.state_dir)
    ))
}

/// What a run has until it is dropped.
pub struct Held {
    _scratch: Option<Scratch>,
    _points: Option<File>,
}

/// Also returns what to tell the user.
pub fn prepare(run: &Run, state: &Dir) -> Result<(Held, Vec<String>), StepError> {
    let Run { plan, policy, .. } = run;
    let owner = plan.identity.works_for();
    let make = |path: &Path| {
        let parent = state.make_dir(path.iter().next().unwrap_or_default().as_ref())?;
        parent.creating_for(owner).make_dir(&path.iter().skip(1).collect::<std::path::PathBuf>())
    };
    let make =
        |path: &Path| make(path).step(format_args!("create {}", shown(&plan.state_dir.join(path))));
    // Its mere presence marks a tree as a place that a jail has written.
    let own = make(&plan.storage.project)?;
    for root in plan.guarded.scope.roots.iter().filter(|root| !root.starts_with(&plan.project)) {
        make(&Path::new("projects").join(project_id(root)))?;
    }
    for (_, node) in plan.view.iter() {
        if let Node::Private { source } | Node::Host { source, access: Access::Write } = node
            && !source.starts_with(plan.state_dir.join(&plan.storage.project).join("copies"))
            && let Ok(relative) = source.strip_prefix(&plan.state_dir)
        {
            make(relative)?;
        }
    }
    let _points = claim_points(plan, state, &own);
    let mut notices =
        copies::update(&own, "copied".as_ref(), &plan.copies).step("bring in your settings")?;
    for agent in policy.agents.iter().filter(|agent| !agent.seeds.is_empty()) {
        let (state, ledger) =
            (make(&plan.storage.agent(&agent.name))?, make(&plan.storage.ledger(&agent.name))?);
        notices.extend(
            seed(run, &agent.seeds, &state, &ledger)
                .step(format_args!("bring in {}'s settings", agent.name))?,
        );
    }
    for account in &run.broker.accounts {
        let (name, state) = (&account.name, plan.storage.agent(&account.name));
        if !account.place(&make(&state)?).step(format_args!("bring in {name}'s login"))? {
            let file = plan.state_dir.join(state).join(account.login.to.trim_start_matches("~/"));
            notices.push(format!(
                "{name} uses a login that was made in the jail; to use the host's, remove {}",
                shown(&file)
            ));
        }
    }
    let scratch = plan
        .scratch
        .as_ref()
        .map(|path| Scratch::create(path, owner).step(format_args!("create {}", shown(path))));
    let scratch = scratch.transpose()?;
    for (path, node) in &plan.made {
        make_in_place(path, node).step(format_args!("create {}", shown(path)))?;
    }
    Ok((Held { _scratch: scratch, _points }, notices))
}

fn claim_points(plan: &Plan, state: &Dir, own: &Dir) -> Option<File> {
    let private = Node::Private { source: plan.state_dir.join(plan.storage.home()) };
    let (home, _) = plan.view.iter().find(|(_, node)| **node == private)?;
    let below = plan
        .view
        .iter()
        .filter_map(|(path, _)| Some((path.strip_prefix(home).ok()?, path.parent()?)));
    let needed =
        below.filter(|(_, parent)| plan.view.holder(parent).0 == home).map(|(path, _)| path);
    let is_alone = || paths_in(&plan.state_dir.join(plan.storage.duties())).next().is_none();
    points::claim(own, &state.dir(&plan.storage.home()).ok()?, &needed.collect(), is_alone).ok()
}

/// A link that a jail left on the way is moved aside, never followed.
fn make_in_place(path: &Path, node: &Node) -> io::Result<()> {
    let (parent, name) = path
        .strip_prefix("/")
        .ok()
        .and_then(Path::parent)
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    let dir = Dir::open("/".as_ref())?.make_dir(parent)?;
    match node {
        Node::Link(target) => dir.make_link(name, target),
        Node::Generated(content) => dir.write(name.as_ref(), content, 0o600),
        _ => dir.make_dir(name.as_ref()).map(drop),
    }
}

fn seed(
    run: &Run,
    seeds: &[crate::policy::seed::Seed],
    state: &Dir,
    ledger: &Dir,
) -> io::Result<Vec<String>> {
    let Run { host, plan, policy, .. } = run;
    let reachable = Reachable::new(host, policy, &plan.project);
    let is_agent_state = |origin: &str| {
        policy.agents.iter().any(|agent| origin.ends_with(&format!("{}.toml", agent.name)))
    };
    let resolve = |path: &Path| {
        let real = host.paths.resolve(path);
        let is_hidden = plan.rules.over(&real.path).any(|rule| {
            rule.access == Access::Hide
                && !(rule.source.is_built_in() && is_agent_state(&rule.source.origin))
        });
        (real.entry.is_ok() && !is_hidden && reachable.planted(&real).is_none())
            .then_some(real.path)
    };
    let spelled =
        host.variable("PWD").map(Path::new).zip(host.directory.strip_prefix(&plan.project).ok());
    let spelled = spelled.and_then(|(pwd, below)| pwd.ancestors().nth(below.components().count()));
    let spelled = spelled
        .filter(|path| *path != plan.project && host.paths.resolve(path).path == plan.project);
    let project: Vec<_> = [plan.project.as_path()].into_iter().chain(spelled).collect();
    let seeding = Seeding {
        seeds,
        variables: &host.variables,
        project: &project,
        state,
        ledger,
        resolve: &resolve,
    };
    Ok(seeding.run()?.iter().map(|notice| shown(notice).to_string()).collect())
}
