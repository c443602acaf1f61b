//! Serves one call of a Slurm command, in a process of its own outside the jail.
//!
//! Any program in the jail can send a request, so nothing relies on the client's own checks.

use std::{fs::File, io::Write};

use rustix::stdio;

use super::{
    command::{SlurmCommand, StartSrun},
    config::BrokerConfig,
    listing::list,
    sacctmgr::sacctmgr,
    scancel::scancel,
    scontrol::scontrol,
    scope::JobFilter,
    submit::submit,
};
use crate::{
    ipc::memfd::unpack,
    records::{Record, event::Event},
    slurm::{
        Result,
        options::{OptionTable, is_information},
        protocol::{ServerChannel, SlurmRequest, ToCaller},
    },
    sys::users::Account,
    text::{escaped, say},
};

/// What the brokers of one jail share.
pub struct BrokerState {
    pub config: BrokerConfig,
    pub user: Account,
}

/// Takes the client's standard streams for its own, and runs the request unless that is refused.
pub(super) fn serve(
    server: &ServerChannel,
    state: &BrokerState,
    record: &Record,
    start_srun: StartSrun,
) -> Result<()> {
    let (request_file, [input, output, error], refusal_stream) = server.opened()?;
    stdio::dup2_stdin(input).and(stdio::dup2_stdout(output)).and(stdio::dup2_stderr(error))?;
    let request: SlurmRequest = unpack(request_file)?;
    let name = format!("{:.20}", escaped(&request.command).to_string());
    let options = request.options.iter().take(100).map(|(name, _)| format!(" --{name:.40}"));
    let summary = options.fold(name.clone(), |line, option| line + &option);
    let status = match authorise(state, request) {
        Ok(commands) => {
            record.write(Event::Slurm { command: summary, refusal: None });
            commands.into_iter().try_fold(0, |worst, command| {
                command
                    .run(&state.config.context, server, start_srun)
                    .map(|status| status.max(worst))
            })
        }
        Err(refusal) => {
            refusal_stream.map(stdio::dup2_stderr).transpose()?;
            record.write(Event::Slurm {
                command: summary,
                refusal: Some(format!("{:.500}", refusal.to_string())),
            });
            Err(refusal)
        }
    };
    // Slurm's commands fail with 1, which is what their callers expect.
    let status = status.inspect_err(|error| say(format_args!("{name}: {error}"))).unwrap_or(1 << 8);
    // Close our copies of the client's streams, since whoever reads them waits for their end.
    std::io::stdout().flush().ok();
    let null = File::options().write(true).open("/dev/null")?;
    stdio::dup2_stdout(&null).and(stdio::dup2_stderr(&null))?;
    // The client may have been killed.
    server.send(&ToCaller::Ended { status }, None).ok();
    Ok(())
}

/// Checks a request, and returns the real commands that carry it out.
pub fn authorise(
    BrokerState { config, user }: &BrokerState,
    mut request: SlurmRequest,
) -> Result<Vec<SlurmCommand>> {
    let context = &config.context;
    let table = OptionTable::of(&request.command, &context.policy.slurm.options)
        .ok_or("it cannot be used in a jail")?;
    request.variables.iter().try_for_each(|(name, value)| table.check_variable(name, value))?;
    request
        .options
        .iter()
        .try_for_each(|(name, value)| table.argument(name, value.as_deref()).map(drop))?;
    if let Some((name, value)) =
        request.options.iter().find(|(name, value)| is_information(name, value.as_deref()))
    {
        let word = table.argument(name, value.as_deref())?;
        return Ok(vec![SlurmCommand::new(&request.command, [word])]);
    }
    let scope = JobFilter { context, user, table: &table };
    match request.command.as_str() {
        "sbatch" | "srun" | "salloc" => {
            submit(config, &scope, request).map(|command| vec![command])
        }
        "scontrol" => scontrol(&scope, &request),
        "sacctmgr" => sacctmgr(&scope, &request).map(|command| vec![command]),
        "scancel" => scancel(&scope, &mut request).map(Vec::from_iter),
        _ => list(&scope, request).map(|command| vec![command]),
    }
}
