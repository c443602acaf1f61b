//! What must hold for any bytes that a jail sends to our sockets.

use std::net::Ipv4Addr;

use super::{
    dns::reply_to,
    peers::syn::Syn,
    sniff::{Protocol, classify},
};

pub fn dns(query: &[u8]) {
    if let Some(reply) = reply_to(query, |_| Ok(Ipv4Addr::LOCALHOST)) {
        assert!(reply[..2] == query[..2] && reply.len() <= 512);
    }
}

/// A client can cut its bytes anywhere, so a verdict on TLS must not change when more follow.
pub fn greeting(bytes: &[u8]) {
    for is_web in [false, true] {
        let early = classify(&bytes[..bytes.len() / 2], is_web);
        let whole = classify(bytes, is_web);
        assert!(!matches!(early, Protocol::Tls(_) | Protocol::Malformed) || early == whole);
        assert!(
            !bytes.starts_with(&[22, 3])
                || !matches!(whole, Protocol::Other | Protocol::Http | Protocol::Ssh)
        );
    }
}

/// What we send in answer to a packet has the same two ends.
pub fn syn(packet: &[u8]) {
    if let Some(syn) = Syn::parse(packet) {
        let ends = |packet: Vec<u8>| Syn::parse(&packet).map(|parsed| (parsed.from, parsed.to));
        assert_eq!(ends(syn.again()), Some((syn.from, syn.to)));
        assert_eq!(ends(syn.refusal()), Some((syn.to, syn.from)));
    }
}
