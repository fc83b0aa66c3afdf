// SPDX-License-Identifier: GPL-2.0

//! What the `rdma_ferry_sock` module tells of this network namespace, in /proc.

use std::{
    fmt::{self, Display},
    fs,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use anyhow::Context;
use serde::Serialize;

// /proc/net is missing under the mount option subset=pid.
const LIST: &str = "/proc/self/net/ferry_sockets";
const COUNTERS: &str = "/proc/self/net/ferry_socket_stats";

pub const NOT_LOADED: &str =
    "the rdma_ferry_sock module is not loaded; as root, run `modprobe rdma_ferry_sock`";

/// One end of a connection.
#[derive(Serialize)]
pub struct Endpoint {
    pub address: IpAddr,
    /// 0 if there is none.
    pub port: u16,
}

impl Endpoint {
    fn parse(text: &str) -> Option<Self> {
        let parsed: SocketAddr = text.parse().ok()?;
        Some(Self {
            address: parsed.ip(),
            port: parsed.port(),
        })
    }
}

/// As ss prints it.
impl Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.address, self.port) {
            (IpAddr::V4(address), 0) => write!(out, "{address}:*"),
            (IpAddr::V6(address), 0) => write!(out, "[{address}]:*"),
            both => SocketAddr::from(both).fmt(out),
        }
    }
}

/// An open socket. Its words stay text, so that those of a newer module are listed too.
#[derive(Serialize)]
pub struct Socket {
    #[serde(rename = "type")]
    pub kind: String,
    pub state: String,
    pub recv_q: u64,
    pub send_q: u64,
    pub local: Endpoint,
    pub peer: Endpoint,
    /// What carries the data, once that is decided.
    pub via: Option<String>,
    /// Why TCP carries the data.
    pub reason: Option<String>,
    pub uid: u32,
    pub inode: u64,
    /// The text of `FERRY_SO_PEER`.
    pub name: Option<String>,
}

impl Socket {
    fn parse(line: &str) -> Option<Self> {
        let optional = |word: &str| (word != "-").then(|| word.to_owned());
        // The name is last, and may have spaces.
        let mut words = line.splitn(11, ' ');
        Some(Self {
            kind: words.next()?.into(),
            state: words.next()?.into(),
            recv_q: words.next()?.parse().ok()?,
            send_q: words.next()?.parse().ok()?,
            local: Endpoint::parse(words.next()?)?,
            peer: Endpoint::parse(words.next()?)?,
            via: optional(words.next()?),
            reason: optional(words.next()?),
            uid: words.next()?.parse().ok()?,
            inode: words.next()?.parse().ok()?,
            name: optional(words.next()?),
        })
    }
}

/// The name and value of a counter of connections.
pub type Counter = (String, u64);

fn parse_counter(line: &str) -> Option<Counter> {
    let (name, value) = line.split_once(' ')?;
    Some((name.into(), value.parse().ok()?))
}

/// Whether the module is known to be absent. Without /proc, nothing is known.
pub fn is_module_absent() -> bool {
    let list = Path::new(LIST);
    !list.exists() && list.parent().is_some_and(Path::exists)
}

/// The open sockets, or `None` if the module is not loaded.
pub fn list() -> anyhow::Result<Option<Vec<Socket>>> {
    read(LIST, parse_list)
}

/// The counters, or `None` if the module is not loaded.
pub fn counters() -> anyhow::Result<Option<Vec<Counter>>> {
    read(COUNTERS, |text| parse_lines(text.lines(), parse_counter))
}

fn read<T>(path: &str, parse: fn(&str) -> anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    let parsed = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => Err(error.into()),
        // Any user chooses the name of a socket's peer, and must not be able to spoil the list.
        Ok(bytes) => parse(&String::from_utf8_lossy(&bytes)).map(Some),
    };
    parsed.with_context(|| format!("cannot read {path}"))
}

pub fn parse_list(text: &str) -> anyhow::Result<Vec<Socket>> {
    let below_header = text.lines().skip(1);
    parse_lines(below_header, Socket::parse)
}

fn parse_lines<'a, T>(
    lines: impl Iterator<Item = &'a str>,
    parse: fn(&str) -> Option<T>,
) -> anyhow::Result<Vec<T>> {
    lines
        .map(|line| parse(line).with_context(|| format!("unexpected line '{line}'")))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_field_of_a_line_reaches_the_json() {
        let text = "header\n\
            stream ESTAB 1 2 10.0.0.1:40312 10.0.0.2:6379 tcp no-path 1000 4711 -\n\
            seqpacket UNCONN 0 0 [::]:0 [::ffff:10.0.0.2]:7 - - 0 4712 store1 HCA-1\n";
        let sockets = parse_list(text).unwrap();
        let expected = json!({
            "type": "stream", "state": "ESTAB", "recv_q": 1, "send_q": 2,
            "local": {"address": "10.0.0.1", "port": 40312},
            "peer": {"address": "10.0.0.2", "port": 6379},
            "via": "tcp", "reason": "no-path", "uid": 1000, "inode": 4711, "name": null,
        });
        assert_eq!(json!(sockets[0]), expected);
        let named = &sockets[1];
        assert_eq!(named.name.as_deref(), Some("store1 HCA-1"));
        assert_eq!((&named.via, &named.reason), (&None, &None));
        assert_eq!(named.local.to_string(), "[::]:*");
        assert_eq!(named.peer.to_string(), "[::ffff:10.0.0.2]:7");
    }

    #[test]
    fn a_malformed_line_is_an_error_that_quotes_it() {
        assert!(parse_list("header\n").unwrap().is_empty());
        for line in [
            "stream ESTAB 0 0 10.0.0.1:1 10.0.0.2:2 ferry - 0 4711",
            "stream ESTAB -1 0 10.0.0.1:1 10.0.0.2:2 ferry - 0 4711 -",
            "stream ESTAB 0 0 10.0.0.1 10.0.0.2:2 ferry - 0 4711 -",
        ] {
            let error = parse_list(&format!("header\n{line}\n")).err().unwrap();
            assert!(error.to_string().contains(line), "{error}");
        }
    }

    #[test]
    fn a_counter_is_a_name_and_a_number() {
        let expected = Some(("tcp_accepts".into(), 7));
        assert_eq!(parse_counter("tcp_accepts 7"), expected);
        assert_eq!(parse_counter("tcp_accepts"), None);
    }
}
