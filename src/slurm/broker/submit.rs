//! Turns a request for `sbatch`, `srun` or `salloc` into the real command and its payload.

use super::{
    command::Real,
    config::Charge,
    node_binary::{is_node_local, node_binary},
    scope::Scope,
};
use crate::{
    jail::parcel::parcel,
    slurm::{
        Result,
        payload::{Payload, work::Work},
        protocol::Request,
    },
    sys::dir::Dir,
    text::{say, shown},
};

/// With these, Slurm may give each task's cgroup other devices, which only its own children share.
const PER_TASK_DEVICES: [&str; 5] =
    ["gpus-per-task", "gpu-bind", "ntasks-per-gpu", "tres-per-task", "tres-bind"];

pub fn submit(
    Charge { pin, passed }: &Charge,
    scope: &Scope,
    mut request: Request,
) -> Result<Real> {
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
    let (binary, mut real) = (node_binary(pin)?, scope.real(&request)?);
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

fn needs_host_network(request: &Request, work: &Work) -> bool {
    let given = |option, variable| {
        request.value(option).or(request.variables.get(variable).map(String::as_str))
    };
    let (mpi, nodes) = (
        given("mpi", "SLURM_MPI_TYPE").unwrap_or_default(),
        given("nodes", "SLURM_NNODES").unwrap_or("1"),
    );
    mpi.starts_with("pmix") || (mpi == "pmi2" && nodes != "1") || work.is_mpi_daemon()
}
