//! The part of a plan that init carries out. Init is started first, so it gets this through a pipe.

use std::{
    borrow::Cow,
    io::{self, PipeWriter, Read, Write},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    plan::{Command, Kernel, Plan, limits::Limits, view::View},
    policy::Filter,
};

#[derive(Deserialize, Serialize)]
pub struct Blueprint<'a> {
    pub view: Cow<'a, View>,
    pub kernel: Cow<'a, Kernel>,
    pub limits: Cow<'a, Limits>,
    pub command: Cow<'a, Command>,
    pub filter: Filter,
}

impl Blueprint<'_> {
    pub fn send(plan: &Plan, mut to: PipeWriter) -> io::Result<()> {
        let blueprint = Blueprint {
            view: Cow::Borrowed(&plan.view),
            kernel: Cow::Borrowed(&plan.kernel),
            limits: Cow::Borrowed(&plan.limits),
            command: Cow::Borrowed(&plan.command),
            filter: plan.filter,
        };
        to.write_all(&encode(&blueprint)?)
    }
}

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

/// One that was cut short is an error, as every field is required.
pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut bytes = Vec::with_capacity(16 << 10);
    from.read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
