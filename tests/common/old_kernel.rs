//! With `AGENT_SANDBOX_TEST_OLD_KERNEL` set, every command finds only the calls of Linux 4.18.

use std::{env, io, os::unix::process::CommandExt, process::Command, sync::OnceLock};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Every call since Linux 5.1 has one of these numbers, on all architectures.
const NEWER: std::ops::Range<i64> = 424..512;
/// Before Linux 6.4 a process reads that from `/proc`, which an undumpable one cannot.
const PR_GET_AUXV: u64 = 0x4155_5856;

pub fn filter() -> Option<&'static BpfProgram> {
    env::var_os("AGENT_SANDBOX_TEST_OLD_KERNEL").map(|_| program())
}

/// The same for one command, whatever the variable says.
pub fn as_on_old_kernel(command: &mut Command) {
    let filter = program();
    // SAFETY: loading a filter makes system calls only, and allocates nothing.
    unsafe { command.pre_exec(move || imitate(Some(filter))) };
}

fn program() -> &'static BpfProgram {
    static FILTER: OnceLock<BpfProgram> = OnceLock::new();
    FILTER.get_or_init(|| {
        let auxv = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, PR_GET_AUXV);
        let prctl = (libc::SYS_prctl, vec![SeccompRule::new(vec![auxv.unwrap()]).unwrap()]);
        let (calls, missing) = (
            NEWER.map(|call| (call, Vec::new())).chain([prctl]).collect(),
            SeccompAction::Errno(libc::ENOSYS as u32),
        );
        let filter = SeccompFilter::new(
            calls,
            SeccompAction::Allow,
            missing,
            env::consts::ARCH.try_into().unwrap(),
        );
        filter.unwrap().try_into().unwrap()
    })
}

/// Output less the line that every run prints on a kernel without Landlock. One test expects it.
pub fn without_notice(output: String) -> String {
    const NOTICE: &str = "agent-sandbox: this kernel has no Landlock; namespaces and seccomp are in force (see `agent-sandbox doctor`)\n";
    if super::landlock_abi() == 0 { output.replace(NOTICE, "") } else { output }
}

pub fn imitate(filter: Option<&BpfProgram>) -> io::Result<()> {
    filter.map_or(Ok(()), |filter| {
        seccompiler::apply_filter(filter).map_err(|_| io::ErrorKind::Other.into())
    })
}
