//! `explain` and `--dry-run`.

use std::{
    error::Error,
    ffi::OsString,
    path::{Path, PathBuf},
};

use rustix::net::SocketAddrUnix;

use super::{Outcome, print, run::policy};
use crate::{
    broker::Broker,
    config::options::Options,
    explain::{Answer, Explainer, Question},
    host::{Host, paths::Resolver, reach::Reachable},
    jail::channel::Channel,
    limits::Cgroup,
    plan::{Outline, Plan, Request, view::Service},
};

#[derive(clap::Args)]
pub struct Explain {
    /// Say whether the jail gets this path, and why (exit status 0: yes, 1: no)
    #[arg(long, group = "subject")]
    path: Option<PathBuf>,
    /// The same for a host [default port: 443]
    #[arg(long, value_name = "HOST[:PORT]", group = "subject")]
    host: Option<String>,
    /// The same for an environment variable
    #[arg(long, value_name = "NAME", group = "subject")]
    var: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
    /// The command whose jail to explain
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Explain {
    pub fn run(&self) -> Outcome {
        let host = Host::observe()?;
        let path = self.path.as_ref().map(|path| Question::Path(host.locate(path)));
        let question = path
            .or(self.host.clone().map(Question::Host))
            .or(self.var.clone().map(Question::Variable))
            .unwrap_or(Question::Summary);
        let socket = Service::Explain.path();
        let answer =
            if socket.exists() && self.options == Options::default() && self.command.is_empty() {
                ask_supervisor(&socket, question)?
            } else {
                work_out(&host, &self.options, &self.command, &question)?
            };
        print(&if self.json {
            serde_json::to_string_pretty(&answer)? + "\n"
        } else {
            answer.to_string()
        })?;
        if let ([word], Answer::Summary(_), false) = (&self.command[..], &answer, self.json)
            && (word.as_encoded_bytes().contains(&b'.') || host.locate(word.as_ref()).exists())
        {
            crate::text::say(
                "that word was taken for a command; --path or --host asks about one thing",
            );
        }
        Ok(matches!(answer, Answer::Verdict(verdict) if !verdict.allowed).into())
    }
}

pub fn work_out(
    host: &Host,
    options: &Options,
    command: &[OsString],
    question: &Question,
) -> Result<Answer, Box<dyn Error>> {
    let (project, policy) = policy(host, options, command)?;
    let (broker, stand_ins) = Broker::prepare(host, &policy, &project.path, command, true)?;
    let cgroup = Cgroup::make(host, &Reachable::new(host, &policy, &project.path), &policy.limits);
    let in_cgroup = cgroup.as_ref().map_or(&[][..], |cgroup| &cgroup.held);
    let plan = Plan::new(
        host,
        &policy,
        &project,
        &Request {
            id: "RUN",
            outline: &Outline::new(host, &policy, &project)?,
            command,
            stand_ins: &stand_ins,
            in_cgroup,
        },
    )?;
    Ok(Explainer {
        host,
        policy: &policy,
        network: &policy.network,
        plan: &plan,
        broker: &broker,
        inside: None,
    }
    .answer(question)?)
}

fn ask_supervisor(socket: &Path, question: Question) -> Result<Answer, Box<dyn Error>> {
    let question = match question {
        Question::Path(path) => Question::Path(Resolver::default().resolve(&path).path),
        question => question,
    };
    let supervisor =
        Channel::<Question, Result<Answer, String>>::connect(&SocketAddrUnix::new(socket)?)?;
    supervisor.send(&question, None)?;
    Ok(supervisor.receive()?.0?)
}
