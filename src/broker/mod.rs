//! Holds the real keys and logins, of which a jail sees only placeholders.

mod authority;
mod headers;
mod locks;
pub mod login;
pub mod trust;
mod values;

use std::{
    ffi::OsString,
    io,
    path::Path,
    sync::{Arc, OnceLock},
};

use rustls::{ClientConfig, ServerConfig};

use crate::{
    host::{Host, reach::Reachable},
    plan::StandIns,
    policy::{
        Policy,
        credentials::{SecretRule, is_meant_for, placeholder},
        files::Access,
        hosts::{self, HostPattern},
        network::Mode,
        source::{Authority, Source},
    },
    text::shown,
};

pub use headers::Server;
use login::Account;
use trust::Trust;

/// A shorter value may turn up anywhere by chance.
const DISTINCT_LENGTH: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error("{}: the secret {}: {problem}", .rule, shown(.name))]
    Secret { rule: Source, name: String, problem: String },
    #[error("cannot make this run's certificate authority: {0}")]
    Authority(io::Error),
}

struct Key {
    rule: SecretRule,
    real: String,
    placeholder: String,
}

#[derive(Default)]
pub struct Broker {
    keys: Vec<Key>,
    pub accounts: Vec<Arc<Account>>,
    /// Keys that the user chose to pass in, which are therefore no stranger's.
    passed: Vec<String>,
    authority: Option<authority::Authority>,
    trust: Trust,
    client_config: OnceLock<Arc<ClientConfig>>,
}

impl Broker {
    /// Fetches the secrets. With `is_dry` no command is run for them.
    pub fn prepare(
        host: &Host,
        policy: &Policy,
        project: &Path,
        command: &[OsString],
        is_dry: bool,
    ) -> Result<(Self, StandIns), BrokerError> {
        let (mut broker, mut stand_ins) = (Self::default(), StandIns::default());
        let reachable = Reachable::new(host, policy, project);
        for rule in &policy.secrets {
            let refuse = |problem| BrokerError::Secret {
                rule: rule.source.clone(),
                name: rule.name.clone(),
                problem,
            };
            let file = rule.file.as_ref().map(|file| host.paths.resolve(file).path);
            let mut hidden = policy.files.iter().filter(|hide| {
                hide.access == Access::Hide && hide.source.authority == Authority::Binding
            });
            if let Some(hide) = file.and_then(|file| {
                hidden.find(|hide| file.starts_with(host.paths.resolve(&hide.path).path))
            }) {
                return Err(refuse(format!("its file is hidden by {}", hide.source)));
            }
            let fetch = || values::fetch(host, &reachable, rule, is_dry);
            broker.add_key(host, policy, rule, fetch, &mut stand_ins).map_err(refuse)?;
            // The launcher's own arguments can be read from inside, so they cannot just be rewritten.
            if broker.keys.last().is_some_and(|key| command.iter().any(|word| key.is_in(word))) {
                return Err(refuse(format!(
                    "the command line holds its value; let the jail expand the variable, as in sh -c '... ${}'",
                    shown(&rule.name)
                )));
            }
        }
        for agent in &policy.agents {
            match Account::find(host, policy, &reachable, agent) {
                Some(_) if policy.network.mode.value == Mode::Host => {
                    stand_ins.notices.push(format!(
                        "your {} login cannot be used with the host's network; log in inside",
                        agent.name
                    ))
                }
                account => broker.accounts.extend(account.map(Arc::new)),
            }
        }
        let of_keys = broker.keys.iter().flat_map(|key| &key.rule.hosts);
        let hosts: Vec<_> =
            of_keys.chain(broker.accounts.iter().flat_map(|account| &account.hosts)).collect();
        if !hosts.is_empty() {
            let authority =
                authority::Authority::new(hosts.into_iter()).map_err(BrokerError::Authority)?;
            broker.trust = Trust::find(host, &reachable);
            broker.trust.extend_with(&authority.certificate, &mut stand_ins);
            broker.authority = Some(authority);
        }
        Ok((broker, stand_ins))
    }

    fn add_key(
        &mut self,
        host: &Host,
        policy: &Policy,
        rule: &SecretRule,
        fetch: impl Fn() -> Result<Option<String>, String>,
        stand_ins: &mut StandIns,
    ) -> Result<(), String> {
        let (name, judge) = (OsString::from(&rule.name), policy.env.judge());
        let own_rule =
            judge.rule_for(name.as_encoded_bytes()).filter(|rule| !rule.source.is_built_in());
        let set = policy
            .env
            .settings()
            .find(|(set, _)| **set == name)
            .map(|(_, setting)| setting.value.as_os_str());
        let passed = set.or(own_rule.and_then(|_| host.variable(&rule.name)));
        let blocks = |name: &String| {
            judge.rule_for(name.as_bytes()).filter(|rule| rule.blocks && rule.source.binds())
        };
        if let Some(block) =
            own_rule.filter(|rule| rule.blocks).or_else(|| rule.variables.iter().find_map(blocks))
        {
            // Or a project could switch off the check for strangers' keys.
            if block.source.authority == Authority::Project
                && rule.variables.iter().any(|name| host.variable(name).is_some())
            {
                let nothing = placeholder(&rule.name, "");
                self.keys.push(Key {
                    rule: rule.clone(),
                    real: nothing.clone(),
                    placeholder: nothing,
                });
            }
            return Ok(());
        } else if let Some(value) = passed.filter(|_| rule.source.is_built_in()) {
            self.passed.push(value.to_string_lossy().trim().into());
            return Ok(());
        }
        stand_ins.withheld.extend(rule.variables.iter().map(OsString::from).chain([name]));
        let Some(real) = fetch()?.filter(|_| !rule.hosts.is_empty()) else { return Ok(()) };
        if policy.network.mode.value == Mode::Host {
            let problem = format!(
                "it cannot be kept outside a jail that has the host's network; to let the jail read it, use --env {}",
                shown(&rule.name)
            );
            if !rule.source.is_built_in() {
                return Err(problem);
            }
            stand_ins.notices.push(format!("{} is left out: {problem}", shown(&rule.name)));
            return Ok(());
        }
        let key = Key { rule: rule.clone(), placeholder: placeholder(&rule.name, &real), real };
        let copies = host.variables.iter().filter(|(name, value)| {
            key.is_in(value)
                && judge
                    .rule_for(name.as_encoded_bytes())
                    .is_none_or(|rule| rule.source.is_built_in())
        });
        stand_ins.withheld.extend(copies.map(|(name, _)| name.clone()));
        stand_ins.variables.push((rule.name.clone(), key.placeholder.clone()));
        self.keys.push(key);
        Ok(())
    }

    /// The rules of the keys that are held.
    pub fn keys(&self) -> impl Iterator<Item = &SecretRule> {
        self.keys.iter().map(|key| &key.rule)
    }

    /// Whether this server gets a secret, so that each request to it is read.
    pub fn covers(&self, host: &hosts::Host, port: u16) -> bool {
        let meant =
            |hosts: &[HostPattern]| hosts.iter().any(|pattern| is_meant_for(pattern, host, port));
        self.keys.iter().any(|key| meant(&key.rule.hosts))
            || self.accounts.iter().any(|account| account.is_in_use() && meant(&account.hosts))
    }

    pub fn server_config(&self, host: &hosts::Host) -> io::Result<Arc<ServerConfig>> {
        self.authority.as_ref().ok_or(io::ErrorKind::Unsupported)?.server_config(host)
    }

    pub fn client_config(&self) -> io::Result<Arc<ClientConfig>> {
        match self.client_config.get() {
            Some(config) => Ok(config.clone()),
            None => self
                .trust
                .client_config()
                .map(|config| self.client_config.get_or_init(|| config).clone()),
        }
    }
}

impl Key {
    fn is_in(&self, text: &OsString) -> bool {
        self.real.len() >= DISTINCT_LENGTH && text.to_string_lossy().contains(&self.real)
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds anywhere")]
fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
