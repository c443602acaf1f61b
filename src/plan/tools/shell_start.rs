//! The start-up files of the jail's home, which bring back the shell functions of the user's tools.

use std::path::Path;

use secrecy::zeroize::Zeroizing;

use crate::{
    plan::{context::Context, settings_files::SettingsFiles},
    sys::read::read_real,
    text::quoted,
};

const FOR_SH: &str = include_str!("../../../agent-profiles/shellrc.sh");
const FOR_CSH: &str = include_str!("../../../agent-profiles/shellrc.csh");
/// Where distributions install Lmod and Environment Modules.
const MODULE_HOMES: [&str; 3] =
    ["/usr/share/lmod/lmod", "/usr/share/modules", "/usr/share/Modules"];
const START_FILES: [&str; 6] =
    [".cshrc", ".tcshrc", ".zshenv", ".zprofile", ".bash_profile", ".profile"];

pub fn files(context: &Context, has_slurm: bool) -> SettingsFiles {
    let Context { host, home, .. } = context;
    // A job's shell may be another than the caller's, and the only one that sets modules up.
    let installed =
        MODULE_HOMES.iter().filter(|dir| has_slurm && is_in_use(context, dir)).map(Path::new);
    let mut homes = host.variable("MODULESHOME").map(Path::new).into_iter().chain(installed);
    let modules = homes.find(|dir| dir.is_absolute() && host.paths.exists(dir));
    let has_conda = ["CONDA_EXE", "MAMBA_EXE"].iter().any(|name| host.variable(name).is_some());

    let fill = |script: &str| {
        script
            .replace("@MODULES@", &quoted(modules.unwrap_or("/nonexistent".as_ref())))
            .into_bytes()
    };
    let for_sh = FOR_SH.split_once('\n').map_or(FOR_SH, |(_lint, rest)| rest);
    let mut files = SettingsFiles::new();
    if modules.is_some() || has_conda {
        // zsh reads `.zshenv` for a script too, and tcsh `.cshrc`.
        files.extend([".profile", ".zshenv"].map(|name| (home.join(name), fill(for_sh))));
        files.push((home.join(".cshrc"), fill(FOR_CSH)));
    }
    if !files.is_empty() || host.variable("NVM_DIR").is_some() {
        files.extend([".bashrc", ".zshrc"].map(|name| (home.join(name), fill(for_sh))));
    }
    files
}

/// Whether the user has modules, or a start-up file that names this installation.
fn is_in_use(context: &Context, modules: &str) -> bool {
    let Context { host, taint, .. } = context;
    let names_it = |name: &&str| {
        let text = taint.trusted(&host.home.join(name)).and_then(|it| read_real(&it, 1 << 20).ok());
        let text = Zeroizing::new(text.unwrap_or_default());
        text.windows(modules.len()).any(|window| window == modules.as_bytes())
    };
    host.paths.exists(modules.as_ref())
        && (host.variable("MODULEPATH").is_some() || START_FILES.iter().any(names_it))
}
