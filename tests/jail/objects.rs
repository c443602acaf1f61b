//! The small jail in which git unpacks objects for the guard and for masking.

use crate::common::{Caller, Need, Run, World};
use crate::git::{as_owner, clone};
use crate::site::{Site, assert_mentions};

crate::cases![
    git_gets_the_objects_and_nothing_else,
    so_it_does_under_the_landlock_backend: [Need::Landlock(6), Need::Callers(&[Caller::Ordinary])],
];

fn git_gets_the_objects_and_nothing_else(world: &mut World) {
    assert_confined(world, "namespaces");
}

fn so_it_does_under_the_landlock_backend(world: &mut World) {
    assert_confined(world, "landlock");
}

fn assert_confined(world: &mut World, backend: &str) {
    clone(world);
    let blob = as_owner(
        world,
        "git replace HEAD:sub/file $(echo replaced | git hash-object -w --stdin); git rev-parse HEAD:sub/file",
    );
    let ask = |git: &str| {
        let options = format!("--backend {backend} --git {git} --work-tree /mnt/project");
        let script = format!("echo {blob} | $JAIL __objects {options} /mnt/project/.git/objects");
        world.outside(&script).run().success()
    };
    assert_eq!(ask("/usr/bin/git"), format!("{blob} blob 2\n1"));

    let file = format!("/mnt/project/.git/objects/{}/{}", &blob[..2], &blob[2..]);
    world.script(
        "tools/bin/curious",
        &format!(
            "try() {{ if (eval \"$2\") >/dev/null 2>&1; then echo can $1; else echo cannot $1; fi; }}
             try read-objects 'cat {file}'; try write-objects ': >/mnt/project/.git/objects/new'
             try read-settings 'cat /mnt/project/.git/config'; try read-home 'cat /mnt/home/.gitconfig'
             /mnt/tools/bin/probe listen 127.0.0.1:8080 </dev/null"
        ),
    );
    assert_mentions(
        &ask("/mnt/tools/bin/curious"),
        &[
            "can read-objects",
            "cannot write-objects",
            "cannot read-settings",
            "cannot read-home",
            "EACCES",
        ],
    );
}
