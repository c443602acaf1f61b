//! The options that a jail may give to Slurm, and the check of their values. The tables are compiled
//! from `data/slurm.toml`.

use std::collections::BTreeMap;

use crate::text::escaped;

include!(concat!(env!("OUT_DIR"), "/slurm.rs"));

const MAX_VALUE: usize = 64 << 10;

/// Each option by its full name, in order.
pub type OptionList = Vec<(String, Option<String>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    Nothing,
    Value,
    Maybe,
}

#[derive(Clone, Debug)]
pub struct OptionSpec {
    pub name: String,
    pub arity: Arity,
    pub letter: Option<char>,
    /// The input variables that stand for this option.
    pub variables: Vec<String>,
    /// Why a jail cannot use it, if it cannot.
    pub refusal: Option<&'static str>,
}

pub struct OptionTable(Vec<OptionSpec>);

/// Whether the client carries out this option inside the jail, so that Slurm never sees it.
pub fn is_client_option(name: &str) -> bool {
    LOCAL.contains(&name)
}

/// Whether this variable only changes how Slurm's commands print.
pub fn is_display_variable(name: &str) -> bool {
    DISPLAY_VARIABLES.contains(&name)
}

/// Whether `scontrol update` may change this setting of a job.
pub fn is_job_key(key: &str) -> bool {
    JOB_KEYS.contains(&key)
}

pub fn is_mpi_daemon(name: &str) -> bool {
    MPI_DAEMONS.contains(&name)
}

impl OptionTable {
    /// `site` holds the site's own options, and whether each takes a value.
    pub fn of(command: &str, site: &BTreeMap<String, bool>) -> Option<Self> {
        let (own, shared, prefix) = match command {
            "sbatch" => (SBATCH, JOB, "SBATCH_"),
            "salloc" => (SALLOC, JOB, "SALLOC_"),
            "srun" => (SRUN, JOB, "SLURM_"),
            "squeue" => (SQUEUE, QUERY, ""),
            "sacct" => (SACCT, QUERY, ""),
            "scancel" => (SCANCEL, QUERY, ""),
            "sstat" => (SSTAT, QUERY, ""),
            "sprio" => (SPRIO, QUERY, ""),
            "sinfo" => (SINFO, QUERY, ""),
            "sshare" => (SSHARE, QUERY, ""),
            "scontrol" => (SCONTROL, QUERY, ""),
            "sacctmgr" => (SACCTMGR, QUERY, ""),
            _ => return None,
        };
        let added =
            site.iter().filter(|_| !prefix.is_empty()).map(|(name, &takes_value)| OptionSpec {
                name: name.clone(),
                arity: if takes_value { Arity::Value } else { Arity::Nothing },
                letter: None,
                variables: Vec::new(),
                refusal: None,
            });
        let mut specs: Vec<OptionSpec> = Vec::new();
        for spec in
            own.iter().chain(shared).map(|entry| OptionSpec::parse(entry, prefix)).chain(added)
        {
            if specs.iter().all(|earlier| earlier.name != spec.name) {
                specs.push(spec);
            }
        }
        Some(Self(specs))
    }

    pub fn iter(&self) -> impl Iterator<Item = &OptionSpec> {
        self.0.iter()
    }

    /// Checks an option and its value, and returns the `--name=value` word for the real command.
    pub fn argument(&self, name: &str, value: Option<&str>) -> Result<String, String> {
        let spec = self
            .iter()
            .find(|spec| spec.name == name)
            .ok_or_else(|| format!("--{} is not an option that a jail can use", escaped(name)))?;
        spec.check(value)?;
        match (spec.arity, value) {
            (Arity::Nothing | Arity::Maybe, None) => Ok(format!("--{name}")),
            (Arity::Value | Arity::Maybe, Some(value)) => Ok(format!("--{name}={value}")),
            (Arity::Value, None) => Err(format!("--{name} needs a value")),
            (Arity::Nothing, Some(_)) => Err(format!("--{name} takes no value")),
        }
    }

    pub fn check_variable(&self, name: &str, value: &str) -> Result<(), String> {
        match self.iter().find(|spec| spec.variables.iter().any(|own| own == name)) {
            Some(spec) => spec.check(Some(value)).map_err(|problem| format!("${name}: {problem}")),
            None if is_display_variable(name) => check_text(name, value),
            None => {
                Err(format!("${} is not a variable that a jail can give to Slurm", escaped(name)))
            }
        }
    }
}

impl OptionSpec {
    fn parse(entry: &'static str, prefix: &str) -> Self {
        let (entry, refusal) =
            entry.split_once(" ! ").map_or((entry, None), |(entry, reason)| (entry, Some(reason)));
        let (head, rest) = entry.split_once(' ').unwrap_or((entry, ""));
        let arity = match head.chars().last() {
            Some('=') => Arity::Value,
            Some('?') => Arity::Maybe,
            _ => Arity::Nothing,
        };
        let variables = rest.split_whitespace().filter(|word| !word.starts_with('-'));
        let variables = variables
            .map(|word| {
                word.strip_prefix('$').map_or_else(|| format!("{prefix}{word}"), Into::into)
            })
            .collect();
        Self {
            name: head.trim_end_matches(['=', '?']).into(),
            arity,
            letter: rest.strip_prefix('-').and_then(|rest| rest.chars().next()),
            variables,
            refusal,
        }
    }

    fn check(&self, value: Option<&str>) -> Result<(), String> {
        let (name, text) = (self.name.as_str(), value.unwrap_or_default());
        // Slurm may see a stream's option if it selects tasks. Any other value names a file.
        let is_stream = ["output", "error", "input"].contains(&name) && names_tasks(text);
        match self.refusal {
            Some(reason) => Err(format!("--{name} cannot be used in a jail: {reason}")),
            None if is_client_option(name) && !is_stream => {
                Err(format!("--{name} is not for Slurm to see"))
            }
            // Slurm would read the file of that name.
            None if ["nodelist", "exclude", "nodes"].contains(&name) && text.contains('/') => {
                Err(format!("--{name} cannot name a file here; list the nodes"))
            }
            None => check_text(&format!("--{name}"), text),
        }
    }
}

/// Whether the value of `--input`, `--output` or `--error` selects tasks rather than a file.
pub fn names_tasks(text: &str) -> bool {
    text == "all"
        || text == "none"
        || (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Refuses control characters, since a line break in a job's name could forge a line of a listing.
pub fn check_text(what: &str, text: &str) -> Result<(), String> {
    if text.len() > MAX_VALUE || text.contains(|c: char| c.is_control() && c != '\t') {
        return Err(format!("the value of {what} must be one line of at most {MAX_VALUE} bytes"));
    }
    Ok(())
}
