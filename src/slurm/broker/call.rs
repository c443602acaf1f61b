//! Serves one call of a Slurm command, in a process of its own outside the jail.
//!
//! The request comes from the jail, whose client may be any program.

use std::{fs::File, io::Write};

use rustix::stdio;

use super::{
    command::Real, config::Charge, sacctmgr::sacctmgr, scontrol::scontrol, scope::Scope,
    submit::submit,
};
use crate::{
    host::accounts::Account,
    jail::parcel::unpack,
    records::{Record, event::Event},
    slurm::{
        Result,
        options::Table,
        protocol::{Answer, Request, Server},
    },
    text::{say, shown},
};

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
        "scontrol" => scontrol(&scope, &request),
        "sacctmgr" => sacctmgr(&scope, &request).map(|real| vec![real]),
        _ => scope.confine(&mut request).map(Vec::from_iter),
    }
}
