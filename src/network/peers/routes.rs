//! Gives a jail its machine's addresses, and routes by which the kernel answers no SYN for us.
//!
//! Without a relay every address is local to the jail. With one, all but its own are foreign, and are
//! sent to the loopback device by an ordinary route. Such a packet still arrives, but:
//!
//! - Only a transparent socket can answer from a foreign address, and only we can make one. So a
//!   server that listens on all addresses does not get what is meant for that port of another node.
//! - The kernel sends no reset if nothing listens, as it does for a packet that came by a local
//!   route. A rule sends the jail's own addresses by the ordinary route too.
//!
//! UDP, but for DNS, is routed to a device that leads nowhere. So it reaches no wrong socket, and MPI,
//! which asks the kernel for a route, hears of the device that it expects.

use std::{collections::BTreeMap, io, net::Ipv4Addr, os::fd::OwnedFd};

use ipnet::Ipv4Net;
use libc::{
    AF_INET, IFA_F_NOPREFIXROUTE, IFA_FLAGS, IFA_LOCAL, IFLA_IFNAME, IFLA_INFO_KIND, IFLA_LINKINFO,
    RT_SCOPE_HOST, RT_SCOPE_LINK, RT_TABLE_LOCAL, RT_TABLE_MAIN, RTA_DST, RTA_OIF, RTA_PREFSRC,
    RTM_DELROUTE, RTM_DELRULE, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE, RTM_NEWRULE, RTN_LOCAL,
    RTN_UNICAST, RTPROT_BOOT,
};

use crate::{
    host::interfaces::Interface,
    jail::network::{LOOPBACK_DEVICE, attribute, request},
};

// From linux/fib_rules.h.
const FRA_DST: u16 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const FR_ACT_TO_TBL: u8 = 1;
/// The devices that some modules make in each namespace have lower numbers.
const FIRST_DEVICE: u32 = 100;
/// Has the same routes as the main table, but by the devices that have the addresses.
const BY_DEVICE: u8 = 100;

/// A device's number, as rtnetlink takes it.
pub type Device = [u8; 4];

/// `kernel` is a routing socket of the jail, and `devices` is what [`add_addresses`] returned. Only the
/// last two steps change where a packet goes.
pub fn configure(kernel: &OwnedFd, interfaces: &[Interface], devices: &[Device]) -> io::Result<()> {
    let rule = |kind, priority: u32, table, selectors: &[(u16, &[u8])]| {
        let length = if matches!(selectors, [(FRA_DST, _)]) { 32 } else { 0 };
        let header = [[AF_INET as u8, length, 0, 0], [table, 0, 0, FR_ACT_TO_TBL], [0; 4]];
        let priority = priority.to_ne_bytes();
        request(kernel, kind, &header, &[&[(FRA_PRIORITY, &priority[..])], selectors].concat())
    };
    let route = |table, to: Ipv4Net, from: Ipv4Addr, device: Device| {
        let kind = [table, RTPROT_BOOT, RT_SCOPE_LINK, RTN_UNICAST];
        let header = [[AF_INET as u8, to.prefix_len(), 0, 0], kind, [0; 4]];
        let (to, from) = (to.network().octets(), from.octets());
        let attributes = [(RTA_DST, &to[..]), (RTA_OIF, &device), (RTA_PREFSRC, &from)];
        request(kernel, RTM_NEWROUTE, &header, &attributes)
    };
    // Of two routes to one network the later wins.
    for (index, (interface, &device)) in interfaces.iter().zip(devices).enumerate().rev() {
        let default = (index == 0).then(Ipv4Net::default);
        for network in default.into_iter().chain([interface.network]) {
            route(RT_TABLE_MAIN, network, interface.address(), LOOPBACK_DEVICE)?;
            route(BY_DEVICE, network, interface.address(), device)?;
        }
        rule(RTM_NEWRULE, 1, RT_TABLE_MAIN, &[(FRA_DST, &interface.address().octets())])?;
    }
    // The kernel's own rule for the local table comes before any other, so it is moved.
    rule(RTM_NEWRULE, 2, RT_TABLE_LOCAL, &[])?;
    let (udp, dns) = ((FRA_IP_PROTO, &[libc::IPPROTO_UDP as u8][..]), [53u16.to_ne_bytes(); 2]);
    rule(RTM_NEWRULE, 3, RT_TABLE_MAIN, &[udp, (FRA_DPORT_RANGE, dns.as_flattened())])?;
    rule(RTM_NEWRULE, 4, BY_DEVICE, &[udp])?;
    rule(RTM_DELRULE, 0, RT_TABLE_LOCAL, &[])?;
    let everything =
        [[AF_INET as u8, 0, 0, 0], [RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL], [0; 4]];
    request(kernel, RTM_DELROUTE, &everything, &[])
}

/// Puts each address on a device with the name of the host's, as MPI skips the loopback device and
/// users name the others. It is a bridge with no ports. Returns the device of each.
pub fn add_addresses(kernel: &OwnedFd, interfaces: &[Interface]) -> io::Result<Vec<Device>> {
    let mut devices = BTreeMap::new();
    let mut of_each = Vec::new();
    for (number, Interface { name, network }) in (FIRST_DEVICE..).zip(interfaces) {
        let device = *devices.entry(name).or_insert_with(|| {
            let (device, up) = (number.to_ne_bytes(), (libc::IFF_UP as u32).to_ne_bytes());
            let kind = attribute(IFLA_INFO_KIND, b"bridge");
            let attributes = [(IFLA_IFNAME, name.as_bytes()), (IFLA_LINKINFO, &kind)];
            let made = request(kernel, RTM_NEWLINK, &[[0; 4], device, up, up], &attributes);
            // A site may forbid the module. Most programs do without the device.
            made.map_or(LOOPBACK_DEVICE, |()| device)
        });
        let header = [[AF_INET as u8, network.prefix_len(), 0, 0], device];
        let (address, flags) = (network.addr().octets(), IFA_F_NOPREFIXROUTE.to_ne_bytes());
        request(kernel, RTM_NEWADDR, &header, &[(IFA_LOCAL, &address), (IFA_FLAGS, &flags)])?;
        of_each.push(device);
    }
    Ok(of_each)
}
