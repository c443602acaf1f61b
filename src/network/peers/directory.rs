//! How the supervisors of one project find each other: a file for each, in the state directory.
//!
//! The file's name says who and where the supervisor is, so one listing finds them all. Its content
//! is the key that a caller must have. No jail sees these files.

use std::{
    fs, io,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
};

use super::handshake::Key;
use crate::{
    host::{node_name, paths::project_id},
    sys::{dir::Dir, random, read::paths_in},
};

/// The first field of each name. It stands for the handshake too.
const VERSION: &str = "1";

/// A jail, as the others see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The same for a jail and the jobs that come from it.
    family: String,
    /// `None` for a jail that the user started.
    pub job: Option<u32>,
    /// Whether `slurm.scope` keeps it to its own family.
    is_apart: bool,
    pub host: String,
    /// The first is that of `host`.
    pub addresses: Vec<Ipv4Addr>,
}

impl Member {
    pub fn new(job_dir: &Path, job: Option<u32>, is_apart: bool, addresses: Vec<Ipv4Addr>) -> Self {
        // The id ends in a hash of the path.
        let id = project_id(job_dir.file_name().unwrap_or_default().as_ref());
        let family = id.rsplit('-').next().unwrap_or_default().into();
        let host = node_name().to_ascii_lowercase().replace([',', '/'], "-");
        Self { family, job, is_apart, host, addresses }
    }

    /// It is the same both ways. Two jails that the user started have nothing to say to each other.
    pub fn may_reach(&self, other: &Self) -> bool {
        (self.job.is_some() || other.job.is_some())
            && (self.family == other.family || !(self.is_apart || other.is_apart))
    }

    /// Lower for the one that a connection is likelier to be meant for.
    pub fn distance(&self, other: &Self) -> impl Ord + use<> {
        (self.job != other.job, self.family != other.family)
    }

    /// Whether `name` is the host's, with its domain or without.
    pub fn is_named(&self, name: &str) -> bool {
        self.host == name || self.short_name() == name
    }

    pub fn short_name(&self) -> &str {
        self.host.split('.').next().unwrap_or_default()
    }
}

/// A supervisor that takes calls, unless it was killed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub member: Member,
    pub port: u16,
    /// Tells it from an earlier one with the same port.
    pub id: u32,
}

impl Peer {
    fn file_name(&self) -> String {
        let Self { member: Member { family, job, is_apart, host, addresses }, port, id } = self;
        let job = job.map(|job| job.to_string()).unwrap_or_default();
        let addresses = addresses.iter().map(|address| format!("{:x}", address.to_bits()));
        let addresses = Vec::from_iter(addresses).join("+");
        format!("{VERSION},{family},{job},{is_apart},{host},{addresses},{port},{id}")
    }

    fn parse(name: &str) -> Option<Self> {
        let [VERSION, family, job, is_apart, host, addresses, port, id] =
            Vec::from_iter(name.split(','))[..]
        else {
            return None;
        };
        let address = |hex| u32::from_str_radix(hex, 16).ok().map(Ipv4Addr::from_bits);
        let member = Member {
            family: family.into(),
            job: if job.is_empty() { None } else { Some(job.parse().ok()?) },
            is_apart: is_apart.parse().ok()?,
            host: host.into(),
            addresses: addresses.split('+').map(address).collect::<Option<_>>()?,
        };
        Some(Self { member, port: port.parse().ok()?, id: id.parse().ok()? })
    }
}

pub struct Directory {
    path: PathBuf,
    pub own: Member,
    id: u32,
}

/// Our own file, which is removed when this is dropped.
pub struct Entry {
    path: PathBuf,
    pub key: Key,
}

impl Drop for Entry {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Directory {
    pub fn new(path: PathBuf, own: Member) -> Self {
        Self { path, own, id: random().map_or(std::process::id(), u32::from_ne_bytes) }
    }

    pub fn enter(&self, port: u16) -> io::Result<Entry> {
        let dir = Dir::create(&self.path)?;
        // A supervisor that was killed has left its file. Only on its own host is that certain.
        for peer in self.others().iter().filter(|peer| peer.member.host == self.own.host) {
            if peer.port == port || TcpListener::bind((Ipv4Addr::UNSPECIFIED, peer.port)).is_ok() {
                dir.remove(peer.file_name().as_ref()).ok();
            }
        }
        let (name, key) =
            (Peer { member: self.own.clone(), port, id: self.id }.file_name(), random()?);
        dir.write(name.as_ref(), &key, 0o600)?;
        Ok(Entry { path: self.path.join(name), key })
    }

    /// Opens the directory by its path each time, since that makes NFS ask whether it has changed.
    pub fn others(&self) -> Vec<Peer> {
        let peers =
            paths_in(&self.path).filter_map(|path| Peer::parse(path.file_name()?.to_str()?));
        peers.filter(|peer| peer.id != self.id).collect()
    }

    /// Whether a jail of this project has ever used Slurm.
    pub fn exists(&self) -> bool {
        self.path.is_dir()
    }

    pub fn reachable(&self) -> Vec<Peer> {
        self.others().into_iter().filter(|peer| self.own.may_reach(&peer.member)).collect()
    }

    pub fn key_of(&self, peer: &Peer) -> io::Result<Key> {
        let content = fs::read(self.path.join(peer.file_name()))?;
        content.try_into().map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(jail: &str, job: Option<u32>, is_apart: bool) -> Member {
        Member::new(jail.as_ref(), job, is_apart, vec![Ipv4Addr::BROADCAST; 8])
    }

    #[test]
    fn either_ends_scope_keeps_other_jails_jobs_away() {
        let reaches = |one: Member, other: Member| {
            assert_eq!(one.may_reach(&other), other.may_reach(&one));
            one.may_reach(&other)
        };
        assert!(reaches(member("a", None, true), member("a", Some(1), true)));
        assert!(reaches(member("a", None, false), member("b", Some(1), false)));
        assert!(!reaches(member("a", None, true), member("b", Some(1), false)));
        assert!(!reaches(member("a", None, false), member("b", None, false)));
    }

    #[test]
    fn the_longest_entry_is_found_until_it_is_dropped_or_its_port_is_free() {
        let top = tempfile::tempdir().unwrap();
        let longest =
            Member { host: "h".repeat(64), ..member(&"j".repeat(99), Some(u32::MAX), false) };
        let [one, other] = [(); 2].map(|()| Directory::new(top.path().into(), longest.clone()));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let entry = one.enter(port).unwrap();
        drop(other.enter(1).unwrap());
        assert_eq!(one.others(), []);
        let [peer] = &other.others()[..] else { panic!("not found") };
        assert_eq!((&peer.member, other.key_of(peer).unwrap()), (&longest, entry.key));
        let _successor = other.enter(port).unwrap();
        assert_eq!(other.others(), []);
    }
}
