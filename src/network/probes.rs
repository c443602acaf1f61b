//! Tells an agent's own look-up of a host at its start from the same look-up in the user's work.
//!
//! Agents ask a forge for their news and catalogues. To silence that host would silence the refusal
//! of a `git fetch` too, so the process that asks is looked at. This only decides whether a refusal
//! is shown: a jail that poses as its agent gains nothing else.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    policy::{
        Policy,
        agent::Probe,
        hosts::{HostName, RemoteHost},
        wildcard::matches_any,
    },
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
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    searches: usize,
    /// By host: when it was first probed, and the port that asked last.
    probed: BTreeMap<String, (Instant, u16)>,
}

impl Probes {
    /// Those of the agent that `command` starts.
    pub fn of(policy: &Policy, command: &[OsString]) -> Self {
        let name = command.first().and_then(|program| Path::new(program).file_name());
        let is_given = |word: &String| command.iter().any(|given| **word == *given);
        let agents = policy
            .agents
            .iter()
            .filter(|agent| agent.commands.iter().any(|own| Some(own.as_ref()) == name));
        let probes = agents.flat_map(|agent| &agent.probes);
        let expected = probes.filter(|probe| !probe.unless.iter().any(is_given)).cloned().collect();
        Self { expected, seen: Mutex::default() }
    }

    /// Whether a query for `host` from this UDP port of the jail is the agent's first own one.
    pub fn includes(&self, host: &RemoteHost, port: u16) -> bool {
        let is_host = |probe: &&Probe| {
            probe.host.parse::<HostName>().is_ok_and(|name| RemoteHost::Name(name) == *host)
        };
        let Some(probe) = self.expected.iter().find(is_host) else { return false };
        let seen = &mut *lock(&self.seen);
        let earlier = seen.probed.get(&probe.host).copied();
        match earlier {
            Some((first, _)) if first.elapsed() > ONE_LOOK_UP && probe.once => return false,
            // The client may have closed its socket after the first answer.
            Some((_, last)) if last == port => return true,
            _ if seen.searches == MOST_SEARCHES => return false,
            _ => seen.searches += 1,
        }
        let is_probe = descendants().into_iter().any(|process| {
            matches_any(&probe.by, command_line(process)) && has_udp_port(process, port)
        });
        if is_probe {
            let first = earlier.map_or_else(Instant::now, |(first, _)| first);
            seen.probed.insert(probe.host.clone(), (first, port));
        }
        is_probe
    }
}

fn read(process: u32, file: &str) -> String {
    let content = fs::File::open(format!("/proc/{process}/{file}"))
        .and_then(|file| read_bounded(file, 1 << 20));
    String::from_utf8_lossy(&content.unwrap_or_default()).into_owned()
}

/// The processes below this one.
fn descendants() -> Vec<u32> {
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    for process in
        paths_in("/proc".as_ref()).filter_map(|path| path.file_name()?.to_str()?.parse().ok())
    {
        // The state and the parent follow the name, which may itself hold any character.
        let stat = read(process, "stat");
        let parent = stat.rsplit(')').next().and_then(|rest| rest.split(' ').nth(2)?.parse().ok());
        children.entry(parent.unwrap_or(0)).or_default().push(process);
    }
    let (mut found, mut pending) = (Vec::new(), vec![std::process::id()]);
    while let Some(process) = pending.pop() {
        let below = children.remove(&process).unwrap_or_default();
        found.extend(&below);
        pending.extend(below);
    }
    found
}

/// The program's base name and its arguments, with a space after each.
fn command_line(process: u32) -> String {
    let words = read(process, "cmdline");
    let (program, arguments) = words.split_once('\0').unwrap_or((&words, ""));
    format!("{} {}", program.rsplit('/').next().unwrap_or(program), arguments.replace('\0', " "))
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
