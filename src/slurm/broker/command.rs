//! Runs one of Slurm's real commands for a client, with the client's streams and signals.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::{Command, Stdio},
};

use super::srun_jail::SrunJail;
use crate::{
    jail::channel::{Channel, Order, Report},
    slurm::{
        Result,
        payload::context::JobContext,
        protocol::{FromCaller, PROPAGATED_LIMITS, ServerChannel, SoftLimits, ToCaller},
        variables::VariableList,
    },
    sys::{
        process::set_soft_limit,
        signals::{self, Inherited, Mask, Signals},
        wait_for,
    },
};

pub type Rewrite = Box<dyn Fn(String) -> Result<String>>;

#[derive(Default)]
pub struct SlurmCommand {
    name: String,
    pub arguments: Vec<String>,
    pub variables: VariableList,
    /// In place of the client's stdin.
    pub input: Option<File>,
    /// Applied to the output before the client gets any.
    pub rewrite: Option<Rewrite>,
    /// Whether its command holds an allocation for the client.
    pub holds_allocation: bool,
    pub limits: Option<SoftLimits>,
}

impl SlurmCommand {
    pub fn new(name: &str, arguments: impl IntoIterator<Item = String>) -> Self {
        Self { name: name.into(), arguments: arguments.into_iter().collect(), ..Self::default() }
    }

    fn command(&self, context: &JobContext) -> Command {
        let mut command = Command::new(context.clients.join(&self.name));
        command.env_clear().envs(context.base().iter());
        command.args(&self.arguments).envs(self.variables.iter());
        command
    }

    /// Its status and what it prints. Its errors go to the client.
    pub fn capture(&self, context: &JobContext) -> Result<(i32, String)> {
        let output = self.command(context).stderr(Stdio::inherit()).output()?;
        Ok((output.status.into_raw(), String::from_utf8_lossy(&output.stdout).into()))
    }

    /// Returns the status as `wait` gives it.
    pub fn run(self, context: &JobContext, client: &ServerChannel) -> Result<i32> {
        if let Some(rewrite) = &self.rewrite {
            let (status, text) = self.capture(context)?;
            io::stdout()
                .write_all(if text.is_empty() { text } else { rewrite(text)? }.as_bytes())?;
            return Ok(status);
        }
        for (resource, current) in
            PROPAGATED_LIMITS.into_iter().zip(self.limits.into_iter().flatten())
        {
            set_soft_limit(None, resource, current);
        }
        if self.name == "srun" {
            return self.run_jailed(context, client);
        }
        Inherited::take_over()?;
        let children = Signals::watch(Mask::of(libc::SIGCHLD))?;
        let supervisor = Signals::watch(Mask::of(libc::SIGTERM))?;
        let (holder, far) = Channel::<(), VariableList>::pair()?;
        let mut command = self.command(context);
        if self.name == "salloc" && context.job_dir.exists() {
            // It tells the controller where it runs, whatever --chdir says.
            command.current_dir(&context.job_dir);
        }
        match &self.input {
            Some(input) => command.stdin(input.try_clone()?),
            None if self.holds_allocation => command.stdin(far.as_fd().try_clone_to_owned()?),
            None => command.stdin(Stdio::inherit()),
        };
        let mut child = signals::spawn_unblocked(&mut command)?;
        loop {
            let [has_ended, has_allocation, has_message, supervisor_ended] = wait_for(
                [children.as_fd(), holder.as_fd(), client.as_fd(), supervisor.as_fd()],
                None,
            )?;
            if has_ended
                && let Some(status) = children.next().and_then(|_| child.try_wait().transpose())
            {
                return Ok(status?.into_raw());
            }
            if has_allocation {
                client.send(&ToCaller::Allocated(holder.receive()?.0), None).ok();
            }
            match next_from_client(client, has_message, supervisor_ended) {
                Some(Ok(FromCaller::Signal(signal))) => {
                    drop(signals::send(child.id() as i32, signal))
                }
                Some(Ok(FromCaller::Release)) => holder.send(&(), None)?,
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

    fn run_jailed(self, context: &JobContext, client: &ServerChannel) -> Result<i32> {
        let srun_jail = SrunJail::start(context, &self.arguments, &self.variables)?;
        Inherited::take_over()?;
        let jail = &srun_jail.jail;
        let (supervisor, mut has_client) = (Signals::watch(Mask::of(libc::SIGTERM))?, true);
        loop {
            let [has_report, has_message, supervisor_ended] = if has_client {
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
            let signal = match next_from_client(client, has_message, supervisor_ended) {
                Some(Ok(FromCaller::Signal(signal))) => signal,
                // On this it cancels its step.
                Some(Err(())) => (has_client = false, libc::SIGTERM).1,
                _ => continue,
            };
            jail.order(&Order::Signal { signal, job: false });
        }
    }
}

/// What the client wants, if anything, or an error once it or its supervisor is gone.
fn next_from_client(
    client: &ServerChannel,
    has_message: bool,
    supervisor_ended: bool,
) -> Option<std::result::Result<FromCaller, ()>> {
    match has_message.then(|| client.receive()) {
        _ if supervisor_ended => Some(Err(())),
        // A stopped command would never end.
        Some(Ok((FromCaller::Signal(signal), _))) if signals::stops(signal) => None,
        received => received.map(|received| received.map(|(call, _)| call).map_err(drop)),
    }
}
