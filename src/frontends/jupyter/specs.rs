//! Finds kernelspecs, and writes their jailed copies.
//!
//! A spec may lie in a project, where a jail could have written it. So a copy takes over nothing
//! that Jupyter would act on outside the jail: no variable, provisioner or script.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::error::{KernelError, failed, unusable};
use crate::{
    host::Host,
    sys::{dir::Dir, read::read_text},
};

pub const SUFFIX: &str = "-sandboxed";
const VERSION: u32 = 1;
const LOGOS: [&str; 2] = ["logo-32x32.png", "logo-64x64.png"];
const HARMLESS_METADATA: [&str; 2] = ["debugger", "supported_encryption"];

#[derive(Deserialize, Serialize)]
pub struct Spec {
    argv: Vec<String>,
    #[serde(default)]
    pub display_name: String,
    #[serde(default)]
    language: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interrupt_mode: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kernel_protocol_version: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Metadata {
    #[serde(rename = "agent-sandbox")]
    pub jailed: Option<JailedKernel>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// What a jailed copy records in its metadata, for `kernels list` and the launcher.
#[derive(Deserialize, Serialize)]
pub struct JailedKernel {
    version: u32,
    pub original: PathBuf,
    pub options: Vec<String>,
    pub command: Vec<String>,
    /// The original's variables, which are set in the jail only.
    pub env: BTreeMap<String, String>,
}

/// Where Jupyter keeps the user's own kernels.
pub fn user_dir(host: &Host) -> PathBuf {
    let usual = || host.xdg_dir("XDG_DATA_HOME", ".local/share").with_file_name("jupyter");
    host.variable("JUPYTER_DATA_DIR")
        .map_or_else(usual, |dir| host.directory.join(dir))
        .join("kernels")
}

/// Every kernelspec by name. Jupyter is not asked, since it may lie in a project.
pub fn all(host: &Host) -> BTreeMap<String, PathBuf> {
    let listed = |name| host.variable(name).into_iter().flat_map(std::env::split_paths);
    let with_jupyter = host.programs("jupyter".as_ref());
    let prefixes = |prefixes: Vec<PathBuf>| {
        prefixes.into_iter().map(|prefix| prefix.join("share/jupyter/kernels"))
    };
    let active = listed("VIRTUAL_ENV").chain(listed("CONDA_PREFIX")).collect();
    let others = with_jupyter.filter_map(|program| Some(program.parent()?.parent()?.into()));
    let dirs = (listed("JUPYTER_PATH").map(|dir| dir.join("kernels")))
        .chain(prefixes(active))
        .chain([user_dir(host)])
        .chain(prefixes(others.chain(["/usr/local", "/usr"].map(Into::into)).collect()));
    let mut found = BTreeMap::new();
    for entry in dirs.flat_map(|dir| fs::read_dir(host.directory.join(dir))).flatten().flatten() {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_name =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if is_name && entry.path().join("kernel.json").exists() {
            found.entry(name).or_insert(entry.path());
        }
    }
    found
}

impl Spec {
    pub fn read(dir: &Path) -> Result<Self, KernelError> {
        let path = dir.join("kernel.json");
        let text = read_text(&path).map_err(failed("read", &path))?;
        let spec: Self = serde_json::from_str(&text)
            .map_err(|error| unusable(&path, format_args!("it is not a kernelspec: {error}")))?;
        if spec.argv.is_empty() {
            Err(unusable(path, "its `argv` is empty; install that kernel again"))
        } else if spec.metadata.jailed.as_ref().is_some_and(|jailed| jailed.version > VERSION) {
            Err(unusable(path, "a newer agent-sandbox wrote it; upgrade this one"))
        } else {
            Ok(spec)
        }
    }

    /// The jailed copy of this spec, which lies at `original`, to be kept at `dir`.
    pub fn jailed(
        mut self,
        original: &Path,
        dir: &Path,
        program: &Path,
        mut options: Vec<String>,
    ) -> Result<Self, KernelError> {
        let text = |path: &Path| {
            let problem = || unusable(path, "a kernelspec cannot name it, as it is not UTF-8");
            path.to_str().map(String::from).ok_or_else(problem)
        };
        let resources = text(original)?;
        if self.argv.iter().any(|word| word.contains("{resource_dir}")) {
            options.push(format!("--read={resources}"));
        }
        let mut command: Vec<_> =
            self.argv.iter().map(|word| word.replace("{resource_dir}", &resources)).collect();
        // Jupyter takes a bare `python` for its own, which is the one beside the spec.
        let beside = original.ancestors().nth(4).map(|prefix| prefix.join("bin").join(&command[0]));
        if let Some(python) =
            beside.filter(|path| command[0].starts_with("python") && path.exists())
        {
            command[0] = text(&python)?;
        }
        let start = [
            &text(program)?,
            "__kernel",
            "--spec",
            &text(dir)?,
            "--connection-file",
            "{connection_file}",
        ];
        let start = start.map(String::from).into_iter();
        self.argv =
            start.chain(options.clone()).chain(["--".into()]).chain(command.clone()).collect();
        self.display_name += " (sandboxed)";
        self.metadata.others.retain(|key, _| HARMLESS_METADATA.contains(&key.as_str()));
        let env = std::mem::take(&mut self.env);
        self.metadata.jailed = Some(JailedKernel {
            version: VERSION,
            original: original.into(),
            options,
            command,
            env,
        });
        Ok(self)
    }

    pub fn write(&self, dir: &Path, logos_from: &Path) -> Result<(), KernelError> {
        let write = || {
            let dir = Dir::create(dir)?;
            for name in LOGOS.map(Path::new) {
                if let Ok(logo) = Dir::open(logos_from).and_then(|from| from.read(name, 1 << 20)) {
                    dir.write(name, &logo, 0o644)?;
                }
            }
            dir.write("kernel.json".as_ref(), &serde_json::to_vec_pretty(self)?, 0o600)
        };
        write().map_err(failed("write", dir))
    }
}
