//! Says why a jail cannot give a file to one of the user's other groups.
//!
//! An unprivileged user namespace can map one group. The others keep their rights, but the kernel
//! shows each as the overflow group, and refuses their numbers with EINVAL.

use std::path::Path;

use crate::{
    host::accounts::is_system,
    jail::spec::view::{Node, OWN_DIR, View},
    plan::{context::Context, grants::Grants},
    text::{escaped, quoted},
};

const WRAPPER: &str = include_str!("../../../agent-profiles/group-hint.sh");
const WRAPPED: [&str; 4] = ["chgrp", "chown", "cp", "setfacl"];

pub fn add_hints(context: &Context, view: &mut View, grants: &mut Grants) {
    let Context { host, identity, project, .. } = context;
    let others = host.accounts.other_groups(&identity.inside);
    let others = Vec::from_iter(others.iter().filter(|(gid, _)| !is_system(*gid)));
    if others.is_empty() {
        return;
    }
    let words = others.iter().flat_map(|(gid, name)| [quoted(name), gid.to_string()]);
    let script = WRAPPER.replace("@GROUPS@", &Vec::from_iter(words).join(" "));
    for name in WRAPPED {
        if let Some(program) = host.programs(name.as_ref()).next() {
            let script = script.replace("@PROGRAM@", &quoted(&program));
            view.put(Path::new(OWN_DIR).join("bin").join(name), Node::Script(script));
        }
    }
    if let Some((_, name)) = others.iter().find(|(gid, _)| *gid == project.owner.gid) {
        grants.advice.push(format!(
            "a jail can name only your current group, so {} shows as nogroup, chgrp to it fails, and cp -p cannot keep it; to work as that group, run `newgrp {}` first",
            escaped(name),
            quoted(name)
        ));
    }
}
