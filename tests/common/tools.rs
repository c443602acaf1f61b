//! The programs that tests run: the binary under test, the probe, and the host's own tools.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

/// Cargo's build, unless `AGENT_SANDBOX_TEST_BINARY` names another (a packaged one, say).
pub fn launcher() -> PathBuf {
    env::var_os("AGENT_SANDBOX_TEST_BINARY")
        .map_or_else(|| env!("CARGO_BIN_EXE_agent-sandbox").into(), PathBuf::from)
}

/// The probe, compiled once for each version of its source. On a host with no compiler,
/// `AGENT_SANDBOX_TEST_PROBE` names a build of `probe.c`.
pub fn probe() -> &'static Path {
    static PROBE: OnceLock<PathBuf> = OnceLock::new();
    PROBE.get_or_init(|| {
        if let Some(built) = env::var_os("AGENT_SANDBOX_TEST_PROBE") {
            return built.into();
        }
        let source = include_str!("probe.c");
        let mut hasher = DefaultHasher::new();
        source.hash(&mut hasher);
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let probe = cache.join(format!("probe-{:x}", hasher.finish()));
        if !probe.exists() {
            fs::create_dir_all(cache).unwrap();
            let build = tempfile::tempdir_in(cache).unwrap();
            fs::write(build.path().join("probe.c"), source).unwrap();
            let status = Command::new("cc")
                .args(["-std=gnu11", "-Wall", "-o", "probe", "probe.c"])
                .current_dir(&build)
                .status()
                .expect("the tests need a C compiler, as `cc`");
            assert!(status.success(), "the probe did not compile");
            fs::rename(build.path().join("probe"), &probe).unwrap();
        }
        probe
    })
}

/// Puts a program where any user can run it; the checkout may lie in a closed home.
pub fn install(program: &Path, at: &Path) {
    let public = fs::metadata(program).unwrap().permissions().mode() & 0o005 == 0o005;
    if !public || fs::hard_link(program, at).is_err() {
        copy_as_executable(program, at);
    }
}

/// Another process writes the copy. Were it open for writing here, a child forked by another
/// test's thread would hold it too, and running it would give ETXTBSY.
pub fn copy_as_executable(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg(from).arg(to).status().unwrap().success());
    fs::set_permissions(to, fs::Permissions::from_mode(0o755)).unwrap();
}

/// Where tests look for the host's tools. The developer's `PATH` would widen the jail's view.
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub fn is_installed(program: &str) -> bool {
    env::split_paths(SYSTEM_PATH).any(|directory| directory.join(program).is_file())
}
