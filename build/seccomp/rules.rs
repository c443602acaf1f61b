//! Reads the data in `seccomp/`, and has seccompiler turn each group into a linear program.

use std::{collections::BTreeMap, error::Error};

use seccompiler::{
    BpfProgram, SeccompAction,
    SeccompCmpArgLen::{Dword, Qword},
    SeccompCmpOp::{Eq, MaskedEq, Ne},
    SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};
use serde::Deserialize;
use syscalls::{Errno, aarch64, x86_64};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// What a group's program returns for a call that it leaves to the next group.
pub const UNDECIDED: SeccompAction = SeccompAction::Trace(0);

pub struct Architecture {
    pub name: &'static str,
    /// The kernel's `AUDIT_ARCH_*` value.
    pub audit: u32,
    pub number: fn(&str) -> Option<i32>,
    pub highest_number: i32,
    target: TargetArch,
}

impl Architecture {
    pub const ALL: [Self; 2] = [
        Self {
            name: "x86_64",
            audit: 0xc000_003e,
            number: |name| name.parse().ok().map(|call: x86_64::Sysno| call.id()),
            highest_number: x86_64::Sysno::last().id(),
            target: TargetArch::x86_64,
        },
        Self {
            name: "aarch64",
            audit: 0xc000_00b7,
            number: |name| name.parse().ok().map(|call: aarch64::Sysno| call.id()),
            highest_number: aarch64::Sysno::last().id(),
            target: TargetArch::aarch64,
        },
    ];
}

pub struct Rules {
    filters: BTreeMap<String, Vec<String>>,
    groups: BTreeMap<String, Group>,
}

impl Rules {
    pub fn built_in() -> Result<Self> {
        let groups = [
            include_str!("../../seccomp/allowed.toml"),
            include_str!("../../seccomp/refused.toml"),
        ];
        Self::parse(include_str!("../../seccomp/filters.toml"), &groups.join("\n"))
    }

    pub fn parse(filters: &str, groups: &str) -> Result<Self> {
        let rules = Self { filters: toml::from_str(filters)?, groups: toml::from_str(groups)? };
        for (name, group) in &rules.groups {
            // Either slip would drop a refusal without a word.
            if rules.filters.contains_key(name)
                || !rules.filters.values().any(|parts| parts.contains(name))
            {
                return Err(format!("no filter uses the group {name}").into());
            }
            let known =
                |call: &str| Architecture::ALL.iter().any(|each| (each.number)(call).is_some());
            if let Some(call) = group.calls.iter().find(|call| !known(call)) {
                return Err(format!("{name}: no architecture has a call named {call}").into());
            }
        }
        Ok(rules)
    }

    pub fn filters(&self) -> impl Iterator<Item = &str> {
        self.filters.keys().map(String::as_str)
    }

    /// One program for each group, in order. The first that does not return [`UNDECIDED`] answers.
    pub fn compile(&self, name: &str, architecture: &Architecture) -> Result<Vec<BpfProgram>> {
        if let Some(group) = self.groups.get(name) {
            return Ok(vec![
                group.compile(architecture).map_err(|error| format!("{name}: {error}"))?,
            ]);
        }
        let mut programs = Vec::new();
        for part in
            self.filters.get(name).ok_or_else(|| format!("no group or filter is named {name}"))?
        {
            programs.extend(self.compile(part, architecture)?);
        }
        Ok(programs)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    answer: String,
    calls: Vec<String>,
    #[serde(default)]
    when: Vec<Test>,
}

impl Group {
    fn compile(&self, architecture: &Architecture) -> Result<BpfProgram> {
        let rules = self.rules()?;
        let numbers = self.calls.iter().filter_map(|call| (architecture.number)(call));
        let calls = numbers.map(|number| (number.into(), rules.clone())).collect();
        Ok(SeccompFilter::new(calls, UNDECIDED, self.action()?, architecture.target)?.try_into()?)
    }

    fn action(&self) -> Result<SeccompAction> {
        if self.answer == "allow" {
            return Ok(SeccompAction::Allow);
        }
        let errno = (1..256).find(|&number| Errno::new(number.into()).name() == Some(&self.answer));
        let errno: u16 =
            errno.ok_or_else(|| format!("{} is neither \"allow\" nor an errno", self.answer))?;
        Ok(SeccompAction::Errno(errno.into()))
    }

    /// seccompiler wants alternatives at the top, so the tests are multiplied out. It checks the last
    /// condition of a rule first, hence the reversal.
    fn rules(&self) -> Result<Vec<SeccompRule>> {
        if self.when.is_empty() {
            return Ok(Vec::new());
        }
        let mut rules = vec![Vec::new()];
        for test in &self.when {
            let alternatives = test.alternatives()?;
            rules = rules
                .iter()
                .flat_map(|earlier| {
                    alternatives.iter().map(move |later| [later.as_slice(), earlier].concat())
                })
                .collect();
        }
        rules.into_iter().map(|conditions| Ok(SeccompRule::new(conditions)?)).collect()
    }
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Test {
    Is { arg: u8, mask: Option<u32>, is: Vec<u32> },
    Not { arg: u8, not: Vec<u32> },
    Within { arg: u8, within: u64 },
}

impl Test {
    /// The test holds if all the conditions of any one alternative do.
    fn alternatives(&self) -> Result<Vec<Vec<SeccompCondition>>> {
        let low_half =
            |arg, operator, value: u32| SeccompCondition::new(arg, Dword, operator, value.into());
        match *self {
            Self::Is { arg, mask, ref is } if !is.is_empty() => {
                let operator = mask.map_or(Eq, |mask| MaskedEq(mask.into()));
                is.iter().map(|&value| Ok(vec![low_half(arg, operator.clone(), value)?])).collect()
            }
            Self::Not { arg, ref not } if !not.is_empty() => Ok(vec![
                not.iter().map(|&value| Ok(low_half(arg, Ne, value)?)).collect::<Result<_>>()?,
            ]),
            Self::Within { arg, within } => {
                Ok(vec![vec![SeccompCondition::new(arg, Qword, MaskedEq(!within), 0)?]])
            }
            Self::Is { .. } | Self::Not { .. } => Err("a test lists no value".into()),
        }
    }
}
