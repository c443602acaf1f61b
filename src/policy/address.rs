//! Sorts IP addresses by how near to this host they lead.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::wildcard::matches_any;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// This host, its link, or a cloud's metadata service. No name leads here.
    Local,
    /// RFC 1918, carrier-grade NAT and unique local space. No wildcard leads here.
    Private,
    Public,
}

pub const LOOPBACK: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Metadata services outside link-local space: Alibaba's, Azure's and Oracle's.
const METADATA_V4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];
/// Those of AWS and Google, by their first 32 bits.
const METADATA_V6: [[u16; 2]; 2] = [[0xfd00, 0xec2], [0xfd20, 0xce]];
/// The names that clouds give to their metadata services.
const METADATA_NAMES: &[&str] = &[
    "metadata",
    "metadata.goog",
    "metadata.*.internal",
    "metadata.internal",
    "metadata.packet.net",
    "metadata.platformequinix.com",
    "metadata.tencentyun.com",
    "api.metadata.cloud.ibm.com",
    "instance-data",
    "instance-data.*",
];

/// The IPv4 address that an IPv6 one merely wraps (mapped, compatible, NAT64 or 6to4), or else the
/// address itself. Rules are matched against this.
pub fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(six) = address else { return address };
    let four = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into();
    match six.segments() {
        _ if six.is_loopback() || six.is_unspecified() => address,
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] => {
            four(high, low)
        }
        [0x2002, high, low, ..] => four(high, low),
        _ => address,
    }
}

pub fn reach(address: IpAddr) -> Reach {
    match unwrapped(address) {
        IpAddr::V4(four) => reach_v4(four),
        IpAddr::V6(six) => reach_v6(six),
    }
}

/// Whether a name shows by itself that it leads to a metadata or link-local address: it is a
/// cloud's name for one, or spells one out, as in `169-254-169-254.example.org`.
pub fn is_metadata_name(name: &str) -> bool {
    let parts: Vec<_> = name.split(['.', '-']).collect();
    let dotted = parts.windows(4).filter_map(|four| four.join(".").parse::<Ipv4Addr>().ok());
    let hexadecimal = parts.iter().filter(|part| part.len() == 8);
    let hexadecimal = hexadecimal.filter_map(|part| u32::from_str_radix(part, 16).ok());
    let mut six = name.split('.').filter_map(|label| label.replace('-', ":").parse().ok());
    matches_any(METADATA_NAMES, name)
        || dotted.chain(hexadecimal.map(Ipv4Addr::from)).any(|four| is_metadata(four.octets()))
        || six.any(|six| reach(IpAddr::V6(six)) == Reach::Local)
}

/// Most clouds have the service at a link-local address, so all of those count.
fn is_metadata(octets: [u8; 4]) -> bool {
    matches!(octets, [169, 254, ..]) || METADATA_V4.contains(&octets)
}

/// Whether an address under a site's own NAT64 prefix stands for a metadata address. The prefix may
/// be 48, 56, 64 or 96 bits long, and RFC 6052 gives the bytes that hold the IPv4 address for each.
fn translates_to_metadata(address: Ipv6Addr) -> bool {
    let layouts = [[6, 7, 9, 10], [7, 9, 10, 11], [9, 10, 11, 12], [12, 13, 14, 15]];
    layouts.iter().any(|layout| is_metadata(layout.map(|index| address.octets()[index])))
}

fn reach_v4(address: Ipv4Addr) -> Reach {
    match address.octets() {
        octets if is_metadata(octets) => Reach::Local,
        [0 | 127 | 224.., ..] => Reach::Local,
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => Reach::Private,
        _ => Reach::Public,
    }
}

fn reach_v6(address: Ipv6Addr) -> Reach {
    match address.segments() {
        [first, second, ..] if METADATA_V6.contains(&[first, second]) => Reach::Local,
        [0 | 0xfe80..=0xfebf | 0xff00.., ..] => Reach::Local,
        [0x64, 0xff9b, 1, ..] if translates_to_metadata(address) => Reach::Local,
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] | [0x64, 0xff9b, 1, ..] => Reach::Private,
        _ => Reach::Public,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_an_address_does_not_change_its_reach() {
        let cases = [
            (Reach::Local, "127.0.0.2 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe fe80::1"),
            (Reach::Local, "100.100.100.200 fd00:ec2::254 2002:7f00:1:: 255.255.255.255"),
            (Reach::Private, "10.0.0.1 172.31.0.1 100.64.0.1 fd12::1 ::ffff:192.168.1.1"),
            (Reach::Public, "172.32.0.1 203.0.113.7 2001:db8::1 64:ff9b::cb00:7107"),
        ];
        for (expected, addresses) in cases {
            for address in addresses.split(' ') {
                assert_eq!(reach(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
