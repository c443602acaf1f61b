//! Compiles each filter in `seccomp/` to one BPF program for the target, as raw `sock_filter` bytes.

mod rules;
mod shorten;

use std::{env, error::Error, fs, path::Path};

use rules::{Architecture, Rules};

pub fn compile(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=seccomp");
    let target = env::var("CARGO_CFG_TARGET_ARCH")?;
    let architecture = Architecture::ALL
        .iter()
        .find(|architecture| architecture.name == target)
        .ok_or_else(|| format!("there is no system call filter for {target}"))?;
    if env::var("CARGO_CFG_TARGET_ENDIAN")? != "little" {
        return Err("the system call filters are for little-endian targets".into());
    }

    let rules = Rules::built_in()?;
    for filter in rules.filters() {
        let program = shorten::shorten(&rules.compile(filter, architecture)?, architecture)?;
        fs::write(out.join(format!("seccomp-{filter}.bpf")), shorten::to_bytes(&program))?;
    }
    Ok(())
}
