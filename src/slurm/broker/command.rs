//! Runs one of Slurm's real commands for a client, with the client's streams and signals.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::{Command, Stdio},
};

use super::srun_jail::Cell;
use crate::{
    jail::channel::{Channel, Order, Report},
    slurm::{
        Result,
        payload::context::Pin,
        protocol::{Answer, Call, LIMITS, Limits, Server},
        variables::Environment,
    },
    sys::{
        process::set_soft_limit,
        signals::{self, Inherited, Mask, Signals},
        wait_for,
    },
};

pub type Rewrite = Box<dyn Fn(String) -> Result<String>>;

#[derive(Default)]
pub struct Real {
    name: String,
    pub arguments: Vec<String>,
    pub variables: Environment,
    /// In place of the client's stdin.
    pub input: Option<File>,
    /// Applied to the output before the client gets any.
    pub rewrite: Option<Rewrite>,
    /// Whether its command holds an allocation for the client.
    pub holds: bool,
    pub limits: Option<Limits>,
}

impl Real {
    pub fn new(name: &str, arguments: impl IntoIterator<Item = String>) -> Self {
        Self { name: name.into(), arguments: arguments.into_iter().collect(), ..Self::default() }
    }

    fn command(&self, pin: &Pin) -> Command {
        let mut command = Command::new(pin.clients.join(&self.name));
        command.env_clear().envs(pin.base().iter());
        command.args(&self.arguments).envs(self.variables.iter());
        command
    }

    /// Its status and what it prints. Its errors go to the client.
    pub fn capture(&self, pin: &Pin) -> Result<(i32, String)> {
        let output = self.command(pin).stderr(Stdio::inherit()).output()?;
        Ok((output.status.into_raw(), String::from_utf8_lossy(&output.stdout).into()))
    }

    /// Returns the status as `wait` gives it.
    pub fn run(self, pin: &Pin, client: &Server) -> Result<i32> {
        if let Some(rewrite) = &self.rewrite {
            let (status, text) = self.capture(pin)?;
            io::stdout()
                .write_all(if text.is_empty() { text } else { rewrite(text)? }.as_bytes())?;
            return Ok(status);
        }
        for (resource, current) in LIMITS.into_iter().zip(self.limits.into_iter().flatten()) {
            set_soft_limit(None, resource, current);
        }
        if self.name == "srun" {
            return self.run_jailed(pin, client);
        }
        Inherited::take_over()?;
        let children = Signals::watch(Mask::of(libc::SIGCHLD))?;
        let supervisor = Signals::watch(Mask::of(libc::SIGTERM))?;
        let (holder, far) = Channel::<(), Environment>::pair()?;
        let mut command = self.command(pin);
        if self.name == "salloc" && pin.mark.exists() {
            // It tells the controller where it runs, whatever --chdir says.
            command.current_dir(&pin.mark);
        }
        match &self.input {
            Some(input) => command.stdin(input.try_clone()?),
            None if self.holds => command.stdin(far.as_fd().try_clone_to_owned()?),
            None => command.stdin(Stdio::inherit()),
        };
        let mut child = signals::spawn_unblocked(&mut command)?;
        loop {
            let [has_ended, has_allocation, has_called, is_orphaned] = wait_for(
                [children.as_fd(), holder.as_fd(), client.as_fd(), supervisor.as_fd()],
                None,
            )?;
            if has_ended
                && let Some(status) = children.next().and_then(|_| child.try_wait().transpose())
            {
                return Ok(status?.into_raw());
            }
            if has_allocation {
                client.send(&Answer::Allocated(holder.receive()?.0), None).ok();
            }
            match hear(client, has_called, is_orphaned) {
                Some(Ok(Call::Signal(signal))) => drop(signals::send(child.id() as i32, signal)),
                Some(Ok(Call::Release)) => holder.send(&(), None)?,
                Some(Err(())) => {
                    // `salloc` gives up its allocation on this.
                    signals::send(child.id() as i32, libc::SIGHUP)?;
                    holder.send(&(), None)?;
                    return Ok(child.wait()?.into_raw());
                }
                _ => {}
            }
        }
    }

    fn run_jailed(self, pin: &Pin, client: &Server) -> Result<i32> {
        let cell = Cell::start(pin, &self.arguments, &self.variables)?;
        Inherited::take_over()?;
        let jail = &cell.jail;
        let (supervisor, mut has_client) = (Signals::watch(Mask::of(libc::SIGTERM))?, true);
        loop {
            let [has_report, has_called, is_orphaned] = if has_client {
                wait_for([jail.channel().as_fd(), client.as_fd(), supervisor.as_fd()], None)?
            } else {
                [true, false, false]
            };
            match has_report.then(|| jail.report()).transpose()? {
                Some((Report::Exited(status), _)) => return Ok(i32::from(status) << 8),
                Some((Report::Killed(signal), _)) => return Ok(signal),
                Some((Report::Failed(error), _)) => return Err(error.into()),
                Some((Report::CannotExecute(errno), _)) => {
                    return Err(io::Error::from_raw_os_error(errno).into());
                }
                _ => {}
            }
            let signal = match hear(client, has_called, is_orphaned) {
                Some(Ok(Call::Signal(signal))) => signal,
                // On this it cancels its step.
                Some(Err(())) => (has_client = false, libc::SIGTERM).1,
                _ => continue,
            };
            jail.order(&Order::Signal { signal, job: false });
        }
    }
}

/// What the client wants, if anything, or an error once it or its supervisor is gone.
fn hear(
    client: &Server,
    has_called: bool,
    is_orphaned: bool,
) -> Option<std::result::Result<Call, ()>> {
    match has_called.then(|| client.receive()) {
        _ if is_orphaned => Some(Err(())),
        // A stopped command would never end.
        Some(Ok((Call::Signal(signal), _))) if signals::stops(signal) => None,
        heard => heard.map(|heard| heard.map(|(call, _)| call).map_err(drop)),
    }
}
