//! Answers the jail's DNS queries from the policy and the host's `/etc/hosts`. None is passed on.

use std::{net::Ipv4Addr, sync::Arc};

use simple_dns::{
    CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
    rdata::{PTR, RData},
};
use tokio::{io::Interest, net::UdpSocket};

use super::{context::Shared, hold, listeners, name_addresses::MAX_NAMES, peers};
use crate::{
    host::hosts_file::loopback_in_jail,
    policy::{
        address::Reach,
        hosts::{HostName, RemoteHost},
        network::NetworkRefusal,
    },
    sys::{lock, net::answer_datagram},
};

const TIME_TO_LIVE: u32 = 3600;

pub async fn serve(shared: Arc<Shared>, socket: UdpSocket) {
    loop {
        let about_node = reply_about_node(&shared, &socket).await;
        let answer = |query: &[u8], port| {
            about_node.clone().or_else(|| reply_to(query, |name| look_up(&shared, name, port)))
        };
        // A query that cannot be answered is lost like any datagram.
        socket.async_io(Interest::READABLE, || answer_datagram(&socket, answer)).await.ok();
        tokio::task::consume_budget().await;
    }
}

/// The reply to the next query, if that is for the name or the address of a Slurm node. To find that
/// out may take time, so the query stays in the socket meanwhile.
async fn reply_about_node(shared: &Arc<Shared>, socket: &UdpSocket) -> Option<Vec<u8>> {
    shared.peers.as_ref()?;
    let mut datagram = [0; 512];
    let (length, _) = socket.peek_from(&mut datagram).await.ok()?;
    let query = parse_query(&datagram[..length])?;
    let question = query.questions.first()?;
    if question.qtype != QTYPE::TYPE(TYPE::PTR) {
        let address = peers::address_for_jail(shared, &name_in(question)?).await?;
        return reply_to(&datagram[..length], |_| Ok(address));
    }
    let reversed: Ipv4Addr =
        question.qname.to_string().strip_suffix(".in-addr.arpa")?.parse().ok()?;
    let name = peers::name_for_jail(shared, reversed.to_bits().swap_bytes().into()).await?;
    reply(&query, Ok(Some(RData::PTR(PTR(Name::new_unchecked(name.as_str()))))))
}

/// `from` is the port of the socket that asks.
fn look_up(shared: &Arc<Shared>, name: HostName, from: u16) -> Result<Ipv4Addr, RCODE> {
    if name.is_localhost() {
        return Ok(Ipv4Addr::LOCALHOST);
    }
    let host = RemoteHost::Name(name.clone());
    let mut ports = shared.policy().open_ports(&host);
    if ports == Err(NetworkRefusal::Unlisted) && shared.probes.includes(&host, from) {
        shared.log.rejected(&host, 443, "the agent probes it by itself, and does without", true);
        return Err(RCODE::NameError);
    }
    if let Some(address) = shared.resolver.listed_address(&name) {
        let is_own = shared.resolver.is_own(address).unwrap_or(false);
        if shared.policy().is_out_of_reach(&host, address, is_own) {
            match loopback_in_jail(address) {
                // As on the host, it means "this machine".
                Some(loopback) => return Ok(loopback),
                // To allow the name would not help, so that must not be the advice.
                None => ports = ports.or(Err(NetworkRefusal::Near(address, Reach::Local))),
            }
        }
    }
    if ports.as_ref().is_err_and(|refusal| hold::applies(shared, &host, refusal)) {
        ports = Ok(Default::default());
    }
    let ports = ports.map_err(|refusal| {
        shared.log.refused(&host, None, &refusal);
        RCODE::NameError
    })?;
    let Some(address) = lock(&shared.names).address_of(&name) else {
        shared.log.over_limit(&host, None, &format!("a jail may look up {MAX_NAMES} names"));
        return Err(RCODE::ServerFailure);
    };
    for port in ports {
        listeners::ensure(shared, (address, port).into());
    }
    Ok(address)
}

fn parse_query(query: &[u8]) -> Option<Packet<'_>> {
    // One question, and nothing else but room for EDNS.
    let counts = query.get(4..12).filter(|counts| matches!(counts, [0, 1, 0, 0, 0, 0, 0, 0 | 1]));
    counts
        .and_then(|_| Packet::parse(query).ok())
        .filter(|query| !query.has_flags(PacketFlag::RESPONSE))
}

fn name_in(question: &Question) -> Option<HostName> {
    let labels: Vec<_> = question.qname.get_labels().iter().map(ToString::to_string).collect();
    let name = Some(labels.join(".")).filter(|_| labels.iter().all(|label| !label.contains('.')));
    name.and_then(|name| name.parse::<HostName>().ok())
        .filter(|name| !name.as_str().ends_with(".arpa"))
}

pub(super) fn reply_to(
    query: &[u8],
    look_up: impl Fn(HostName) -> Result<Ipv4Addr, RCODE>,
) -> Option<Vec<u8>> {
    let query = parse_query(query)?;
    let question = query.questions.first()?;
    let address = name_in(question).ok_or(RCODE::NameError).and_then(look_up);
    let is_wanted = question.qtype == QTYPE::TYPE(TYPE::A);
    reply(&query, address.map(|address| is_wanted.then(|| RData::A(address.into()))))
}

/// `found` is `None` for a name that has no record of the kind that was asked for.
fn reply(query: &Packet, found: Result<Option<RData>, RCODE>) -> Option<Vec<u8>> {
    let question = query.questions.first()?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TIME_TO_LIVE, data);
    match found {
        Ok(data) => reply.answers.extend(data.map(record)),
        Err(code) => *reply.rcode_mut() = code,
    }
    reply.build_bytes_vec_compressed().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn query(name: &[u8]) -> Vec<u8> {
        [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], name, &[0, 0, 1, 0, 1]].concat()
    }

    fn only_a_b(name: HostName) -> Result<Ipv4Addr, RCODE> {
        (name.as_str() == "a.b").then_some(Ipv4Addr::LOCALHOST).ok_or(RCODE::NameError)
    }

    #[test]
    fn a_dot_inside_a_label_separates_nothing() {
        let code = |name| reply_to(&query(name), only_a_b).unwrap()[3] & 15;
        assert_eq!((code(b"\x01A\x01b"), code(b"\x03a.b")), (0, 3));
    }

    proptest! {
        #[test]
        fn any_bytes_get_a_well_formed_reply_or_none(
            bytes in prop::collection::vec(prop::sample::select(&[0, 1, 2, 12, 41, b'a', 0xc0, 0xff][..]), 0..40),
            has_extra in any::<bool>(),
        ) {
            let mut query = query(&bytes);
            query[11] = has_extra.into();
            if let Some(reply) = reply_to(&query, only_a_b) {
                prop_assert_eq!(Packet::parse(&reply).unwrap().id(), 7);
            }
        }
    }
}
