//! Says what a jail may do and why, from the very policy and plan that a launch uses.

mod summary;
mod verdict;

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    broker::{Broker, disclosure::Audience},
    host::Host,
    plan::Plan,
    policy::{Policy, network::Network, source::Source},
    records::event::Refused,
    text::shown,
};

pub struct Explainer<'a> {
    pub host: &'a Host,
    pub policy: &'a Policy,
    /// With what was approved since the start.
    pub network: &'a Network,
    pub plan: &'a Plan,
    pub broker: &'a Broker,
    /// When the jail itself asks: its refusals so far.
    pub inside: Option<Vec<Refused>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Question {
    Summary,
    /// Absolute. From outside, its links are followed first.
    Path(PathBuf),
    Host(String),
    Variable(String),
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Answer {
    Summary(Summary),
    Verdict(Verdict),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Summary {
    version: u32,
    command: Vec<String>,
    project: String,
    profiles: Vec<String>,
    layers: Vec<String>,
    network_mode: String,
    files: Vec<Rule>,
    network: Vec<Rule>,
    environment: Vec<Rule>,
    limits: Vec<Rule>,
    notes: Vec<String>,
    refused: Vec<Refused>,
}

#[derive(Debug, Deserialize, Serialize)]
struct Rule {
    effect: String,
    subject: String,
    /// A file, an option, or a few words.
    source: String,
    line: Option<usize>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Verdict {
    version: u32,
    pub allowed: bool,
    #[serde(flatten)]
    rule: Rule,
    /// What would change it, as an option and in a configuration file.
    option: Option<String>,
    toml: Option<String>,
}

const VERSION: u32 = 1;

impl Rule {
    fn new(effect: &str, subject: impl fmt::Display, source: &Source) -> Self {
        Self { line: source.line, ..Self::because(effect, subject, shown(&*source.origin)) }
    }

    fn because(effect: &str, subject: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self {
            effect: effect.into(),
            subject: subject.to_string(),
            source: reason.to_string(),
            line: None,
        }
    }

    fn origin(&self) -> String {
        self.line.map_or(self.source.clone(), |line| format!("{}:{line}", self.source))
    }
}

impl Explainer<'_> {
    fn audience(&self) -> Audience {
        if self.inside.is_some() { Audience::Jail } else { Audience::User }
    }

    pub fn answer(&self, question: &Question) -> Result<Answer, String> {
        Ok(match question {
            Question::Summary => Answer::Summary(self.summary()),
            Question::Path(path) => Answer::Verdict(self.on_path(path)),
            Question::Host(host) => Answer::Verdict(self.on_host(host)?),
            Question::Variable(name) => Answer::Verdict(self.on_variable(name)),
        })
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Summary(summary) => summary.fmt(out),
            Self::Verdict(Verdict { rule, option, toml, .. }) => {
                writeln!(out, "{}: {} ({})", rule.subject, rule.effect, rule.origin())?;
                match option.as_ref().zip(toml.as_ref()) {
                    Some((option, toml)) => writeln!(
                        out,
                        "To change that, start the jail with {option}, or configure: {toml}"
                    ),
                    None => Ok(()),
                }
            }
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "Command   {}\nProject   {}", self.command.join(" "), self.project)?;
        writeln!(
            out,
            "Profiles  {}\nLayers    {}",
            self.profiles.join(", "),
            self.layers.join(", ")
        )?;
        for (title, rules) in [
            ("Files (nothing else exists)", &self.files),
            ("Network", &self.network),
            ("Environment (other variables are inherited)", &self.environment),
            ("Limits", &self.limits),
        ] {
            if !rules.is_empty() {
                writeln!(out, "\n{title}")?;
            }
            for rule in rules {
                writeln!(
                    out,
                    "{}",
                    format!("  {:<10}{:<40}  {}", rule.effect, rule.subject, rule.origin())
                        .trim_end()
                )?;
            }
        }
        if !self.refused.is_empty() {
            out.write_str("\nRefused in this run\n")?;
        }
        for refused in &self.refused {
            let port = refused.port.map(|port| format!(":{port}")).unwrap_or_default();
            writeln!(out, "  {}{port} ({})", shown(&refused.host), shown(&refused.reason))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {note}"))
    }
}
