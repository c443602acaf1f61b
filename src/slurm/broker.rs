//! Serves one call of a Slurm command, in a process of its own outside the jail.
//!
//! The request comes from the jail, whose client may be any program.

use std::{fs::File, io::Write, os::fd::AsFd, process::Command};

use rustix::stdio;

use super::{
    Result, control,
    message::{Answer, Environment, Request, Server},
    payload::{Charge, Payload, Pin, is_node_local},
    real::Real,
    scope::Scope,
    table::Table,
};
use crate::{
    host::accounts::Account,
    jail::{
        channel::Channel,
        parcel::{parcel, unpack},
    },
    records::{Record, event::Event},
    sys::dir::Dir,
    text::{say, shown},
};

/// With these, Slurm may give each task's cgroup other devices, which only its own children share.
const PER_TASK_DEVICES: [&str; 5] =
    ["gpus-per-task", "gpu-bind", "ntasks-per-gpu", "tres-per-task", "tres-bind"];

/// What the brokers of one jail share.
pub(super) struct Shared {
    pub charge: Charge,
    pub user: Account,
}

/// Our standard streams become the caller's.
pub(super) fn serve(server: &Server, shared: &Shared, record: &Record) -> Result<()> {
    let (parcel, [input, output, error], for_refusals) = server.opened()?;
    stdio::dup2_stdin(input).and(stdio::dup2_stdout(output)).and(stdio::dup2_stderr(error))?;
    let request: Request = unpack(parcel)?;
    let name = format!("{:.20}", shown(&request.command).to_string());
    let options = request.options.iter().take(100).map(|(name, _)| format!(" --{name:.40}"));
    let command = options.fold(name.clone(), |line, option| line + &option);
    let status = match authorise(shared, request) {
        Ok(real) => {
            record.write(Event::Slurm { command, refusal: None });
            real.into_iter().try_fold(0, |worst, real| {
                real.run(&shared.charge.pin, server).map(|status| status.max(worst))
            })
        }
        Err(refusal) => {
            for_refusals.map(stdio::dup2_stderr).transpose()?;
            record.write(Event::Slurm {
                command,
                refusal: Some(format!("{:.500}", refusal.to_string())),
            });
            Err(refusal)
        }
    };
    // Slurm's commands fail with 1, which is what their callers expect.
    let status = status.inspect_err(|error| say(format_args!("{name}: {error}"))).unwrap_or(1 << 8);
    // The caller may be waiting for the end of its pipes, and need not wait for ours.
    std::io::stdout().flush().ok();
    let null = File::options().write(true).open("/dev/null")?;
    stdio::dup2_stdout(&null).and(stdio::dup2_stderr(&null))?;
    // The client may have been killed.
    server.send(&Answer::Ended { status, is_last: true }, None).ok();
    Ok(())
}

/// The real commands that a request comes to.
fn authorise(Shared { charge, user }: &Shared, mut request: Request) -> Result<Vec<Real>> {
    let pin = &charge.pin;
    let table = Table::of(&request.command, &pin.policy.slurm.options)
        .ok_or("it cannot be used in a jail")?;
    request.variables.iter().try_for_each(|(name, value)| table.check_variable(name, value))?;
    request
        .options
        .iter()
        .try_for_each(|(name, value)| table.argument(name, value.as_deref()).map(drop))?;
    if let Some((name, _)) = request
        .options
        .iter()
        .find(|(name, _)| ["help", "usage", "version", "helpformat"].contains(&name.as_str()))
    {
        return Ok(vec![Real::new(&request.command, [format!("--{name}")])]);
    } else if request.value("mpi") == Some("list") {
        return Ok(vec![Real::new("srun", ["--mpi=list".into()])]);
    }
    let scope = Scope { pin, user, table: &table };
    match request.command.as_str() {
        "sbatch" | "srun" | "salloc" => submit(charge, &scope, request).map(|real| vec![real]),
        "scontrol" => control::scontrol(&scope, &request),
        "sacctmgr" => control::sacctmgr(&scope, &request).map(|real| vec![real]),
        _ => scope.confine(&mut request).map(Vec::from_iter),
    }
}

fn submit(Charge { pin, passed }: &Charge, scope: &Scope, mut request: Request) -> Result<Real> {
    check_mail(scope, &request)?;
    let is_step = request.command == "srun";
    let job = request
        .take("jobid")
        .or(request.variables.remove("SLURM_JOB_ID"))
        .or(request.variables.remove("SLURM_JOBID"));
    request.variables.remove("SLURM_JOBID");
    if let Some(job) = job {
        // A jail that the user started in their own allocation may add steps to it, and no more.
        if pin.variable("SLURM_JOB_ID").is_none_or(|own| *own != *job) {
            scope.require(&[&job])?;
        }
        request.variables.insert("SLURM_JOB_ID".into(), job);
    }
    if !is_step && ["output", "error", "input"].iter().any(|name| request.has(name)) {
        return Err("a batch job's streams are not for Slurm to open".into());
    }
    let (binary, mut real) = (pin.binary()?, scope.real(&request)?);
    real.limits = Some(request.limits);
    Dir::create(&pin.mark)?;
    let mark =
        pin.mark.to_str().filter(|mark| !mark.contains(['%', '\\'])).ok_or(
            "Slurm would misread `state_dir`; choose a UTF-8 path with no `%` or backslash",
        )?;
    real.arguments.push(format!("--chdir={mark}"));
    if request.command == "salloc" {
        real.holds = !request.has("no-shell");
        real.arguments.extend(
            [binary.to_string_lossy().into(), "__hold".into()].into_iter().filter(|_| real.holds),
        );
        return Ok(real);
    } else if is_node_local(&pin.project) {
        say(format_args!(
            "{} is local to this node, so a job on another will not find the project; use shared storage",
            shown(&pin.project)
        ));
    }
    let mut work = request.work.take().ok_or("there is nothing to run")?;
    let secret = work
        .environment
        .0
        .extract_if(.., |(_, value)| passed.contains(value))
        .map(|(name, _)| shown(name.get()).to_string());
    if let Some(names) = secret.reduce(|names, name| format!("{names}, {name}")) {
        say(format_args!(
            "the job does not get {names}, since Slurm would store the secret; give it a `file` or a `command` under [secrets]"
        ));
    }
    if is_step && !pin.has_host_network() && needs_host_network(&request, &work) {
        return Err("this MPI step needs the nodes' own network; the user can set `slurm.job_network = \"host\"`".into());
    }
    let is_apart = PER_TASK_DEVICES.iter().any(|name| {
        request.has(name)
            || request
                .variables
                .contains_key(&format!("SLURM_{}", name.to_uppercase().replace('-', "_")))
    });
    let payload =
        Payload { pin: pin.clone(), work, base: pin.base(), is_apart, ..Payload::default() };
    real.arguments.push("--export=ALL".into());
    if is_step {
        real.variables.0.extend(payload.into_variables()?.0);
        real.arguments.extend([binary.to_string_lossy().into(), "__task".into()]);
    } else {
        real.input = Some(parcel(&payload.into_script(&binary)?)?);
        real.arguments.extend([
            "--ignore-pbs".into(),
            "--open-mode=append".into(),
            format!("--output={mark}/%j.log"),
        ]);
    }
    Ok(real)
}

/// A job's name is in the subject, so mail to a stranger is a way out.
fn check_mail(scope: &Scope, request: &Request) -> Result<()> {
    let addresses = request
        .options
        .iter()
        .filter(|(name, _)| name == "mail-user")
        .flat_map(|(_, list)| list.iter().flat_map(|list| list.split(',')));
    let is_own = |address: &&str| {
        *address == scope.user.name
            || scope.pin.policy.slurm.mail.iter().any(|own| own.eq_ignore_ascii_case(address))
    };
    match addresses.into_iter().find(|address| !is_own(address)) {
        Some(address) => Err(format!(
            "--mail-user={} is not known to be the user's; they can add it to `slurm.mail`",
            shown(address)
        )
        .into()),
        None => Ok(()),
    }
}

fn needs_host_network(request: &Request, work: &super::message::Work) -> bool {
    let given = |option, variable| {
        request.value(option).or(request.variables.get(variable).map(String::as_str))
    };
    let (mpi, nodes) = (
        given("mpi", "SLURM_MPI_TYPE").unwrap_or_default(),
        given("nodes", "SLURM_NNODES").unwrap_or("1"),
    );
    mpi.starts_with("pmix") || (mpi == "pmi2" && nodes != "1") || work.is_mpi_daemon()
}

/// The command of a real `salloc`. It reports the allocation, and holds it until the broker lets go.
pub fn hold() -> Result<()> {
    let broker = Channel::<Environment, ()>::from(stdio::stdin().as_fd().try_clone_to_owned()?);
    broker.send(
        &std::env::vars_os()
            .filter(|(name, _)| {
                name.as_encoded_bytes().starts_with(b"SLURM_") && name != "SLURM_CONF"
            })
            .collect(),
        None,
    )?;
    broker.receive().ok();
    Ok(())
}

impl Pin {
    pub(super) fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.clients.join(name));
        command.env_clear().envs(self.base().iter());
        command
    }
}
