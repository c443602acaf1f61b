//! The host's upstream proxy. Its password stays here.

use std::{ffi::OsStr, io};

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::error::NetworkError;
use crate::policy::{
    expand::Variables,
    hosts::{HostPattern, Hosts, RemoteHost},
};

const MAX_ANSWER: usize = 16 << 10;

#[derive(Clone)]
pub struct Proxy {
    pub host: RemoteHost,
    pub port: u16,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct Proxies {
    tunnels: Option<Proxy>,
    plain_http: Option<Proxy>,
    direct: Vec<HostPattern>,
}

impl Proxies {
    pub fn from_variables(variables: &Variables) -> Result<Self, NetworkError> {
        let find = |names: [&'static str; 2]| {
            names.into_iter().find_map(|name| {
                let value = variables.get(OsStr::new(name))?.to_string_lossy();
                (!value.trim().is_empty()).then(|| (name, value.trim().to_owned()))
            })
        };
        let proxy = |names| {
            find(names)
                .map(|(name, url)| Proxy::parse(&url).ok_or(NetworkError::Proxy(name)))
                .transpose()
        };
        let tunnels = proxy(["https_proxy", "HTTPS_PROXY"])?;
        let plain_http = proxy(["http_proxy", "HTTP_PROXY"])?.or(tunnels.clone());
        let direct =
            find(["no_proxy", "NO_PROXY"]).map_or_else(Vec::new, |(_, list)| exceptions(&list));
        Ok(Self { tunnels, plain_http, direct })
    }

    pub fn for_host(&self, host: &RemoteHost, port: u16, is_plain_http: bool) -> Option<&Proxy> {
        let matches = |pattern: &HostPattern| {
            pattern.hosts.specificity(host).is_some() && pattern.port.is_none_or(|own| own == port)
        };
        let proxy = if is_plain_http { &self.plain_http } else { &self.tunnels };
        proxy.as_ref().filter(|_| !self.direct.iter().any(matches))
    }
}

/// Reads `NO_PROXY`, where a name stands for all below it too. Other tools skip what they cannot read.
fn exceptions(list: &str) -> Vec<HostPattern> {
    let entries =
        list.split([',', ' ']).map(|entry| entry.trim_start_matches("*.").trim_start_matches('.'));
    let mut patterns = Vec::new();
    for pattern in entries.filter_map(|entry| entry.parse::<HostPattern>().ok()) {
        if let Hosts::Name(name) = &pattern.hosts {
            patterns.push(HostPattern { hosts: Hosts::Below(name.clone()), port: pattern.port });
        }
        patterns.push(pattern);
    }
    patterns
}

impl Proxy {
    fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (login, authority) =
            rest.rsplit_once('@').map_or((None, rest), |(login, host)| (Some(login), host));
        let (host, port) = RemoteHost::with_port(authority)
            .ok()
            .filter(|_| scheme.eq_ignore_ascii_case("http"))?;
        let authorization = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            let pair = [user, password]
                .map(|part| percent_decode_str(part).collect::<Vec<_>>())
                .join(&b':');
            format!("Basic {}", BASE64_STANDARD.encode(pair))
        });
        Some(Self { host, port: port.unwrap_or(80), authorization })
    }

    /// Asks the proxy at the other end of `stream` to connect it to `authority`.
    pub async fn tunnel(&self, stream: &mut TcpStream, authority: &str) -> io::Result<()> {
        let login =
            self.authorization.as_ref().map(|value| format!("Proxy-Authorization: {value}\r\n"));
        let request = format!(
            "CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{}\r\n",
            login.unwrap_or_default()
        );
        stream.write_all(request.as_bytes()).await?;
        // Byte by byte, as what follows the answer is the server's.
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n") && !answer.ends_with(b"\n\n") {
            if answer.len() == MAX_ANSWER {
                return Err(io::Error::other("the upstream proxy's answer has no end"));
            }
            answer.push(stream.read_u8().await?);
        }
        match answer.split(|&byte| byte == b' ' || byte == b'\r').nth(1).unwrap_or_default() {
            [b'2', _, _] => Ok(()),
            status => Err(io::Error::other(format!(
                "the upstream proxy answered {:.3}",
                status.escape_ascii().to_string()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn no_proxy_takes_the_usual_spellings() {
        let pairs =
            [("HTTPS_PROXY", "proxy:3128"), ("no_proxy", ".a.lab, b.lab:22,10.0.0.0/8,<local>")];
        let proxies =
            Proxies::from_variables(&pairs.map(|(name, value)| (name.into(), value.into())).into())
                .unwrap();
        let is_direct =
            |host: &str, port| proxies.for_host(&host.parse().unwrap(), port, false).is_none();
        assert!(is_direct("a.lab", 443) && is_direct("x.a.lab", 443) && is_direct("10.1.1.1", 443));
        assert!(is_direct("b.lab", 22) && !is_direct("b.lab", 443) && !is_direct("xa.lab", 443));
    }

    proptest! {
        #[test]
        fn any_password_reaches_the_proxy_whole(password in ".{0,12}") {
            let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
            let proxy = Proxy::parse(&format!("http://me:{encoded}@Proxy.lab:3128/")).unwrap();
            prop_assert_eq!(proxy.host.authority(proxy.port), "proxy.lab:3128");
            let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{password}")));
            prop_assert_eq!(proxy.authorization, Some(expected));
        }
    }
}
