//! Asks a package registry from which hosts it serves its downloads.

use std::{collections::BTreeSet, error::Error, net::SocketAddr, time::Duration};

use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, Uri, body::Bytes, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{proxy::Proxies, resolver::HostResolver, upstream::Upstream};
use crate::{
    host::{Host, packages::single_host, taint::Taint},
    policy::{
        hosts::{HostPattern, RemoteHost},
        network::{Effect, HostRule, Network, is_never_advised},
        source::Source,
    },
    secrets::ca_bundles::CaBundles,
};

/// A launch waits for this.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_PAGE: usize = 8 << 20;
/// A page that names more is no list of one registry's files.
const MAX_HOSTS: usize = 4;

type Failure = Box<dyn Error + Send + Sync>;

/// Fetches `url` as a jail could that is allowed its host: over TLS, through the user's proxy, and
/// unless a rule of `network` denies it. No login is sent.
pub fn download_hosts(
    url: &str,
    network: &Network,
    (caller, taint): (&Host, &Taint),
) -> Result<BTreeSet<HostPattern>, Failure> {
    // Without TLS, anyone on the way could name a host.
    if !url.starts_with("https://") {
        return Ok(BTreeSet::new());
    }
    let authorities = &CaBundles::find(caller, taint);
    let proxies = &Proxies::from_variables(&caller.variables, || CaBundles::find(caller, taint));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let page = runtime.block_on(async {
        tokio::time::timeout(TIME_LIMIT, fetch(url, network, proxies, authorities)).await
    });
    // A lookup that hangs must not hold us up.
    runtime.shutdown_background();
    Ok(hosts_on(&page??))
}

async fn fetch(
    url: &str,
    network: &Network,
    proxies: &Proxies,
    authorities: &CaBundles,
) -> Result<Bytes, Failure> {
    let (host, port) = RemoteHost::with_port(url)?;
    let mut upstream = dial(&host, port.unwrap_or(443), network, proxies).await?;
    let connector = TlsConnector::from(authorities.client_config()?);
    let stream = connector.connect(host.to_string().try_into()?, upstream.stream()).await?;
    let (mut server, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let request = Request::get(url.parse::<Uri>()?.path())
        .header(header::HOST, port.map_or(host.to_string(), |port| host.authority(port)))
        .header(header::USER_AGENT, "agent-sandbox")
        .header(header::ACCEPT, "text/html, application/json")
        .body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let answer = server.send_request(request).await?;
        match answer.status() {
            status if status.is_success() => {
                Ok(Limited::new(answer.into_body(), MAX_PAGE).collect().await?.to_bytes())
            }
            status if status.is_server_error() => Err(status.to_string().into()),
            _ => Ok(Bytes::new()),
        }
    };
    tokio::join!(exchange, connection).0
}

async fn dial(
    host: &RemoteHost,
    port: u16,
    network: &Network,
    proxies: &Proxies,
) -> Result<Upstream, Failure> {
    let mut network = network.clone();
    let (pattern, source) = (host.rule(Some(port)), Source::user("a preset"));
    network.rules.push(HostRule { pattern, effect: Effect::Allow, source });
    let rule = network.decide(host, port).map_err(|refusal| refusal.to_string())?;
    let proxy = proxies.for_host(host, port, false)?;
    let resolver = HostResolver::default();
    if let Some(proxy) = proxy {
        // A site's rules on addresses cannot be checked behind a proxy.
        if network.binds_addresses() || network.binding_denial(&proxy.host, proxy.port).is_some() {
            return Err("the site's rules may forbid the way through the proxy".into());
        }
        let socket = TcpStream::connect((proxy.host.to_string(), proxy.port)).await?;
        let mut upstream = proxies.greet(proxy, socket).await?;
        proxy.tunnel(upstream.stream(), host, port).await?;
        return Ok(upstream);
    }
    let mut allowed = Vec::new();
    for address in resolver.resolve(host).await? {
        if network.check_address(rule, address, port, resolver.is_own(address)?).is_ok() {
            allowed.push(SocketAddr::new(address, port));
        }
    }
    Ok(Upstream::Plain(TcpStream::connect(&allowed[..]).await?))
}

/// The host in `dl` of a Cargo index's settings, or those that a Python index links wheels from.
/// Only names on the HTTPS port count.
fn hosts_on(page: &[u8]) -> BTreeSet<HostPattern> {
    let settings: serde_json::Value = serde_json::from_slice(page).unwrap_or_default();
    let text = String::from_utf8_lossy(page);
    let links = text.split("href=\"").skip(1).filter_map(|rest| rest.split(['"', '#']).next());
    let urls = links.filter(|link| link.ends_with(".whl")).chain(settings["dl"].as_str());
    let hosts = urls.filter(|url| url.starts_with("https://")).filter_map(single_host);
    let hosts = BTreeSet::from_iter(hosts.filter(|pattern| {
        let is_plain = |host| matches!(host, RemoteHost::Name(_)) && !is_never_advised(&host);
        pattern.port.is_none_or(|port| port == 443)
            && !pattern.hosts.is_loopback()
            && pattern.hosts.single().is_some_and(is_plain)
    }));
    if hosts.len() > MAX_HOSTS { BTreeSet::new() } else { hosts }
}
