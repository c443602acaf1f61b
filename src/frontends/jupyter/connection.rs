//! Reads a kernel's connection file, and works out what its jail needs for it.

use std::{
    fs::{self, DirBuilder},
    io,
    net::IpAddr,
    os::unix::fs::{DirBuilderExt, FileTypeExt},
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::error::{KernelError, failed, unusable};
use crate::{
    config::options::Options,
    host::{
        Host,
        taint::{Taint, TrustedPath},
    },
    policy::network::Published,
    state::scratch::remove_tree,
    sys::read::read_text,
};

const CHANNELS: [&str; 5] = ["shell_port", "iopub_port", "stdin_port", "control_port", "hb_port"];

pub struct Connection {
    /// The connection file that the kernel gets.
    pub file: PathBuf,
    ports: Vec<u16>,
    pub sockets: Option<Sockets>,
}

impl Connection {
    pub fn open(host: &Host, taint: &Taint, spelled: &Path) -> Result<Self, KernelError> {
        // A jail that could write these would choose the next one's ports, or where Jupyter connects.
        let trusted = |spelled: &Path, remedy: &str| {
            let path = host.directory.join(spelled);
            taint.check(&path).map_err(|_| {
                let real = host.paths.resolve(&path).path;
                unusable(real, format_args!("a jail can write there; {remedy} outside the project"))
            })
        };
        let file = trusted(spelled, "set JUPYTER_RUNTIME_DIR to a directory")?;
        let text = read_text(&file).map_err(failed("read", &*file))?;
        let wrong = |problem: &str| {
            unusable(&*file, format_args!("it is not a connection file: {problem}"))
        };
        let mut content: Value =
            serde_json::from_str(&text).map_err(|error| wrong(&error.to_string()))?;
        let port = |name| u16::try_from(content[name].as_u64()?).ok().filter(|&port| port != 0);
        let ports: Option<Vec<_>> = CHANNELS.into_iter().map(port).collect();
        let ports = ports.ok_or_else(|| wrong("it must give all five ports"))?;
        let address = content["ip"].as_str().ok_or_else(|| wrong("it has no `ip`"))?;
        let is_local =
            |address: IpAddr| address.is_unspecified() || address == IpAddr::from([127, 0, 0, 1]);
        match content["transport"].as_str().unwrap_or("tcp") {
            "tcp" if address == "localhost" || address.parse().is_ok_and(is_local) => {
                Ok(Self { file: file.to_path_buf(), ports, sockets: None })
            }
            "tcp" => Err(unusable(
                &*file,
                "a jailed kernel listens on loopback only; set KernelManager.ip to 127.0.0.1",
            )),
            "ipc" => {
                let prefix = trusted(address.as_ref(), "set KernelManager.ip to a path")?;
                let sockets = Sockets::create(prefix.clone(), ports)
                    .map_err(failed("make sockets at", &*prefix))?;
                let file = sockets.dir.join("connection.json");
                content["ip"] = sockets.dir.join("").to_string_lossy().into();
                fs::write(&file, content.to_string()).map_err(failed("write", &file))?;
                Ok(Self { file, ports: Vec::new(), sockets: Some(sockets) })
            }
            _ => Err(wrong("its `transport` is neither tcp nor ipc")),
        }
    }

    pub fn grant(&self, options: &mut Options) {
        options.publish.extend(self.ports.iter().map(|&port| Published { host_port: port, port }));
        match &self.sockets {
            Some(sockets) => options.write.push(sockets.dir.clone()),
            None => options.read.push(self.file.clone()),
        }
    }
}

/// Jupyter wants IPC sockets among other kernels' files. So the kernel makes them in a directory
/// of its own, and we move them out.
pub struct Sockets {
    prefix: TrustedPath,
    ports: Vec<u16>,
    dir: PathBuf,
}

fn suffixed(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

impl Sockets {
    fn create(prefix: TrustedPath, ports: Vec<u16>) -> io::Result<Self> {
        let dir = suffixed(&prefix, ".d");
        // A restart kills the previous kernel, which leaves its directory behind.
        if dir.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            remove_tree(&dir)?;
        }
        DirBuilder::new().mode(0o700).create(&dir)?;
        Ok(Self { prefix, ports, dir })
    }

    /// Moves the sockets that have appeared. Returns how many.
    pub fn move_out(&self) -> usize {
        let held = suffixed(&self.prefix, ".new");
        let move_one = |port: &&u16| {
            let name = format!("-{port}");
            // Move it out first, so that the jail cannot swap it for a link after the check.
            if fs::rename(self.dir.join(&name), &held).is_err() {
                false
            } else if held.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
                fs::rename(&held, suffixed(&self.prefix, &name)).is_ok()
            } else {
                fs::remove_file(&held).or_else(|_| fs::remove_dir_all(&held)).ok();
                false
            }
        };
        self.ports.iter().filter(move_one).count()
    }

    pub fn count(&self) -> usize {
        self.ports.len()
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        remove_tree(&self.dir).ok();
    }
}
