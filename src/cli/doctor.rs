//! `doctor`: starts real jails, and says what this host can enforce.

use std::fmt::Write;

use serde::Serialize;

use super::{
    output::{Outcome, print},
    script_jail::ScriptJail,
};
use crate::{
    config,
    host::{Host, namespace_settings, taint::Taint},
    plan::landlock_backend_gaps,
    policy::{limits::Limit, source::Sourced},
    supervisor::cgroup::Cgroup,
    sys::kernel::landlock_abi,
};

#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also start a short job, to try a compute node
    #[arg(long)]
    slurm: bool,
    /// Only print an AppArmor profile that lets this binary make user namespaces
    #[arg(long, exclusive = true)]
    apparmor: bool,
    /// Only print a seccomp profile for a Docker container that runs jails
    #[arg(long, exclusive = true)]
    docker_seccomp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Jails run, with less.
    Lacks,
    Fails,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
}

impl Doctor {
    pub fn run(&self) -> Outcome {
        if self.apparmor || self.docker_seccomp {
            print(&if self.apparmor {
                namespace_settings::apparmor_profile()
            } else {
                include_str!("../../packaging/docker-seccomp.json").into()
            })?;
            return Ok(0);
        }
        let host = Host::observe()?;
        let real = |name, options: &[&str], script, success: &str| {
            let outcome = ScriptJail { options, script, ..ScriptJail::default() }.run(&host);
            let status = if outcome.is_ok() { Status::Ok } else { Status::Fails };
            Check {
                name,
                status,
                detail: outcome.map_or_else(
                    |error| error.to_string(),
                    |output| format!("{success}{}", output.trim()),
                ),
            }
        };
        let mut checks =
            vec![real("jail", &["--network", "none"], "", "namespaces, mounts and seccomp work")];
        if checks[0].status == Status::Ok {
            checks.push(real("allowlist", &[], "", "the jail gets a network of its own"));
        } else {
            let gaps = String::from_iter(
                landlock_backend_gaps(landlock_abi()).map(|gap| format!("\n{gap}")),
            );
            checks.push(real(
                "landlock backend",
                &["--backend", "landlock", "--network", "none"],
                "",
                &format!("--backend landlock works, but:{gaps}"),
            ));
        }
        checks.extend(landlock());
        checks.push(cgroup(&host)?);
        if self.slurm {
            let script = "type srun >/dev/null && srun --quiet --time=2 --immediate=120 hostname";
            checks.push(real("compute node", &[], script, "a jailed task ran on "));
        }
        let mut out = String::new();
        for Check { name, status, detail } in &checks {
            writeln!(
                out,
                "{:<6}{name:<18}{}",
                format!("{status:?}").to_lowercase(),
                detail.replace("\n  ", "\n").replace('\n', &format!("\n{:24}", ""))
            )?;
        }
        let works = checks.iter().all(|check| check.status != Status::Fails);
        print(&if self.json {
            serde_json::to_string_pretty(
                &serde_json::json!({ "version": 1, "ok": works, "checks": checks }),
            )? + "\n"
        } else {
            out
        })?;
        Ok((!works).into())
    }
}

fn landlock() -> [Check; 3] {
    let abi = landlock_abi();
    let remedy = |linux| match abi {
        0 => format!("It needs Linux {linux}, with `landlock` in the boot option lsm=."),
        _ => format!("It needs Linux {linux}."),
    };
    [
        ("landlock-files", 2, "5.19", "a file that is given as stdin can be reopened for writing, and the mounts have no second layer"),
        ("landlock-scopes", 6, "6.12", "with --network host, the host's abstract sockets (X11, D-Bus) can be reached"),
        ("landlock-sockets", 9, "with Landlock ABI 9", "a Unix socket of the host in a granted directory can be connected to"),
    ]
    .map(|(name, needed, linux, gap)| match abi >= needed {
        true => Check { name, status: Status::Ok, detail: format!("ABI {abi}") },
        false => Check { name, status: Status::Lacks, detail: format!("Without it, {gap}.\n{}", remedy(linux)) },
    })
}

fn cgroup(host: &Host) -> Result<Check, config::error::ConfigError> {
    let wanted = [(Limit::Memory, 1 << 30), (Limit::Cpus, 1000), (Limit::Processes, 64)];
    let limits = wanted
        .into_iter()
        .map(|(limit, value)| (limit, Sourced { value, ..Sourced::default() }))
        .collect();
    let taint = Taint::new(host, &*config::load_settings(host)?, config::NO_PROJECT.as_ref());
    let held =
        Cgroup::make(host, &taint, &limits).map(|cgroup| cgroup.held.clone()).unwrap_or_default();
    let missing: Vec<_> = wanted
        .iter()
        .filter(|(limit, _)| !held.contains(limit))
        .map(|(limit, _)| limit.to_string())
        .collect();
    Ok(match missing.is_empty() {
        true => Check {
            name: "cgroup",
            status: Status::Ok,
            detail: "it holds memory, cpus and processes".into(),
        },
        false => Check {
            name: "cgroup",
            status: Status::Lacks,
            detail: format!(
                "Limits on {} are held by a watchdog or a CPU set, which are less exact.\n\
                 A cgroup needs cgroup v2 and a systemd login, with `Delegate=memory pids cpu` for user@.service.",
                missing.join(", ")
            ),
        },
    })
}
