//! The options that shape a policy. They are its last layer.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use super::{ConfigError, merge::Merger};
use crate::{
    host::paths::rebased,
    policy::{
        Filter,
        files::{Access, FileRule},
        hosts::parse_port,
        network::{Effect, Mode, Published},
        source::{Source, Sourced},
    },
};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Add a profile to the one that the command's name picks
    #[arg(short, long, value_name = "NAME", help_heading = "Policy")]
    pub profile: Vec<String>,
    /// Add the rules in a file
    #[arg(short, long, value_name = "FILE", help_heading = "Policy")]
    pub config: Vec<PathBuf>,

    /// The directory to work in [default: the enclosing git work tree, or the current directory]
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    pub project_dir: Option<PathBuf>,
    /// Show a path, read-only
    #[arg(short, long, value_name = "PATH", help_heading = "Files")]
    pub read: Vec<PathBuf>,
    /// Show a path, writable
    #[arg(short, long, value_name = "PATH", help_heading = "Files")]
    pub write: Vec<PathBuf>,
    /// Keep a path out
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    pub hide: Vec<PathBuf>,
    /// Make a path read-only inside a writable one
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    pub protect: Vec<PathBuf>,
    /// Allow connecting to a Unix socket of the host
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    pub socket: Vec<PathBuf>,
    /// Show a device
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    pub device: Vec<PathBuf>,

    /// Pass a variable in, even if it looks secret, or set it
    #[arg(short, long, value_name = "NAME[=VALUE]", help_heading = "Environment")]
    pub env: Vec<OsString>,
    /// Keep a variable's value outside, and put it into requests to these hosts only
    #[arg(long, value_name = "NAME=HOST[,HOST]", help_heading = "Environment")]
    pub secret: Vec<String>,

    /// What the network is [default: allowlist]
    #[arg(long, value_name = "MODE", help_heading = "Network")]
    pub network: Option<Mode>,
    /// Allow a host: name, *.name, address, CIDR, * or @preset, with :PORT unless it is 80 or 443
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    pub allow: Vec<String>,
    /// Refuse a host
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    pub deny: Vec<String>,
    /// Open all public hosts for this run, then print the rules that it needed
    #[arg(long, help_heading = "Network")]
    pub learn: bool,
    /// Show a port of the jail on the host's loopback, to you alone
    #[arg(long, value_name = "[HOST_PORT:]PORT", help_heading = "Network")]
    pub publish: Vec<Published>,
    /// Show a port of the host's loopback in the jail
    #[arg(long, value_name = "PORT", value_parser = parse_port, help_heading = "Network")]
    pub host_port: Vec<u16>,

    /// The system call filter [default: default]
    #[arg(long, value_name = "FILTER", help_heading = "System calls")]
    pub seccomp: Option<Filter>,
    /// Allow user namespaces inside, for sandboxes of the command's own
    #[arg(long, help_heading = "System calls")]
    pub nested: bool,
}

fn by<T>(option: &str, value: T) -> Sourced<T> {
    Sourced { value, source: Source::user(option) }
}

impl Options {
    pub(super) fn apply(&self, merger: &mut Merger) -> Result<(), ConfigError> {
        self.apply_files(merger);
        for word in &self.env {
            let source = Source::user("--env");
            let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=');
            let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
            match parts.next() {
                Some(value) => {
                    merger.set_variable(&name, OsStr::from_bytes(value).into(), source)?
                }
                None => merger.add_variable_rule(&name, false, source)?,
            }
        }
        for word in &self.secret {
            let source = Source::user("--secret");
            let (name, hosts) = word.split_once('=').ok_or_else(|| {
                ConfigError::at(
                    &source,
                    "write the variable's name and its hosts, as in GH_TOKEN=api.github.com",
                )
            })?;
            hosts
                .split(',')
                .try_for_each(|host| merger.add_secret_host(name, host, source.clone()))?;
        }
        for (option, effect, rules) in
            [("--allow", Effect::Allow, &self.allow), ("--deny", Effect::Deny, &self.deny)]
        {
            for rule in rules.iter().flat_map(|rules| rules.split(',')) {
                merger.add_host_rule(rule, effect, Source::user(option));
            }
        }
        let policy = &mut merger.policy;
        policy.network.learn = self.learn;
        policy.network.publish.extend(self.publish.iter().map(|&ports| by("--publish", ports)));
        policy
            .network
            .host_ports
            .extend(self.host_port.iter().map(|&port| by("--host-port", port)));
        if let Some(mode) = self.network {
            policy.network.mode = by("--network", mode);
        }
        if let Some(filter) = self.seccomp {
            policy.filter = by("--seccomp", filter);
        }
        if self.nested {
            policy.nested = by("--nested", true);
        }
        Ok(())
    }

    fn apply_files(&self, merger: &mut Merger) {
        let host = merger.host;
        for (access, paths) in [
            (Access::Read, &self.read),
            (Access::Write, &self.write),
            (Access::Hide, &self.hide),
            (Access::Protect, &self.protect),
            (Access::Socket, &self.socket),
            (Access::Device, &self.device),
        ] {
            for path in paths {
                // Shells leave the `~` of `--read=~/data` alone.
                let path = rebased(path, "~".as_ref(), &host.home)
                    .unwrap_or_else(|| host.directory.join(path));
                let source = Source::user(&format!("--{}", access.word()));
                merger.policy.files.push(FileRule::new(access, path, source));
            }
        }
    }
}
