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
        payload::context::{BASE_VARIABLES, JobContext},
        variables::OsBytes,
    },
};

/// What a broker is told by its supervisor.
#[derive(Deserialize, Serialize)]
pub struct BrokerConfig {
    pub context: JobContext,
    /// Secrets that the user passed into the jail. Slurm would store them.
    pub passed_secrets: Vec<OsBytes>,
}

impl BrokerConfig {
    /// `mark` is that of the job that this jail belongs to, if it does.
    pub fn new(
        host: &Host,
        policy: &Policy,
        plan: &Plan,
        id: &str,
        job_dir: Option<&Path>,
    ) -> Self {
        let is_secret = |name: &OsStr, value: &OsStr| {
            let is_brokered =
                policy.secrets.iter().any(|rule| rule.variables.iter().any(|own| **own == *name));
            is_brokered
                || is_secret_name(name.as_encoded_bytes())
                || is_secret_value(value.as_encoded_bytes())
        };
        let set = policy.env.settings().map(|(name, setting)| (name, &setting.value));
        let passed_secrets = host.variables.iter().chain(set).filter(|(name, value)| {
            is_secret(name, value) && plan.command.environment.get(*name) == Some(value)
        });
        // What the jail did not get, for whatever reason, stays out too. A proxy is the supervisor's own.
        let is_kept = |name: &OsStr| {
            plan.command.environment.contains_key(name)
                || ["XDG_", "_PROXY"]
                    .iter()
                    .any(|part| name.to_string_lossy().to_uppercase().contains(part))
        };
        let context = JobContext {
            policy: policy.clone(),
            project: plan.project.clone(),
            variables: host
                .variables
                .iter()
                .filter(|(name, value)| {
                    !is_secret(name, value)
                        && (is_kept(name) || BASE_VARIABLES.iter().any(|base| *name == base))
                })
                .collect(),
            clients: plan.slurm.clone().unwrap_or_default(),
            job_dir: job_dir.map_or_else(
                || plan.state_dir.join(&plan.storage.project).join("slurm").join(id),
                Into::into,
            ),
        };
        Self {
            context,
            passed_secrets: passed_secrets.map(|(_, value)| OsBytes::new(value)).collect(),
        }
    }
}
