//! Tells an agent's own look-up of a host at its start from the same look-up in the user's work.
//!
//! Agents ask a forge for their news and catalogues. To silence that host would silence the refusal
//! of a `git fetch` too, so the process that asks is looked at. This only decides whether a refusal
//! is shown: a jail that poses as its agent gains nothing else.

use std::{
    collections::BTreeMap,
    fs,
    iter::successors,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    policy::{Policy, agent::Probe, hosts::RemoteHost, wildcard::matches_any},
    sys::{
        lock,
        read::{paths_in, read_bounded},
    },
};

/// A jail chooses how often it asks, and each search reads the host's list of processes.
const MOST_SEARCHES: usize = 64;
/// The queries of one look-up, for each kind of address and each name server, lie within this.
const ONE_LOOK_UP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Probes {
    expected: Vec<Probe>,
    /// The base names of the agents' programs.
    commands: Vec<String>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    searches: usize,
    /// By host: the port that probed it last, and when.
    last: BTreeMap<String, (u16, Instant)>,
    /// By the probe's place in the list and the agent's process: when that first made it.
    first: BTreeMap<(usize, u32), Instant>,
}

impl Probes {
    /// Those of the policy's agents, be one the command or started from a shell inside.
    pub fn of(policy: &Policy) -> Self {
        let agents = || policy.agents.iter();
        Self {
            expected: agents().flat_map(|agent| agent.probes.clone()).collect(),
            commands: agents().flat_map(|agent| agent.commands.clone()).collect(),
            seen: Mutex::default(),
        }
    }

    /// Whether a query for `host` from this UDP port of the jail is an agent's own.
    pub fn includes(&self, host: &RemoteHost, port: u16) -> bool {
        let (seen, name) = (&mut *lock(&self.seen), host.to_string());
        // The client may have closed its socket after the first answer.
        if seen.last.get(&name).is_some_and(|&(last, at)| last == port && is_recent(at)) {
            return true;
        }
        let is_expected = self.expected.iter().any(|probe| matches_any(&[&probe.host], &name));
        if !is_expected || seen.searches == MOST_SEARCHES {
            return false;
        }
        seen.searches += 1;
        let Some((place, agent)) = self.find(&name, port) else { return false };
        let first = *seen.first.entry((place, agent)).or_insert_with(Instant::now);
        let is_probe = !self.expected[place].once || is_recent(first);
        if is_probe {
            seen.last.insert(name, (port, Instant::now()));
        }
        is_probe
    }

    /// The place of the probe that fits the process with this UDP port, and the agent's process.
    fn find(&self, host: &str, port: u16) -> Option<(usize, u32)> {
        let parents = descendants();
        parents.keys().find_map(|&asker| {
            let line = words(asker).join(" ") + " ";
            let (place, probe) = self.expected.iter().enumerate().find(|(_, probe)| {
                matches_any(&[&probe.host], host) && matches_any(&probe.by, &line)
            })?;
            let is_agent = |process: &u32| {
                words(*process).first().is_some_and(|name| self.commands.contains(name))
            };
            let mut lineage = successors(Some(asker), |process| parents.get(process).copied());
            let agent = lineage.find(is_agent).unwrap_or(asker);
            let does_probe = !words(agent).iter().any(|word| probe.unless.contains(word));
            (does_probe && has_udp_port(asker, port)).then_some((place, agent))
        })
    }
}

fn is_recent(time: Instant) -> bool {
    time.elapsed() <= ONE_LOOK_UP
}

fn read(process: u32, file: &str) -> String {
    let content = fs::File::open(format!("/proc/{process}/{file}"))
        .and_then(|file| read_bounded(file, 1 << 20));
    String::from_utf8_lossy(&content.unwrap_or_default()).into_owned()
}

/// The processes below this one, each with its parent.
fn descendants() -> BTreeMap<u32, u32> {
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    for process in
        paths_in("/proc".as_ref()).filter_map(|path| path.file_name()?.to_str()?.parse().ok())
    {
        // The state and the parent follow the name, which may itself hold any character.
        let stat = read(process, "stat");
        let parent = stat.rsplit(')').next().and_then(|rest| rest.split(' ').nth(2)?.parse().ok());
        children.entry(parent.unwrap_or(0)).or_default().push(process);
    }
    let (mut found, mut pending) = (BTreeMap::new(), vec![std::process::id()]);
    while let Some(process) = pending.pop() {
        let below = children.remove(&process).unwrap_or_default();
        found.extend(below.iter().map(|&child| (child, process)));
        pending.extend(below);
    }
    found
}

/// The program's base name, and its arguments.
fn words(process: u32) -> Vec<String> {
    let line = read(process, "cmdline");
    let mut words = line.split_terminator('\0');
    let name = words.next().and_then(|program| program.rsplit('/').next());
    name.into_iter().chain(words).map(String::from).collect()
}

fn has_udp_port(process: u32, port: u16) -> bool {
    let (tables, ending) =
        (read(process, "net/udp") + &read(process, "net/udp6"), format!(":{port:04X}"));
    let sockets = tables.lines().filter_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        let inode = fields.get(9).filter(|_| fields[1].ends_with(&ending))?;
        Some(format!("socket:[{inode}]"))
    });
    let sockets = Vec::from_iter(sockets);
    let mut held = paths_in(format!("/proc/{process}/fd").as_ref()).flat_map(fs::read_link);
    held.any(|target| sockets.iter().any(|socket| target == Path::new(socket)))
}
