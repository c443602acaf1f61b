//! Which names are those of the cluster's nodes. Slurm is asked once, at the first need.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Mutex, OnceLock},
};

use crate::{host::Host, policy::hosts::HostName, secrets::disclosure::SLURM_BASE, sys::lock};

pub struct NodeNames {
    /// Lists such as `n[1-4],gpu7`: the nodes of this job, and of the whole cluster.
    of_job: String,
    of_cluster: OnceLock<String>,
    sinfo: PathBuf,
    variables: Vec<(&'static str, OsString)>,
    /// The names that the jail has been told an address for.
    pub given: Mutex<BTreeMap<HostName, Ipv4Addr>>,
}

impl NodeNames {
    pub fn new(host: &Host, clients: &Path) -> Self {
        let variable = |&name| Some((name, host.variable(name)?.into()));
        Self {
            of_job: std::env::var("SLURM_JOB_NODELIST").unwrap_or_default().to_ascii_lowercase(),
            of_cluster: OnceLock::new(),
            sinfo: clients.join("sinfo"),
            variables: SLURM_BASE.iter().filter_map(variable).collect(),
            given: Mutex::default(),
        }
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<HostName> {
        lock(&self.given).iter().find(|(_, given)| **given == address).map(|(name, _)| name.clone())
    }

    pub fn includes(&self, name: &str) -> bool {
        is_in_list(name, &self.of_job)
            || is_in_list(name, self.of_cluster.get_or_init(|| self.ask_slurm()))
    }

    fn ask_slurm(&self) -> String {
        let output = Command::new(&self.sinfo)
            .args(["--all", "--noheader", "--format=%N"])
            .env_clear()
            .envs(self.variables.iter().cloned())
            .env("PATH", "/usr/bin:/bin")
            .current_dir("/")
            .stdin(Stdio::null())
            .output();
        let text = output.map(|output| output.stdout).unwrap_or_default();
        String::from_utf8_lossy(&text).trim().replace('\n', ",").to_ascii_lowercase()
    }
}

/// Whether one of Slurm's lists of hosts, such as `n[01-04,7],rack[1-2]gpu`, has this name.
fn is_in_list(name: &str, list: &str) -> bool {
    let mut is_in_brackets = false;
    let mut patterns = list.split(|character| {
        is_in_brackets = (is_in_brackets || character == '[') && character != ']';
        character == ',' && !is_in_brackets
    });
    patterns.any(|pattern| fits(name, pattern))
}

fn fits(name: &str, pattern: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('[') else { return name == pattern };
    let (Some(name), Some((ranges, rest))) = (name.strip_prefix(prefix), rest.split_once(']'))
    else {
        return false;
    };
    let digits = name.bytes().take_while(u8::is_ascii_digit).count();
    let is_listed =
        |number| ranges.split(',').any(|range| is_in_range(number, range) == Some(true));
    (1..=digits).any(|length| is_listed(&name[..length]) && fits(&name[length..], rest))
}

/// The numbers of a range are padded to the width of its first.
fn is_in_range(text: &str, range: &str) -> Option<bool> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (number, width): (u64, _) = (text.parse().ok()?, first.len());
    Some(
        (first.parse().ok()?..=last.parse().ok()?).contains(&number)
            && format!("{number:0width$}") == text,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_the_names_that_slurm_expands_it_to() {
        let has = |name| is_in_list(name, "n[08-11,7],login,r[1-2]g[9-10]x");
        assert!("n08 n11 n7 login r1g9x r2g10x".split(' ').all(has));
        assert!(!"n8 n12 n07 n008 n n08x log r3g9x r1g9 7".split(' ').any(has));
    }
}
