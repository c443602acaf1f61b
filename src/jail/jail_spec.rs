//! The part of a plan that init carries out. Init is started first, so it gets this as a message.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read},
};

use serde::{Deserialize, Serialize};

use crate::{
    ipc::memfd::with_content,
    plan::{Command, Kernel, Plan, limits::Limits, view::View},
    policy::Filter,
};

#[derive(Deserialize, Serialize)]
pub struct JailSpec<'a> {
    pub view: Cow<'a, View>,
    pub kernel: Cow<'a, Kernel>,
    pub limits: Cow<'a, Limits>,
    pub command: Cow<'a, Command>,
    pub filter: Filter,
}

impl JailSpec<'_> {
    /// Not as JSON, which spells out paths and variables byte by byte.
    pub fn pack(plan: &Plan) -> io::Result<File> {
        let spec = JailSpec {
            view: Cow::Borrowed(&plan.view),
            kernel: Cow::Borrowed(&plan.kernel),
            limits: Cow::Borrowed(&plan.limits),
            command: Cow::Borrowed(&plan.command),
            filter: plan.filter,
        };
        with_content(&postcard::to_stdvec(&spec).map_err(io::Error::other)?)
    }

    pub fn unpack(mut file: File) -> io::Result<Self> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}
