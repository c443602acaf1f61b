//! The system call filters: what they answer, and that shortening them changed no answer.
//!
//! A small BPF interpreter runs them, so both architectures are covered on either.

#[path = "../build/seccomp/rules.rs"]
mod rules;
#[path = "../build/seccomp/shorten.rs"]
mod shorten;

use std::{
    collections::{BTreeMap, BTreeSet},
    env::consts::ARCH,
    fs, thread,
};

use libc::{EAFNOSUPPORT, ENOENT, ENOSYS, EPERM, EPROTONOSUPPORT, ESOCKTNOSUPPORT};
use rules::{Architecture, Rules, UNDECIDED};
use seccompiler::{BpfProgram, sock_filter};

const FILTERS: [&str; 4] = ["default", "default-nested", "strict", "strict-nested"];
const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const X32_BIT: u32 = 0x4000_0000;

const fn errno(number: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | number.cast_unsigned()
}

/// The kernel's `struct seccomp_data`: number, architecture, address, then two words an argument.
type Call = [u32; 16];
const FIRST_ARGUMENT: usize = 4;

/// For each word of the arguments, the masks and values that it was compared with.
type Comparisons = BTreeMap<usize, BTreeSet<(u32, u32)>>;

fn call(audit: u32, number: u32, arguments: &[u64]) -> Call {
    let mut call = Call::default();
    (call[0], call[1]) = (number, audit);
    for (words, argument) in call[FIRST_ARGUMENT..].chunks_mut(2).zip(arguments) {
        words.copy_from_slice(&[*argument as u32, (argument >> 32) as u32]);
    }
    call
}

fn run(program: &[sock_filter], call: &Call, seen: &mut Comparisons) -> u32 {
    let (mut next, mut word, mut mask) = (0, 0, 0);
    loop {
        let sock_filter { code, jt, jf, k } = program[next];
        let branch = |holds| usize::from(if holds { jt } else { jf });
        next += 1;
        match code {
            0x20 => (word, mask) = (k as usize / 4, u32::MAX),
            0x54 => mask &= k,
            0x05 => next += k as usize,
            0x15 => {
                if word >= FIRST_ARGUMENT {
                    seen.entry(word).or_default().insert((mask, k));
                }
                next += branch(call[word] & mask == k);
            }
            0x35 if word == 0 => next += branch(call[word] & mask >= k),
            0x06 => return k,
            _ => panic!("unexpected instruction {code:#x} on word {word}"),
        }
    }
}

/// The answer of seccompiler's own programs, asked in order.
fn run_linear(programs: &[BpfProgram], call: &Call, seen: &mut Comparisons) -> u32 {
    let mut answers = programs.iter().map(|program| run(program, call, seen));
    answers.find(|&answer| answer != u32::from(UNDECIDED)).unwrap_or(errno(ENOSYS))
}

/// One call for each combination of outcomes of the comparisons.
fn cases(base: Call, comparisons: &Comparisons) -> Vec<Call> {
    let mut calls = vec![base];
    for (&word, tests) in comparisons {
        let hits = tests.iter().flat_map(|&(mask, value)| [value, value | !mask]);
        let near = hits.flat_map(|hit| (0..32).map(move |bit| hit ^ (1 << bit)).chain([hit]));
        let outcomes = |word: u32| tests.iter().map(move |&(mask, value)| word & mask == value);
        let distinct: BTreeMap<Vec<bool>, u32> =
            near.map(|value| (outcomes(value).collect(), value)).collect();
        let with = |mut call: Call, value| {
            call[word] = value;
            call
        };
        calls = distinct
            .values()
            .flat_map(|&value| calls.iter().map(move |&call| with(call, value)))
            .collect();
    }
    calls
}

/// Explores the arguments until neither side makes a comparison that has not been tried both ways.
fn difference(linear: &[BpfProgram], short: &[sock_filter], base: Call) -> Option<Call> {
    let mut seen = Comparisons::new();
    loop {
        let before = seen.clone();
        let differs =
            |call: &Call| run_linear(linear, call, &mut seen) != run(short, call, &mut seen);
        let found = cases(base, &before).into_iter().find(differs);
        if found.is_some() || seen == before {
            return found;
        }
    }
}

fn programs(filter: &str, architecture: &Architecture) -> (Vec<BpfProgram>, BpfProgram) {
    let linear = Rules::built_in().unwrap().compile(filter, architecture).unwrap();
    let short = shorten::shorten(&linear, architecture).unwrap();
    (linear, short)
}

fn for_each_filter(check: impl Fn(&str, &Architecture, &[BpfProgram], &BpfProgram)) {
    for architecture in &Architecture::ALL {
        for filter in FILTERS {
            let (linear, short) = programs(filter, architecture);
            check(filter, architecture, &linear, &short);
        }
    }
}

/// Checks the answers to named calls, under each of `filters`, on both architectures.
fn expect(filters: &[&str], table: &[(&str, &[u64], u32)]) {
    for architecture in &Architecture::ALL {
        for filter in filters {
            let (_, program) = programs(filter, architecture);
            for &(name, arguments, expected) in table {
                let number = (architecture.number)(name).unwrap().cast_unsigned();
                let call = call(architecture.audit, number, arguments);
                let answer = run(&program, &call, &mut Comparisons::new());
                let place = architecture.name;
                assert_eq!(answer, expected, "{name}{arguments:x?} under {filter} on {place}");
            }
        }
    }
}

#[test]
fn short_programs_decide_every_call_as_seccompiler_does() {
    for_each_filter(|filter, architecture, linear, short| {
        let far = [X32_BIT - 1, X32_BIT, X32_BIT + 1, 1 << 31, u32::MAX];
        for number in (0..1024).chain(far) {
            let found = difference(linear, short, call(architecture.audit, number, &[]));
            assert_eq!(found, None, "{filter} on {}", architecture.name);
        }
    });
}

#[test]
fn the_comparison_notices_any_swapped_branch() {
    let architecture = &Architecture::ALL[0];
    let (linear, short) = programs("default", architecture);
    let with_arguments = ["ioctl", "socket", "setsockopt", "clone", "unshare", "personality"]
        .map(|name| (architecture.number)(name).unwrap().cast_unsigned());
    for index in (0..short.len()).filter(|&index| short[index].code == 0x15) {
        let mut broken = short.clone();
        (broken[index].jt, broken[index].jf) = (short[index].jf, short[index].jt);
        let noticed = with_arguments.iter().any(|&number| {
            difference(&linear, &broken, call(architecture.audit, number, &[])).is_some()
        });
        assert!(noticed, "instruction {index}");
    }
}

#[test]
fn the_build_wrote_the_programs_that_are_tested_here() {
    assert!(Rules::built_in().unwrap().filters().eq(FILTERS));
    for filter in FILTERS {
        let built = fs::read(format!("{}/seccomp-{filter}.bpf", env!("OUT_DIR"))).unwrap();
        assert_eq!(built, shorten::to_bytes(&native(filter)), "{filter}");
    }
}

fn native(filter: &str) -> BpfProgram {
    programs(filter, Architecture::ALL.iter().find(|each| each.name == ARCH).unwrap()).1
}

#[test]
fn the_kernel_loads_and_obeys_each_program() {
    for filter in FILTERS {
        let program = native(filter);
        // A filter binds only the thread that loads it.
        let created = thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).map(drop)
        });
        let expected =
            if filter.starts_with("strict") { Err(rustix::io::Errno::PERM) } else { Ok(()) };
        assert_eq!(created.join().unwrap(), expected, "{filter}");
    }
}

/// Each instruction adds to every launch.
#[test]
fn programs_stay_short() {
    for_each_filter(|filter, _, _, short| assert!(short.len() <= 200, "{filter}: {}", short.len()));
}

#[test]
fn another_architecture_is_killed_and_x32_is_unknown() {
    for_each_filter(|filter, architecture, _, short| {
        let answer = |audit, number| run(short, &call(audit, number, &[]), &mut Comparisons::new());
        let (i386, arm) = (0x4000_0003, 0x4000_0028);
        for number in 0..1024 {
            assert_eq!(answer(i386, number), libc::SECCOMP_RET_KILL_PROCESS, "{filter}");
            assert_eq!(answer(arm, number), libc::SECCOMP_RET_KILL_PROCESS, "{filter}");
            assert_eq!(answer(architecture.audit, X32_BIT | number), errno(ENOSYS), "{filter}");
        }
        assert_eq!(answer(architecture.audit, 1000), errno(ENOSYS), "{filter}");
    });
}

#[test]
fn every_filter_refuses_the_dangerous_calls() {
    expect(
        &FILTERS,
        &[
            ("read", &[], ALLOW),
            ("clone3", &[], errno(ENOSYS)),
            ("io_uring_setup", &[], errno(ENOSYS)),
            ("bpf", &[], errno(EPERM)),
            ("keyctl", &[], errno(EPERM)),
            ("open_by_handle_at", &[], errno(EPERM)),
            ("userfaultfd", &[], errno(EPERM)),
            ("personality", &[libc::ADDR_NO_RANDOMIZE as u64], ALLOW),
            ("personality", &[0xffff_ffff], ALLOW),
            ("personality", &[libc::READ_IMPLIES_EXEC as u64], errno(EPERM)),
            ("ioctl", &[0, 0x5413], ALLOW),
            ("ioctl", &[0, 0x5412], errno(EPERM)),
            ("ioctl", &[0, 0x1_0000_5412], errno(EPERM)),
            ("ioctl", &[0, 0xffff_ffff_0000_541c], errno(EPERM)),
        ],
    );
}

#[test]
fn only_ordinary_sockets_can_be_made() {
    use libc::{AF_INET, AF_INET6, AF_NETLINK, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
    let socket = |family: i32, kind: i32, protocol: i32| {
        [family as u64, (kind | libc::SOCK_CLOEXEC) as u64, protocol as u64]
    };
    expect(
        &FILTERS,
        &[
            ("socket", &socket(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0), ALLOW),
            ("socket", &socket(AF_INET, SOCK_STREAM, 0), ALLOW),
            ("socket", &socket(AF_INET6, SOCK_DGRAM, libc::IPPROTO_UDP), ALLOW),
            ("socket", &socket(AF_NETLINK, SOCK_RAW, libc::NETLINK_ROUTE), ALLOW),
            ("socket", &socket(libc::AF_VSOCK, SOCK_STREAM, 0), errno(EAFNOSUPPORT)),
            ("socket", &[1 << 32 | libc::AF_ALG as u64, 5, 0], errno(EAFNOSUPPORT)),
            ("socketpair", &socket(libc::AF_TIPC, SOCK_STREAM, 0), errno(EAFNOSUPPORT)),
            (
                "socket",
                &socket(AF_NETLINK, SOCK_RAW, libc::NETLINK_NETFILTER),
                errno(EPROTONOSUPPORT),
            ),
            ("socket", &socket(AF_INET, SOCK_RAW, libc::IPPROTO_ICMP), errno(EPERM)),
            ("socket", &socket(AF_INET, libc::SOCK_SEQPACKET, 0), errno(ESOCKTNOSUPPORT)),
            ("socket", &socket(AF_INET6, SOCK_STREAM, libc::IPPROTO_SCTP), errno(EPROTONOSUPPORT)),
            ("setsockopt", &[3, 6, libc::TCP_NODELAY as u64], ALLOW),
            ("setsockopt", &[3, 6, libc::TCP_ULP as u64], errno(ENOENT)),
        ],
    );
}

#[test]
fn only_strict_refuses_inspection() {
    for (filters, answer) in [(&FILTERS[..2], ALLOW), (&FILTERS[2..], errno(EPERM))] {
        let calls = ["ptrace", "process_vm_readv", "perf_event_open", "memfd_create", "move_pages"];
        expect(filters, &calls.map(|name| (name, &[][..], answer)));
    }
}

#[test]
fn only_nested_allows_namespaces_and_mounts() {
    use libc::{CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID};
    let flags = [CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID];
    let flags = flags.into_iter().chain([libc::CLONE_NEWUSER, libc::CLONE_NEWUTS]);
    let flags: Vec<_> = flags.map(|flag| [flag as u64]).collect();
    let (thread, files) = ([0x003d_0f00], [libc::CLONE_FILES as u64]);
    for (filters, answer) in
        [(["default", "strict"], errno(EPERM)), (["default-nested", "strict-nested"], ALLOW)]
    {
        let mut table = vec![("clone", &thread[..], ALLOW), ("unshare", &files, ALLOW)];
        for flag in &flags {
            table.extend([("clone", &flag[..], answer), ("unshare", flag, answer)]);
        }
        let calls = ["setns", "mount", "umount2", "pivot_root", "chroot", "fsopen", "move_mount"];
        table.extend(calls.map(|name| (name, &[][..], answer)));
        expect(&filters, &table);
    }
}

#[test]
fn a_slip_in_the_data_stops_the_build() {
    let complaint = |filters, group: &str| {
        let rules = Rules::parse(filters, &format!("[group]\n{group}"));
        let programs = rules.and_then(|rules| rules.compile("filter", &Architecture::ALL[0]));
        programs.err().map(|error| error.to_string()).unwrap_or_default()
    };
    let (used, sound) = ("filter = ['group']", "answer = 'EPERM'\ncalls = ['bpf']");
    assert_eq!(complaint(used, sound), "");
    assert!(complaint("filter = []", sound).contains("no filter uses"));
    assert!(complaint("filter = ['group', 'grupo']", sound).contains("grupo"));
    assert!(complaint(used, &sound.replace("bpf", "bfp")).contains("bfp"));
    assert!(complaint(used, &sound.replace("EPERM", "EPREM")).contains("EPREM"));
    let empty = format!("{sound}\nwhen = [{{ arg = 0, is = [] }}]");
    assert!(complaint(used, &empty).contains("no value"));
}
