//! The first packet of a connection in the jail, and the two packets with which we settle it.

use std::net::{Ipv4Addr, SocketAddrV4};

/// The sizes of the headers, without options.
const IP_HEADER: usize = 20;
const TCP_HEADER: usize = 20;
const TCP: u8 = libc::IPPROTO_TCP as u8;
const RESET_AND_ACK: u8 = 0x14;

pub struct Syn {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    /// The TCP header, with its options.
    header: Vec<u8>,
}

impl Syn {
    /// Reads an IPv4 packet. Any data in it is left out, and the client sends that again.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let ip: &[u8; IP_HEADER] = packet.first_chunk()?;
        let segment = packet.get(4 * usize::from(ip[0] & 15)..)?;
        let header = segment.get(..4 * usize::from(segment.get(12)? >> 4))?;
        let tcp: &[u8; TCP_HEADER] = header.first_chunk()?;
        let (addresses, ports) = (ip.as_chunks::<4>().0, tcp.as_chunks().0);
        let end =
            |address, port| SocketAddrV4::new(Ipv4Addr::from(address), u16::from_be_bytes(port));
        let (from, to) = (end(addresses[3], ports[0]), end(addresses[4], ports[1]));
        Some(Self { from, to, header: header.into() })
    }

    /// The same packet, for a listener that was not there the first time.
    pub fn again(&self) -> Vec<u8> {
        packet(*self.from.ip(), *self.to.ip(), self.header.clone())
    }

    /// The reset that makes `connect` fail with "connection refused".
    pub fn refusal(&self) -> Vec<u8> {
        let next = u32::from_be_bytes(self.header.as_chunks().0[1]).wrapping_add(1);
        // With the sequence number 0 we would take it for the kernel's, and record it again.
        let sequence = 1u32;
        let header = [
            &self.to.port().to_be_bytes()[..],
            &self.from.port().to_be_bytes(),
            &sequence.to_be_bytes(),
            &next.to_be_bytes(),
            &[(TCP_HEADER as u8 / 4) << 4, RESET_AND_ACK],
            &[0; 6],
        ];
        packet(*self.to.ip(), *self.from.ip(), header.concat())
    }
}

/// The kernel fills in the length and the checksum of the IP header, but not that of `segment`.
fn packet(from: Ipv4Addr, to: Ipv4Addr, mut segment: Vec<u8>) -> Vec<u8> {
    let addresses = [from.octets(), to.octets()].concat();
    segment[16..18].fill(0);
    let summed = [&addresses[..], &[0, TCP, 0, segment.len() as u8], &segment].concat();
    let words = summed.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    let checksum = !(fold(fold(words.sum())) as u16);
    segment[16..18].copy_from_slice(&checksum.to_be_bytes());
    let (version_and_length, time_to_live) = (0x45, 64);
    let start = [version_and_length, 0, 0, 0, 0, 0, 0, 0, time_to_live, TCP, 0, 0];
    [&start[..], &addresses, &segment].concat()
}
