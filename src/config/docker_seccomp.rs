//! Turns a seccomp profile in Docker's format into a BPF program for this machine.
//!
//! The program is loaded on top of the built-in filter. The kernel obeys the severest answer of all
//! filters, so a profile can only narrow. It must be loaded last: a profile may refuse, or with an
//! errno of 0 pretend to make, the very calls that build the jail.
//!
//! Where Docker is lenient in a way that could drop a refusal, this is not: an unknown key is an
//! error, and of several rules that match a call the severest answers.

use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::ARCH;

use libc::{
    BPF_ABS, BPF_JA, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W, ENOSYS, EPERM, SECCOMP_RET_ALLOW,
    SECCOMP_RET_LOG,
};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use syscalls::Sysno;

/// The kernel's limits on a program's length and on an errno.
const MOST_INSTRUCTIONS: usize = 4096;
const HIGHEST_ERRNO: u32 = 4095;

/// Docker's name for this architecture.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

const NO_SUCH_CALL: SeccompAction = SeccompAction::Errno(ENOSYS.cast_unsigned());

/// Marks where a stage leaves a call to the next stage. No profile can ask for this action.
const UNDECIDED: SeccompAction = SeccompAction::Trace(0);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a seccomp profile in Docker's format: {0}")]
    Format(#[from] serde_json::Error),
    #[error(
        "the action {0:?} is not supported; use SCMP_ACT_ALLOW, SCMP_ACT_LOG, SCMP_ACT_ERRNO, \
         SCMP_ACT_TRAP, SCMP_ACT_KILL, SCMP_ACT_KILL_THREAD or SCMP_ACT_KILL_PROCESS"
    )]
    Action(String),
    #[error("{0} is not an errno; use a number up to {HIGHEST_ERRNO}")]
    Errno(u32),
    #[error("{0} is not an argument's index; use 0 to 5")]
    Index(u8),
    #[error("{0:?} is not a kernel version; write one like \"5.10\"")]
    Version(String),
    #[error("rule {0} of `syscalls` needs either `name` or `names`, and not both")]
    Names(usize),
    #[error(
        "the profile needs more than the kernel's {MOST_INSTRUCTIONS} instructions; use fewer rules"
    )]
    TooLong,
    #[error("the profile cannot be compiled: {0}")]
    Compiler(BackendError),
}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        match error {
            BackendError::FilterTooLarge(_) => Self::TooLong,
            other => Self::Compiler(other),
        }
    }
}

// Go writes an empty list as `null`, hence the options around lists.
#[derive(Deserialize)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "an object with `defaultAction`"
)]
struct Profile {
    default_action: String,
    default_errno_ret: Option<u32>,
    syscalls: Option<Vec<Rule>>,
    // The built-in filter refuses other architectures, and the flags change no answer.
    #[serde(rename = "architectures")]
    _architectures: Option<IgnoredAny>,
    #[serde(rename = "archMap")]
    _arch_map: Option<IgnoredAny>,
    #[serde(rename = "flags")]
    _flags: Option<IgnoredAny>,
    // Podman's profiles repeat each errno by name.
    #[serde(rename = "defaultErrno")]
    _default_errno: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Rule {
    name: Option<String>,
    names: Option<Vec<String>>,
    action: String,
    errno_ret: Option<u32>,
    args: Option<Vec<Argument>>,
    includes: Option<Circumstances>,
    excludes: Option<Circumstances>,
    #[serde(rename = "comment")]
    _comment: Option<IgnoredAny>,
    #[serde(rename = "errno")]
    _errno: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Circumstances {
    arches: Option<Vec<String>>,
    caps: Option<Vec<String>>,
    min_kernel: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Argument {
    index: u8,
    op: Operator,
    #[serde(default)]
    value: u64,
    #[serde(default)]
    value_two: u64,
}

#[derive(Deserialize)]
enum Operator {
    #[serde(rename = "SCMP_CMP_EQ")]
    Equal,
    #[serde(rename = "SCMP_CMP_NE")]
    Unequal,
    #[serde(rename = "SCMP_CMP_LT")]
    Below,
    #[serde(rename = "SCMP_CMP_LE")]
    AtMost,
    #[serde(rename = "SCMP_CMP_GT")]
    Above,
    #[serde(rename = "SCMP_CMP_GE")]
    AtLeast,
    #[serde(rename = "SCMP_CMP_MASKED_EQ")]
    MaskedEqual,
}

/// The calls that get one action. Each has alternatives, and each of those has conditions that must all hold.
struct Stage {
    action: SeccompAction,
    calls: BTreeMap<i32, Vec<Vec<SeccompCondition>>>,
}

/// The profile as an array of the kernel's `sock_filter`, in native byte order.
pub fn compile(json: &[u8]) -> Result<Vec<u8>, Error> {
    let encode = |step: &sock_filter| {
        [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat()
    };
    Ok(program(json)?.iter().flat_map(encode).collect())
}

fn program(json: &[u8]) -> Result<BpfProgram, Error> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let profile: Profile = serde_json::from_slice(json)?;
    let default = u32::from(action(&profile.default_action, profile.default_errno_ret)?);
    let stages = stages(&profile.syscalls.unwrap_or_default())?;
    let newest = stages.iter().flat_map(|stage| stage.calls.keys()).max().copied();

    // The C library falls back to clone on ENOSYS alone; any other answer breaks threads.
    let calls = BTreeMap::from([(Sysno::clone3.id(), vec![Vec::new()])]);
    let mut program = Stage { action: NO_SUCH_CALL, calls }.compile()?;
    for stage in stages {
        program.extend(stage.compile()?);
    }
    // As under Docker, a call newer than all that an allowlist names looks absent, so that programs
    // fall back to an older one.
    if let Some(newest) =
        newest.filter(|_| ![SECCOMP_RET_ALLOW, SECCOMP_RET_LOG].contains(&default))
    {
        program.extend([
            instruction(BPF_LD | BPF_W | BPF_ABS, 0),
            sock_filter { jf: 1, ..instruction(BPF_JMP | BPF_JGT, newest.cast_unsigned()) },
            instruction(BPF_RET, NO_SUCH_CALL.into()),
        ]);
    }
    program.push(instruction(BPF_RET, default));
    if program.len() > MOST_INSTRUCTIONS { Err(Error::TooLong) } else { Ok(program) }
}

/// The rules that apply here, gathered by action, the severest first.
fn stages(rules: &[Rule]) -> Result<Vec<Stage>, Error> {
    let kernel = version(&rustix::system::uname().release().to_string_lossy())?;
    let mut stages = BTreeMap::new();
    let mut size = 0;
    for (index, rule) in rules.iter().enumerate() {
        let names = match (&rule.name, &rule.names) {
            (Some(name), None) => std::slice::from_ref(name),
            (None, Some(names)) => names,
            _ => return Err(Error::Names(index + 1)),
        };
        let (action, alternatives) = (action(&rule.action, rule.errno_ret)?, rule.alternatives()?);
        if !rule.applies(kernel)? {
            continue;
        }
        // The kernel ranks actions as signed numbers.
        let rank = u32::from(action.clone()).cast_signed();
        let stage = stages.entry(rank).or_insert(Stage { action, calls: BTreeMap::new() });
        // Profiles name the calls of every architecture, so one that is unknown here is no mistake.
        for number in names.iter().filter_map(|name| number(name)) {
            // Names multiply arguments, so stop before a small file has filled the memory.
            size += alternatives.len();
            if size > MOST_INSTRUCTIONS {
                return Err(Error::TooLong);
            }
            stage.calls.entry(number).or_default().extend_from_slice(&alternatives);
        }
    }
    Ok(stages.into_values().collect())
}

impl Stage {
    /// A program that answers for the stage's calls, and for any other runs on past its end.
    fn compile(self) -> Result<BpfProgram, Error> {
        let mut calls = BTreeMap::new();
        for (number, mut alternatives) in self.calls {
            // seccompiler writes "always" as no alternative at all.
            if alternatives.iter().any(Vec::is_empty) {
                alternatives.clear();
            }
            let rules: Result<_, _> = alternatives.into_iter().map(SeccompRule::new).collect();
            calls.insert(number.into(), rules?);
        }
        let filter = SeccompFilter::new(calls, UNDECIDED, self.action, ARCH.try_into()?)?;
        let mut program = BpfProgram::try_from(filter)?;
        for (to_the_end, step) in (0..).zip(program.iter_mut().rev()) {
            if *step == instruction(BPF_RET, UNDECIDED.into()) {
                *step = instruction(BPF_JMP | BPF_JA, to_the_end);
            }
        }
        Ok(program)
    }
}

impl Rule {
    fn applies(&self, kernel: (u32, u32)) -> Result<bool, Error> {
        let facts =
            |of: &Option<Circumstances>| of.as_ref().map_or(Ok([None; 3]), |of| of.hold(kernel));
        let (included, excluded) = (facts(&self.includes)?, facts(&self.excludes)?);
        Ok(!included.contains(&Some(false)) && !excluded.contains(&Some(true)))
    }

    /// All conditions must hold, unless two are on one argument: Docker then takes any one as enough.
    fn alternatives(&self) -> Result<Vec<Vec<SeccompCondition>>, Error> {
        let arguments = self.args.as_deref().unwrap_or_default();
        let conditions =
            arguments.iter().map(Argument::condition).collect::<Result<Vec<_>, _>>()?;
        let indices: BTreeSet<_> = arguments.iter().map(|argument| argument.index).collect();
        if indices.len() == conditions.len() {
            return Ok(vec![conditions]);
        }
        Ok(conditions.into_iter().map(|condition| vec![condition]).collect())
    }
}

impl Circumstances {
    /// Whether each of the three holds, if it is stated. A jail has no capability.
    fn hold(&self, kernel: (u32, u32)) -> Result<[Option<bool>; 3], Error> {
        let arches = self.arches.as_ref().filter(|arches| !arches.is_empty());
        Ok([
            arches.map(|arches| arches.iter().any(|name| name == ARCHITECTURE)),
            self.caps.as_ref().filter(|caps| !caps.is_empty()).map(|_| false),
            self.min_kernel.as_deref().map(version).transpose()?.map(|least| kernel >= least),
        ])
    }
}

impl Argument {
    fn condition(&self) -> Result<SeccompCondition, Error> {
        let (operator, value) = match self.op {
            Operator::Equal => (SeccompCmpOp::Eq, self.value),
            Operator::Unequal => (SeccompCmpOp::Ne, self.value),
            Operator::Below => (SeccompCmpOp::Lt, self.value),
            Operator::AtMost => (SeccompCmpOp::Le, self.value),
            Operator::Above => (SeccompCmpOp::Gt, self.value),
            Operator::AtLeast => (SeccompCmpOp::Ge, self.value),
            Operator::MaskedEqual => (SeccompCmpOp::MaskedEq(self.value), self.value_two),
        };
        SeccompCondition::new(self.index, SeccompCmpArgLen::Qword, operator, value)
            .map_err(|_| Error::Index(self.index))
    }
}

/// SCMP_ACT_TRACE and SCMP_ACT_NOTIFY are missing: they leave the answer to another process.
fn action(name: &str, errno: Option<u32>) -> Result<SeccompAction, Error> {
    Ok(match name {
        "SCMP_ACT_ALLOW" => SeccompAction::Allow,
        "SCMP_ACT_LOG" => SeccompAction::Log,
        "SCMP_ACT_ERRNO" => match errno.unwrap_or(EPERM.cast_unsigned()) {
            errno @ ..=HIGHEST_ERRNO => SeccompAction::Errno(errno),
            errno => return Err(Error::Errno(errno)),
        },
        "SCMP_ACT_TRAP" => SeccompAction::Trap,
        "SCMP_ACT_KILL" | "SCMP_ACT_KILL_THREAD" => SeccompAction::KillThread,
        "SCMP_ACT_KILL_PROCESS" => SeccompAction::KillProcess,
        _ => return Err(Error::Action(name.to_owned())),
    })
}

fn number(name: &str) -> Option<i32> {
    let name = if ARCH == "aarch64" && name == "newfstatat" { "fstatat" } else { name };
    name.parse().ok().map(|call: Sysno| call.id())
}

/// The first two numbers of a version such as `6.1.0-18-amd64`.
fn version(text: &str) -> Result<(u32, u32), Error> {
    let mut numbers = text.split(|letter: char| !letter.is_ascii_digit()).map(str::parse);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) => Ok((major, minor)),
        _ => Err(Error::Version(text.to_owned())),
    }
}

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

#[cfg(test)]
mod tests;
