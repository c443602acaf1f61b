//! Asks the C library about accounts, so that a directory such as LDAP is consulted too.

use std::path::PathBuf;

use nix::unistd::{self, Gid, Group, Uid};

use super::dir::Owner;

#[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
pub struct Account {
    pub id: Owner,
    pub name: String,
    pub full_name: String,
    pub home: PathBuf,
    pub shell: PathBuf,
}

pub struct User {
    pub name: String,
    pub full_name: String,
    pub home: PathBuf,
    pub shell: PathBuf,
}

pub fn user(uid: u32) -> Option<User> {
    let found = unistd::User::from_uid(Uid::from_raw(uid)).ok()??;
    let full_name = found.gecos.to_string_lossy().into();
    Some(User { name: found.name, full_name, home: found.dir, shell: found.shell })
}

pub fn group_name(gid: u32) -> Option<String> {
    Some(Group::from_gid(Gid::from_raw(gid)).ok()??.name)
}
