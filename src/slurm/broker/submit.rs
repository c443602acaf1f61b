//! Turns a request for `sbatch`, `srun` or `salloc` into the real command and its payload.

use super::{
    command::SlurmCommand,
    config::BrokerConfig,
    node_binary::{is_node_local, node_binary},
    scope::JobFilter,
};
use crate::{
    jail::parcel::parcel,
    slurm::{
        Result,
        payload::{Payload, work::Work},
        protocol::SlurmRequest,
    },
    sys::dir::Dir,
    text::{say, shown},
};

/// With these, Slurm may give each task's cgroup other devices, which only its own children share.
const PER_TASK_DEVICES: [&str; 5] =
    ["gpus-per-task", "gpu-bind", "ntasks-per-gpu", "tres-per-task", "tres-bind"];

pub fn submit(
    BrokerConfig { context, passed_secrets }: &BrokerConfig,
    scope: &JobFilter,
    mut request: SlurmRequest,
) -> Result<SlurmCommand> {
    check_mail(scope, &request)?;
    let is_step = request.command == "srun";
    let job = request
        .take("jobid")
        .or(request.variables.remove("SLURM_JOB_ID"))
        .or(request.variables.remove("SLURM_JOBID"));
    request.variables.remove("SLURM_JOBID");
    if let Some(job) = job {
        // A jail that the user started in their own allocation may add steps to it, and no more.
        if context.variable("SLURM_JOB_ID").is_none_or(|own| *own != *job) {
            scope.require(&[&job])?;
        }
        request.variables.insert("SLURM_JOB_ID".into(), job);
    }
    if !is_step && ["output", "error", "input"].iter().any(|name| request.has(name)) {
        return Err("a batch job's streams are not for Slurm to open".into());
    }
    let (binary, mut command) = (node_binary(context)?, scope.command(&request)?);
    command.limits = Some(request.limits);
    Dir::create(&context.job_dir)?;
    let job_dir =
        context.job_dir.to_str().filter(|job_dir| !job_dir.contains(['%', '\\'])).ok_or(
            "Slurm would misread `state_dir`; choose a UTF-8 path with no `%` or backslash",
        )?;
    command.arguments.push(format!("--chdir={job_dir}"));
    if request.command == "salloc" {
        command.holds_allocation = !request.has("no-shell");
        command.arguments.extend(
            [binary.to_string_lossy().into(), "__hold".into()]
                .into_iter()
                .filter(|_| command.holds_allocation),
        );
        return Ok(command);
    } else if is_node_local(&context.project) {
        say(format_args!(
            "{} is local to this node, so a job on another will not find the project; use shared storage",
            shown(&context.project)
        ));
    }
    let mut work = request.work.take().ok_or("there is nothing to run")?;
    let secret = work
        .environment
        .0
        .extract_if(.., |(_, value)| passed_secrets.contains(value))
        .map(|(name, _)| shown(name.get()).to_string());
    if let Some(names) = secret.reduce(|names, name| format!("{names}, {name}")) {
        say(format_args!(
            "the job does not get {names}, since Slurm would store the secret; give it a `file` or a `command` under [secrets]"
        ));
    }
    if is_step && !context.has_host_network() && needs_host_network(&request, &work) {
        return Err("this MPI step needs the nodes' own network; the user can set `slurm.job_network = \"host\"`".into());
    }
    let jail_per_rank = PER_TASK_DEVICES.iter().any(|name| {
        request.has(name)
            || request
                .variables
                .contains_key(&format!("SLURM_{}", name.to_uppercase().replace('-', "_")))
    });
    let payload = Payload {
        context: context.clone(),
        work,
        base: context.base(),
        jail_per_rank,
        ..Payload::default()
    };
    command.arguments.push("--export=ALL".into());
    if is_step {
        command.variables.0.extend(payload.into_variables()?.0);
        command.arguments.extend([binary.to_string_lossy().into(), "__task".into()]);
    } else {
        command.input = Some(parcel(&payload.into_script(&binary)?)?);
        command.arguments.extend([
            "--ignore-pbs".into(),
            "--open-mode=append".into(),
            format!("--output={job_dir}/%j.log"),
        ]);
    }
    Ok(command)
}

/// A job's name is in the subject, so mail to a stranger is a way out.
fn check_mail(scope: &JobFilter, request: &SlurmRequest) -> Result<()> {
    let addresses = request
        .options
        .iter()
        .filter(|(name, _)| name == "mail-user")
        .flat_map(|(_, list)| list.iter().flat_map(|list| list.split(',')));
    let is_own = |address: &&str| {
        *address == scope.user.name
            || scope.context.policy.slurm.mail.iter().any(|own| own.eq_ignore_ascii_case(address))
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

fn needs_host_network(request: &SlurmRequest, work: &Work) -> bool {
    let given = |option, variable| {
        request.value(option).or(request.variables.get(variable).map(String::as_str))
    };
    let (mpi, nodes) = (
        given("mpi", "SLURM_MPI_TYPE").unwrap_or_default(),
        given("nodes", "SLURM_NNODES").unwrap_or("1"),
    );
    mpi.starts_with("pmix") || (mpi == "pmi2" && nodes != "1") || work.is_mpi_daemon()
}
