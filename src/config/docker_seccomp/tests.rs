//! The kernel runs each profile, on a thread of its own. `lseek` is the probe: it is harmless, and
//! takes any 64-bit argument.

use std::thread;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use rustix::io::Errno;
use serde_json::{Value, json};

use super::*;

fn under<T: Send>(profile: &Value, action: impl FnOnce() -> T + Send) -> T {
    let program = program(profile.to_string().as_bytes()).unwrap();
    thread::scope(|scope| {
        let confined = scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            action()
        });
        confined.join().unwrap()
    })
}

fn allowing_all_but(rules: Value) -> Value {
    json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules })
}

fn lseek(profile: &Value, to: SeekFrom) -> Option<Errno> {
    let file = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    under(profile, || seek(&file, to).err())
}

/// A rule that refuses `lseek`, with these keys added or replaced.
fn refusal(keys: Value) -> Value {
    let mut rule = json!({ "names": ["lseek"], "action": "SCMP_ACT_ERRNO" });
    rule.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    rule
}

fn refuses(keys: Value, to: SeekFrom) -> bool {
    let errno = lseek(&allowing_all_but(json!([refusal(keys)])), to);
    errno.inspect(|&errno| assert_eq!(errno, Errno::PERM)).is_some()
}

fn complaint(profile: impl ToString) -> String {
    compile(profile.to_string().as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_rule_refuses_its_calls_with_its_errno() {
    let start = SeekFrom::Start(0);
    assert!(refuses(json!({ "names": ["no_such_call", "lseek"] }), start));
    assert!(refuses(json!({ "names": null, "name": "lseek", "args": null, "comment": "" }), start));
    assert!(!refuses(json!({ "names": ["no_such_call", "mkdirat"] }), start));
    let profile = allowing_all_but(json!([refusal(json!({ "errnoRet": 13 }))]));
    assert_eq!(lseek(&profile, start), Some(Errno::ACCESS));
}

#[test]
fn an_allowlist_gives_its_errno_to_old_calls_and_enosys_to_newer_ones() {
    let older = Sysno::iter().filter(|&call| call < Sysno::memfd_create && call != Sysno::lseek);
    let profile = json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": 13,
        "archMap": [{ "architecture": "SCMP_ARCH_X86_64", "subArchitectures": null }],
        "syscalls": [{ "names": Vec::from_iter(older.map(|call| call.name())), "action": "SCMP_ACT_ALLOW" }],
    });
    assert_eq!(under(&profile, || rustix::fs::stat("/").err()), None);
    assert_eq!(lseek(&profile, SeekFrom::Start(0)), Some(Errno::ACCESS));
    let newer = under(&profile, || memfd_create("test", MemfdFlags::CLOEXEC).err());
    assert_eq!(newer, Some(Errno::NOSYS));
}

#[test]
fn threads_start_whatever_the_profile_says_of_clone3() {
    let starts = |name| {
        let profile = allowing_all_but(json!([refusal(json!({ "names": [name] }))]));
        under(&profile, || thread::Builder::new().spawn(|| ()).is_ok())
    };
    assert!(starts("clone3"));
    // Had the thread come from clone3, this would not stop it.
    assert!(!starts("clone"));
}

#[test]
fn operators_compare_all_64_bits() {
    let value = (5 << 32) + 5;
    let offsets = [(4 << 32) + 6, value - 1, value, value + 1, (6 << 32) + 4];
    for (operator, expected) in [
        ("SCMP_CMP_EQ", [false, false, true, false, false]),
        ("SCMP_CMP_NE", [true, true, false, true, true]),
        ("SCMP_CMP_LT", [true, true, false, false, false]),
        ("SCMP_CMP_LE", [true, true, true, false, false]),
        ("SCMP_CMP_GT", [false, false, false, true, true]),
        ("SCMP_CMP_GE", [false, false, true, true, true]),
    ] {
        let keys = json!({ "args": [{ "index": 1, "op": operator, "value": value }] });
        let refused = offsets.map(|offset| refuses(keys.clone(), SeekFrom::Start(offset)));
        assert_eq!(refused, expected, "{operator}");
    }
    let masked =
        json!({ "args": [{ "index": 1, "op": "SCMP_CMP_MASKED_EQ", "value": 6, "valueTwo": 2 }] });
    let refused = [2, 3, 6, 0].map(|offset| refuses(masked.clone(), SeekFrom::Start(offset)));
    assert_eq!(refused, [true, true, false, false]);
}

#[test]
fn conditions_must_all_hold_unless_they_share_an_argument() {
    let equal = |index, value| json!({ "index": index, "op": "SCMP_CMP_EQ", "value": value });
    let both = json!({ "args": [equal(1, 7), equal(2, libc::SEEK_CUR)] });
    let places = [SeekFrom::Current(7), SeekFrom::Start(7), SeekFrom::Current(8)];
    assert_eq!(places.map(|to| refuses(both.clone(), to)), [true, false, false]);
    let either = json!({ "args": [equal(1, 7), equal(1, 8)] });
    let refused = [7, 8, 9].map(|offset| refuses(either.clone(), SeekFrom::Start(offset)));
    assert_eq!(refused, [true, true, false]);
}

#[test]
fn the_severest_matching_rule_answers_in_any_order() {
    let allow = refusal(json!({ "action": "SCMP_ACT_ALLOW" }));
    let some = refusal(json!({ "args": [{ "index": 1, "op": "SCMP_CMP_EQ", "value": 7 }] }));
    let all = refusal(json!({}));
    for (one, other, at_8) in [(&allow, &some, None), (&all, &some, Some(Errno::PERM))] {
        for profile in [json!([one, other]), json!([other, one])].map(allowing_all_but) {
            assert_eq!(lseek(&profile, SeekFrom::Start(7)), Some(Errno::PERM));
            assert_eq!(lseek(&profile, SeekFrom::Start(8)), at_8);
        }
    }
}

#[test]
fn includes_and_excludes_see_this_machine_and_no_capability() {
    for (circumstances, included, excluded) in [
        (json!({}), true, false),
        (json!({ "arches": [], "caps": [] }), true, false),
        (json!({ "arches": ["amd64", "arm64"] }), true, true),
        (json!({ "arches": ["s390x"] }), false, false),
        (json!({ "caps": ["CAP_SYS_ADMIN"] }), false, false),
        (json!({ "minKernel": "4.8" }), true, true),
        (json!({ "minKernel": "100.0" }), false, false),
        (json!({ "minKernel": "4.8", "caps": ["CAP_BPF"] }), false, true),
    ] {
        let applies = |key: &str| refuses(json!({ key: circumstances }), SeekFrom::Start(0));
        assert_eq!(
            (applies("includes"), !applies("excludes")),
            (included, excluded),
            "{circumstances}"
        );
    }
}

#[test]
fn the_bytes_end_in_the_default_action() {
    for (name, answer) in [
        ("SCMP_ACT_LOG", SECCOMP_RET_LOG),
        ("SCMP_ACT_TRAP", libc::SECCOMP_RET_TRAP),
        ("SCMP_ACT_KILL", libc::SECCOMP_RET_KILL_THREAD),
        ("SCMP_ACT_KILL_PROCESS", libc::SECCOMP_RET_KILL_PROCESS),
    ] {
        let with_byte_order_mark = format!("\u{feff}{}\r\n", json!({ "defaultAction": name }));
        let bytes = compile(with_byte_order_mark.as_bytes()).unwrap();
        let last = [&6_u16.to_ne_bytes()[..], &[0, 0], &answer.to_ne_bytes()].concat();
        assert_eq!(bytes.chunks(8).last().unwrap(), last, "{name}");
    }
}

#[test]
fn mistakes_are_named() {
    assert!(complaint("{\n\"defaultAction\" 1").contains("line 2"));
    assert!(complaint("{}").contains("defaultAction"));
    assert!(
        complaint(json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscall": [] }))
            .contains("`syscall`")
    );
    let many =
        Vec::from_iter((0..1000).map(|n| json!({ "index": 1, "op": "SCMP_CMP_EQ", "value": n })));
    for (keys, words) in [
        (json!({ "action": "SCMP_ACT_NOTIFY" }), "\"SCMP_ACT_NOTIFY\" is not supported"),
        (json!({ "action": "SCMP_ACT_TRACE" }), "\"SCMP_ACT_TRACE\" is not supported"),
        (json!({ "errnoRet": 65536 }), "65536 is not an errno"),
        (json!({ "name": "read" }), "rule 1"),
        (json!({ "names": null }), "rule 1"),
        (json!({ "args": [{ "index": 6, "op": "SCMP_CMP_EQ" }] }), "0 to 5"),
        (json!({ "args": [{ "index": 0, "op": "==" }] }), "SCMP_CMP_EQ"),
        (json!({ "includes": { "minKernel": "new" } }), "kernel version"),
        (json!({ "args": many }), "fewer rules"),
    ] {
        let complaint = complaint(allowing_all_but(json!([refusal(keys)])));
        assert!(complaint.contains(words), "{complaint}");
    }
}
