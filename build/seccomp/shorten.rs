//! Merges seccompiler's linear programs into one short program that decides alike.
//!
//! Loading a filter costs time for each instruction, and the kernel then runs it once for every call
//! number to fill its cache. seccompiler spends five instructions on each call. Here its programs are
//! followed for one number at a time, which leaves an answer or a few tests of arguments; neighbouring
//! numbers with the same outcome become a range, and a binary search finds the range.

use std::collections::HashMap;

use seccompiler::{BpfProgram, SeccompAction, sock_filter};
use syscalls::Errno;

use super::rules::{Architecture, Result, UNDECIDED};

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// A masked word of the kernel's `struct seccomp_data`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Word {
    offset: u32,
    mask: u32,
}

const NUMBER: Word = Word { offset: 0, mask: u32::MAX };
const ARCHITECTURE: Word = Word { offset: 4, mask: u32::MAX };

type NodeId = usize;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Answer(u32),
    Test { word: Word, code: u16, value: u32, yes: NodeId, no: NodeId },
}

/// Equal nodes are stored once, and each comes after those that it leads to.
#[derive(Default)]
struct Graph {
    nodes: Vec<Node>,
    ids: HashMap<Node, NodeId>,
}

/// One linear program, asked about one call.
struct Question<'a> {
    program: &'a [sock_filter],
    audit: u32,
    number: u32,
    undecided: NodeId,
}

pub fn shorten(programs: &[BpfProgram], architecture: &Architecture) -> Result<BpfProgram> {
    let audit = architecture.audit;
    let mut graph = Graph::default();
    let unknown =
        graph.add(Node::Answer(SeccompAction::Errno(Errno::ENOSYS.into_raw().try_into()?).into()));

    // No program names a number past the highest, so the first of those stands for them all.
    let mut ranges = Vec::new();
    for number in 0..=u32::try_from(architecture.highest_number)? + 1 {
        let outcome = programs.iter().try_rfold(unknown, |undecided, program| {
            graph.follow(&Question { program, audit, number, undecided }, 0, NUMBER)
        })?;
        ranges.push((number, outcome));
    }
    ranges.dedup_by_key(|(_, outcome)| *outcome);

    let yes = graph.search(&ranges);
    let no = graph.add(Node::Answer(SeccompAction::KillProcess.into()));
    let root = graph.add(Node::Test { word: ARCHITECTURE, code: IF_EQUAL, value: audit, yes, no });
    graph.assemble(root)
}

/// The program as a little-endian kernel reads it.
pub fn to_bytes(program: &[sock_filter]) -> Vec<u8> {
    let encode = |step: &sock_filter| {
        [&step.code.to_le_bytes()[..], &[step.jt, step.jf], &step.k.to_le_bytes()].concat()
    };
    program.iter().flat_map(encode).collect()
}

impl Graph {
    fn add(&mut self, node: Node) -> NodeId {
        *self.ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }

    /// Runs the program from `next` with `word` in the accumulator, taking both sides of a test of an argument.
    fn follow(&mut self, question: &Question, mut next: usize, mut word: Word) -> Result<NodeId> {
        loop {
            let sock_filter { code, jt, jf, k } = question.program[next];
            next += 1;
            let (yes, no) = (next + usize::from(jt), next + usize::from(jf));
            match code {
                LOAD => word = Word { offset: k, mask: u32::MAX },
                AND => word.mask &= k,
                JUMP => next += usize::try_from(k)?,
                IF_EQUAL if word == NUMBER => next = if question.number == k { yes } else { no },
                IF_EQUAL if word == ARCHITECTURE => {
                    next = if question.audit == k { yes } else { no }
                }
                IF_EQUAL => {
                    let (yes, no) =
                        (self.follow(question, yes, word)?, self.follow(question, no, word)?);
                    return Ok(if yes == no {
                        yes
                    } else {
                        self.add(Node::Test { word, code, value: k, yes, no })
                    });
                }
                RETURN if k == u32::from(UNDECIDED) => return Ok(question.undecided),
                RETURN => return Ok(self.add(Node::Answer(k))),
                _ => {
                    return Err(
                        format!("seccompiler used the unexpected instruction {code:#x}").into()
                    );
                }
            }
        }
    }

    /// A binary search over ranges, each given by its first number.
    fn search(&mut self, ranges: &[(u32, NodeId)]) -> NodeId {
        if let [(_, outcome)] = ranges {
            return *outcome;
        }
        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let (yes, no) = (self.search(upper), self.search(lower));
        self.add(Node::Test { word: NUMBER, code: IF_AT_LEAST, value: upper[0].0, yes, no })
    }

    /// Whether coming from a test of `held` to this node takes a new load.
    fn must_load(&self, id: NodeId, held: Word) -> bool {
        matches!(self.nodes[id], Node::Test { word, .. } if word != held)
    }

    /// For each node that `root` leads to, whether any way into it takes a load.
    fn reachable(&self, root: NodeId) -> HashMap<NodeId, bool> {
        let mut loads = HashMap::from([(root, true)]);
        for id in (0..=root).rev() {
            if let Node::Test { word, yes, no, .. } = self.nodes[id]
                && loads.contains_key(&id)
            {
                for next in [yes, no] {
                    *loads.entry(next).or_default() |= self.must_load(next, word);
                }
            }
        }
        loads
    }

    /// Writes the program from its end, because BPF jumps only forwards.
    fn assemble(&self, root: NodeId) -> Result<BpfProgram> {
        let statement = |code, k| sock_filter { code, jt: 0, jf: 0, k };
        let loads = self.reachable(root);
        let mut program = Vec::new();
        // How far from the end each node starts: at its test, and at the load before that.
        let (mut at_test, mut at_load) = (vec![0; root + 1], vec![0; root + 1]);
        for id in (0..=root).filter(|id| loads.contains_key(id)) {
            at_test[id] = program.len() + 1;
            match self.nodes[id] {
                Node::Answer(answer) => program.push(statement(RETURN, answer)),
                Node::Test { word, code, value, yes, no } => {
                    let distance = |next| {
                        let start =
                            if self.must_load(next, word) { at_load[next] } else { at_test[next] };
                        u8::try_from(program.len() - start)
                            .map_err(|_| "the filter outgrew BPF's jumps of 255 steps")
                    };
                    program.push(sock_filter {
                        code,
                        jt: distance(yes)?,
                        jf: distance(no)?,
                        k: value,
                    });
                    if loads[&id] {
                        program.extend((word.mask != u32::MAX).then(|| statement(AND, word.mask)));
                        program.push(statement(LOAD, word.offset));
                    }
                }
            }
            at_load[id] = program.len();
        }
        program.reverse();
        Ok(program)
    }
}
