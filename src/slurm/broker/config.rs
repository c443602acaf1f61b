//! What a supervisor tells its brokers.

use std::{ffi::OsStr, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    host::Host,
    plan::Plan,
    policy::{
        Policy,
        secrets::{is_secret_name, is_secret_value},
    },
    slurm::{
        payload::context::{BASE, Pin},
        variables::Bytes,
    },
};

/// What a broker is told by its supervisor.
#[derive(Deserialize, Serialize)]
pub struct Charge {
    pub pin: Pin,
    /// Secrets that the user passed into the jail. Slurm would store them.
    pub passed: Vec<Bytes>,
}

impl Charge {
    /// `mark` is that of the job that this jail belongs to, if it does.
    pub fn new(host: &Host, policy: &Policy, plan: &Plan, id: &str, mark: Option<&Path>) -> Self {
        let is_secret = |name: &OsStr, value: &OsStr| {
            let is_brokered =
                policy.secrets.iter().any(|rule| rule.variables.iter().any(|own| **own == *name));
            is_brokered
                || is_secret_name(name.as_encoded_bytes())
                || is_secret_value(value.as_encoded_bytes())
        };
        let set = policy.env.settings().map(|(name, setting)| (name, &setting.value));
        let passed = host.variables.iter().chain(set).filter(|(name, value)| {
            is_secret(name, value) && plan.command.environment.get(*name) == Some(value)
        });
        // What the jail did not get, for whatever reason, stays out too. A proxy is the supervisor's own.
        let is_kept = |name: &OsStr| {
            plan.command.environment.contains_key(name)
                || ["XDG_", "_PROXY"]
                    .iter()
                    .any(|part| name.to_string_lossy().to_uppercase().contains(part))
        };
        let pin = Pin {
            policy: policy.clone(),
            project: plan.project.clone(),
            variables: host
                .variables
                .iter()
                .filter(|(name, value)| {
                    !is_secret(name, value)
                        && (is_kept(name) || BASE.iter().any(|base| *name == base))
                })
                .collect(),
            clients: plan.slurm.clone().unwrap_or_default(),
            mark: mark.map_or_else(
                || plan.state_dir.join(&plan.storage.project).join("slurm").join(id),
                Into::into,
            ),
        };
        Self { pin, passed: passed.map(|(_, value)| Bytes::new(value)).collect() }
    }
}
