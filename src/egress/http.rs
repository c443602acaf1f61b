//! Carries HTTP/1 request by request, so that each one's `Host` is checked. Bodies stream.

use std::{convert::Infallible, io, ops::ControlFlow, sync::Arc, time::Duration};

use http_body_util::{Either, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    client::conn::http1::SendRequest,
    header::{self, HeaderValue},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::Mutex,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    dial::{Failure, Route},
    proxy::Proxy,
    renewal,
    slots::Slot,
};
use crate::{policy::hosts::Host, secrets::Server};

const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

pub type Body = Either<Incoming, Full<Bytes>>;

/// Serves one client, over one connection to the server at a time. With `tls`, that connection is
/// encrypted, and the server must prove to have this name.
pub async fn serve(
    client: impl AsyncRead + AsyncWrite + Unpin + Send,
    slot: &Arc<Slot>,
    route: Route,
    tls: Option<Host>,
) -> io::Result<()> {
    let session = Mutex::new(Session { slot: Some(slot.clone()), ..Session::new(route, tls) });
    let service = service_fn(|request| async {
        let answer = session.lock().await.forward(request).await;
        Ok::<_, Infallible>(answer.unwrap_or_else(explain))
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .half_close(true);
    let connection = builder.serve_connection(TokioIo::new(client), service);
    let parts = connection.without_shutdown().await.map_err(io::Error::other)?;
    let mut client = parts.io.into_inner();
    let Some(upgrade) = session.lock().await.upgrade.take() else { return client.shutdown().await };
    let mut server = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
    server.write_all(&parts.read_buf).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

pub struct Session {
    pub route: Route,
    pub tls: Option<Host>,
    /// The client's. A renewal has none, because it must outlive its client.
    slot: Option<Arc<Slot>>,
    server: Option<(SendRequest<Body>, Option<Proxy>)>,
    /// The server's side, once it has agreed to leave HTTP, as for a WebSocket.
    upgrade: Option<hyper::upgrade::OnUpgrade>,
    /// The secrets whose use is on record.
    recorded: Vec<String>,
}

impl Session {
    pub fn new(route: Route, tls: Option<Host>) -> Self {
        Self { route, tls, slot: None, server: None, upgrade: None, recorded: Vec::new() }
    }

    async fn forward(&mut self, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        self.check(&request)?;
        let (mut head, body) = request.into_parts();
        let (gate, mut used) = (self.route.gate.clone(), Vec::new());
        if self.route.is_brokered() {
            let Route { host, port, .. } = &self.route;
            let server = Server {
                host,
                port: *port,
                is_private: self.tls.is_some() || self.route.is_host_port(),
            };
            let dressed = gate.broker.inject(&mut head, &server);
            used = dressed.map_err(|why| self.route.reject_as(&why.reason, why.is_quiet))?;
        }
        for used in &used {
            if !self.recorded.contains(&used.name) {
                gate.ledger.secret_used(&used.name, &self.route.host);
                self.recorded.push(used.name.clone());
            }
        }
        let body = match renewal::intercept(self, &head, body).await? {
            ControlFlow::Break(answer) => return Ok(answer),
            ControlFlow::Continue(body) => body,
        };
        let mut response = self.send(Request::from_parts(head, body)).await?;
        let status = response.status();
        used.iter().for_each(|used| used.review(status, response.headers_mut()));
        if status == StatusCode::SWITCHING_PROTOCOLS {
            self.upgrade = Some(hyper::upgrade::on(&mut response));
        }
        Ok(response.map(Either::Left))
    }

    fn check(&self, request: &Request<Incoming>) -> Result<(), Failure> {
        let route = &self.route;
        let headers = request
            .headers()
            .get_all(header::HOST)
            .iter()
            .map(|value| value.to_str().unwrap_or_default());
        for authority in
            headers.chain(request.uri().authority().map(|authority| authority.as_str()))
        {
            let named = Host::with_port(authority).ok().filter(|_| !authority.contains('/'));
            let (named, _) = named.ok_or_else(|| route.reject("its Host is malformed"))?;
            route.check_named(&named)?;
            // A front end would hand the request, and the secret in it, to that other host.
            if named != route.host
                && !route.is_host_port()
                && (route.is_brokered() || route.gate.broker.covers(&named, route.port))
            {
                return Err(route.reject("its Host is not the server that it was sent to"));
            }
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<(SendRequest<Body>, Option<Proxy>), Failure> {
        let Some(name) = &self.tls else {
            let (stream, proxy) = self.route.dial_http().await?;
            return Ok((shake_hands(stream, self.slot.as_ref()).await?, proxy));
        };
        let connector = TlsConnector::from(self.route.gate.broker.client_config()?);
        let expected = name.to_string().try_into().map_err(io::Error::other)?;
        let handshake = connector.connect(expected, self.route.dial().await?);
        let stream =
            timeout(HANDSHAKE_TIME, handshake).await.unwrap_or_else(|late| Err(late.into()));
        let stream = stream.inspect_err(|error| {
            self.route.gate.ledger.unreachable(name, self.route.port, &error.to_string())
        })?;
        Ok((shake_hands(stream, self.slot.as_ref()).await?, None))
    }

    pub async fn send(
        &mut self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        let mut open = self.server.take();
        if let Some((server, _)) = &mut open
            && server.ready().await.is_err()
        {
            open = None;
        }
        let open = match open {
            Some(open) => open,
            None => self.connect().await?,
        };
        let (server, proxy) = self.server.insert(open);
        if let Some(proxy) = proxy {
            // The proxy would act on these itself, with the user's password.
            if [Method::CONNECT, Method::TRACE].contains(request.method()) {
                return Err(self
                    .route
                    .reject("CONNECT and TRACE are not passed to an upstream proxy"));
            }
            address_to_proxy(&mut request, &self.route, proxy)?;
        }
        Ok(server.send_request(request).await.map_err(io::Error::other)?)
    }
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    slot: Option<&Arc<Slot>>,
) -> io::Result<SendRequest<Body>> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true);
    let (server, connection) =
        builder.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    match slot {
        Some(slot) => slot.spawn(connection.with_upgrades()),
        None => drop(tokio::spawn(connection.with_upgrades())),
    }
    Ok(server)
}

/// Proxies commonly refuse a tunnel to port 80, and want the whole URL instead.
fn address_to_proxy(request: &mut Request<Body>, route: &Route, proxy: &Proxy) -> io::Result<()> {
    let path = request
        .uri()
        .path_and_query()
        .map(|path| path.as_str())
        .filter(|path| path.starts_with('/'));
    let url = format!("http://{}{}", route.host.authority(route.port), path.unwrap_or("/"));
    *request.uri_mut() = url.parse().map_err(io::Error::other)?;
    if let Some(login) = &proxy.authorization {
        let login = HeaderValue::from_str(login).map_err(io::Error::other)?;
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, login);
    }
    Ok(())
}

fn explain(failure: Failure) -> Response<Body> {
    let (status, text) = match failure {
        Failure::Refused(text) => (StatusCode::FORBIDDEN, text + "\n"),
        Failure::Io(error) => (
            StatusCode::BAD_GATEWAY,
            format!("agent-sandbox could not reach the server: {error}\n"),
        ),
    };
    let mut response = Response::new(Either::Right(text.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
