//! A stand-in for the host: network and mount namespaces that belong to one test.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use super::process::Run;

/// An address on the loopback device makes its whole /24 local. The other addresses in it are not
/// the host's own, so they pass for public servers. The range is set aside for documentation.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
pub const SERVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);

/// Descriptors that keep the namespaces alive, in the order in which they are joined.
pub struct Namespaces(Arc<Vec<File>>);

impl Namespaces {
    /// `probe` must be a copy that the binds do not cover, as they may cover the checkout.
    pub fn new(probe: &str, binds: &[(String, String)]) -> Self {
        let c_string = |text: &String| CString::new(text.as_str()).unwrap();
        let binds: Vec<_> = binds.iter().map(|(from, at)| (c_string(from), c_string(at))).collect();
        // Anyone but root needs a user namespace to make the others, and keeps their ids in it.
        let maps = (!geteuid().is_root())
            .then(|| (format!("{0} {0} 1", geteuid()), format!("{0} {0} 1", getegid())));
        let kinds: &[&str] = if maps.is_some() { &["user", "net", "mnt"] } else { &["net", "mnt"] };

        let mut maker = Command::new(probe);
        maker.arg("hold").env_clear().stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: `make` makes system calls only, and allocates nothing.
        unsafe { maker.pre_exec(move || make(maps.as_ref(), &binds)) };
        let mut maker = maker.start();
        maker.expect("ready");
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", maker.pid())).unwrap();
        Self(Arc::new(kinds.iter().map(open).collect()))
    }

    /// A listener at [`SERVER_ADDRESS`]. A test's threads cannot join the namespaces, so a child
    /// makes the socket and sends it back.
    pub fn listen(&self, probe: &str, port: u16) -> TcpListener {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let mut child = Command::new(probe);
        self.join(child.arg("descriptors").current_dir("/").stdout(Stdio::piped()));
        // SAFETY: `send_listener` makes system calls only, and allocates nothing.
        unsafe { child.pre_exec(move || send_listener(&theirs, port)) };
        child.run().success();

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
            panic!("no listener came back")
        };
        fds.next().unwrap().into()
    }

    pub fn join(&self, command: &mut Command) {
        let namespaces = Arc::clone(&self.0);
        let join = move || {
            // Joining a mount namespace moves the process to its root.
            let mut directory = [0; libc::PATH_MAX as usize];
            // SAFETY: the length is the buffer's.
            unsafe { libc::getcwd(directory.as_mut_ptr(), directory.len()) };
            for namespace in namespaces.iter() {
                setns(namespace, CloneFlags::empty())?;
            }
            // SAFETY: the buffer began as zeroes, so it holds a C string even if getcwd failed.
            Ok(rustix::process::chdir(unsafe { CStr::from_ptr(directory.as_ptr()) })?)
        };
        // SAFETY: the closure makes system calls only, and allocates nothing.
        unsafe { command.pre_exec(join) };
    }
}

fn make(maps: Option<&(String, String)>, binds: &[(CString, CString)]) -> io::Result<()> {
    if let Some((uids, gids)) = maps {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", uids)?;
        write(c"/proc/self/gid_map", gids)?;
    }
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for (from, at) in binds {
        mount_bind(from.as_c_str(), at.as_c_str())?;
    }
    raise_loopback()
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}

fn send_listener(parent: &UnixDatagram, port: u16) -> io::Result<()> {
    let address = libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: 0,
        sin_addr: libc::in_addr { s_addr: OWN_ADDRESS.to_bits().to_be() },
        sin_zero: [0; 8],
    };
    configure_device(b"lo:1", libc::SIOCSIFADDR, |request| {
        // SAFETY: the two have one size, and any bytes are a valid `sockaddr`.
        request.ifr_ifru.ifru_addr =
            unsafe { std::mem::transmute::<libc::sockaddr_in, libc::sockaddr>(address) };
    })?;
    let listener =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&listener, &SocketAddrV4::new(SERVER_ADDRESS, port))?;
    net::listen(&listener, 4096)?;

    let fds = [listener.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(parent, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

fn raise_loopback() -> io::Result<()> {
    configure_device(b"lo", libc::SIOCSIFFLAGS, |request| {
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    })
}

fn configure_device(
    name: &[u8],
    operation: libc::c_ulong,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, &byte) in request.ifr_name.iter_mut().zip(name) {
        *to = byte as _;
    }
    fill(&mut request);
    // SAFETY: the operations that set something read one `ifreq`.
    nix::Error::result(unsafe { libc::ioctl(socket.as_raw_fd(), operation as _, &request) })?;
    Ok(())
}
