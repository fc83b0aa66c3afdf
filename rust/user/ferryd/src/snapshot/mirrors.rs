// SPDX-License-Identifier: GPL-2.0

//! The places that have a copy of the collector's directory: directories and web servers.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{bail, Result};
use ureq::{
    http::{header, HeaderName, HeaderValue, StatusCode, Uri},
    tls::{parse_pem, Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig},
    Agent,
};

use super::files;
use crate::formats::{FilePosition, Input, Problems};

/// How long a server may take to connect, and then to begin its response. A cache that has to ask
/// the next tier needs more than a round trip.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);
const TRANSFER_TIME_MAX: Duration = Duration::from_secs(30);
const PEM_BYTES_MAX: u64 = 4 << 20;

/// The header of a conditional request, which asks for a file only if the file has changed.
pub type Condition = (HeaderName, HeaderValue);

pub enum Fetched {
    /// The file, and the condition with which to ask for it next time.
    File(Vec<u8>, Option<Condition>),
    Unchanged,
    Absent,
    /// The server keeps the file from this node.
    Forbidden,
}

#[derive(Clone)]
pub enum Mirror {
    Directory(PathBuf),
    /// The URL has no final slash.
    Server(String, Agent),
}

/// The files for HTTPS. Without them, the system's authorities are trusted and no certificate is
/// shown.
#[derive(Default)]
pub struct TlsFiles {
    pub authorities: Option<PathBuf>,
    /// A certificate, any intermediate ones, and the private key.
    pub client: Option<PathBuf>,
}

type Certificates = Vec<Certificate<'static>>;

fn read_pem(file: &Path) -> Result<(Certificates, Option<PrivateKey<'static>>), Problems> {
    let text = Input::open(file)?.pem(PEM_BYTES_MAX)?;
    let (mut certificates, mut key) = (Vec::new(), None);
    for item in parse_pem(text.as_bytes()) {
        match item.map_err(|error| FilePosition::file(file).problem(error))? {
            PemItem::Certificate(certificate) => certificates.push(certificate),
            PemItem::PrivateKey(private) => key = Some(private),
            _ => {}
        }
    }
    if certificates.is_empty() {
        return Err(FilePosition::file(file).problem("it has no certificate in PEM"));
    }
    Ok((certificates, key))
}

impl TlsFiles {
    fn agent(&self) -> Result<Agent, Problems> {
        let roots = match &self.authorities {
            Some(file) => RootCerts::Specific(Arc::new(read_pem(file)?.0)),
            None => RootCerts::PlatformVerifier,
        };
        let client = self.client.as_deref().map(|file| {
            let (certificates, key) = read_pem(file)?;
            let key =
                key.ok_or_else(|| FilePosition::file(file).problem("it has no private key"))?;
            Ok(ClientCert::new_with_certs(&certificates, key))
        });
        // ring has no post-quantum key exchange, but a fabric's paths are no lasting secret, and
        // the alternative is a large library in C.
        #[expect(deprecated)]
        let cryptography = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(cryptography))
            .root_certs(roots)
            .client_cert(client.transpose()?);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("ferryd/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .timeout_resolve(Some(ANSWER_TIME_MAX))
            .timeout_connect(Some(ANSWER_TIME_MAX))
            .timeout_recv_response(Some(ANSWER_TIME_MAX))
            .timeout_global(Some(TRANSFER_TIME_MAX));
        Ok(config.build().into())
    }
}

impl Mirror {
    /// Reads a list from `ferryd.toml`. `locate` turns a relative path into the file that is meant.
    pub fn parse_all(
        texts: &[String],
        tls: &TlsFiles,
        position: &FilePosition,
        locate: impl Fn(&Path) -> PathBuf,
    ) -> Result<Vec<Self>, Problems> {
        let agent = tls.agent()?;
        let parse = |text: &String| {
            let text = text.trim();
            let Some((scheme, rest)) = text.split_once("://") else {
                return Ok(Self::Directory(locate(text.as_ref())));
            };
            let is_valid = |uri: Uri| uri.host().is_some() && uri.query().is_none();
            match scheme.to_ascii_lowercase().as_str() {
                "file" if rest.starts_with('/') => Ok(Self::Directory(rest.into())),
                "http" | "https" if text.parse().is_ok_and(is_valid) => Ok(Self::Server(
                    text.trim_end_matches('/').into(),
                    agent.clone(),
                )),
                _ => Err(position.problem("a mirror is a directory, or an http or https URL")),
            }
        };
        texts.iter().map(parse).collect()
    }

    /// Blocks for as long as that takes.
    pub fn fetch(&self, name: &str, condition: Option<&Condition>) -> Result<Fetched> {
        let (url, agent) = match self {
            Self::Directory(directory) => {
                let file = files::read(&directory.join(name))?;
                return Ok(file.map_or(Fetched::Absent, |bytes| Fetched::File(bytes, None)));
            }
            Self::Server(url, agent) => (url, agent),
        };
        let mut request = agent.get(format!("{url}/{name}"));
        if let Some((name, value)) = condition {
            request = request.header(name, value);
        }
        let (response, body) = request.call()?.into_parts();
        // Only a response that has been read to its end leaves the connection open for the next.
        let body = files::read_all(body.into_reader())?;
        let repeat = |name, as_name| Some((as_name, response.headers.get(name)?.clone()));
        Ok(match response.status {
            StatusCode::OK => Fetched::File(
                body,
                repeat(header::ETAG, header::IF_NONE_MATCH)
                    .or_else(|| repeat(header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)),
            ),
            StatusCode::NOT_MODIFIED if condition.is_some() => Fetched::Unchanged,
            StatusCode::NOT_FOUND => Fetched::Absent,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Fetched::Forbidden,
            status => bail!("the server says {status}"),
        })
    }
}

/// Leaves out any user name and password, since every user can read the daemon's status.
impl fmt::Display for Mirror {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(directory) => directory.display().fmt(out),
            Self::Server(url, _) => match (url.split_once("://"), url.rsplit_once('@')) {
                (Some((scheme, _)), Some((_, rest))) => write!(out, "{scheme}://{rest}"),
                _ => url.fmt(out),
            },
        }
    }
}
