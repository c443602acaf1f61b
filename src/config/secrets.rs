//! `[secrets.NAME]` and `--secret`.

use super::{
    document::Document,
    error::ConfigError,
    lenient::OneOrMany,
    merge::{Merger, check_variable_name},
    schema::Layer,
};
use crate::{
    policy::{
        credentials::SecretRule,
        files::{Access, FileRule},
        hosts::{HostPattern, Hosts},
        network::{Effect, HostRule},
        source::{Source, Sourced},
    },
    text::escaped,
};

impl Merger<'_> {
    pub(super) fn add_secrets(
        &mut self,
        document: &Document,
        layer: &Layer,
    ) -> Result<(), ConfigError> {
        for (name, table) in &layer.secrets {
            let (source, table) = (document.source_of(table), table.get_ref());
            let words = |list| document.items(list).map(|(word, _): (&String, _)| word.clone());
            for (host, source) in document.items(&table.hosts) {
                self.add_secret_host(name, host, source)?;
            }
            for (variable, source) in document.items(&table.base_url) {
                self.follow_base_url(name, variable, &source);
            }
            let file = table.file.as_ref().map(|file| self.locate(file.get_ref())).transpose();
            let file = file.map_err(|error| ConfigError::at(&source, error))?;
            self.policy.files.extend(file.iter().map(|file| FileRule {
                optional: true,
                ..FileRule::new(Access::Hide, file, source.clone())
            }));
            let command = match table.command.as_ref().map(|command| command.get_ref()) {
                Some(OneOrMany::One(line)) => vec!["sh".into(), "-c".into(), line.clone()],
                _ => words(&table.command).collect(),
            };

            let rule = self.secret(name, &source)?;
            if table.variable.is_some() || file.is_some() || !command.is_empty() {
                (rule.variables, rule.file, rule.command) =
                    (words(&table.variable).collect(), file, command);
            }
            rule.headers.extend(words(&table.headers).map(|name| name.to_ascii_lowercase()));
            rule.exclusive = table.exclusive.unwrap_or(rule.exclusive);
            rule.optional = table.optional.unwrap_or(rule.optional);
            if rule.hosts.is_empty() && table.base_url.is_none() {
                let problem =
                    format!("the secret {} needs `hosts`, to which it may go", escaped(name));
                return Err(ConfigError::at(&source, problem));
            }
        }
        Ok(())
    }

    /// The rule of this name, which later layers add to.
    fn secret(&mut self, name: &str, source: &Source) -> Result<&mut SecretRule, ConfigError> {
        check_variable_name(name, source)?;
        let secrets = &mut self.policy.secrets;
        let index = secrets.iter().position(|rule| rule.name == name).unwrap_or_else(|| {
            secrets.push(SecretRule {
                name: name.into(),
                hosts: Vec::new(),
                variables: vec![name.into()],
                file: None,
                command: Vec::new(),
                headers: Vec::new(),
                exclusive: true,
                optional: source.is_built_in(),
                source: source.clone(),
            });
            secrets.len() - 1
        });
        let rule = &mut secrets[index];
        if !source.is_built_in() {
            rule.source = source.clone();
        }
        Ok(rule)
    }

    /// Lets a secret go to a host, and so allows that host.
    pub(super) fn add_secret_host(
        &mut self,
        name: &str,
        host: &str,
        source: Source,
    ) -> Result<(), ConfigError> {
        let pattern: HostPattern = host.parse().map_err(|error| ConfigError::at(&source, error))?;
        let problem = match &pattern.hosts {
            Hosts::Any => Some("a secret cannot go to every host; name those that need it"),
            Hosts::Network(range) if range.prefix_len() != range.max_prefix_len() => {
                Some("a secret cannot go to a range of addresses; name its host")
            }
            hosts if hosts.is_loopback() && pattern.port.is_none() => {
                Some("a server on loopback needs its port, as in localhost:4000")
            }
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(ConfigError::at(&source, problem));
        }
        self.secret(name, &source)?.hosts.push(pattern.clone());
        let network = &mut self.policy.network;
        match pattern.port.filter(|_| pattern.hosts.is_loopback()) {
            Some(value) => network.host_ports.push(Sourced { value, source }),
            None => network.rules.push(HostRule { pattern, effect: Effect::Allow, source }),
        }
        Ok(())
    }

    /// If the user has pointed the client at a gateway, the secret follows.
    fn follow_base_url(&mut self, name: &str, variable: &str, source: &Source) {
        let set = self.policy.env.set.get(std::ffi::OsStr::new(variable));
        let url = set.map(|setting| setting.value.as_os_str()).or(self.host.variable(variable));
        let Some(url) = url.and_then(|url| url.to_str()).map(String::from) else { return };
        let source = Source { origin: format!("${variable}").into(), line: None, ..source.clone() };
        let Ok(mut pattern) = url.parse::<HostPattern>() else { return };
        if pattern.hosts.is_loopback() {
            pattern.port.get_or_insert(if url.starts_with("https") { 443 } else { 80 });
        }
        // The client will say what is wrong with a URL that we cannot use either.
        self.add_secret_host(name, &pattern.to_string(), source).ok();
    }
}
