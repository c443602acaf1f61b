//! With `AGENT_SANDBOX_TEST_OLD_KERNEL` set, every command finds only the calls of Linux 4.18.

use std::{env, io, sync::OnceLock};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Every call since Linux 5.1 has one of these numbers, on all architectures.
const NEWER: std::ops::Range<i64> = 424..512;

pub fn filter() -> Option<&'static BpfProgram> {
    static FILTER: OnceLock<BpfProgram> = OnceLock::new();
    env::var_os("AGENT_SANDBOX_TEST_OLD_KERNEL")?;
    Some(FILTER.get_or_init(|| {
        let (calls, missing) = (
            NEWER.map(|call| (call, Vec::new())).collect(),
            SeccompAction::Errno(libc::ENOSYS as u32),
        );
        let filter = SeccompFilter::new(
            calls,
            SeccompAction::Allow,
            missing,
            env::consts::ARCH.try_into().unwrap(),
        );
        filter.unwrap().try_into().unwrap()
    }))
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
