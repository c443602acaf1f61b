//! Links GCC's unwinder statically where that can be done, as loading it is 2% of a launch.

use std::{env, path::Path, process::Command};

pub fn link() {
    let linker = env::var_os("RUSTC_LINKER").unwrap_or("cc".into());
    // A linker that lacks it prints the bare name.
    let found = Command::new(linker).arg("-print-file-name=libgcc_eh.a").output();
    if found.is_ok_and(|found| Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_file()) {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
