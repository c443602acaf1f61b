//! Landlock is in force: it refuses what the mounts alone would let through.

use crate::common::{Need, Run, World, landlock_abi};
use crate::site::Site;

/// File rules are skipped on ABI 1, which would refuse every rename between directories.
const FILE_RULES: Need = Need::Landlock(2);

crate::cases![
    a_file_given_as_input_cannot_be_reopened_for_writing: [FILE_RULES],
    a_file_given_as_input_cannot_be_truncated: [Need::Landlock(3)],
    a_directory_is_not_let_in_by_descriptor,
    a_run_says_so_if_the_kernel_has_none,
];

fn a_run_says_so_if_the_kernel_has_none(world: &mut World) {
    let count = world.launch("true 2>&1 | grep 'has no Landlock' | wc -l").run().success();
    assert_eq!(count, if landlock_abi() == 0 { "1" } else { "0" });
}

fn a_file_given_as_input_cannot_be_reopened_for_writing(world: &mut World) {
    world.write("input", "kept");
    let attempts = "sh -c 'probe read /dev/stdin; probe open-for-writing /dev/stdin' < /mnt/input";
    assert_eq!(world.outside(attempts).run().success(), "ok\nok");
    assert_eq!(world.launch(attempts).run().success(), "ok\nEACCES");
}

fn a_file_given_as_input_cannot_be_truncated(world: &mut World) {
    world.write("input", "kept");
    assert_eq!(world.launch("probe truncate /dev/stdin < /mnt/input").run().success(), "EACCES");
    assert_eq!(world.read("input"), "kept");
}

fn a_directory_is_not_let_in_by_descriptor(world: &mut World) {
    let message = world.launch("--keep-fd 5 true 5< /mnt/project").run().refusal(125);
    assert!(message.contains("descriptor 5 is a directory"), "{message}");
}
